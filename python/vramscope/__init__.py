"""A CUDA caching allocator for PyTorch that says why a job runs out of GPU memory.

Most jobs need none of this module: `PYTORCH_CUDA_ALLOC_CONF=backend:vramscope` is enough.
`step`, `epoch`, `phase` and `on_pressure` do nothing while vramscope is off, so they can stay in a
script.

PYTEST_DONT_REWRITE
"""

from . import _native
from ._c_api import include_dir, library_path, pluggable_allocator
from ._guard import Guard, LeakError, no_leaks
from ._inspect import Cure, Holding, InspectedDevice, Inspection, LineShare, Memory, inspect
from ._install import install
from ._marks import epoch, phase, step
from ._metrics import metrics
from ._native import Error
from ._pressure import Pressure, on_pressure
from ._report import (
    Census,
    Device,
    Finding,
    Fit,
    Frame,
    Growth,
    Holder,
    ModuleShare,
    Process,
    Remedy,
    Report,
    Rescue,
    Step,
    TensorEntry,
    report,
)

__all__ = [
    "Census",
    "Cure",
    "Device",
    "Error",
    "Finding",
    "Fit",
    "Frame",
    "Growth",
    "Guard",
    "Holder",
    "Holding",
    "InspectedDevice",
    "Inspection",
    "LeakError",
    "LineShare",
    "Memory",
    "ModuleShare",
    "Pressure",
    "Process",
    "Remedy",
    "Report",
    "Rescue",
    "Step",
    "TensorEntry",
    "epoch",
    "include_dir",
    "inspect",
    "install",
    "library_path",
    "metrics",
    "no_leaks",
    "on_pressure",
    "phase",
    "pluggable_allocator",
    "report",
    "step",
]
__version__ = _native.VERSION
