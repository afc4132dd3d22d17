"""Answers the allocator's requests to find out what holds the memory.

The search reads autograd graphs, which a backward pass changes without the GIL. So the two never
overlap: a search that comes due during a pass runs at its end, and a pass waits for a search.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch

from .. import _frames, _holders, _native

T = TypeVar("T")

_SECONDS_EACH = 5.0
# All searches together may take this long, plus this share of the job's time.
_FREE_SECONDS = 10.0
_SHARE = 0.01
_SHORT_WAIT = 0.001
_LONGEST_WAIT = 0.05
# Longer than a search, which counts CPU time, takes on a busy machine.
_LONGEST_PAUSE = 20.0
# The pause beside a thread that never gives up the GIL by itself.
_SHORT_PAUSE = 0.2
_OUR_FOLDERS = (_frames.OWN_FOLDER + os.sep, os.path.dirname(traceback.__file__) + os.sep)

_started = time.monotonic()
_spent = 0.0
_gate = threading.RLock()
_passes: list[None] = []
_postponed: list[Callable[[], None]] = []
_usual_interval: list[float] = []


def _reset_in_child() -> None:
    global _gate
    _gate = threading.RLock()
    _postponed.clear()
    _passes.clear()
    _resume_others()


os.register_at_fork(after_in_child=_reset_in_child)


def never_compiled(function: Callable[..., Any], nor_callees: bool = False) -> None:
    """Hides the function from torch.compile, which would trace our frames when a compiled function
    calls `backward()`."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    below = skip if nor_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, below))


def enter_backward() -> None:
    with _gate:
        _passes.append(None)


def leave_backward() -> None:
    del _passes[-1:]
    if _postponed:
        with _gate:
            for work in list(_postponed):
                between_passes(work)


def search() -> None:
    if _spent <= _FREE_SECONDS + _SHARE * (time.monotonic() - _started):
        between_passes(_search_on_budget)


def _search_on_budget() -> None:
    global _spent
    begun = time.monotonic()
    try:
        find_holders()
    finally:
        _spent += time.monotonic() - begun


def between_passes(work: Callable[[], None]) -> None:
    """Runs `work` now, or when the backward pass ends. A fault in it does not reach the job."""
    with _gate:
        _postponed[:] = [other for other in _postponed if other is not work]
        if _passes:
            return _postponed.append(work)
        try:
            with _others_paused():
                work()
        except Exception as error:
            if not _raised_by_us(error):
                raise


def undisturbed(work: Callable[[], T]) -> T:
    """Runs `work` and returns its result. It first waits for the backward passes of other threads,
    unless it is part of one, as a hook is."""
    while True:
        with _gate:
            if not _passes or torch._C._current_graph_task_id() != -1:
                with _others_paused():
                    return work()
        time.sleep(_SHORT_WAIT)


@contextlib.contextmanager
def _others_paused() -> Iterator[None]:
    """Keeps the GIL. A tensor that another thread dropped would stay alive until the search ends,
    and that thread might run out of memory meanwhile.

    The switch interval binds us too: once a busy thread has the GIL, we wait that long for it.
    """
    usual = sys.getswitchinterval()
    try:
        _usual_interval.append(usual)
        for pause in (_SHORT_PAUSE, _LONGEST_PAUSE):
            sys.setswitchinterval(max(usual, pause))
            # Threads that already wait for the GIL are still timed by the earlier interval.
            begun = time.monotonic()
            time.sleep(2 * min(usual, _LONGEST_WAIT))
            if time.monotonic() - begun >= pause:
                break
        yield
    finally:
        _resume_others()


def _resume_others() -> None:
    if _usual_interval:
        # The interval is kept in whole microseconds, rounded down.
        sys.setswitchinterval(_usual_interval.pop() + 1e-7)


def find_holders() -> None:
    suspects = _native.suspects()
    groups = [_holders.Group(addresses, grad_mode) for _, _, addresses, grad_mode in suspects]
    holders = _holders.search(groups, _SECONDS_EACH, _failed_frames()) if groups else []
    # Blocks that another thread freed meanwhile would pass for blocks with no owner.
    remaining = {(device, site) for device, site, _, _ in _native.suspects()}
    for (device, site, _, _), holder in zip(suspects, holders, strict=True):
        if (device, site) in remaining:
            _native.set_holder(device, site, *holder)


def _failed_frames() -> list[FrameType]:
    """The frames that an out-of-memory error has unwound, which its traceback keeps whole."""
    errors = [sys.exc_info()[1], getattr(sys, "last_value", None)]
    return [
        frame
        for error in errors
        if issubclass(type(error), torch.OutOfMemoryError)
        for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))
    ]


def _raised_by_us(error: Exception) -> bool:
    """Whether the error is the search's own. A signal handler of the job's can raise anything, at
    any line of the search."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = (*_OUR_FOLDERS, os.path.dirname(torch.__file__), "<frozen ")
    return all(file.startswith(ours) for file in files)
