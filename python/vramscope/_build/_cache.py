"""Where compiled libraries are kept: in the wheel, beside the package for every user, or in a
per-user cache.

It is safe when many ranks start at once, and finding a library writes nothing. A library carries
its checksum in its name, since loading a damaged one can crash.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import _trust
from .._native import Error

_PACKAGE = Path(__file__).parents[1]
BUNDLED = _PACKAGE / "adapters"
# It is outside the package, which would otherwise stay importable after it is uninstalled.
_SHARED = _PACKAGE.with_name("vramscope-adapters")
# No build takes this many seconds, so an older unfinished one is that of a killed process.
_ABANDONED = 3600

Build = Callable[[Path], None]


def _chosen() -> Path | None:
    chosen = os.environ.get("VRAMSCOPE_CACHE_DIR")
    return Path(chosen).absolute() if chosen else None


def _caches() -> Iterator[Path]:
    if chosen := _chosen():
        yield chosen
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    yield Path(home, "vramscope").absolute()
    # Containers often have no home that can be written, and some have no such folder at all.
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"vramscope-{os.geteuid()}")
    yield Path("/var/tmp", f"vramscope-{os.geteuid()}")


def _weak_point(folder: Path) -> Path | None:
    """The path by which other users could change the folder, if any. Whoever can add to
    site-packages can already replace the package, so what is there need only be as safe as that."""
    if folder not in (BUNDLED, _SHARED):
        return _trust.weak_point(folder)
    if folder.is_symlink() and not _PACKAGE.is_symlink():
        return _trust.weak_point(folder)
    return None if _trust.is_as_safe_as(folder.stat(), _PACKAGE) else folder


def _may_load(path: Path) -> bool:
    status = path.lstat()
    if path.parent == BUNDLED:
        # Some installers link each file of a package to a store of their own.
        status = path.stat()
    if path.parent in (BUNDLED, _SHARED):
        return stat.S_ISREG(status.st_mode) and _trust.is_as_safe_as(status, Path(__file__))
    return stat.S_ISREG(status.st_mode) and _trust.is_private(status)


def _make(folder: Path, mode: int) -> None:
    """Creates the folder and its missing parents with this mode, whatever the umask."""
    for missing in reversed([at for at in (folder, *folder.parents) if not os.path.lexists(at)]):
        with contextlib.suppress(FileExistsError):
            missing.mkdir(mode)
            missing.chmod(mode)


def _folder() -> Path:
    problems = []
    for folder in _caches():
        try:
            _make(folder, 0o700)
            if weak := _weak_point(folder):
                problems.append(f"{weak} can be changed by other users")
            elif os.access(folder, os.W_OK):
                return folder
            else:
                problems.append(f"{folder} cannot be written")
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
    raise Error(
        f"the adapter has nowhere to be cached ({'; '.join(problems)}); "
        "set VRAMSCOPE_CACHE_DIR to a folder that only you can write, "
        "or run `vramscope build` when the image is built"
    )


def _name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def find_in(folder: Path, key: str) -> Path | None:
    """A whole library for `key`, that nobody else could have written."""
    with contextlib.suppress(OSError):
        for path in [] if _weak_point(folder) else folder.glob(f"{key}-*.so"):
            with contextlib.suppress(OSError):
                if _may_load(path) and path.name == _name(key, path):
                    return path
    return None


def find(key: str) -> Path | None:
    found = (find_in(folder, key) for folder in itertools.chain([_SHARED], _caches()))
    return next(filter(None, found), None)


def fetch(key: str, build: Build) -> Path:
    """The library for `key`. If there is none, one process has `build` write it; the rest wait."""
    return find(key) or _fetch_in(_folder(), key, build)


def share(key: str, build: Build) -> Path:
    """As `fetch`, but where every user finds it. Failing that, in this user's cache."""
    folder = _chosen() or _SHARED
    with contextlib.suppress(OSError):
        _make(folder, 0o755)
    if folder == _SHARED and os.access(folder, os.W_OK) and not _weak_point(folder):
        return _fetch_in(folder, key, build)
    return fetch(key, build)


def _fetch_in(folder: Path, key: str, build: Build) -> Path:
    try:
        if found := find_in(folder, key):
            return found
        with _locked(folder / f"{key}.lock"):
            return find_in(folder, key) or store(folder, key, build)
    except OSError as error:
        raise Error(
            f"the adapter cannot be built in {folder} ({error}); "
            "set VRAMSCOPE_CACHE_DIR to a folder that you can write"
        ) from error


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Holds a file lock if it can. Without one every rank builds, which is slower but as safe."""
    with contextlib.ExitStack() as closing:
        with contextlib.suppress(OSError):
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            closing.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def store(folder: Path, key: str, build: Build) -> Path:
    """Builds in a private folder, so that nobody sees or changes a library that is half made."""
    for abandoned in folder.glob(f"{key}-*.partial"):
        with contextlib.suppress(OSError):
            if abandoned.lstat().st_mtime < time.time() - _ABANDONED:
                shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(".partial", f"{key}-", folder) as workshop:
        library = Path(workshop, f"{key}.so")
        build(library)
        library.chmod(0o755)
        target = folder / _name(key, library)
        if target.is_dir():
            target.rename(Path(workshop, "in the way"))
        return library.replace(target)
