"""The objects of the few classes that a census needs, from one pass over the collector's lists."""

import gc
from itertools import compress
from types import FunctionType, GeneratorType
from typing import Any

import torch

from .. import _versions
from .._holders import _tensors
from ._blocks import Blocks

_CLASSES: tuple[type, ...] = (
    _tensors.TENSOR,
    torch.nn.Module,
    torch.optim.Optimizer,
    BaseException,
    FunctionType,
    GeneratorType,
    torch.utils.data.dataloader._BaseDataLoaderIter,
    torch.cuda.CUDAGraph,
)
_MAX_ASKED = 16  # Looking for the referrers of each tensor costs a comparison with every reference.


class Heap:
    """Each list has one reference to each of its objects, and the census has no other at first."""

    def __init__(self) -> None:
        gc.unfreeze()
        objects = gc.get_objects()
        # To hash a class may run its code, so classes go by their ids.
        classes = dict(zip(map(id, map(type, objects)), map(type, objects), strict=True))
        wanted = {key for key, cls in classes.items() if issubclass(cls, _CLASSES)}
        objects = list(compress(objects, map(wanted.__contains__, map(id, map(type, objects)))))
        self.lists: list[list[Any]] = [[] for _ in _CLASSES]
        places = {
            key: next(at for at, base in enumerate(_CLASSES) if issubclass(classes[key], base))
            for key in wanted
        }
        for value in objects:
            self.lists[places[id(type(value))]].append(value)
        self.tensors, self.modules, self.optimizers, self.exceptions = self.lists[:4]
        self.functions, self.generators, self.loader_passes, self.graphs = self.lists[4:]
        _versions.adopt(self.tensors)

    def only_on_stacks(self, blocks: Blocks) -> set[int]:
        """The ids of those of the step's largest tensors that no object refers to. A running frame
        has each of them, perhaps in the middle of an expression, so none is garbage."""

        def size(tensor: object) -> int:
            block = blocks.get(_tensors.tensor_address(tensor))
            return 0 if block is None or block.is_old else block.size

        asked = tuple(sorted(filter(size, self.tensors), key=size)[-_MAX_ASKED:])
        referrers = gc.get_referrers(*asked) if asked else []
        others = [it for it in referrers if it is not asked and it is not self.tensors]
        return set(map(id, asked)).difference(map(id, gc.get_referents(*others)))
