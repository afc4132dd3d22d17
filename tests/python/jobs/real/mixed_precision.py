"""Autocast with a gradient scaler and clipping: 30 steps."""

import torch

from common import device, finish, network

model = network().to(device())
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device())
for _ in range(30):
    optimizer.zero_grad()
    with torch.autocast(device(), dtype=torch.float16):
        outputs = model(torch.randn(64, 32, device=device()))
        loss = outputs.square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
finish(dtype=str(outputs.dtype))
