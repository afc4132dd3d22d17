"""The time of `empty_cache` with two streams, and of a caught out-of-memory error, as the number of
live blocks grows. Neither should depend on it.

python tests/standin/run.py python benches/flat_calls.py
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from against_native import BACKENDS

COUNTS = [1_000, 100_000]
CALLS = 300
MIB = 1 << 20


def microseconds(call: Callable[[], object], before: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(CALLS):
        before()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def measure(count: int) -> None:
    import torch

    def block(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    def use_side_stream() -> None:
        with torch.cuda.stream(side):
            block(4 * MIB)

    def fail(size: int) -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            block(size)
            sys.exit("the request did not fail")

    side, kept = torch.cuda.Stream(), [block(2048) for _ in range(count)]
    times = {"empty_cache": microseconds(torch.cuda.empty_cache, use_side_stream)}
    times["error"] = microseconds(lambda: fail(1 << 42))
    # Half of a full card is in gaps of 1 MiB, so that the error is put down to fragmentation.
    kept += [block(MIB) for _ in range(256)][::2]
    room = torch.cuda.memory_reserved() + MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    times["error among gaps"] = microseconds(lambda: fail(32 * MIB))
    print(json.dumps(times), flush=True)
    os._exit(0)


def main() -> None:
    if sys.argv[1:]:
        return measure(int(sys.argv[1]))
    for name, settings in BACKENDS.items():
        rows = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
                command = [sys.executable, Path(__file__).resolve(), str(count)]
                done = subprocess.run(command, env=variables, cwd=folder, capture_output=True)
            if done.returncode:
                sys.exit(done.stderr.decode())
            rows.append(json.loads(done.stdout))
        for call, few in rows[0].items():
            many = rows[1][call]
            print(f"{name}, {call}: {few:.0f} us, then {many:.0f} us, ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
