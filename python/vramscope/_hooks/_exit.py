"""Has the report written when the process ends."""

import atexit
import multiprocessing.util
import platform

import torch

from .. import _native, _privacy
from . import _notebook, _search


def _describe() -> None:
    _native.describe(_privacy.program(), platform.python_version(), str(torch.__version__))


def _finish() -> None:
    _describe()
    _notebook.note_cells()
    _native.finish(_search.find_after_errors())


def _finish_with_process(_: object = None) -> None:
    """A forked child of multiprocessing skips `atexit`, but runs these finalizers."""
    multiprocessing.util.Finalize(None, _finish, exitpriority=-100)


def register() -> None:
    _describe()
    atexit.register(_finish)
    multiprocessing.util.register_after_fork(_finish, _finish_with_process)
    if multiprocessing.parent_process() is not None:
        _finish_with_process()
