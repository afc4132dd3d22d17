"""What a copy of the process runs for `vramscope.inspect`: each live block's role and owners.

`src/diagnose/inspection/observed.rs` describes the result.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _holders
from .._holders import _tensors, _wording
from . import _labels, _models, _owners
from ._blocks import Block, Blocks
from ._heap import Heap
from ._running import Running

Json = dict[str, Any]

_MAX_TENSORS = 12  # For each device.
_MAX_SEARCHED = 32  # How many sets of blocks each search is for,
_MAX_ADDRESSES = 2000  # and how many blocks of each.
_SECONDS = 8.0


def observe(pools: Sequence[Json], thread: int) -> Json:
    """`thread` is the one that called `inspect`."""
    sites = [(number, at) for number, it in enumerate(pools) for at in range(len(it["sites"]))]
    numbers = {site: number for number, site in enumerate(sites)}
    live = [
        (at, *it) for at, pool in enumerate(pools) for s in pool["segments"] for it in s["live"]
    ]
    blocks = Blocks({it[1]: Block(it[2], numbers[it[0], it[4]], False) for it in live})
    slack = {address: size - requested for _, address, size, requested, _ in live}
    with _tensors.undisturbed():
        # This counts references, so it comes before anything else has taken any.
        owners, claims = _owners.find(Running(thread), blocks)
        groups_of_modules = _label(thread, blocks)
        facts = {address: _facts(block) for address, block in blocks.items()}

    # Blocks that no owner explains are told apart by their sizes, since they may have many holders.
    alike: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for address in sorted(blocks, key=lambda it: -blocks[it].size):
        block, claim = blocks[address], claims[address]
        magnitude = block.size.bit_length() if claim.is_pinned else 0
        is_garbage = [owners[at].kind for at, _ in claim.owners] == ["garbage"]
        is_asked = block.role is None or is_garbage
        alike[claim, is_asked, block.site * claim.is_pinned, magnitude].append(address)
    found = _search(alike, blocks)

    groups: dict[tuple[Any, ...], Json] = {}
    tensors, listed = [], Counter[int]()
    claim_of = {address: at for at, each in enumerate(alike.values()) for address in each}
    for address in sorted(blocks, key=lambda it: -blocks[it].size):
        block, (is_wide, tensor) = blocks[address], facts[address]
        pool, site = sites[block.site]
        module = block.module
        if block.role == "activations":
            module = groups_of_modules.get(pools[pool]["sites"][site].get("module", 0))
        shared = {"pool": pool, "site": site, "claim": claim_of[address], "role": block.role}
        shared |= {"module": module, "is_wide": is_wide}
        empty = {"at": len(groups), "bytes": 0, "slack": 0, "blocks": 0}
        group = groups.setdefault(tuple(shared.values()), shared | empty)
        group["bytes"] += block.size
        group["slack"] += slack[address]
        group["blocks"] += 1
        if tensor and listed[pool] < _MAX_TENSORS:
            listed[pool] += 1
            tensors.append({"group": group["at"], "bytes": block.size, **tensor})
    return {
        "owners": [owner._replace(roots=[])._asdict() for owner in owners],
        "claims": [key[0]._asdict() | {"found": found.get(key)} for key in alike],
        "groups": list(groups.values()),
        "tensors": tensors,
    }


def _label(thread: int, blocks: Blocks) -> dict[int, str]:
    """Gives the blocks their roles, and returns the group of each module by its id."""
    running, heap = Running(thread), Heap()
    names = running.names()
    groups = _models.label(heap, running, names, blocks)[2]
    _labels.label(heap, running, names, blocks, set())
    return groups


def _facts(block: Block) -> tuple[bool, Json | None]:
    """Whether the block has parameters in float32, and its tensor. It then lets go of the tensor,
    which a search would otherwise find in no variable."""
    tensor, block.tensor = block.tensor, None
    if tensor is None:
        return False, None
    dtype = _tensors.dtype(tensor)
    seen = {"shape": _tensors.shape(tensor), "dtype": dtype, "name": block.name}
    return block.role == "parameters" and dtype == "float32", seen


def _search(
    alike: Mapping[tuple[Any, ...], list[int]], blocks: Blocks
) -> dict[tuple[Any, ...], _holders.Holder]:
    """Holders for the largest sets of blocks that are pinned, are garbage or have no role."""
    found: dict[tuple[Any, ...], _holders.Holder] = {}
    for is_pinned in (False, True):
        keys = [key for key in alike if key[0].is_pinned == is_pinned and (is_pinned or key[1])]
        keys.sort(key=lambda key: -sum(blocks[it].size for it in alike[key]))
        groups = [
            _holders.Group(alike[key][:_MAX_ADDRESSES], False) for key in keys[:_MAX_SEARCHED]
        ]
        hidden = {name: value for _, name, value in _owners.variables()} if is_pinned else {}
        holders = _holders.search(groups, _SECONDS, hidden=hidden) if groups else []
        found.update(zip(keys, holders, strict=False))
    # What a hidden variable has seems to be in none.
    return {
        key: holder
        for key, holder in found.items()
        if not (key[0].owners and _wording.IN_NO_VARIABLE in holder.path)
    }
