"""Tells the native frame reader where this interpreter keeps installed code."""

import os
import sysconfig
from types import CodeType

from . import _native

LIBRARY_FOLDERS = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
OWN_FOLDER = os.path.dirname(__file__)


def start_reading(module_call: CodeType, torch_folder: str) -> None:
    """From now on, allocations have Python stacks. `module_call` is `Module.__call__`'s code."""
    wanted = os.environ.get("VRAMSCOPE_FRAMES", "").strip().lower()
    _native.start_reading_frames(module_call, torch_folder, OWN_FOLDER, LIBRARY_FOLDERS, wanted)
