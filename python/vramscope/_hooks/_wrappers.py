"""The three places where vramscope wraps PyTorch's Python, to learn what allocations cannot tell.

Modules and optimizers get no hooks: those cost time on every call and change what gets compiled.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .. import _frames, _native
from . import _epochs, _search
from ._search import never_compiled


def start(adapter: ctypes.PyDLL, cuda: bool) -> None:
    module_call = torch.nn.Module._wrapped_call_impl.__code__
    _frames.start_reading(module_call, os.path.dirname(torch.__file__))
    for function in (
        _quietly,
        _search.search,
        _search.enter_backward,
        _search.leave_backward,
    ):
        never_compiled(function, nor_callees=True)
    _native.set_search(_search.search)
    _wrap_backward(adapter if cuda else None)
    _wrap_loaders()
    if not cuda:
        _spare_loader_workers(adapter)


def _quietly(observe: Callable[[], None]) -> None:
    with contextlib.suppress(Exception):
        observe()


def _wrap_backward(adapter: ctypes.PyDLL | None) -> None:
    """Without an adapter, the backward pass runs on the calling thread and needs no origin."""
    run_backward = torch.autograd.graph._engine_run_backward
    if adapter is not None:
        adapter.vramscope_enter_backward.restype = ctypes.c_void_p
        adapter.vramscope_leave_backward.argtypes = [ctypes.c_void_p]
        adapter.vramscope_leave_backward.restype = None

    @functools.wraps(run_backward)
    def observed(*args: Any, **kwargs: Any) -> Any:
        _quietly(_epochs.look)
        _search.enter_backward()
        origin = adapter and adapter.vramscope_enter_backward()
        try:
            return run_backward(*args, **kwargs)
        finally:
            if adapter:
                adapter.vramscope_leave_backward(origin)
            _search.leave_backward()

    never_compiled(observed)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = observed


def _callers() -> Iterator[tuple[str, int]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def _announce_pass() -> None:
    _native.loader_pass(hash(tuple(_callers())))


def _wrap_loaders() -> None:
    start_pass = torch.utils.data.DataLoader.__iter__

    @functools.wraps(start_pass)
    def observed(loader: object) -> Any:
        _quietly(_announce_pass)
        return start_pass(loader)

    never_compiled(observed)
    torch.utils.data.DataLoader.__iter__ = observed


def _spare_loader_workers(adapter: ctypes.PyDLL) -> None:
    """A worker's tensors would never be on the card, so the host driver leaves them alone."""
    workers = torch.utils.data._utils.worker
    work = workers._worker_loop

    @functools.wraps(work)
    def unobserved(*args: Any, **kwargs: Any) -> Any:
        adapter.vramscope_stand_aside()
        return work(*args, **kwargs)

    workers._worker_loop = unobserved
