"""A job for each verdict, named after it, on two stand-in cards of 1 GiB."""

import contextlib
import functools
import gc

import torch
from forking import MIB, Scenarios, block, run_each

from standin import control

scenario = Scenarios()


def job(body):
    @functools.wraps(body)
    def caught():
        model = torch.nn.Linear(512, 512).cuda()
        with contextlib.suppress(torch.OutOfMemoryError):
            body(model)

    return scenario(caught)


def train(model, steps):
    for _ in range(steps):
        model(torch.ones(2048, 512, device="cuda")).sum().backward()


@job
def healthy(model):
    for step in range(40):
        train(model, 1)
        block(700 if step == 30 else 20)
        if step == 5:
            with contextlib.suppress(torch.OutOfMemoryError):
                block(2000)


@job
def leak(model):
    beside, outputs = torch.empty(MIB, device="cuda:1"), []
    for _ in range(40):
        train(model, 1)
        outputs.append(torch.ones(MIB, device="cuda"))
    return beside


@job
def garbage(model):
    gc.disable()
    train(model, 20)
    node = {"buffer": block(700)}
    node["self"] = node
    del node
    block(400)


@job
def spike(model):
    for size in [20] * 20 + [2000]:
        train(model, 1)
        block(size)


@job
def capacity(model):
    table, losses = block(700), []
    for _ in range(20):
        train(model, 1)
        losses.append(torch.ones(1, device="cuda"))
    return table, block(400)


def pin_three_segments():
    wholes, pins, fillers = [block(300) for _ in range(3)], [], []
    while wholes:
        wholes.pop()
        pins.append(block(30))
        fillers.append(block(270))
    return pins


@job
def fragmentation(model):
    return pin_three_segments(), block(500)


@job
def stream_cache(model):
    with torch.cuda.stream(torch.cuda.Stream()):
        pins = pin_three_segments()
    return pins, block(200)


@job
def pending(model):
    other = torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(800).record_stream(other)
        block(800)


@job
def outside(model):
    train(model, 10)
    control.occupy(700 * MIB)
    block(500)


run_each(scenario)
