"""DataParallel, which runs each replica on a new thread: 30 steps, then 12 of evaluation."""

import torch

from common import finish, network, train_step

model = torch.nn.DataParallel(network().cuda())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(30):
    train_step(model, optimizer, *torch.randn(2, 16, 32).cuda())
with torch.no_grad():
    for _ in range(12):
        model(torch.randn(16, 32).cuda())
finish(devices=model.device_ids)
