"""The pytest plug-in. It stands outside the package, and so loads none of it until a test asks."""

# Every pytest on the machine loads this, however old.
from __future__ import annotations

import contextlib
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from vramscope import Guard

NAME = "no_leaks"
_EVERY_TEST = "guard every test as if it had the no_leaks marker"
_TOLERANCE = "how many bytes a guarded test may leak (default: 0)"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vramscope")
    group.addoption("--no-leaks", action="store_true", help=_EVERY_TEST)
    group.addoption("--leak-tolerance", metavar="BYTES", help=_TOLERANCE)
    parser.addini(NAME, _EVERY_TEST, type="bool", default=False)
    parser.addini("leak_tolerance", _TOLERANCE, default="0")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{NAME}(tolerance=0): fail if the test leaks tensors")
    config.addinivalue_line("markers", "may_leak: exempt the test from --no-leaks and no_leaks")
    _tolerance(config)


def _tolerance(config: pytest.Config) -> int:
    text = str(config.getoption("leak_tolerance") or config.getini("leak_tolerance"))
    if not text.strip().isdecimal():
        raise pytest.UsageError(f"the leak tolerance must be a whole number of bytes, not {text!r}")
    return int(text)


def _guards_all(config: pytest.Config) -> bool:
    return bool(config.getoption(NAME) or config.getini(NAME))


def _is_guarded(item: pytest.Item) -> bool:
    if item.get_closest_marker("may_leak") or not isinstance(item, pytest.Function):
        return False
    return (
        bool(item.get_closest_marker(NAME)) or NAME in item.fixturenames or _guards_all(item.config)
    )


def _install(config: pytest.Config) -> None:
    """Installs vramscope before a fixture or a module starts CUDA. If that fails, each guarded
    test will say why."""
    import vramscope

    if not config.getoption("collectonly"):
        with contextlib.suppress(vramscope.Error):
            vramscope._install.require(keeps_report=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collectstart(collector: pytest.Collector) -> None:
    """Installs as collection starts, because under xdist only the workers collect."""
    if isinstance(collector, pytest.Session) and _guards_all(collector.config):
        _install(collector.config)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(_is_guarded, session.items)):
        _install(session.config)


class _Fixture:
    def __init__(self, tolerance: int) -> None:
        self.tolerance = tolerance
        self.is_called = False

    def __call__(self, tolerance: int | None = None) -> Guard:
        import vramscope

        self.is_called = True
        return vramscope.no_leaks(self.tolerance if tolerance is None else tolerance)

    def __enter__(self) -> None:
        self._guard = self()
        self._guard.enter(sys._getframe(1))

    def __exit__(self, *error: Any) -> None:
        __tracebackhide__ = True
        self._guard.__exit__(*error)


@pytest.fixture
def no_leaks(pytestconfig: pytest.Config) -> _Fixture:
    """Fails the test if it leaks tensors. `with no_leaks():` guards only that block instead."""
    return _Fixture(_tolerance(pytestconfig))


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    __tracebackhide__ = True
    if not (_is_guarded(item) and isinstance(item, pytest.Function)):
        yield
        return
    import vramscope

    marker = item.get_closest_marker(NAME)
    if marker and (marker.args or marker.kwargs):
        guard = vramscope.Guard(*marker.args, **marker.kwargs)
    else:
        guard = vramscope.Guard(_tolerance(item.config))
    fixture = item.funcargs.get(NAME)
    with guard.watch() as watch:
        # Under --no-leaks, many tests have nothing to do with tensors.
        watch.warns_if_idle &= bool(marker or fixture)
        watch.adopt_call_of(item.obj)
        outcome = yield
        is_narrowed = isinstance(fixture, _Fixture) and fixture.is_called and not marker
        if outcome.excinfo is None and not is_narrowed:
            try:
                watch.check()
            except (vramscope.LeakError, vramscope.Error) as error:
                outcome.force_exception(error)
