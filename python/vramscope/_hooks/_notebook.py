"""Shows our messages in a notebook's cell. Not every kernel forwards descriptor 2 there."""

import sys

from .. import _native

_STREAMS = "ipykernel.iostream"


def _show(text: str) -> bool:
    """Runs on a thread of ours. Returns whether `sys.stderr` is the kernel's, and has the text."""
    stream = sys.stderr
    if not isinstance(stream, sys.modules[_STREAMS].OutStream):
        return False
    stream.write(text)
    return True


def register() -> None:
    if _STREAMS in sys.modules:
        _native.set_notebook(_show)
