"""The child process of `vramscope doctor` and `vramscope build`. It prints each answer as soon as
it has it, so that a crash loses only the rest. The command judges them."""

import functools
import json
import os
import platform
import sys
from collections.abc import Callable

from .. import _install, _native
from .._build import _compiler
from .._native import Error


def answer(question: str, find: Callable[[], object]) -> bool:
    reply: dict[str, object]
    try:
        reply = {"Ok": find()}
    except Exception as error:
        why = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        reply = {"Err": why.encode(errors="replace").decode()}
    print("vramscope-answer", json.dumps([question, reply]), flush=True)
    return "Ok" in reply


def _python() -> object:
    return {"version": platform.python_version(), "has_hook": "_vramscope_hook" in sys.modules}


def describe_pytorch() -> object:
    try:
        import torch

        version = str(torch.__version__)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise Error("PyTorch is not installed; run `pip install torch`") from error
        raise Error(f"PyTorch cannot be imported ({error}); reinstall it") from error

    from .._build import _adapter

    return {
        "version": version,
        "folder": os.path.dirname(torch.__file__),
        "cuda": torch.version.cuda,
        "is_newer_than_tested": _adapter.is_newer_than_tested(),
    }


@functools.cache
def _kind(settings: str) -> str:
    import torch

    _install.configure([], settings)
    return "cuda" if _native.uses_cuda(torch.version.cuda is not None, sys.executable) else "host"


def _adapter_for(settings: str) -> object:
    from .._build import _adapter

    kind = _kind(settings)
    was_built = _adapter.find(kind) is not None
    return {"kind": kind, "was_built": was_built, "path": str(_adapter.fetch(kind))}


def _trial(settings: str) -> object:
    import torch

    _native.keep_no_report()
    _install.attach()
    tensor = torch.empty(1, device="cuda" if _kind(settings) == "cuda" else "cpu")
    if not _native.has_allocated():
        raise Error("PyTorch allocates without vramscope; remove any other custom allocator")
    return str(tensor.device)


def _prepare(kind: str) -> object:
    from .._build import _adapter

    if kind == "cuda":
        _adapter.require_cuda()
    return str(_adapter.prepare(kind))


def main() -> None:
    command, *arguments = sys.argv[1:]
    if command == "doctor":
        [settings] = arguments
        answer("python", _python)
        answer("compiler", _compiler.describe)
        if answer("pytorch", describe_pytorch) and answer(
            "adapter", lambda: _adapter_for(settings)
        ):
            answer("trial", lambda: _trial(settings))
    elif answer("pytorch", describe_pytorch):
        for kind in arguments:
            answer(kind, functools.partial(_prepare, kind))
    os._exit(0)
