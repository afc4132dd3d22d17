"""What a copy of the job runs to find out what holds the memory."""

import _tracemalloc
import marshal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import TypeVar

import torch

from .. import _census, _holders, _native

T = TypeVar("T")
Found = list[tuple[_holders.Holder, str]]

_RECURSION_LIMIT = 1000


def _settle_in() -> None:
    """Undoes the job's settings that would slow the search or stop it."""
    _tracemalloc.stop()
    sys.setrecursionlimit(_RECURSION_LIMIT)


def find(
    groups: Sequence[tuple[list[int], bool]],
    seconds: float,
    scale: int,
    frames: Iterable[FrameType] = (),
    hidden: Mapping[str, object] | None = None,
) -> Found:
    """Each group's holder, with its `basis`."""
    _settle_in()
    asked = [_holders.Group(*group) for group in groups]
    holders = _holders.search(asked, seconds, frames, hidden, scale)
    return [(holder, holder.basis) for holder in holders]


def take_stock(
    live: Sequence[tuple[int, int, int, bool]],
    site_modules: Sequence[tuple[int, int]],
    thread: int,
    at_error: bool,
) -> str:
    """The inventory of these blocks, as JSON."""
    _settle_in()
    return _census.take_stock(live, site_modules, thread, at_error)


def find_after_errors() -> Callable[..., Found]:
    """`find`, for a search that comes after an out-of-memory error has unwound its frames. The
    traceback keeps those whole, so their variables count as live."""
    errors = [sys.exc_info()[1], getattr(sys, "last_value", None)]
    frames = [
        frame
        for error in errors
        if issubclass(type(error), torch.OutOfMemoryError)
        for frame, _ in traceback.walk_tb(getattr(error, "__traceback__", None))
    ]
    return partial(find, frames=frames)


def in_copy(work: Callable[[], T], room: int) -> T:
    """Runs `work` in a copy and returns its result, which must be plain data of `room` bytes."""

    def marshalled() -> bytes:
        _settle_in()
        return marshal.dumps(work())  # type: ignore[arg-type]

    return marshal.loads(_native.in_copy(marshalled, room))  # type: ignore[no-any-return]
