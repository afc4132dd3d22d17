"""One huge image ends a validation run, modelled on YOLACT.

The network sees every image at the same size, but its masks are enlarged to the size of the
original, all at once. That takes about 10 MiB for most images, and nearly 1 GiB for the 27th.
Nothing leaks, and no allocator setting would help.

    vramscope run --host-capacity-mb 512 examples/huge_image.py            # spike
    vramscope run --host-capacity-mb 512 examples/huge_image.py --fixed    # healthy

The fix enlarges one mask at a time.
"""

import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import DEVICE, start

CARD_MB = 512
INPUT_SIDE = 128
PROTOTYPES = 16
DETECTIONS = 32


class Segmenter(nn.Module):
    """Predicts each detection's mask as a mixture of prototypes."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.prototypes = nn.Conv2d(32, PROTOTYPES, 1)
        self.head = nn.Conv2d(32, 1 + PROTOTYPES, 1)

    def forward(self, image: Tensor) -> Tensor:
        features = self.backbone(image)
        cells = self.head(features).flatten(1)
        weights = cells[1:, cells[0].topk(DETECTIONS).indices].tanh()
        return torch.einsum("pd,phw->dhw", weights, self.prototypes(features)).sigmoid()


def original_sizes() -> list[tuple[int, int]]:
    rng = random.Random(0)
    sizes = [(rng.randint(200, 280), rng.randint(280, 360)) for _ in range(40)]
    sizes[26] = (2448, 3264)
    return sizes


def mask_areas(masks: Tensor, size: tuple[int, int]) -> list[int]:
    """How many pixels of the original image each mask covers."""
    enlarged = F.interpolate(masks[None], size, mode="bilinear")[0]
    return enlarged.gt_(0.5).sum(dim=(1, 2)).long().tolist()


@torch.no_grad()
def main() -> None:
    args = start(__doc__, CARD_MB)
    model = Segmenter().to(DEVICE).eval()

    for number, size in enumerate(original_sizes(), start=1):
        masks = model(torch.rand(3, INPUT_SIDE, INPUT_SIDE, device=DEVICE))
        groups = masks.split(1) if args.fixed else [masks]
        areas = [area for group in groups for area in mask_areas(group, size)]
        print(f"image {number}: {size[1]} x {size[0]}, largest mask {max(areas)} pixels")


if __name__ == "__main__":
    main()
