"""A job that does not fit, beside a leak that is not to blame, modelled on PANet.

Training draws a scale for each batch. The smaller scales fit and the largest does not, so the job
fails after a few steps, catches the error and stops. Its logger keeps every loss as a tensor: a
real leak, but of 512 bytes a step.

    vramscope run --host-capacity-mb 512 examples/too_big.py            # capacity
    vramscope run --host-capacity-mb 512 examples/too_big.py --fixed    # healthy

The fix accumulates gradients one image at a time. It also logs numbers in place of tensors.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from common import DEVICE, start

CARD_MB = 512
BATCH = 8
CLASSES = 8
SCALES = [208, 192, 224, 208, 192, 208, 224, 192, 208, 224, 208, 192, 320, 208]


class Logger:
    def __init__(self) -> None:
        self.losses: list[Tensor | float] = []

    def record(self, scale: int, loss: Tensor | float) -> None:
        self.losses.append(loss)
        recent = self.losses[-5:]
        print(f"step {len(self.losses)}: scale {scale}, loss {sum(recent) / len(recent):.3f}")


def resnext() -> nn.Module:
    blocks = [Bottleneck(32, 8, groups=4, base_width=64) for _ in range(4)]
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1), *blocks, nn.Conv2d(32, CLASSES, 1)
    )


def accumulate(model: nn.Module, scale: int, images_per_pass: int) -> Tensor:
    """Adds one batch's gradients to the model's, and returns its loss."""
    total = torch.zeros((), device=DEVICE)
    for _ in range(BATCH // images_per_pass):
        logits = model(torch.rand(images_per_pass, 3, scale, scale, device=DEVICE))
        targets = torch.randint(CLASSES, logits[:, 0].shape, device=DEVICE)
        loss = F.cross_entropy(logits, targets) * images_per_pass / BATCH
        loss.backward()
        total += loss.detach()
    return total


def main() -> None:
    args = start(__doc__, CARD_MB)
    model = resnext().to(DEVICE).eval()  # Detectors train with frozen batch statistics.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    logger = Logger()

    try:
        for scale in SCALES:
            optimizer.zero_grad()
            loss = accumulate(model, scale, images_per_pass=1 if args.fixed else BATCH)
            optimizer.step()
            logger.record(scale, loss.item() if args.fixed else loss)
    except RuntimeError as error:
        sys.exit(f"Training stopped after {len(logger.losses)} steps: {error}")


if __name__ == "__main__":
    main()
