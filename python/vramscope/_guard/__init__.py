"""`no_leaks`. It imports PyTorch only when a block begins, so decorating costs nothing."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from .._report import Finding, Report

if TYPE_CHECKING:
    from ._watch import Watch

F = TypeVar("F", bound=Callable[..., Any])

# Modules that enter a context on behalf of their caller, so their frames are skipped.
_GO_BETWEENS = ("contextlib", "unittest.case")


class LeakError(AssertionError):
    """A block under `no_leaks` has leaked. The message is `str(error.report)`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One for each holder, largest first."""
        return self.report.findings

    def __str__(self) -> str:
        return str(self.report).removeprefix("vramscope: ")


LeakError.__module__ = "vramscope"


class Guard:
    """What `no_leaks` returns. It may be used again, and inside itself."""

    def __init__(self, tolerance: float) -> None:
        if isinstance(tolerance, float) and tolerance.is_integer():
            tolerance = int(tolerance)
        if isinstance(tolerance, bool) or not hasattr(tolerance, "__index__"):
            raise TypeError(f"the tolerance must be a whole number of bytes, not {tolerance!r}")
        if tolerance < 0:
            raise ValueError(f"the tolerance must not be negative, and is {tolerance}")
        self._tolerance = min(operator.index(tolerance), sys.maxsize)
        self._open: list[Watch] = []

    def watch(self) -> "Watch":
        from .. import _install

        _install.require()
        from ._watch import Watch

        return Watch(self._tolerance)

    def __enter__(self) -> None:
        self.enter(sys._getframe(1))

    def enter(self, frame: FrameType) -> None:
        while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
            frame = frame.f_back
        watch = self.watch()
        watch.adopt(frame)
        self._open.append(watch)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        # Threads and coroutines that share a guard do not leave it in order.
        caller = sys._getframe(1)
        own = [watch for watch in self._open if watch.frame is caller]
        with (own or self._open)[-1] as watch:
            self._open.remove(watch)
            if kind is None:
                watch.check()

    def __call__(self, function: F) -> F:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"no_leaks decorates a function, not {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("no_leaks cannot decorate a generator; put its loop in a `with` block")

        def guarded(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self.watch() as watch:
                watch.adopt_call_of(function)
                return watch.check(function(*args, **kwargs))

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self.watch() as watch:
                watch.adopt_call_of(function)
                return watch.check(await function(*args, **kwargs))

        wrapper = awaited if inspect.iscoroutinefunction(function) else guarded
        return cast(F, functools.wraps(function)(wrapper))


@overload
def no_leaks(tolerance: int = 0) -> Guard: ...
@overload
def no_leaks(tolerance: F) -> F: ...
def no_leaks(tolerance: Any = 0) -> Any:
    """A context manager and decorator that raises `LeakError` if the block leaks tensors.

    A block leaks if a loop in it keeps more tensors at each turn, or if it leaves tensors anywhere
    but in its own variables. Parameters, gradients, optimizer state, workspaces and garbage are no
    leak. Up to `tolerance` bytes pass.

    It installs vramscope if need be, and raises `vramscope.Error` if it cannot.
    """
    return Guard(0)(tolerance) if callable(tolerance) else Guard(tolerance)
