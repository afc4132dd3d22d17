"""Finds and runs the C++ compiler."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from .. import _native
from .._native import Error

FLAGS = ["-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]


def command() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]):
            return chosen
        raise Error(f"the C++ compiler `{chosen[0]}`, named by CXX, is not found; fix or unset CXX")
    if found := next(filter(None, map(shutil.which, ["g++", "c++", "clang++"])), None):
        return [found]
    raise Error(
        "no C++ compiler is found, and one is needed once for each PyTorch build; "
        "install g++ 10 or later, name another in CXX, or run `vramscope build` where there is one"
    )


def extra_flags() -> list[str]:
    return shlex.split(os.environ.get("VRAMSCOPE_CXXFLAGS", ""))


def digest(inputs: object, portable: bool = False) -> str:
    """A hash of the inputs, flags and platform. With `portable`, glibc's version is left out."""
    platform = (os.uname().machine, portable or os.confstr("CS_GNU_LIBC_VERSION"))
    return hashlib.sha256(repr((inputs, platform, FLAGS, extra_flags())).encode()).hexdigest()[:16]


def _run(line: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        line,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | variables,
    )


def describe() -> str:
    """The compiler's name and release."""
    chosen = command()
    result = _run([*chosen, "--version"])
    if result.returncode:
        raise Error(f"`{shlex.join(chosen)} --version` fails; name g++ 10 or later in CXX")
    return result.stdout.partition("\n")[0] or shlex.join(chosen)


def build(
    start: list[str], source: str, target: Path, libraries: list[str]
) -> tuple[str, Path] | None:
    """Compiles one of vramscope's own sources, in the target's folder. On failure, returns the
    cause and the path of a log beside that folder."""
    folder = target.parent
    for name, text in [*_native.ADAPTER, *_native.REPLAY]:
        (folder / name).write_text(text)
    line = [*start, f"-ffile-prefix-map={folder}=vramscope", f"{folder}/{source}.cpp"]
    line += ["-o", str(target), *libraries]
    # Other users may be able to change the usual temporary folder.
    result = _run(line, TMPDIR=str(folder))
    if result.returncode == 0:
        return None
    log = folder.with_suffix(".log")
    log.touch(0o644)
    log.write_text(f"{shlex.join(line)}\n{result.stdout}{result.stderr}")
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    return errors[0].rpartition("error:")[2].strip() if errors else f"exit {result.returncode}", log
