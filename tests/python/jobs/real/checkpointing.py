"""A deep model: 12 steps as it is, and 12 with each kind of activation checkpointing."""

import torch
from torch.utils.checkpoint import checkpoint_sequential

from common import device, finish, network

model = torch.nn.Sequential(*[network() for _ in range(16)]).to(device())
optimizer = torch.optim.SGD(model.parameters())
for segments, reentrant in [(1, False), (4, False), (4, True)]:
    for _ in range(12):
        inputs = torch.randn(1024, 32, device=device(), requires_grad=True)
        optimizer.zero_grad()
        checkpoint_sequential(model, segments, inputs, use_reentrant=reentrant).mean().backward()
        optimizer.step()
finish()
