"""The live blocks of a device, and what has been learnt of each."""

from collections.abc import Iterator
from dataclasses import dataclass

from .._holders import _tensors


@dataclass(slots=True)
class Block:
    """`src/diagnose/census/inventory.rs` explains the flags."""

    size: int
    site: int
    is_old: bool
    tensor: object = None  # The largest tensor that was found on it.
    role: str | None = None
    module: str | None = None
    name: str | None = None
    is_named: bool = False
    is_in_use: bool = False
    is_trained: bool = False
    is_unowned: bool = False
    is_kept: bool = False  # Whether a keeper has it.


class Blocks(dict[int, Block]):
    """The blocks by address."""

    def under(self, value: object) -> Iterator[Block]:
        """The blocks of a tensor, each of which then knows a tensor of its own. Anything but a
        tensor has none."""
        for tensor in _tensors.plain_parts(value):
            block = self.get(_tensors.tensor_address(tensor))
            if block is not None:
                if block.tensor is None or _tensors.size(tensor) > _tensors.size(block.tensor):
                    block.tensor = tensor
                yield block

    def size_of(self, values: list[object]) -> int:
        """The bytes of the blocks of these tensors, each counted once."""
        return sum({id(it): it.size for value in values for it in self.under(value)}.values())
