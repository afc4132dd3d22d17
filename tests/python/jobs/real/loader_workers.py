"""DataLoader workers, started as the first argument says: 3 epochs of 10 batches."""

import sys

import torch
from torch.utils.data import DataLoader

from common import device, finish, network, pairs, train_step


def main(method):
    model = network().to(device())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    loader = DataLoader(
        pairs(80),
        batch_size=8,
        shuffle=True,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=method == "spawn",
        pin_memory=device() == "cuda",
    )
    for _ in range(3):
        for batch in loader:
            train_step(model, optimizer, *(it.to(device(), non_blocking=True) for it in batch))
    finish()


if __name__ == "__main__":
    main(sys.argv[1])
