"""Modules and optimizers: their names, their facts, and which blocks are theirs."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from .. import _privacy
from .._holders import _raw, _tensors
from ._blocks import Blocks
from ._heap import Heap
from ._running import Name, Running

Facts = list[dict[str, Any]]

KV_CACHE = re.compile(r"(^|[._])(kv|[kv]_?cache|cache_[kv]|(key|value)_cache|past_key_values)")
_MAX_MODELS = 16
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_LIBRARIES = ("transformers", "diffusers", "timm")


def _table(module: object, name: str) -> list[tuple[str, object]]:
    """A module's children, parameters or buffers, under keys that may be shown."""
    table = _raw.field(module, name)
    pairs = _raw.items(table) if _raw.is_a(table, dict) else []
    shown = [(str(key) if type(key) is str else "", it) for key, it in pairs if it is not None]
    return [
        (key if key.isdigit() or _privacy.may_show_attribute(key) else "_", it) for key, it in shown
    ]


def _tree(root: object, name: str) -> Iterator[tuple[object, str, str]]:
    """Each module with its path and its group. A group adds up numbered siblings, and a layer with
    its named siblings, since one line of code often calls several."""
    seen, pending = {id(root)}, [(root, name, name, name)]
    while pending:
        module, path, pattern, group = pending.pop()
        yield module, path, group
        for key, child in _table(module, "_modules"):
            if id(child) not in seen:
                seen.add(id(child))
                step = re.sub(r"\d+", "*", key) if _raw.is_a(module, _CONTAINERS) else key
                own = f"{pattern}.{step}" + (f" ({_raw.class_name(type(child))})" * (step != key))
                stands_alone = step != key or module is root or _table(child, "_modules")
                inner = own if stands_alone else group
                pending.append((child, f"{path}.{key}", f"{pattern}.{step}", inner))


def _name(value: object, names: dict[int, Name]) -> str | None:
    """The user's name for an object, or the attribute under which a library has it."""
    name = names.get(id(value))
    if name is None or name.text == "self":
        return None
    if name.is_users:
        return name.text
    return name.text.rpartition(".")[2] if "." in name.text and name.text[-1] != "]" else None


def label(
    heap: Heap, running: Running, names: dict[int, Name], blocks: Blocks
) -> tuple[Facts, Facts, dict[int, str]]:
    """Labels the blocks, and returns the facts of the models and of the optimizers, and the group
    of each module by its id."""
    children = {id(it) for module in heap.modules for _, it in _table(module, "_modules")}
    called = {id(call.get("self")) for call in running.module_calls()}
    trained = {id(it) for optimizer in heap.optimizers for it in _parameters(optimizer)}
    models: Facts = []
    groups: dict[int, str] = {}
    # The models that have names come first, since others may share their modules.
    for root in sorted(heap.modules, key=lambda it: id(it) not in names):
        if id(root) not in children:
            name = _name(root, names) or _raw.class_name(type(root))
            tree = [it for it in _tree(root, name) if id(it[0]) not in groups]
            groups.update((id(module), group) for module, _, group in tree)
            is_running = any(id(module) in called for module, *_ in tree)
            is_in_use = is_running or any(id(module) in names for module, *_ in tree)
            facts = _label_model(tree, blocks, trained, is_in_use)
            if facts["bytes"] or (is_running and facts["bytes_anywhere"]):
                models.append({"name": name, "is_running": is_running, **facts})
    optimizers = [_label_optimizer(it, names, blocks) for it in heap.optimizers]
    models.sort(key=lambda model: -model["bytes"])
    return models[:_MAX_MODELS], [it for it in optimizers if it["parameters"]], groups


def _label_model(
    tree: list[tuple[object, str, str]], blocks: Blocks, trained: set[int], is_in_use: bool
) -> dict[str, Any]:
    parameters: dict[int, object] = {}
    for module, path, group in tree:
        owned = [("parameters", key, it) for key, it in _table(module, "_parameters")]
        parameters.update((id(it), it) for *_, it in owned)
        owned += [("gradients", f"{key}.grad", _tensors.gradient(it)) for _, key, it in owned]
        for key, buffer in _table(module, "_buffers"):
            owned.append(("kv_cache" if KV_CACHE.search(key) else "buffers", key, buffer))
        for role, key, tensor in owned:
            for block in blocks.under(tensor):
                if block.role is None:
                    block.role, block.module, block.name = role, group, f"{path}.{key}"
                block.is_in_use |= is_in_use
                block.is_trained |= id(tensor) in trained
    dtypes = Counter[str]()
    for tensor in (part for it in parameters.values() for part in _tensors.plain_parts(it)):
        dtypes[_tensors.dtype(tensor)] += _tensors.size(tensor)
    own = [block for it in parameters.values() for block in blocks.under(it)]
    packages = {_raw.class_module(type(module)).partition(".")[0] for module, *_ in tree}
    flagged = [it for it, *_ in tree if _raw.field(it, "gradient_checkpointing") is True]
    return {
        "library": next((it for it in _LIBRARIES if it in packages), ""),
        "site": max(own, key=lambda block: block.size).site if own else None,
        "is_old": all(block.is_old for block in own),
        "bytes": blocks.size_of(list(parameters.values())),
        "bytes_anywhere": dtypes.total(),
        "dtype": max(dtypes, key=dtypes.__getitem__, default=""),
        "is_training": any(_raw.field(it, "training") is True for it, *_ in tree),
        "checkpoints": any(_raw.field(it, "training") is True for it in flagged),
        "checkpoints_in_vain": any(_raw.field(it, "training") is False for it in flagged),
    }


def _groups(optimizer: object) -> list[Any]:
    groups = _raw.field(optimizer, "param_groups")
    return (
        [it for it in _raw.elements(groups) if _raw.is_a(it, dict)] if type(groups) is list else []
    )


def _parameters(optimizer: object) -> list[object]:
    lists = [dict.get(group, "params") for group in _groups(optimizer)]
    found = [it for each in lists if type(each) is list for it in _raw.elements(each)]
    return [it for it in found if _raw.is_a(it, _tensors.TENSOR)]


def trained_parameters(heap: Heap) -> set[int] | None:
    """The ids of the parameters that optimizers update. None if an optimizer works on copies or on
    shards, so that the parameters which it serves cannot be told."""
    owned = [it for optimizer in heap.optimizers for it in _parameters(optimizer)]
    in_modules = {id(it) for module in heap.modules for _, it in _table(module, "_parameters")}
    is_direct = all(id(it) in in_modules and _tensors.tensor_address(it) for it in owned)
    return set(map(id, owned)) if owned and is_direct else None


def _label_optimizer(optimizer: object, names: dict[int, Name], blocks: Blocks) -> dict[str, Any]:
    parameters = [it for it in _parameters(optimizer) if _tensors.requires_grad(it)]
    gradients = list(map(_tensors.gradient, parameters))
    state, table = [], _raw.field(optimizer, "state")
    owned = [("parameters", it, None) for it in parameters]
    owned += [("gradients", it, None) for it in gradients]
    for parameter, entries in _raw.items(table) if _raw.is_a(table, dict) else ():
        module = next((block.module for block in blocks.under(parameter)), None)
        for _, entry in _raw.items(entries) if _raw.is_a(entries, dict) else ():
            members = _raw.elements(entry) if type(entry) is list else [entry]
            state += members
            owned += [("optimizer_state", it, module) for it in members]  # type: ignore[misc]
    for role, tensor, module in owned:
        for block in blocks.under(tensor):
            if block.role is None:
                block.role, block.module = role, module
            block.is_in_use |= id(optimizer) in names

    def option(key: str) -> object:
        return next((dict.get(group, key) for group in _groups(optimizer)), None)

    fused, foreach, momentum = map(option, ("fused", "foreach", "momentum"))
    return {
        "class": _raw.class_name(type(optimizer)),
        "name": _name(optimizer, names),
        "fused": fused if type(fused) is bool else None,
        "foreach": foreach if type(foreach) is bool else None,
        "has_momentum": type(momentum) is float and momentum > 0,
        "parameters": blocks.size_of(parameters),
        "gradients": blocks.size_of(gradients),
        "state": blocks.size_of(state),
    }
