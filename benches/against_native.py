"""Times vramscope, tracking on, against PyTorch's own allocator, and prints the ratios.

    python benches/against_native.py                           # on a GPU
    python tests/standin/run.py python benches/against_native.py

The allocators take turns in separate processes, and the fastest time of each is compared.
"""

import argparse
import ctypes
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

BACKENDS = {
    "native": "backend:native",
    "segments": "backend:vramscope",
    "pages": "backend:vramscope,expandable_segments:True",
}
BLOCKS, OPERATIONS, DEPTH = 1000, 200_000, 40


def fastest(measure: Callable[[], float], repeats: int, depth: int) -> float:
    """Measures from beneath `depth` Python frames, since tracking reads them all."""
    if depth:
        return fastest(measure, repeats, depth - 1)
    return min(measure() for _ in range(repeats))


def call_timer(probe: str) -> Callable[[], float]:
    """Nanoseconds for an allocation or a free, among 1,000 live blocks of 512 B to 4 MiB."""
    pick = random.Random(0)
    usual = [int(2 ** pick.uniform(9, 22)) for _ in range(64)]
    numbers = ctypes.c_int64 * OPERATIONS
    slots = numbers(*(pick.randrange(BLOCKS) for _ in range(OPERATIONS)))
    sizes = numbers(*pick.choices(usual, k=OPERATIONS))
    churn = ctypes.CDLL(probe).churn
    churn.restype = ctypes.c_int64
    counts = ctypes.c_size_t(OPERATIONS), ctypes.c_size_t(BLOCKS)
    return lambda: churn(slots, sizes, *counts) / (2 * OPERATIONS)


def training_step() -> Callable[[], float]:
    """A step of a transformer so small that the host sets the pace. It returns its milliseconds."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter()
        model(torch.randn(4, 32, 128, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.probe:
        step = fastest(training_step(), 150, DEPTH)
        calls = [fastest(call_timer(args.probe), 5, depth) for depth in (0, DEPTH)]
        return print(json.dumps([*calls, step]))

    with tempfile.TemporaryDirectory() as scratch:
        probe = f"{scratch}/probe.so"
        build = [sys.executable, Path(__file__).parent.parent / "tests/python/probe.py", probe]
        subprocess.run(build, check=True)
        runs: dict[str, list[list[float]]] = {name: [] for name in BACKENDS}
        for backend in [*runs] * args.rounds:
            done = subprocess.run(
                [sys.executable, Path(__file__).resolve(), "--probe", probe],
                env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": BACKENDS[backend]},
                cwd=scratch,
                capture_output=True,
                text=True,
            )
            if done.returncode:
                sys.exit(done.stderr)
            runs[backend].append(json.loads(done.stdout))
    names = ["ns a call, 5 frames", f"ns a call, {DEPTH + 5} frames", "ms a step"]
    for at, name in enumerate(names):
        best = {backend: min(run[at] for run in runs[backend]) for backend in runs}
        cells = (f"{key} {time:.2f} ({time / best['native']:.2f})" for key, time in best.items())
        print(f"{name:22}", *(f"{cell:24}" for cell in cells))


if __name__ == "__main__":
    main()
