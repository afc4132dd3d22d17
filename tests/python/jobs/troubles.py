"""Jobs that go wrong in known ways, on a card of 512 MiB."""

import contextlib
import functools
import gc
import threading

import torch
from forking import DEVICE, MIB, Scenarios, block, run_each
from torch import nn

scenario = Scenarios()
remembered = []


class Trainer:
    def __init__(self):
        if DEVICE == "cuda":
            torch.cuda.set_per_process_memory_fraction(512 * MIB / torch.cuda.mem_get_info()[1])
        self.model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(DEVICE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.history = {"loss": []}

    def forward(self):
        return self.model(torch.ones(32, 64, device=DEVICE))

    def train(self):
        loss = self.forward().sum()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def until_it_fails(job):
    @functools.wraps(job)
    def caught():
        with contextlib.suppress(torch.OutOfMemoryError):
            job()

    return scenario(caught)


@scenario
def an_attribute_keeps_losses():
    trainer = Trainer()
    for _ in range(60):
        trainer.history["loss"].append(trainer.train())


@scenario
def a_running_total_keeps_graphs():
    trainer, running = Trainer(), 0
    for _ in range(60):
        running = running + trainer.forward().square().sum()


@scenario
def exceptions_are_stored():
    def attempt():
        scratch = block(1)
        raise ValueError(scratch.numel())

    trainer = Trainer()
    for _ in range(60):
        trainer.train()
        try:
            attempt()
        except ValueError as error:
            remembered.append(error)


@scenario
def a_server_thread_keeps_replies():
    def serve():
        trainer, replies = Trainer(), {}
        for request in range(3000):
            with torch.no_grad():
                replies[request] = trainer.forward()

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


@scenario
def each_fold_keeps_its_model():
    folds = []
    for _ in range(6):
        folds.append(Trainer())
        for _ in range(10):
            folds[-1].train()


@until_it_fails
def garbage_fills_the_card_at_once():
    gc.disable()
    trainer = Trainer()
    for _ in range(20):
        trainer.train()
    node = {"buffer": block(350)}
    node["self"] = node
    del node
    block(200)


@until_it_fails
def a_forgotten_buffer_fills_the_card():
    trainer, forgotten = Trainer(), block(350)
    for _ in range(20):
        trainer.train()
    return forgotten, block(200)


@scenario
def errors_are_caught_a_thousand_times():
    trainer = Trainer()
    for _ in range(1000):
        with contextlib.suppress(torch.OutOfMemoryError):
            block(600)
        trainer.train()


run_each(scenario)
