"""Training fits and evaluation does not, with torchvision's Faster R-CNN.

Training pools features for 32 sampled regions an image. Evaluation pools them for every proposal,
up to 1,000 an image, and uses larger batches. The fifth batch holds the wide images, which yield
the most proposals. It looks like a leak, but nothing grew.

    vramscope run --host-capacity-mb 512 examples/evaluation_needs_more.py            # capacity
    vramscope run --host-capacity-mb 512 examples/evaluation_needs_more.py --fixed    # healthy

The fix evaluates in batches no larger than those of training.
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from common import DEVICE, start

CARD_MB = 512
CHANNELS = 256
CLASSES = 2
HEIGHT = 96
TRAINING_STEPS = 12
TRAINING_BATCH = 2
EVALUATION_BATCH = 14
# Sorted by aspect ratio, so that a batch needs little padding.
VALIDATION_WIDTHS = [width for width in (128, 128, 144, 144, 304) for _ in range(EVALUATION_BATCH)]


def faster_rcnn() -> FasterRCNN:
    widths = [(3, 16), (16, 32), (32, 64), (64, CHANNELS)]
    backbone = nn.Sequential(*(Conv2dNormActivation(*pair, stride=2) for pair in widths))
    backbone.out_channels = CHANNELS
    anchors = AnchorGenerator(sizes=((12, 24, 48),), aspect_ratios=((0.5, 1.0, 2.0),))
    return FasterRCNN(
        backbone,
        min_size=HEIGHT,
        max_size=max(VALIDATION_WIDTHS),
        rpn_anchor_generator=anchors,
        rpn_head=RPNHead(CHANNELS, anchors.num_anchors_per_location()[0]),
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=7, sampling_ratio=1),
        box_head=TwoMLPHead(CHANNELS * 7 * 7, 64),
        box_predictor=FastRCNNPredictor(64, CLASSES),
        box_batch_size_per_image=32,
    )


def sample(width: int) -> tuple[Tensor, dict[str, Tensor]]:
    """A bright square on a dark image, and its annotation."""
    x, y = torch.randint(HEIGHT - 32, (2,)).tolist()
    image = torch.rand(3, HEIGHT, width, device=DEVICE) / 4
    image[:, y : y + 32, x : x + 32] += 0.75
    boxes = torch.tensor([[x, y, x + 32, y + 32]], dtype=torch.float, device=DEVICE)
    return image, {"boxes": boxes, "labels": torch.tensor([1], device=DEVICE)}


def train(model: FasterRCNN, optimizer: torch.optim.Optimizer) -> None:
    model.train()
    for step in range(1, TRAINING_STEPS + 1):
        images, targets = zip(*(sample(128) for _ in range(TRAINING_BATCH)), strict=True)
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


@torch.inference_mode()
def evaluate(model: FasterRCNN, batch: int) -> None:
    model.eval()
    for first in range(0, len(VALIDATION_WIDTHS), batch):
        images = [sample(width)[0] for width in VALIDATION_WIDTHS[first : first + batch]]
        found = sum(len(output["boxes"]) for output in model(images))
        print(f"images {first + 1} to {first + len(images)}: {found} detections")


def main() -> None:
    args = start(__doc__, CARD_MB)
    model = faster_rcnn().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    train(model, optimizer)
    evaluate(model, TRAINING_BATCH if args.fixed else EVALUATION_BATCH)


if __name__ == "__main__":
    main()
