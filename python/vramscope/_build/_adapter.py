"""Loads the C++ adapter for the installed PyTorch: the wheel's own, or one compiled and cached.

The allocator's virtual table changes between PyTorch releases, so one binary cannot serve all.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import sys
from pathlib import Path

import torch

from .. import _native
from . import _cache, _compiler
from .._native import Error

OLDEST = (2, 8)
NEWEST_TESTED = (2, 16)
_TORCH = Path(torch.__file__).parent


def _version() -> tuple[int, int]:
    numbers = re.match(r"(\d+)\.(\d+)", torch.__version__)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


def _supported() -> str:
    return "PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)


def is_newer_than_tested() -> bool:
    return _version() > NEWEST_TESTED


def check_version() -> None:
    if _version() < OLDEST:
        raise Error(f"PyTorch {torch.__version__} is not supported; install {_supported()}")


# The modules that are imported after this one would fail on an old PyTorch, and less clearly.
check_version()


def require_cuda() -> None:
    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} has no CUDA; install a build that has")


def _cuda_headers() -> list[Path]:
    """The folders of the CUDA headers. It looks in NVIDIA's wheels, Triton's copy (the wheels lack
    crt/), conda, then a toolkit."""
    major = torch.version.cuda.split(".")[0]
    packages = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "triton/backends/nvidia"]
    roots = [str(_TORCH.parent), *sys.path]
    folders = [Path(root, name) for name in packages for root in roots]
    folders += Path(sys.prefix, "targets").glob("*")
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/usr"]
    folders += map(Path, filter(None, toolkits))
    found = []
    for header in ["cuda_runtime_api.h", "cuda.h", "crt/host_defines.h"]:
        folder = next((at for at in folders if os.path.isfile(at / "include" / header)), None)
        if folder is None:
            raise Error(
                f"the CUDA header {header} is not found; run `pip install nvidia-cuda-runtime "
                "nvidia-cuda-crt`, or set CUDA_HOME to a CUDA toolkit"
            )
        found.append(folder / "include")
    return found


def compile_command(cuda: bool) -> list[str]:
    """The compiler's command line, without the source, the output and the libraries."""
    headers = [_TORCH / "include", Path(sys.prefix, "include"), *(_cuda_headers() if cuda else [])]
    major, minor = _version()
    return [
        *_compiler.command(),
        *_compiler.FLAGS,
        f"-DVRAMSCOPE_TORCH={100 * major + minor}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # The compiler's own folder must keep its place in the search.
        *(f"-isystem{folder}" for folder in headers if folder != Path("/usr/include")),
        # PyTorch's checks name their source file, and the adapter may run on another machine.
        *(f"-ffile-prefix-map={folder}/=" for folder in headers),
        *_compiler.extra_flags(),
    ]


def libraries(cuda: bool) -> list[str]:
    return [f"-L{_TORCH / 'lib'}", *(["-lc10_cuda"] if cuda else []), "-lc10"]


def _build(kind: str, target: Path) -> None:
    command = compile_command(kind != "host")
    _native.say(f"compiling the {kind} adapter for PyTorch {torch.__version__} (once)")
    failure = _compiler.build(command, kind, target, libraries(kind != "host"))
    if failure is None:
        return
    cause, log = failure
    newer = is_newer_than_tested()
    cure = f"install {_supported()}" if newer else "name a C++20 compiler (g++ 10 or later) in CXX"
    raise Error(
        f"the adapter does not compile for PyTorch {torch.__version__} ({cause}); {cure}. "
        f"The compiler's output is in {log}"
    )


@functools.cache
def _pytorch_build() -> object:
    """Identifies this build of PyTorch. It includes checksums, since builds that share a version
    and a commit can still differ in their options."""
    cores = [_TORCH / "lib" / name for name in ("libc10.so", "libc10_cuda.so")]
    sums = [hashlib.sha256(core.read_bytes()).hexdigest() for core in cores if core.exists()]
    return torch.version.git_version, torch.version.cuda, sums


def _key(kind: str, portable: bool = False) -> str:
    sources = _native.ADAPTER + (_native.REPLAY if kind == "replay" else [])
    digest = _compiler.digest((_pytorch_build(), sources), portable)
    return f"{kind}-{_native.VERSION}-torch{torch.__version__}-{digest}"


def _bundled(kind: str) -> Path | None:
    """The wheel's adapter for this very PyTorch, if this system's C and C++ libraries suit it."""
    with contextlib.suppress(Error):
        if path := _cache.find_in(_cache.BUNDLED, _key(kind, portable=True)):
            _load(path)
            return path
    return None


def bundle(kind: str) -> Path:
    """Builds the adapter into the package, for a release."""
    _cache.BUNDLED.mkdir(exist_ok=True)
    return _cache.store(_cache.BUNDLED, _key(kind, portable=True), functools.partial(_build, kind))


def find(kind: str) -> Path | None:
    """The adapter of this kind, `cuda`, `host` or `replay`, if it has been built."""
    return _bundled(kind) or _cache.find(_key(kind))


def fetch(kind: str) -> Path:
    return _bundled(kind) or _cache.fetch(_key(kind), functools.partial(_build, kind))


def prepare(kind: str) -> Path:
    """Builds the adapter for every user, if it can, and checks that it loads. It needs no GPU."""
    path = _bundled(kind) or _cache.share(_key(kind), functools.partial(_build, kind))
    _load(path)
    return path


def _load(path: Path) -> ctypes.PyDLL:
    try:
        # The adapter finds the Rust functions by name, so it depends on no path.
        ctypes.CDLL(_native.__file__, ctypes.RTLD_GLOBAL)
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise Error(
            f"the adapter does not load ({error}); delete {path}, and name in CXX a compiler "
            "whose C++ library this Python can load"
        ) from error


def install(kind: str) -> ctypes.PyDLL:
    """Makes the adapter of this kind PyTorch's allocator."""
    adapter = _load(fetch(kind))
    adapter.vramscope_install.restype = ctypes.c_char_p
    if failure := adapter.vramscope_install():
        raise Error(f"PyTorch {torch.__version__} refuses: {failure.decode(errors='replace')}")
    return adapter
