"""The adapter's cache: damage is mended, and nothing that another user could write is loaded."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import vramscope
from vramscope._build import _cache

LIBRARY = b"a whole library" * 1000
STRANGER = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


class Cache:
    def __init__(self, folder):
        self.folder, self.builds = folder, 0

    def fetch(self):
        return _cache.fetch("key", self._build)

    def _build(self, target):
        self.builds += 1
        target.write_bytes(LIBRARY)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VRAMSCOPE_CACHE_DIR", str(tmp_path / "parent/cache"))
    return Cache(tmp_path / "parent/cache")


def instead(make):
    return lambda path: (path.unlink(), make(path))


def link_to_a_copy(path):
    copy = path.parents[2] / "copy"
    copy.write_bytes(LIBRARY)
    path.symlink_to(copy)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, 4096),
    "empty": lambda path: os.truncate(path, 0),
    "zeros at the end": lambda path: path.write_bytes(LIBRARY[:4096].ljust(len(LIBRARY), b"\0")),
    "one bit": lambda path: path.write_bytes(b"A" + LIBRARY[1:]),
    "a folder": instead(Path.mkdir),
    "a pipe": instead(os.mkfifo),
    "a link": instead(link_to_a_copy),
    "anybody's to write": lambda path: path.chmod(0o757),
    "the group's to write": lambda path: path.chmod(0o775),
    "a stranger's": lambda path: os.chown(path, STRANGER, STRANGER),
}


@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=[as_root] if "stranger" in how else []) for how in DAMAGE]
)
def test_a_doubtful_library_is_built_again(cache, how):
    DAMAGE[how](cache.fetch())
    assert _cache.find("key") is None
    mended = cache.fetch()
    assert (mended.read_bytes(), mended.lstat().st_mode) == (LIBRARY, stat.S_IFREG | 0o755)
    assert (cache.fetch(), cache.builds) == (mended, 2)


def test_a_build_that_is_killed_leaves_no_library(cache):
    source = """
import os
from vramscope._build import _cache
_cache.fetch("key", lambda target: (target.write_bytes(b"half"), os.kill(os.getpid(), 9)))
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == -9
    [unfinished] = cache.folder.glob("*.partial")
    os.utime(unfinished, (0, 0))
    assert cache.fetch().read_bytes() == LIBRARY
    assert not unfinished.exists()


def test_the_cache_is_private_whatever_the_umask(cache):
    usual = os.umask(0)
    try:
        cache.fetch()
    finally:
        os.umask(usual)
    assert {path.stat().st_mode & 0o777 for path in (cache.folder, cache.folder.parent)} == {0o700}
    assert {path.stat().st_mode & 0o022 for path in cache.folder.iterdir()} == {0}


def behind_a_link(folder):
    """The cache moves, and a link takes its place."""
    (folder.parents[1] / "open").mkdir()
    folder.symlink_to(folder.rename(folder.parents[1] / "open/cache"))
    return folder.parents[1] / "open"


def opened(path, mode=0o777):
    path.chmod(mode)
    return path


def given_away(path):
    os.lchown(path, STRANGER, STRANGER)
    return path


EXPOSURE = {
    "folder": opened,
    "sticky folder": lambda folder: opened(folder, 0o1777),
    "parent": lambda folder: opened(folder.parent),
    "link into an open folder": lambda folder: opened(behind_a_link(folder)),
    "stranger's folder": given_away,
    "stranger's parent": lambda folder: given_away(folder.parent),
    "stranger's link": lambda folder: behind_a_link(folder) and given_away(folder),
}


@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=[as_root] if "stranger" in how else []) for how in EXPOSURE]
)
def test_a_folder_that_others_can_change_is_not_used(cache, how):
    cache.fetch()
    weak = EXPOSURE[how](cache.folder)
    with pytest.raises(vramscope.Error, match=f"{weak} can be changed by other users"):
        cache.fetch()


@pytest.mark.parametrize("change", [behind_a_link, lambda folder: opened(folder.parent, 0o1777)])
def test_ones_own_link_and_a_sticky_parent_are_safe(cache, change):
    cache.fetch()
    change(cache.folder)
    assert (cache.fetch().read_bytes(), cache.builds) == (LIBRARY, 1)


def test_an_open_home_is_passed_over(cache, tmp_path, monkeypatch):
    monkeypatch.delenv("VRAMSCOPE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache.fetch().parent == tmp_path / "home/vramscope"
    opened(tmp_path / "home")
    assert cache.fetch().parent == tmp_path / f"vramscope-{os.geteuid()}"


def test_the_folder_beside_the_package_is_no_more_open_than_that(cache, tmp_path, monkeypatch):
    monkeypatch.delenv("VRAMSCOPE_CACHE_DIR")
    monkeypatch.setattr(_cache, "_SHARED", tmp_path / "shared")
    library = _cache.share("key", cache._build)
    for path in (library, library.parent):
        assert _cache.find("key") == library
        opened(path)
        assert _cache.find("key") is None
        path.chmod(0o755)


BUNDLED = """
import os, shutil, sys, torch
from vramscope import _install
from vramscope._build import _adapter, _cache
def rebundle(contents):
    shutil.rmtree(_cache.BUNDLED, ignore_errors=True)
    _cache.BUNDLED.mkdir()
    return _cache.store(_cache.BUNDLED, key, lambda target: target.write_bytes(contents))
key, compiled = _adapter._key("host", portable=True), _adapter.fetch("host")
# No loader takes this one, as none takes a library that is made for a newer glibc.
rebundle(compiled.read_bytes().replace(b"GLIBC_2.14", b"GLIBC_9.14"))
assert _adapter.fetch("host") == compiled
bundled = rebundle(compiled.read_bytes())
assert _adapter.fetch("host") == bundled

other = bundled.parents[2] / "other/lib"
other.mkdir(parents=True)
for core in (_adapter._TORCH / "lib").glob("libc10*.so"):
    (other / core.name).write_bytes(core.read_bytes()[:-1] + b"!")
real, _adapter._TORCH = _adapter._TORCH, other.parent
_adapter._pytorch_build.cache_clear()
assert _adapter.find("host") is None
_adapter._TORCH = real
_adapter._pytorch_build.cache_clear()

os.environ.update(PATH="/nowhere", CXX="", VRAMSCOPE_CACHE_DIR="/dev/null/x")
_install.install()
torch.ones(8)
assert os.fsencode(real) not in compiled.read_bytes()
"""


def test_a_bundled_adapter_serves_its_own_pytorch_if_it_loads(run, tmp_path):
    shutil.copytree(Path(vramscope.__file__).parent, tmp_path / "vramscope")
    job = run(BUNDLED, settings=None, env={"PYTHONPATH": str(tmp_path)})
    assert job.report["devices"][0]["name"] == "host"
