"""Puts vramscope under PyTorch: settings before it loads, the allocator afterwards."""

import ctypes
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from . import _native
from ._hooks import _notebook
from ._native import Error

_configured = False
_attached = False
_cuda = False
_published: dict[str, str] = {}


def install(settings: str = "", **keys: object) -> None:
    """Makes vramscope PyTorch's allocator. Call it before anything uses CUDA.

    Settings are as in `PYTORCH_CUDA_ALLOC_CONF`, and go on top of those there:
    `install("max_split_size_mb:128", report_dir="reports")`. A later call changes them.
    Raises `vramscope.Error` if vramscope cannot start.
    """
    global _configured
    items = [f"{key}:{_native.quote(str(value))}" for key, value in keys.items()]
    text = ",".join([settings, *items])
    if _attached:
        if text:
            _change(text)
        return
    before = dict(os.environ)
    try:
        configure([], text)
        attach()
    except BaseException:
        _configured = False
        _withdraw(before)
        raise


def require(keeps_report: bool = True) -> None:
    """Has vramscope see every tensor from now on, or raises. Child processes are not affected."""
    _import_torch()
    if not is_running():
        before = dict(os.environ)
        install()
        _withdraw(before)
        if not keeps_report:
            _native.keep_no_report()
    if _cuda and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        raise Error("nothing is tracked under PYTORCH_NO_CUDA_MEMORY_CACHING=1; unset it")


def _withdraw(before: dict[str, str]) -> None:
    for name in _published.keys() - before.keys():
        os.environ.pop(name, None)
    os.environ.update({name: before[name] for name in _published.keys() & before.keys()})
    _published.clear()


def is_running() -> bool:
    """Whether vramscope is on. Under `pluggable_allocator`, it is from the first tensor on."""
    return _attached or _native.has_allocated()


def serves_cuda() -> bool:
    return _cuda


def is_configured() -> bool:
    return _configured


def configure(at_start: Sequence[str | None], asked: str | None) -> bool:
    """Reads the settings and hides ours from PyTorch. Returns whether vramscope is wanted."""
    global _configured
    _notebook.register()
    run = _native.configure(at_start, asked)
    if run is None:
        changes, notice = _native.step_aside(at_start)
        _change_environment(changes)
        if notice:
            _native.say(notice)
        return False
    _configured = True
    _notebook.follow_cells()
    _published.update([run])
    _publish()
    return True


def _publish() -> None:
    _published.update(_native.environment())
    _change_environment(_published.items())


def _change_environment(changes: Iterable[tuple[str, str]]) -> None:
    for name, value in changes:
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise Error(f"PyTorch cannot be imported ({error}); install it first") from error
    return torch


def attach() -> None:
    global _attached, _cuda
    torch = _import_torch()

    from ._build import _adapter
    from ._hooks import _exit, _ranks, _wrappers

    _adapter.check_version()
    if torch.version.hip is not None:
        _native.refuse_rocm()
    cuda = _native.uses_cuda(torch.version.cuda is not None, sys.executable)
    if cuda and torch.cuda.is_initialized():
        raise Error(
            "CUDA has already started on PyTorch's own allocator; call vramscope.install() "
            "before the first CUDA call, or set PYTORCH_CUDA_ALLOC_CONF=backend:vramscope"
        )
    if cuda and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        _native.say("PYTORCH_NO_CUDA_MEMORY_CACHING=1, so nothing is tracked.")
    adapter = _adapter.install("cuda" if cuda else "host")
    _attached, _cuda = True, cuda
    _wrappers.start(adapter, cuda)
    _ranks.start()
    _exit.register()
    if cuda:
        _follow_setter(adapter)
        torch.cuda._lazy_call(_follow_variables)
    else:
        torch._C._cuda_getAllocatorBackend = _native.backend_name


def _follow_setter(adapter: ctypes.PyDLL) -> None:
    """Where PyTorch has no hook for changes to its settings, its function is wrapped."""
    import torch

    from . import _versions

    adapter.vramscope_hears_settings.restype = ctypes.c_bool
    if adapter.vramscope_hears_settings():
        return
    adapter.vramscope_change_settings.restype = ctypes.c_char_p
    set_theirs = getattr(torch._C, _versions.SETTER)

    def set_both(text: str) -> None:
        set_theirs(text)
        if failure := adapter.vramscope_change_settings(text.encode()):
            raise RuntimeError(failure.decode(errors="replace"))

    setattr(torch._C, _versions.SETTER, set_both)


def _follow_variables() -> None:
    """PyTorch's allocator honours a variable that is set after the import, so ours does too.

    One that names another backend comes too late for this process, and is left to its children.
    """
    values = {name: os.environ.get(name, "") for name in _native.VARIABLES}
    changed = [value for name, value in values.items() if value != _published.get(name, "")]
    if other := _native.other_backend(",".join(changed)):
        _native.say(f"backend:{other} was set after `import torch`, too late for this process.")
    elif any(changed):
        _change(",".join(changed))


def _change(text: str) -> None:
    import torch

    from . import _versions

    for_pytorch = _native.reconfigure(text)
    _publish()
    if torch.backends.cuda.is_built():
        getattr(torch._C, _versions.SETTER)(for_pytorch)
