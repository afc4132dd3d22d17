"""torchvision's Faster R-CNN, whose shapes depend on the data: 16 steps, then 6 of evaluation."""

import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

from common import device, finish


def sample():
    height, width, objects = (int(torch.randint(*it, ())) for it in [(64, 96), (64, 96), (1, 6)])
    corners = torch.rand(objects, 2) * 30
    boxes = torch.cat([corners, corners + 8 + torch.rand(objects, 2) * 24], dim=1)
    target = {"boxes": boxes.to(device()), "labels": torch.randint(1, 3, (objects,)).to(device())}
    return torch.rand(3, height, width).to(device()), target


torch.manual_seed(0)
model = fasterrcnn_mobilenet_v3_large_320_fpn(
    weights_backbone=None,
    num_classes=3,
    min_size=64,
    max_size=96,
    box_batch_size_per_image=8,
    rpn_post_nms_top_n_test=8,
).to(device())
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
losses = []
for _ in range(16):
    images, targets = zip(sample(), sample(), strict=True)
    loss = sum(model(list(images), list(targets)).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

model.eval()
with torch.no_grad():
    found = [len(model([sample()[0], sample()[0]])[0]["boxes"]) for _ in range(6)]
finish(losses=losses, found=found)
