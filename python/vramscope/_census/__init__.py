"""Says what each live block of a device is, for the census and its remedies.

`_heap` lists the tensors, modules and optimizers, and `_running` the frames that were allocating.
`_labels` matches blocks with those. `_keepers` finds what would be freed if the variables that
`_code` shows to be dead, or the frames of an exception, were dropped.

This only observes: `src/diagnose/census/inventory.rs` describes the result, and Rust decides what
follows. It runs in a copy of the job, under the rules of `_holders`, and leaves no cycle behind
that the search for holders could take for the job's garbage.
"""

import sys
from collections.abc import Sequence
from json import dumps
from typing import Any

from .._holders import _tensors
from . import _keepers, _labels, _models, _running, _samples
from ._blocks import Block, Blocks
from ._heap import Heap
from ._running import Running

__all__ = ["take_stock"]

# A pass over the heap makes the copy duplicate it. A healthy job is not worth that beyond this many
# objects.
_MAX_HEAP_AT_PEAK = 20_000_000
_MAX_TENSORS = 24  # This many of the largest are listed, and the largest of this many sites.


def take_stock(
    live: Sequence[tuple[int, int, int, bool]],
    site_modules: Sequence[tuple[int, int]],
    thread: int,
    at_error: bool,
) -> str:
    """The inventory as JSON. `live` has each block's address, size and site, and whether it is from
    an earlier step. `site_modules` has the id of a module in which a site has allocated."""
    if not at_error and sys.getallocatedblocks() > _MAX_HEAP_AT_PEAK:
        return "null"
    blocks = Blocks({address: Block(size, site, old) for address, size, site, old in live})
    with _tensors.undisturbed():
        running, heap = Running(thread), Heap()
        # These two count references, so they come before anything else has taken any.
        on_stack = heap.only_on_stacks(blocks) if at_error else set()
        keepers = _keepers.find(heap, running, blocks)
        names = running.names()
        models, optimizers, groups = _models.label(heap, running, names, blocks)
        untrained = _labels.label(heap, running, names, blocks, on_stack)
        modules = {site: groups.get(module) for site, module in site_modules}
        inventory = {
            **_grouped(blocks, modules),
            "keepers": keepers,
            "models": models,
            "optimizers": optimizers,
            "ahead": running.calls_ahead(),
            "operands": running.operands(),
            "layer_width": running.layer_width(),
            "samples": _samples.latest(heap),
            "untrained": untrained,
            "in_backward": _running.is_in_backward(running.frames),
            "in_thread": running.in_thread,
        }
    return dumps(inventory, ensure_ascii=False)


def _grouped(blocks: Blocks, modules: dict[int, str | None]) -> dict[str, object]:
    """Adds up the blocks that are alike, and lists the largest tensors."""
    groups: dict[tuple[object, ...], dict[str, Any]] = {}
    tensors: list[dict[str, object]] = []
    sites: set[int] = set()
    for block in sorted(blocks.values(), key=lambda block: -block.size):
        facts = {
            "site": block.site,
            "role": "held" if block.is_kept else block.role,
            "module": block.module or modules.get(block.site),
            "is_old": block.is_old,
            "is_seen": block.tensor is not None,
            "is_named": block.is_named,
            "is_in_use": block.is_in_use or block.tensor is None,
            "is_trained": block.is_trained,
            "is_unowned": block.is_unowned and not block.is_kept,
        }
        group = groups.setdefault(tuple(facts.values()), {**facts, "bytes": 0, "at": len(groups)})
        group["bytes"] += block.size
        is_new_site = block.site not in sites and len(sites) < _MAX_TENSORS
        if block.tensor is not None and (is_new_site or len(tensors) < _MAX_TENSORS):
            sites.add(block.site)
            shape, dtype = _tensors.shape(block.tensor), _tensors.dtype(block.tensor)
            seen = {"bytes": block.size, "shape": shape, "dtype": dtype, "name": block.name}
            tensors.append({"group": group["at"], **seen})
    return {"groups": list(groups.values()), "tensors": tensors}
