"""The time of `vramscope.metrics()`, called once in every step of a job that leaks, beside that of
`torch.cuda.memory_stats()` at the same point. The mean includes the calls that work roles out anew.

python benches/metrics_cost.py [STEPS]
python tests/standin/run.py python benches/metrics_cost.py [STEPS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

BLOCKS = 100_000
# How many sites keep their blocks, how many allocate in each step, and whether the call comes while
# the step's blocks are live.
JOBS = {
    "end of step": (500, 3000, False),
    "middle of step": (500, 3000, True),
    "many lasting sites": (3000, 3000, False),
}


def with_sites(count: int, make: Callable[[], object]) -> Callable[[], list[object]]:
    """A function that calls `make` from `count` lines."""
    return eval("lambda: [\n" + "make(),\n" * count + "]", {"make": make})


def measure(name: str, steps: int) -> None:
    import torch

    import vramscope

    lasting, passing, in_the_middle = JOBS[name]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def block() -> torch.Tensor:
        return torch.empty(128, device=device)

    def activation() -> torch.Tensor:
        """Its size differs from step to step."""
        return torch.empty(128 * (1 + len(ours) % 3), device=device)

    # From here on only marked steps count, so the loops that fill `kept` are not taken for steps.
    block()
    vramscope.step()
    kept = with_sites(lasting, lambda: [block() for _ in range(-(-BLOCKS // lasting))])()
    forward, ours, theirs = with_sites(passing, activation), [], []
    for _ in range(steps):
        blocks = forward()
        kept.append(block())
        if not in_the_middle:
            blocks.clear()
        start = time.perf_counter_ns()
        figures = vramscope.metrics()
        middle = time.perf_counter_ns()
        torch.cuda.memory_stats()
        theirs.append((time.perf_counter_ns() - middle) / 1000)
        ours.append((middle - start) / 1000)
        blocks.clear()
        vramscope.step()
    roles = sum(value for key, value in figures.items() if "/role_bytes/" in key)
    if not roles == figures["vramscope/live_bytes"] >= 512 * BLOCKS:
        sys.exit(f"the roles do not add up to the job's blocks: {figures}")
    if figures["vramscope/leak_bytes_per_step"] != 512:
        sys.exit(f"the leak was not found: {figures}")
    median = statistics.median(ours)
    ratio = f", {median / statistics.median(theirs):.2f} of memory_stats()" * (device == "cuda")
    print(
        f"{name} ({lasting:,} + {passing:,} sites): median {median:.1f} us{ratio}; "
        f"mean {statistics.mean(ours):.1f} us, longest {max(ours):.0f} us",
        flush=True,
    )
    os._exit(0)


def main() -> None:
    steps = sys.argv[1] if sys.argv[1:] else "2000"
    if sys.argv[2:]:
        return measure(sys.argv[2], int(steps))
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:vramscope"}
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).resolve(), steps, name]
            done = subprocess.run(command, env=variables, cwd=folder, stderr=subprocess.PIPE)
        if done.returncode:
            sys.exit(done.stderr.decode())


if __name__ == "__main__":
    main()
