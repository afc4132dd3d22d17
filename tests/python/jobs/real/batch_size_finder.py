"""accelerate's batch-size finder, on a card that it limits to 256 MiB."""

import torch
from accelerate import Accelerator
from accelerate.utils import find_executable_batch_size
from torch import nn

from common import finish

accelerator, tried = Accelerator(), []
torch.cuda.set_per_process_memory_fraction((256 << 20) / torch.cuda.mem_get_info()[1])


@find_executable_batch_size(starting_batch_size=2048)
def train(batch_size):
    tried.append(batch_size)
    accelerator.free_memory()
    model = nn.Sequential(nn.Linear(32, 16384), nn.GELU(), nn.Linear(16384, 32))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(30):
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(batch_size, 32, device=accelerator.device)).mean())
        optimizer.step()


train()
finish(tried=tried)
