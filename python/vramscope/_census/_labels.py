"""Labels the blocks that are no module's or optimizer's: inputs, what graphs keep, and the rest."""

from collections import defaultdict

import torch

from .._holders import _raw, _tensors
from . import _models
from ._blocks import Block, Blocks
from ._heap import Heap
from ._links import Graphs, referents
from ._running import Name, Running


def label(
    heap: Heap, running: Running, names: dict[int, Name], blocks: Blocks, on_stack: set[int]
) -> str | None:
    """`on_stack` has the ids of tensors that only running frames have. Returns the module of the
    largest parameter that a graph leads to and that no optimizer has."""
    for call in running.module_calls()[:1]:
        arguments = [it for key in ("args", "kwargs") for it in referents(call.get(key))]
        nested = [
            it
            for each in arguments
            if _raw.is_a(each, (list, tuple, dict))
            for it in referents(each)
        ]
        for tensor in arguments + nested:
            for block in blocks.under(tensor):
                if block.role is None and not _tensors.graph_of(tensor):
                    # A batch that is a small slice comes from data that outlives the step.
                    is_data = _tensors.is_small_view(tensor)
                    block.role, block.is_in_use = "inputs", not is_data
                    block.is_old |= is_data
    young: list[object] = []
    old: list[object] = []
    for tensor in heap.tensors:
        name, owned = names.get(id(tensor)), list(blocks.under(tensor))
        for block in owned:
            if name and name.is_users and not block.is_named:
                block.name, block.is_named = block.name or name.text, True
            if name and block.role is None and _models.KV_CACHE.search(name.text):
                block.role = "kv_cache"
            is_passing = not name.is_users if name else id(tensor) in on_stack
            block.is_in_use |= is_passing and not block.is_old
        (old if any(block.is_old for block in owned) else young).extend(_tensors.graph_of(tensor))
    untrained = _label_graphs(young, old, _models.trained_parameters(heap), blocks)
    return max(untrained, key=lambda block: block.size).module if untrained else None


def _label_graphs(
    young: list[object], old: list[object], trained: set[int] | None, blocks: Blocks
) -> list[Block]:
    """What the graphs of this step's tensors keep are activations. An older graph is only held.
    Returns the blocks of the parameters in them that no optimizer has."""
    graphs = Graphs()
    before: dict[int, list[int]] = defaultdict(list)
    saved: dict[int, list[Block]] = {}
    needed: list[int] = []
    untrained: list[Block] = []
    for roots, is_current in ((young, True), (old, False)):
        for node, following, tensors in graphs.nodes(roots):
            for each in following:
                before[id(each)].append(id(node))
            kept = [block for tensor in tensors for block in blocks.under(tensor)]
            if _raw.class_name(type(node)) == "AccumulateGrad":
                if all(_is_untrained(tensor, trained) for tensor in tensors):
                    untrained += kept
                else:
                    needed.append(id(node))
                continue
            saved[id(node)] = [block for block in kept if block.role in (None, "activations")]
            for block in saved[id(node)]:
                if block.role is None:
                    block.role = "held" if block.is_old and not is_current else "activations"
                    block.is_in_use |= not block.is_old
    if not untrained:
        return []
    serving = set(needed)
    while needed:
        fresh = set(before[needed.pop()]) - serving
        serving |= fresh
        needed += fresh
    for is_unowned in (True, False):
        for key, each in saved.items():
            for block in each if (key not in serving) == is_unowned else ():
                block.is_unowned = is_unowned and block.role == "activations"
    return untrained


def _is_untrained(leaf: object, trained: set[int] | None) -> bool:
    """Any other leaf than a parameter may have been given its gradient on purpose."""
    return trained is not None and type(leaf) is torch.nn.Parameter and id(leaf) not in trained
