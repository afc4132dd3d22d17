"""A sweep that forks before CUDA starts: one child idles, and the others train 20 and 30 steps."""

import multiprocessing

import torch

from common import finish, network, train_step


def trial(steps):
    if steps:
        model = network().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(steps):
            train_step(model, optimizer, *torch.randn(2, 8, 32).cuda())


children = [
    multiprocessing.get_context("fork").Process(target=trial, args=[n]) for n in (0, 20, 30)
]
for child in children:
    child.start()
for child in children:
    child.join()
trial(12)
finish(exit_codes=[child.exitcode for child in children])
