"""Figures for a job's own logger."""

import re

from . import _install, _native


def metrics(device: object = None, *, unknown: float | None = None) -> dict[str, float]:
    """The allocator's figures now, as a flat dict of numbers. It is empty while vramscope is off.

    They cover all the devices of this process, or one `device`: an index, a name such as
    `"cuda:1"`, or a `torch.device`. A figure that is not known, such as `steps_until_full` while
    nothing leaks, is left out, unless `unknown` gives a number to put in its place.
    """
    index = None if device is None else _index(device)
    if unknown is not None and not isinstance(unknown, int | float):
        raise TypeError(f"unknown must be a number or None, not {type(unknown).__name__}")
    if not (_install.is_configured() or _install.is_running()):
        return {}
    return _native.metrics(index, unknown)


def _index(device: object) -> int | None:
    """A name with no number stands for all the devices that vramscope serves."""
    name = re.fullmatch(r"(?:(?:cuda|cpu):)?([0-9]{1,9})|cuda|cpu|host", str(device))
    if name is None:
        raise ValueError(
            f"device must be an index, a name such as 'cuda:1' or a torch.device, not {device!r}"
        )
    return None if name[1] is None else int(name[1])
