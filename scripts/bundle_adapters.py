"""Adds prebuilt adapters to a wheel. `scripts/release` runs it.

    bundle_adapters.py WHEEL STORE TORCH...

The wheel's own code compiles and names them, as it would in a job, but against a kit in place of
PyTorch.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytorch_kit

BUNDLE = """
import torch
from vramscope._build import _adapter
for kind in ["host", "cuda"] if torch.version.cuda else ["host"]:
    _adapter.bundle(kind)
"""


def newest_glibc(library: Path) -> int:
    """The minor version of the newest symbol that it needs."""
    return max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library.read_bytes())))


def main(wheel: Path, store: Path, versions: list[str]) -> None:
    pack = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory(dir=wheel.parent) as folder:
        subprocess.run([*pack, "unpack", "-d", folder, wheel], check=True, capture_output=True)
        [root] = Path(folder).iterdir()
        for version in versions:
            kit = pytorch_kit.fetch(version, store)
            variables = {"PYTHONPATH": f"{root}:{kit}", "CUDA_HOME": str(kit)}
            variables |= {"VRAMSCOPE_CXXFLAGS": ""}
            command = [sys.executable, "-B", "-c", BUNDLE]
            if subprocess.run(command, env=os.environ | variables, cwd=folder).returncode:
                sys.exit(f"the adapters for PyTorch {version} cannot be built")

        libraries = list(root.rglob("*.so"))
        for library in libraries:
            for path in (wheel.parent.parent, Path.cwd()):
                if os.fsencode(path) + b"/" in library.read_bytes():
                    sys.exit(f"{library.name} holds this machine's path {path}")
        # maturin has seen only the first library.
        tagged = re.search(r"manylinux_2_(\d+)", wheel.name)
        if tagged is None:
            sys.exit(f"{wheel.name} fits no manylinux tag")
        glibc = max(int(tagged[1]), *map(newest_glibc, libraries))
        [about] = root.glob("*.dist-info/WHEEL")
        about.write_text(re.sub(r"manylinux_2_\d+", f"manylinux_2_{glibc}", about.read_text()))
        wheel.unlink()
        subprocess.run([*pack, "pack", "-d", wheel.parent, root], check=True, capture_output=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
