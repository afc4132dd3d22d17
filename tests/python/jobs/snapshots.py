"""Jobs on PyTorch's own allocator, on two stand-in cards of 1 GiB.

Each leaves NAME.pickle, and PyTorch's peaks in NAME.json. Comments mark the lines to blame.
"""

import contextlib
import functools
import json
from pathlib import Path

import torch
from forking import MIB, Scenarios, block, run_each
from torch import nn

scenario = Scenarios()


def recorded(name, body, settings="", **options):
    """`options` are those of `_record_memory_history`. `body` fills the list that it is given."""

    def job():
        torch.cuda.memory._set_allocator_settings(settings)
        torch.cuda.memory._record_memory_history(**{"stacks": "python"} | options)
        kept = []
        with contextlib.suppress(torch.OutOfMemoryError):
            body(Trainer(), kept)
        torch.cuda.memory._dump_snapshot(f"{name}.pickle")
        peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
        Path(f"{name}.json").write_text(json.dumps(peaks))

    job.__name__ = name
    scenario(job)


def story(body):
    recorded(body.__name__, body)
    recorded(f"{body.__name__}-expandable", body, "expandable_segments:True")
    return body


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def train(self, steps=1):
        for _ in range(steps):
            self.model(torch.ones(2048, 256, device="cuda")).sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def mib(size, device="cuda"):
    return functools.partial(torch.empty, size * MIB, dtype=torch.uint8, device=device)


@story
def healthy(trainer, kept):
    for step in range(40):
        trainer.train()
        kept[:] = [*kept[-4:], block(3)]
        if step == 5:
            with contextlib.suppress(torch.OutOfMemoryError):
                block(2000)
        if step == 20:
            torch.cuda.empty_cache()


@story
def leak(trainer, kept):
    for _ in range(40):
        trainer.train()
        kept.append(mib(4)())  # leak


@story
def fatal_leak(trainer, kept):
    while True:
        trainer.train()
        kept.append(mib(24)())  # fatal_leak


@story
def inference_leak(trainer, kept):
    batch = torch.ones(1024, 256, device="cuda")
    with torch.no_grad():
        for _ in range(40):
            kept.append(trainer.model(batch))  # inference_leak


@story
def spike(trainer, kept):
    for size in [20] * 20 + [2000]:
        trainer.train()
        mib(size)()  # spike


@story
def capacity(trainer, kept):
    kept.append(mib(700)())  # capacity
    trainer.train(20)
    mib(400)()


@story
def fragmentation(trainer, kept):
    wholes, fillers = [block(300) for _ in range(3)], []
    while wholes:
        wholes.pop()
        kept.append(mib(30)())  # fragmentation
        fillers.append(block(270))
    fillers.clear()
    block(500)


def capped(trainer, kept):
    torch.cuda.set_per_process_memory_fraction(0.5)
    kept.append(mib(300)())  # capped
    trainer.train(20)
    mib(250)()


def second_device(trainer, kept):
    for _ in range(40):
        trainer.train()
        mib(8, "cuda:1")()
        kept.append(mib(4, "cuda:1")())  # second_device


def streams_and_graphs(trainer, kept):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept += [graph, block(30)]
        block(50)
    for _ in range(30):
        with torch.cuda.stream(side):
            batch = block(6)
        batch.record_stream(torch.cuda.current_stream())
        trainer.train()


for body in (capped, second_device, streams_and_graphs):
    recorded(body.__name__, body)
recorded("fatal_leak-native-frames", fatal_leak, stacks="all")
recorded("leak-late", leak, max_entries=2500)
recorded("leak-late-expandable", leak, "expandable_segments:True", max_entries=2500)
recorded("fatal_leak-late", fatal_leak, max_entries=1500)
recorded("healthy-late", healthy, max_entries=2500)
recorded("leak-no-stacks", leak, context=None)
recorded("healthy-no-stacks", healthy, context=None)
recorded("leak-state", leak, enabled="state")
recorded("leak-off", leak, enabled=None)
run_each(scenario)
