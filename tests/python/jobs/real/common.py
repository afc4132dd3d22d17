"""What the jobs share. None of them knows of vramscope."""

import json
import sys

import torch
from torch import nn
from torch.utils.data import TensorDataset

# The last argument, if given, plants a leak of the sort that is usual in that framework.
LEAK = sys.argv[-1] == "leak"


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def network():
    return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))


def pairs(count):
    return TensorDataset(torch.randn(count, 32), torch.randn(count, 32))


def train_step(model, optimizer, inputs, targets):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    return loss


def finish(**facts):
    """One write, so that the lines of several ranks stay whole."""
    sys.stdout.write(json.dumps({"backend": torch.cuda.get_allocator_backend(), **facts}) + "\n")
    sys.stdout.flush()
