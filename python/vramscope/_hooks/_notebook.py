"""Learns the numbers and the source of a notebook's cells, and shows our messages in the cell."""

import functools
import linecache
import sys
from typing import Any

from .. import _native

_STREAMS = "ipykernel.iostream"
_SHELLS = "IPython.core.interactiveshell"


def _show(text: str) -> bool:
    """Runs on a thread of ours. Returns whether `sys.stderr` is the kernel's, and has the text. Not
    every kernel forwards descriptor 2 to the cell."""
    stream = sys.stderr
    if not isinstance(stream, sys.modules[_STREAMS].OutStream):
        return False
    stream.write(text)
    return True


def shell() -> object:
    """This process's IPython shell, or None."""
    shells = getattr(sys.modules.get(_SHELLS), "InteractiveShell", None)
    return getattr(shells, "_instance", None)


def _compiler() -> Any:
    """What compiles the shell's cells, or None."""
    return getattr(shell(), "compile", None)


def _numbers(compiler: object) -> dict[object, object]:
    """The number of each cell's latest run by the name of its code, as tracebacks show it."""
    numbers = getattr(compiler, "_filename_map", None)
    return numbers if type(numbers) is dict else {}


def _note(file: object, number: object) -> None:
    if type(file) is str and len(entry := linecache.cache.get(file, ())) > 2:
        _native.note_cell(file, number, "".join(entry[2]))  # type: ignore[misc]


def note_cells() -> None:
    """Has the cells that have run so far named and quoted from now on. It changes nothing in the
    shell, and needs no allocator of ours."""
    for file, number in list(_numbers(_compiler()).items()):
        _note(file, number)


def _follow(compiler: Any) -> None:
    """Notes each later cell as it is compiled. The shell's events come before it has a name."""
    cache = compiler.cache

    @functools.wraps(cache)
    def noting_cache(*args: object, **kwargs: object) -> object:
        file = cache(*args, **kwargs)
        _note(file, _numbers(compiler).get(file))
        return file

    noting_cache.notes_cells = True  # type: ignore[attr-defined]
    compiler.cache = noting_cache


def follow_cells() -> None:
    """`note_cells`, and the same for every cell from now on."""
    note_cells()
    compiler = _compiler()
    if hasattr(compiler, "_filename_map") and not hasattr(compiler.cache, "notes_cells"):
        _follow(compiler)


def register() -> None:
    if _STREAMS in sys.modules:
        _native.set_notebook(_show)
