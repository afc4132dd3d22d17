"""Runs at every Python start, and waits for `import torch`.

The settings are read at that moment, so a script can set them first. Until then this imports
nothing that Python has not already loaded.

PYTEST_DONT_REWRITE: without these words, pytest warns that it is loaded before the plug-in.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
AT_START = [os.environ.get(name) for name in VARIABLES]


class TorchFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or name in sys.modules:
            return None
        values = [*AT_START, *map(os.environ.get, (*VARIABLES, "VRAMSCOPE_CONF"))]
        if not any(value and "vramscope" in value.lower() for value in values):
            return None
        from vramscope._hooks._importing import find_torch

        return find_torch(cls, AT_START)


sys.meta_path.insert(0, TorchFinder)
