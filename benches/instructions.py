"""Counts instructions under Valgrind, for vramscope with tracking on and for PyTorch's allocator.

    python tests/standin/run.py python benches/instructions.py

Counts are steady where times are not. They leave out the stand-in's own instructions, cache misses
and waits for locks.
"""

import argparse
import ctypes
import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from against_native import BACKENDS, training_step

HERE = Path(__file__).resolve().parent
TURNS, STEPS, FRAMES = 20_000, 3, 50
# The name, then the live blocks, the largest block and the threads.
CALLS = [
    ("1,000 blocks of up to 4 MiB", 1000, 4 << 20, 0),
    *((f"{live:,} blocks of up to 4 KiB", live, 4096, 0) for live in (1000, 100_000, 2_000_000)),
    *((f"1,000 blocks, {count} threads", 1000, 4 << 20, count) for count in (1, 2, 4, 8)),
]


def beneath(frames: int, work: Callable[[], object]) -> object:
    return beneath(frames - 1, work) if frames else work()


def count(library: str) -> None:
    import torch

    counting, step = ctypes.CDLL(library), training_step()
    counting.churn.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 4]

    def steps() -> None:
        for at in range(4 * STEPS):
            if at == 3 * STEPS:
                counting.start_counting()
            step()
        counting.stop_counting(f"{STEPS} a step, beneath {FRAMES} frames".encode())

    gc.disable()
    beneath(FRAMES, steps)
    for name, live, largest, threads in CALLS:
        torch.cuda.empty_cache()
        counting.churn(f"{2 * TURNS} a call, {name}".encode(), live, largest, TURNS, threads)
    os._exit(0)


def outside_the_stand_in(profile: str) -> int:
    """Sums a profile's own costs. The line after a call has the callee's, which come again."""
    total, counts, previous = 0, True, ""
    for line in profile.splitlines():
        if line.startswith("ob="):
            counts = "standin" not in line
        elif counts and line[:1].isdigit() and not previous.startswith("calls="):
            total += int(line.split()[1])
        previous = line
    return total


def counts_of(settings: str, library: str, folder: Path) -> dict[str, float]:
    folder.mkdir(parents=True)
    valgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
    valgrind += ["--compress-strings=no", "--compress-pos=no"]
    command = [sys.executable, HERE / "instructions.py", "--count", library]
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings, "PYTHONHASHSEED": "0"}
    done = subprocess.run([*valgrind, *command], env=variables, cwd=folder, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    counts = {}
    for dump in sorted(folder.glob("callgrind.out.*.*"), key=lambda path: int(path.suffix[1:])):
        text = dump.read_text(errors="replace")
        units, name = re.findall(r"Client Request: (\d+) (.*)", text)[0]
        counts[name] = outside_the_stand_in(text) / int(units)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder for Valgrind's profiles")
    parser.add_argument("--count", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.count:
        return count(args.count)
    if not shutil.which("valgrind"):
        sys.exit("This benchmark needs valgrind.")

    with tempfile.TemporaryDirectory() as scratch:
        library, profiles = f"{scratch}/counting.so", args.keep or Path(scratch)
        build = [
            sys.executable,
            HERE.parent / "tests/python/probe.py",
            library,
            HERE / "counting.cpp",
        ]
        subprocess.run(build, check=True)
        runs = {name: counts_of(text, library, profiles / name) for name, text in BACKENDS.items()}
    print(f"{'instructions':42}" + "".join(f"{name:>20}" for name in runs))
    for row, native in runs["native"].items():
        cells = (f"{run[row]:,.0f} ({run[row] / native:.3f})" for run in runs.values())
        print(f"{row:42}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()
