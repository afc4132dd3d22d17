"""Detects a new epoch by the variable that counts them, as seen from a call of `backward()`."""

import inspect
import sys
from types import FrameType

from .. import _native

_NAMES = ("epoch", "ep", "epoch_idx", "epoch_index", "epoch_id", "epoch_i", "i_epoch", "cur_epoch")
_MAX_STACKS = 1024

# By stack: how deep the counter is, its name, and whether it is a global.
_places: dict[int, tuple[int, str, bool] | None] = {}
_latest: int | None = None


def _read(depth: int, name: str, is_global: bool) -> int | None:
    """The variable's value, if it is an integer. `depth` counts from the caller's frame."""
    frame = sys._getframe(depth + 1)
    value = (frame.f_globals if is_global else dict(_native.frame_locals(frame))).get(name)
    return value if type(value) is int else None


def _locate() -> tuple[int, str, bool] | None:
    frame: FrameType | None = sys._getframe(1)
    depth = 0
    while frame is not None:
        code = frame.f_code
        is_global = not code.co_flags & inspect.CO_OPTIMIZED
        names = code.co_names if is_global else code.co_varnames + code.co_cellvars
        for name in _NAMES:
            if name in names and _read(depth + 1, name, is_global) is not None:
                return depth, name, is_global
        frame, depth = frame.f_back, depth + 1
    return None


def look() -> None:
    global _latest
    stack = _native.stack_fingerprint()
    if stack not in _places:
        if len(_places) >= _MAX_STACKS:
            _places.clear()
        _places[stack] = _locate()
    place = _places.get(stack)
    value = place and _read(*place)
    if isinstance(value, int) and value != _latest:
        _native.epoch_counter(changed=_latest is not None)
        _latest = value
