"""A leak that no Python object holds, modelled on Detic.

The detector widens degenerate proposals in place. `torch.max` saves a view of `boxes` for its
backward pass, and writing the result into `boxes` makes that pass part of the view's own history.
No loss depends on the proposals, so backward never frees what was saved. The cycle is inside
autograd, where `gc.collect()` cannot see it.

    vramscope run examples/autograd_cycle.py            # leak
    vramscope run examples/autograd_cycle.py --fixed    # healthy

The fix detaches the predictions before decoding them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import DEVICE, start

STEPS = 150
BATCH = 4
SIDE = 64
STRIDE = 4
PROPOSALS = 100


def propose(scores: Tensor, distances: Tensor) -> Tensor:
    """One image's best boxes, from each cell's score and its distances to the four edges."""
    cells = scores.flatten().topk(PROPOSALS).indices
    x, y = cells % scores.shape[1], cells // scores.shape[1]
    left, top, right, bottom = distances.flatten(1)[:, cells]
    boxes = torch.stack([x - left, y - top, x + right, y + bottom], dim=1) * STRIDE
    boxes[:, 2] = torch.max(boxes[:, 2], boxes[:, 0] + 1)
    boxes[:, 3] = torch.max(boxes[:, 3], boxes[:, 1] + 1)
    return boxes


def main() -> None:
    args = start(__doc__)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 5, 1),
    ).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for step in range(1, STEPS + 1):
        images = torch.rand(BATCH, 3, SIDE, SIDE, device=DEVICE)
        targets = torch.rand(BATCH, 5, SIDE // STRIDE, SIDE // STRIDE, device=DEVICE)
        maps = model(images)
        predictions = maps.detach() if args.fixed else maps
        proposals = [propose(image[0], image[1:].relu()) for image in predictions]
        loss = F.smooth_l1_loss(maps, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}, {sum(map(len, proposals))} proposals")


if __name__ == "__main__":
    main()
