"""Jobs whose pages have something in every section, on two cards of 512 MiB."""

import contextlib

import torch
from forking import DEVICE, Scenarios, block, run_each
from torch import nn

scenario = Scenarios()


def evaluate(model, outputs):
    with torch.no_grad():
        for _ in range(8):
            predictions = model(torch.ones(512, 512, device=DEVICE))
            outputs.append(predictions)


@scenario
def evaluation_leaks():
    model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).to(DEVICE)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    bystander = torch.empty(3 << 20, dtype=torch.uint8, device="cuda:1")
    for epoch in range(8):
        for batch in range(16):
            model(torch.ones(4096, 512, device=DEVICE)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if (epoch, batch) == (2, 5):
                with contextlib.suppress(torch.OutOfMemoryError):
                    block(600)
        evaluate(model, outputs)
    return bystander


@scenario
def small_blocks_pin_segments():
    def pin():
        return block(2)

    with contextlib.suppress(torch.OutOfMemoryError):
        pins, scratch = [], []
        for _ in range(20):
            scratch.append(block(18))
            pins.append(pin())
        scratch.clear()
        block(200)


run_each(scenario)
