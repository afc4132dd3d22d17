"""Keeps the job's data, environment and arguments out of reports, which get shared.

Names in the code are shown. A dictionary's key can be either a name or data, so it is shown only
if it reads like a name, and was not given to the process from outside.
"""

import contextlib
import os
import re
import sys

# Words, each with a short number at most: `loss`, `val/top5`, `layer1.0.conv2`, `hiddenStates`.
_WORD = r"(?:[A-Z]?[a-z]+(?:[A-Z][a-z]{2,})*|[A-Z]+)?(?:[0-9]{1,3}[a-z]?)?"
_NAME = re.compile(rf"{_WORD}(?:[_./-]{_WORD})*")
_LONGEST_NAME = 48
# The shortest text that counts as given from outside: as a part of a value, and as a whole one.
# Shorter text is part of some path or option by chance.
_TELLING = 8
_TELLING_ALONE = 4


def _from_outside() -> set[str]:
    """The arguments and the environment's values, including those that the process started with,
    since jobs remove secrets that they have read."""
    given = {*sys.orig_argv[1:], *os.environ.values()}
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as variables:
        given.update(os.fsdecode(it).partition("=")[2] for it in variables.read().split(b"\0"))
    return given | {text.partition("=")[2] for text in given}


def _was_given(text: str) -> bool:
    def overlaps(given: str) -> bool:
        shorter, longer = sorted((text, given), key=len)
        return shorter in longer and len(shorter) >= (_TELLING_ALONE if text == given else _TELLING)

    return any(map(overlaps, _from_outside()))


def _is_name(text: str) -> bool:
    return len(text) <= _LONGEST_NAME and _NAME.fullmatch(text) is not None


def may_show_key(key: str) -> bool:
    return _is_name(key) and not _was_given(key)


def may_show_attribute(name: str) -> bool:
    """Nearly all attributes are written in the code, so an identifier is hidden only if it does
    not read like a name and was also given from outside."""
    return name.isidentifier() and (_is_name(name) or not _was_given(name))


def program() -> str:
    """The script's name. A job that has shifted `sys.argv` has an argument in its place."""
    first = sys.argv[0] if sys.argv else ""
    if first in ("", "-", "-c", "-m") or (first.endswith(".py") and os.path.isfile(first)):
        return os.path.basename(first)
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.basename(main) if isinstance(main, str) else "python"
