"""Jobs whose pages have something in every section, on two cards of 512 MiB unless they say so."""

import contextlib

import torch
from forking import DEVICE, Scenarios, block, run_each
from torch import nn

import vramscope
from standin import control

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
        table = torch.empty(20 << 20, dtype=torch.uint8, device=DEVICE)
        for _ in range(20):
            scratch.append(block(18))
            pins.append(pin())
        scratch.clear()
        block(200)
    return table


@scenario
def a_helper_pins_in_the_failing_step():
    """More segments are pinned than a map holds, by blocks that only the last step makes. The
    optimizer's state pins a little too, and an early step has the highest peak."""
    control.set_capacity(4 << 30)
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 768)).to(DEVICE)
    optimizer, summaries = torch.optim.Adam(model.parameters()), []
    with contextlib.suppress(torch.OutOfMemoryError):
        for step in range(12):
            if step == 1:
                block(3500)
                torch.cuda.empty_cache()
            model(torch.ones(256, 1024, device=DEVICE)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            vramscope.step()
        tiles = []
        for _ in range(150):
            tiles.append(block(2))
            summaries.append(block(2))
            tiles.append(block(16))
        tiles.clear()
        block(2000)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 2048), nn.Linear(2048, 512)

    def forward(self, x):
        return x + self.mix(x)

    def mix(self, x):
        return self.down(self.widen(x))

    def widen(self, x):
        return self.up(x).relu()


@scenario
def validation_keeps_its_graph():
    model = nn.Sequential(*[Layer() for _ in range(4)]).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.suppress(torch.OutOfMemoryError):
        for _ in range(12):
            model(torch.ones(1024, 512, device=DEVICE)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        model(torch.ones(12288, 512, device=DEVICE))


@scenario
def a_crowded_step_is_rescued():
    vramscope.install(rescue=True)
    model = Layer().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(30):
        model(torch.ones(24576 if step == 24 else 1024, 512, device=DEVICE)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


run_each(scenario)
