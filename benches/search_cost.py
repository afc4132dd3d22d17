"""What searches for holders cost a job with transformers imported and 2 million more objects.

python benches/search_cost.py [pause] [share] [ranks]

It needs 10 GiB of memory. `ranks` runs a second time with all but 2 GiB of the host's memory taken.
"""

import gc
import json
import mmap
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

import vramscope

GB, GIB, MIB = 10**9, 1 << 30, 1 << 20
OBJECTS, ROUNDS, RANKS, SECONDS = 2_000_000, 5, 8, 60
# A step that only allocates takes microseconds, so one that takes this long was paused.
PAUSED = 0.003
FORK = multiprocessing.get_context("fork")


def start(job: Callable[..., object], *arguments: object) -> Callable[[], Any]:
    """Starts `job` in a process of its own. The function that is returned waits for its result."""
    ours, theirs = FORK.Pipe()

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
            os.dup2(log.fileno(), 2)
            theirs.send(job(folder, *arguments))
            os._exit(0)

    process = FORK.Process(target=run)
    process.start()
    theirs.close()
    return lambda: (ours.recv(), process.join())[0]


def set_up(folder: str, holders: bool = True) -> object:
    vramscope.install(driver="host", report_dir=folder, holders=holders)
    torch.set_num_threads(1)
    gc.disable()
    data = [{"ids": [index]} for index in range(OBJECTS // 2)]
    torch.empty(1)
    return data


def resident(size: int) -> mmap.mmap:
    """Private memory in small pages, which is what a fork is slowest at."""
    memory = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory[:: mmap.PAGESIZE] = bytes(len(range(0, size + 1, mmap.PAGESIZE)))
    return memory


def leak(kept: list[object]) -> float:
    begun = time.perf_counter()
    kept.append(torch.empty(1000))
    vramscope.step()
    return time.perf_counter() - begun


def longest_step(folder: str, gigabytes: int) -> float:
    _data, _ballast, kept = set_up(folder), resident(gigabytes * GB), []
    longest = max(leak(kept) for _ in range(20))
    [path] = Path(folder).rglob("report.json")
    while not any(it["holder"] for it in json.loads(path.read_text())["findings"]):
        time.sleep(0.1)
    return longest


def pause() -> None:
    medians = {}
    for gigabytes in (0, 8):
        times = [1000 * start(longest_step, gigabytes)() for _ in range(ROUNDS)]
        medians[gigabytes] = statistics.median(times)
        print(f"{gigabytes} GB more: paused {medians[gigabytes]:.0f} ms, at most {max(times):.0f}")
    print(f"each GB: {(medians[8] - medians[0]) / 8:.0f} ms")


def lost_seconds(folder: str, holders: bool) -> tuple[float, float]:
    """The pauses of a leaking job, and the system time of its steps, which has its page faults."""
    data, kept, paused = set_up(folder, holders), [], 0.0
    layer, batch = torch.nn.Linear(1024, 1024), torch.ones(256, 1024)
    optimizer, faults = torch.optim.Adam(layer.parameters()), 0.0
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_stime
        # Reading an object writes its reference count, as a data loader does.
        sum(len(row) for row in data[len(kept) % 1000 :: 1000])
        layer(batch).sum().backward()
        optimizer.step()
        faults += resource.getrusage(resource.RUSAGE_THREAD).ru_stime - before
        paused += seconds if (seconds := leak(kept)) > PAUSED else 0
    return paused, faults


def share() -> None:
    on, off = (start(lost_seconds, holders)() for holders in (True, False))
    paused, faults = (100 * (a - b) / SECONDS for a, b in zip(on, off, strict=True))
    print(f"of a job of {SECONDS} s: {paused:.2f}% paused, {faults:.2f}% in page faults")


def available() -> int:
    [line] = [it for it in Path("/proc/meminfo").read_text().splitlines() if "MemAvail" in it]
    return int(line.split()[1]) << 10


def rank(folder: str, together: Barrier) -> str:
    """Garbage is looked for last, so the search goes through the whole heap."""
    _data = set_up(folder)
    together.wait()
    together.wait()
    for _ in range(20):
        cycle: list[object] = [torch.empty(1000)]
        cycle.append(cycle)
        vramscope.step()
    holder = vramscope.report().findings[0].holder
    together.wait()
    return holder.path if holder and holder.kind == "unknown" else str(holder and holder.kind)


def ranks() -> None:
    for left in (None, 2 * GIB):
        together = FORK.Barrier(RANKS + 1)
        results = [start(rank, together) for _ in range(RANKS)]
        together.wait()
        with resident(available() - left if left else 0):
            before = least = available()
            together.wait()
            while together.n_waiting < RANKS:
                least = min(least, available())
                time.sleep(0.01)
        together.wait()
        answers = [result() for result in results]
        counts = {answer: answers.count(answer) for answer in answers}
        print(f"{RANKS} ranks: {before // MIB:,} MiB free, at least {least // MIB:,}; {counts}")


if __name__ == "__main__":
    for part in (pause, share, ranks):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
