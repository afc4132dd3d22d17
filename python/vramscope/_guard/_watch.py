"""One run of a guarded block."""

import functools
import gc
import inspect
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

from .. import _install, _native
from .._hooks import _search
from .._hooks._wrappers import never_compiled
from .._report import Report
from . import LeakError, _claims

T = TypeVar("T")

# The bytes in which a copy of the job returns claims: for each block, and for all the names.
_ROOM_EACH, _ROOM_FOR_NAMES = 32, 1 << 20


def _in_copy(work: Callable[[], T], room: int) -> T:
    try:
        return _search.in_copy(work, room)
    except _native.Error as fault:
        raise _native.Error(f"no_leaks cannot judge this block, since {fault}") from None


_open: list["Watch"] = []


class Watch:
    def __init__(self, tolerance: int) -> None:
        self.frame: FrameType | None = None
        self.warns_if_idle = _install.serves_cuda()
        self.allocations = 0
        self._tolerance = tolerance
        self._before: dict[str, int] = {}
        self._profiler: object = None
        self._has_passed = False
        if _install.serves_cuda():
            torch.cuda.init()
        self._scope = _native.Scope()
        _open.append(self)

    def adopt(self, frame: FrameType) -> None:
        """The variables that this frame assigns from now on are the block's own."""
        self.frame = frame
        self._before = {name: id(value) for name, value in _claims.variables(frame).items()}

    def adopt_call_of(self, function: Any) -> None:
        """Adopts the frame of its next call, which then keeps its variables after the return."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        # An outer guard that waits for the same call is served too.
        earlier = sys.getprofile()
        if code is None or (earlier and all(earlier is not it._profiler for it in _open)):
            return

        def at_call(frame: FrameType, event: Any, argument: object) -> None:
            if frame.f_code is code:
                sys.setprofile(None)
                self.adopt(frame)
                if earlier:
                    earlier(frame, event, argument)

        never_compiled(at_call, nor_callees=True)
        self._profiler = at_call
        sys.setprofile(at_call)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._profiler and sys.getprofile() is self._profiler:
            sys.setprofile(None)
        self.frame = self._profiler = None
        _open.remove(self)
        self.allocations = self._scope.close()
        if self._has_passed and self.warns_if_idle and not self.allocations:
            warnings.warn(
                "no_leaks saw no CUDA tensor. To guard CPU tensors where there is a GPU, set "
                "PYTORCH_CUDA_ALLOC_CONF=backend:vramscope,driver:host",
                RuntimeWarning,
                stacklevel=3,
            )

    def check(self, result: T = None) -> T:  # type: ignore[assignment]
        """Raises `LeakError`, or returns the function's `result`."""
        __tracebackhide__ = True
        if leak := self._judge(result):
            raise LeakError(Report._parse(leak))
        self._has_passed = True
        return result

    def _judge(self, result: object) -> str | None:
        """The leak's report as JSON, or None. Each check costs more than the last, and can only
        clear blocks of suspicion."""
        claims: dict[int, str] = {}
        own = _claims.own_variables(self.frame, self._before)

        def verdict() -> str | None:
            return self._scope.verdict(claims, self._tolerance)

        if not verdict():
            return None
        sites = self._scope.blocks(self.frame.f_code.co_filename if self.frame else "")
        blocks = {address: lines for lines, addresses in sites for address in addresses}
        room = _ROOM_EACH * len(blocks) + _ROOM_FOR_NAMES
        of_variables = functools.partial(_claims.of_variables, blocks, self.frame, own, result)
        claims, shared = _in_copy(of_variables, room)
        if not verdict():
            return None
        gc.collect()
        if verdict():
            claims |= _in_copy(lambda: _claims.of_training_state(set(blocks)), room)
        if verdict():
            # A variable of the block's is not the reason if something else holds its tensor too.
            hidden = {name: own[name] for name in shared}
            frames = [self.frame] if self.frame else []
            find = functools.partial(_search.find, frames=frames, hidden=hidden)
            self._scope.search(claims, find)
        return verdict()
