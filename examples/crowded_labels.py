"""A crowded image ends training after several quiet epochs, modelled on YOLOv7.

Label assignment compares every label with every candidate prediction, class by class. Each label
brings its own candidates, so the comparison is quadratic in the labels of an image. Most mosaics
have a few dozen; in the fifth epoch, one has 250. Memory between steps stays flat throughout.

    vramscope run --host-capacity-mb 512 examples/crowded_labels.py            # spike
    vramscope run --host-capacity-mb 512 examples/crowded_labels.py --fixed    # healthy

The fix computes the same cost without a labels x candidates x classes tensor.
"""

import random
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import DEVICE, start

CARD_MB = 512
EPOCHS = 6
STEPS_PER_EPOCH = 25
CLASSES = 80
CANDIDATES_PER_LABEL = 15
CROWDED_AT = (5, 12)


def pairwise_cost(logits: Tensor, classes: Tensor) -> Tensor:
    """The classification loss of each label (rows) at each candidate (columns)."""
    wanted = F.one_hot(classes, CLASSES).float()[:, None].repeat(1, len(logits), 1)
    predicted = logits[None].repeat(len(classes), 1, 1)
    return F.binary_cross_entropy_with_logits(predicted, wanted, reduction="none").sum(dim=2)


def factored_cost(logits: Tensor, classes: Tensor) -> Tensor:
    """Equals `pairwise_cost`: a label changes only its own class's term of the sum."""
    return F.softplus(logits).sum(dim=1) - logits.T[classes]


@torch.no_grad()
def assign(logits: Tensor, classes: Tensor, cost: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The cell that is to predict each label."""
    candidates = torch.randint(len(logits), (CANDIDATES_PER_LABEL * len(classes),), device=DEVICE)
    return candidates[cost(logits[candidates], classes).argmin(dim=1)]


def main() -> None:
    args = start(__doc__, CARD_MB)
    cost = factored_cost if args.fixed else pairwise_cost
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.SiLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.SiLU(),
        nn.Conv2d(32, CLASSES, 1),
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    rng = random.Random(0)

    for epoch in range(1, EPOCHS + 1):
        for step in range(1, STEPS_PER_EPOCH + 1):
            labels = 250 if (epoch, step) == CROWDED_AT else rng.randint(10, 40)
            mosaic = torch.rand(3, 128, 128, device=DEVICE)
            classes = torch.randint(CLASSES, (labels,), device=DEVICE)
            logits = model(mosaic).flatten(1).T
            loss = F.cross_entropy(logits[assign(logits, classes, cost)], classes)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
