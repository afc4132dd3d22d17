"""Starts vramscope around the job's own `import torch`."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _install
from .._native import Error


class _Loader:
    """Stands in for PyTorch's loader. Libraries look PyTorch up without importing it, so nothing
    may happen before `exec_module`."""

    def __init__(self, spec: ModuleSpec, at_start: Sequence[str | None]) -> None:
        self._loader: Any = spec.loader
        self._spec = spec
        self._at_start = at_start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            wanted = not _install.is_configured() and _install.configure(self._at_start, None)
            self._loader.exec_module(module)
            if wanted:
                _install.attach()
        except Error as error:
            # One line and no traceback, and no `except ImportError` hides it.
            raise SystemExit(f"vramscope: {error}") from None


def find_torch(hook: object, at_start: Sequence[str | None]) -> ModuleSpec | None:
    """The spec that the finders after `hook` give, with our loader around theirs."""
    finders: list[Any] = sys.meta_path
    for finder in finders[finders.index(hook) + 1 :]:
        spec: Any = finder.find_spec("torch", None) if hasattr(finder, "find_spec") else None
        if spec is not None:
            # A bare folder that happens to be called torch has no loader.
            spec.loader = spec.loader and _Loader(spec, at_start)
            return spec  # type: ignore[no-any-return]
    return None
