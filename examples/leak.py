"""A ResNet whose training loop keeps each batch's features, to plot them at the end.

    vramscope run examples/leak.py            # leak
    vramscope run examples/leak.py --fixed    # healthy

The fix keeps the one number a batch that the plot needs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

from common import DEVICE, start

STEPS = 40
BATCH = 16
CLASSES = 4


def make_batch() -> tuple[Tensor, Tensor]:
    """Noise whose brightness gives away the class."""
    labels = torch.randint(CLASSES, (BATCH,), device=DEVICE)
    return torch.randn(BATCH, 3, 32, 32, device=DEVICE) + labels.view(-1, 1, 1, 1), labels


def train(fixed: bool) -> None:
    model = resnet18(num_classes=CLASSES).to(DEVICE)
    stem = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool, model.layer1)
    stages = (model.layer2, model.layer3, model.layer4, model.avgpool)
    head = nn.Sequential(*stages, nn.Flatten(), model.fc)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    history: list[Tensor | float] = []
    for step in range(1, STEPS + 1):
        images, labels = make_batch()
        features = stem(images)
        loss = F.cross_entropy(head(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(features.mean().item() if fixed else features.detach())
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    train(start(__doc__).fixed)
