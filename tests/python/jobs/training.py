"""Trains a small network deterministically, and prints every loss and a hash of the weights."""

import array
import hashlib
import itertools
import json
import os
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = sys.argv[1]
torch.use_deterministic_algorithms(True)
# That would fill every new block, and hide one that is handed out twice.
torch.utils.deterministic.fill_uninitialized_memory = False
torch.manual_seed(0)
widths = [3, 64, 128, 256, 512, 1024]
stages = [
    nn.Sequential(
        nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU(), nn.Dropout(0.1)
    )
    for narrow, wide in itertools.pairwise(widths)
]
model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
images = TensorDataset(torch.randn(44, 3, 32, 32), torch.randn(44, 10))
losses = []
for _ in range(2):
    for inputs, targets in DataLoader(images, batch_size=8, shuffle=True, num_workers=2):
        loss = (model(inputs.to(device)) - targets.to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
weights = array.array("f", nn.utils.parameters_to_vector(model.parameters()).tolist())
print(json.dumps({"losses": losses, "weights": hashlib.sha256(weights).hexdigest()}))
