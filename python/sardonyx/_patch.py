"""Puts Sardonyx under libraries that are written for ONNX Runtime."""

import sardonyx


def patch_onnxruntime() -> None:
    """Replaces the classes and functions of the installed `onnxruntime` that Sardonyx has too, for this process.

    Call it before importing the library. ONNX Runtime's version and its submodules, such as its tools, stay.
    """
    import onnxruntime

    for name in sardonyx.__all__:
        if hasattr(onnxruntime, name) and name != "__version__":
            setattr(onnxruntime, name, getattr(sardonyx, name))
