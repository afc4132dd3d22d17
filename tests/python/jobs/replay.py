"""Plays generated traces through whichever allocator is installed, and prints all that it did.

The stand-in gives equal calls equal addresses, so two allocators that decide alike print alike.
"""

import contextlib
import itertools
import json
import os
import random
import re
import sys
import traceback

import torch

from standin import control

MIB = 1 << 20
EDGES = [512, MIB, 2 * MIB, 10 * MIB, 19 * MIB, 20 * MIB, 32 * MIB, 40 * MIB, 52 * MIB]

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
ITEMS = re.findall(r"\w+:(?:\[.*?\]|[^,]+)", os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""))
SETTINGS = [item for item in ITEMS if not item.startswith(("backend", "per_process"))]


def statistics(shares):
    stats = torch.cuda.memory_stats_as_nested_dict()
    if shares:
        # Their history depends on which stream's events are polled first, which PyTorch leaves
        # to the order of a hash table.
        for key in ("inactive_split", "inactive_split_bytes"):
            stats[key] = {pool: stat["current"] for pool, stat in stats[key].items()}
    del stats["max_split_size"]  # PyTorch goes on reporting the first value that it had.
    by_pool = stats.pop("reserved_bytes_by_private_pools", {})
    return stats | {f"pool {pool}": reserved for pool, reserved in by_pool.items()}


class Player:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.capacity = self.random.choice([300, 700, 1500, 8000]) * MIB
        control.set_capacity(self.capacity)
        self.shares = seed % 3 > 0
        self.streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
        self.fraction = round(torch.cuda.get_per_process_memory_fraction(), 3)
        self.live, self.graphs, self.pools, self.log = [], [], [], []
        self.settings = SETTINGS
        # The order of events on several streams is PyTorch's hash table's, and so is left out.
        torch.cuda.memory._record_memory_history(
            None if self.shares else "all", context=None, stacks="python"
        )

    def size(self):
        pick = self.random
        sizes = [pick.randint(1, 4096), pick.randint(1, MIB), pick.randint(MIB, 12 * MIB)]
        sizes += [pick.randint(MIB, 120 * MIB), pick.choice(EDGES) + pick.randint(-1, 1)]
        return pick.choice(sizes)

    def allocate(self):
        size = self.size()
        try:
            self.live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError as error:
            return self.log.append(
                [size, "rejected" in str(error) or str(error).split(" is free")[0]]
            )
        address = self.live[-1].data_ptr()
        segment, _ = control.segment_of(address)
        self.log.append([size, segment, address - segment])

    def allocate_on_a_stream(self):
        with torch.cuda.stream(self.random.choice(self.streams)):
            self.allocate()

    def free(self):
        if self.live:
            self.live.pop(self.random.randrange(len(self.live)))

    def share(self):
        if self.live and self.shares:
            self.random.choice(self.live).record_stream(self.random.choice(self.streams))

    def stall(self):
        stream = self.random.choice(self.streams[1:])
        control.hold(stream.cuda_stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)

    def resume(self):
        control.release(self.random.choice(self.streams[1:]).cuda_stream)

    def capture(self):
        shared = self.graphs and self.random.random() < 0.5
        graph = torch.cuda.CUDAGraph()
        pool = self.graphs[-1].pool() if shared else None
        with self.room_to_spare(), torch.cuda.graph(graph, pool=pool):
            torch.cuda._sleep(1)
            for _ in range(12):
                self.random.choice([self.allocate, self.allocate, self.free])()
        self.graphs.append(graph)

    @contextlib.contextmanager
    def room_to_spare(self):
        """Short of room, PyTorch's allocator frees segments during a capture, which is a breach."""
        control.set_capacity(100_000 * MIB)
        torch.cuda.set_per_process_memory_fraction(1.0)
        yield
        control.set_capacity(self.capacity)
        torch.cuda.set_per_process_memory_fraction(self.fraction)

    def drop_graph(self):
        if self.graphs:
            self.graphs.pop(self.random.randrange(len(self.graphs)))

    def allocate_in_a_mem_pool(self):
        if len(self.pools) < 3:
            kinds = [{}, {"use_on_oom": True}, {"no_split": True} if VERSION >= (2, 10) else {}]
            self.pools.append(torch.cuda.MemPool(**kinds[len(self.pools)]))
        with self.room_to_spare(), torch.cuda.use_mem_pool(self.random.choice(self.pools)):
            for _ in range(4):
                self.random.choice([self.allocate, self.allocate, self.free])()

    def change_settings(self):
        """`max_split_size_mb` only rises: once it falls, PyTorch can free part of a segment."""
        extra = self.random.choice(["", "roundup_power2_divisions:4", "roundup_power2_divisions:2"])
        if self.random.random() < 0.2:
            self.settings = [item for item in self.settings if "max_split_size" not in item]
        torch.cuda.memory._set_allocator_settings(",".join(filter(None, [*self.settings, extra])))

    def look(self):
        snapshot = torch.cuda.memory._snapshot()
        for segment in snapshot["segments"]:
            for block in segment["blocks"]:
                block["requested_size"] *= block["state"] != "inactive"
        for entry in snapshot["device_traces"][0]:
            del entry["time_us"]
        # Segments that go together go in the order of PyTorch's index.
        runs = itertools.groupby(snapshot["device_traces"][0], lambda entry: entry["action"])
        history = [sorted(run, key=lambda entry: entry.get("addr", 0)) for _, run in runs]
        self.log += [*snapshot["segments"], *itertools.chain(*history)]

    def play(self, operations):
        weights = {
            self.allocate: 300,
            self.allocate_on_a_stream: 110,
            self.free: 390,
            self.share: 80,
            self.stall: 15,
            self.resume: 25,
            self.capture: 3,
            self.drop_graph: 4,
            self.allocate_in_a_mem_pool: 4,
            self.change_settings: 2,
            torch.cuda.empty_cache: 3,
            torch.cuda.reset_peak_memory_stats: 3,
            torch.cuda.reset_accumulated_memory_stats: 1,
        }

        for at in range(operations):
            self.random.choices(list(weights), list(weights.values()))[0]()
            if at % 10 == 0:
                self.log.append(statistics(self.shares))
        self.look()
        return self.log


def play_in_child(seed, operations):
    if os.fork() == 0:
        try:
            player = Player(seed)
            print(json.dumps([torch.cuda.get_allocator_backend(), player.play(operations)]))
        except BaseException:
            traceback.print_exc()
        sys.stdout.flush()
        os._exit(0)
    os.wait()


first, count, operations = map(int, sys.argv[1:])
for seed in range(first, first + count):
    play_in_child(seed, operations)
