"""DDP over gloo: 3 epochs of 10 batches on each of two ranks. Rank 1 alone keeps its losses."""

import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler

from common import device, finish, network, pairs, train_step

distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(network().to(device()))
optimizer, data, losses = torch.optim.Adam(model.parameters()), pairs(160), []
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for inputs, targets in loader:
        loss = train_step(model, optimizer, inputs.to(device()), targets.to(device()))
        if distributed.get_rank() == 1:
            losses.append(loss.detach().clone())
distributed.barrier()
distributed.destroy_process_group()
finish()
