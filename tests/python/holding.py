"""What the tests of the holder search share. They run it in process, with vramscope off."""

import gc
import weakref

import pytest
import torch

from vramscope._holders import Group, search

AMPLE = 60.0  # Seconds, so that no answer depends on the machine's speed.
REGISTRY = {}


@pytest.fixture
def collector_off():
    """Garbage stays where a test leaves it."""
    gc.disable()
    yield
    REGISTRY.clear()
    gc.enable()


class Site:
    """Makes tensors, and remembers their addresses without keeping them."""

    def __init__(self, grad_mode=False):
        self.group = Group([], grad_mode)

    def note(self, tensor):
        self.group.addresses.append(tensor.untyped_storage().data_ptr())
        return tensor

    def one(self, size=8):
        return self.note(torch.ones(size))

    def many(self, count=12):
        return [self.one() for _ in range(count)]

    def holder(self, **options):
        (holder,) = search([self.group], AMPLE, **options)
        return holder


def weight():
    return torch.ones(8, requires_grad=True)


def make_garbage(site):
    record = {"features": (site.one(),)}
    record["self"] = record
    return weakref.ref(record["features"][0])
