"""Sardonyx as a plugin execution provider for ONNX Runtime 1.24 or later. docs/plugin.md shows its use."""

from pathlib import Path

from . import _native


def get_library_path() -> str:
    """The library for `onnxruntime.register_execution_provider_library`, or its like in any other language.

    An editable install has only the extension module, which holds the same plugin but needs a Python process.
    """
    library = Path(__file__).with_name("libsardonyx_ort_plugin.so")
    return str(library) if library.exists() else _native.__file__


def get_ep_name() -> str:
    """The `ep_name` of Sardonyx's entries in `onnxruntime.get_ep_devices()`."""
    return _native.plugin_name()


def get_ep_names() -> list[str]:
    """The names of all the providers in the library, of which there is one."""
    return [get_ep_name()]
