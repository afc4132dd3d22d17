"""The time of `vramscope.metrics()`, called once in every step of a job that leaks, beside that of
`torch.cuda.memory_stats()` at the same point. The step has then emptied the CPU's caches, so it
also times calls in a row. The mean includes the calls that work roles out anew.

python benches/metrics_cost.py [STEPS]
python tests/standin/run.py python benches/metrics_cost.py [STEPS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import vramscope

BLOCKS = 100_000
# How many sites keep their blocks, how many allocate in each step, and whether the call comes while
# the step's blocks are live.
JOBS = {
    "end of step": (500, 3000, False),
    "middle of step": (500, 3000, True),
    "many lasting sites": (3000, 3000, False),
}
TRANSFORMER = "transformer"


def with_sites(count: int, make: Callable[[], object]) -> Callable[[], list[object]]:
    """A function that calls `make` from `count` lines."""
    return eval("lambda: [\n" + "make(),\n" * count + "]", {"make": make})


class Clock:
    """Times both calls, each time that it is called."""

    def __init__(self) -> None:
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self.figures: dict[str, float] = {}

    def __call__(self) -> None:
        start = time.perf_counter_ns()
        self.figures = vramscope.metrics()
        middle = time.perf_counter_ns()
        torch.cuda.memory_stats()
        self.theirs.append((time.perf_counter_ns() - middle) / 1000)
        self.ours.append((middle - start) / 1000)


def transformer(steps: int, device: str, clock: Clock) -> None:
    """Trains 12 layers on sequences of varying length, and asks between the two passes."""
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12).to(device)
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    for step in range(steps // 4):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(torch.ones(4, 16 + step % 8, 64, device=device)).sum()
        clock()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kept.append(torch.empty(128, device=device))


def many_sites(name: str, steps: int, device: str, clock: Clock) -> None:
    lasting, passing, in_the_middle = JOBS[name]

    def block() -> torch.Tensor:
        return torch.empty(128, device=device)

    def activation() -> torch.Tensor:
        """Its size differs from step to step."""
        return torch.empty(128 * (1 + len(clock.ours) % 3), device=device)

    # From here on only marked steps count, so the loops that fill `kept` are not taken for steps.
    block()
    vramscope.step()
    kept = with_sites(lasting, lambda: [block() for _ in range(-(-BLOCKS // lasting))])()
    forward = with_sites(passing, activation)
    for _ in range(steps):
        blocks = forward()
        kept.append(block())
        if not in_the_middle:
            blocks.clear()
        clock()
        blocks.clear()
        vramscope.step()


def measure(name: str, steps: int) -> None:
    clock, device = Clock(), "cuda" if torch.cuda.is_available() else "cpu"
    if name == TRANSFORMER:
        transformer(steps, device, clock)
    else:
        many_sites(name, steps, device, clock)
    figures, ours, theirs = clock.figures, clock.ours, clock.theirs
    roles = sum(value for key, value in figures.items() if "/role_bytes/" in key)
    if not roles == figures["vramscope/live_bytes"] > 0:
        sys.exit(f"the roles do not add up to the job's blocks: {figures}")
    if figures["vramscope/leak_bytes_per_step"] != 512:
        sys.exit(f"the leak was not found: {figures}")
    median = statistics.median(ours)
    ratio = f", {median / statistics.median(theirs):.2f} of memory_stats()" * (device == "cuda")
    in_a_row = timeit.timeit(vramscope.metrics, number=10_000) * 100
    print(
        f"{name}: median {median:.1f} us{ratio}; "
        f"mean {statistics.mean(ours):.1f} us, longest {max(ours):.0f} us; "
        f"{in_a_row:.1f} us in a row",
        flush=True,
    )
    os._exit(0)


def main() -> None:
    steps = sys.argv[1] if sys.argv[1:] else "1000"
    if sys.argv[2:]:
        return measure(sys.argv[2], int(steps))
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:vramscope"}
    for name in (TRANSFORMER, *JOBS):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, Path(__file__).resolve(), steps, name]
            done = subprocess.run(command, env=variables, cwd=folder, stderr=subprocess.PIPE)
        if done.returncode:
            sys.exit(done.stderr.decode())


if __name__ == "__main__":
    main()
