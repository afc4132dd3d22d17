"""The Python side of the C interface: `vramscope_malloc` under PyTorch's stock wrapper."""

import atexit
import ctypes
import os
import sys
import types
from typing import Any

from . import _install, _native, _privacy
from ._hooks import _notebook
from ._native import Error

_is_observing = False


def library_path() -> str:
    """The shared library that exports the functions of `vramscope.h`."""
    return _native.__file__


def include_dir() -> str:
    """The folder that holds `vramscope.h`."""
    return os.path.join(os.path.dirname(__file__), "include")


def pluggable_allocator(settings: str = "", **keys: object) -> Any:
    """A `torch.cuda.memory.CUDAPluggableAllocator` on vramscope, with settings as for `install`.

    Pass it to `change_current_allocator`, or its `allocator()` to a `torch.cuda.MemPool`.
    `install` does far more, and is the better choice wherever there is a C++ compiler.
    """
    import torch

    if _install.is_configured():
        raise Error(
            "vramscope is already PyTorch's allocator; drop either pluggable_allocator() or "
            "backend:vramscope"
        )
    if not torch.backends.cuda.is_built():
        raise Error("pluggable_allocator() needs a PyTorch that is built with CUDA")
    items = [f"{key}:{_native.quote(str(value))}" for key, value in keys.items()]
    _native.configure_c_api(",".join([settings, *items]))
    wrapper = torch.cuda.memory.CUDAPluggableAllocator(
        library_path(), "vramscope_malloc", "vramscope_free"
    )
    _connect(wrapper.allocator())
    _observe()
    return wrapper


def adopt(library: str, is_current: bool) -> None:
    """Called by `library` at its first allocation, which may be for PyTorch's current allocator."""
    if not os.path.samefile(library, library_path()):
        raise Error(f"{library} is not the library of the installed package, {library_path()}")
    if is_current:
        _connect(sys.modules["torch"]._C._cuda_getAllocator())
    _observe()


def _connect(wrapper: Any) -> None:
    """Gives the wrapper our functions for three calls that it would otherwise silently ignore."""
    library = ctypes.CDLL(library_path())
    for setter, function in [
        (wrapper.set_record_stream_fn, library.vramscope_record_stream),
        (wrapper.set_reset_fn, library.vramscope_empty_cache),
        (wrapper.set_memory_fraction_fn, library.vramscope_private_plain_set_fraction),
    ]:
        setter(ctypes.cast(function, ctypes.c_void_p).value)


def _observe() -> None:
    global _is_observing
    if _is_observing or _install.is_configured():
        return
    _is_observing = True
    _notebook.register()
    if "torch" not in sys.modules:
        return _observe_without_pytorch()

    from ._hooks import _exit
    from ._hooks._wrappers import start

    library = ctypes.PyDLL(library_path())
    in_place_of_adapter: Any = types.SimpleNamespace(
        vramscope_enter_backward=library.vramscope_private_plain_enter_backward,
        vramscope_leave_backward=library.vramscope_private_plain_leave_backward,
    )
    _exit.register()
    start(in_place_of_adapter, True)


def _observe_without_pytorch() -> None:
    import platform
    import sysconfig

    from . import _frames

    def never_called(module: object) -> None:
        """Stands for `Module.__call__`."""

    def finish() -> None:
        _native.describe(_privacy.program(), platform.python_version(), "")
        _native.finish(None)

    atexit.register(finish)
    _frames.start_reading(
        never_called.__code__, os.path.join(sysconfig.get_path("platlib"), "torch")
    )
