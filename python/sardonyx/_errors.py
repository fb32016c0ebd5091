"""The exceptions. A file that cannot be read raises `OSError`, and a lack of memory `MemoryError`."""


class Error(RuntimeError):
    """The base of Sardonyx's own exceptions. By itself, a fault in Sardonyx."""


class InvalidModel(Error):
    """The file is not a valid ONNX model."""


class Unsupported(Error):
    """The model is valid, but needs something that Sardonyx lacks."""


class InvalidArgument(Error, ValueError):
    """An option is wrong, or the names, types, sizes or values of the inputs do not suit the model."""


class DeviceError(Error):
    """The GPU or one of its libraries is missing or has failed."""


class Cancelled(Error):
    """`RunOptions.terminate` stopped the run."""
