"""Which of the references that a user can drop keep each block alive.

The owners are the user's variables, the results and the exception that a shell has kept, and the
garbage. As in `_keepers`, this is a trial deletion, but of all of them at once. It first marks what
the libraries reach without them. Among the other objects, one with more references than those
objects and the owners account for is held from outside, and pins all that it leads to.
"""

import gc
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import not_
from time import thread_time
from typing import Any, NamedTuple

import torch

from .. import _versions
from .._holders import _loose, _paths, _raw, _roots, _tensors
from .._hooks import _notebook
from . import _keepers
from ._blocks import Blocks
from ._links import Graphs
from ._running import Running

_OUTPUT = re.compile(r"_{1,3}|_\d+")
_SECONDS = 40.0
_LEVEL = 100_000  # How many objects' references are read at once.


class Owner(NamedTuple):
    """`roots` has an object's id for each reference that goes with it, and so no references."""

    kind: str
    name: str
    description: str
    place: str
    roots: list[int]


class Claim(NamedTuple):
    """Each owner's index, with whether it needs no graph to reach the block."""

    owners: tuple[tuple[int, bool], ...]
    is_pinned: bool


def _table(shell: object, name: str) -> dict[Any, Any]:
    """The shell's attributes are read in the ordinary way, which runs no code of the job's."""
    table = getattr(shell, name, None)
    return table if type(table) is dict else {}


def _outputs(shell: object) -> Iterator[Owner]:
    """IPython has a result in `Out`, under `_` and `_4` in two namespaces, and in two objects."""
    shown, hidden = _table(shell, "user_ns"), _table(shell, "user_ns_hidden")
    names = [it for it in hidden if type(it) is str and _OUTPUT.fullmatch(it)]
    hook = getattr(shell, "displayhook", None)
    result = _raw.field(getattr(shell, "last_execution_result", None), "result")
    numbered = _raw.items(hidden.get("_oh", {}))
    references = [
        *((f"Out[{number}]", value) for number, value in numbered if type(number) is int),
        *((name, hidden[name]) for name in names),
        *((name, shown[name]) for name in names if name in shown and shown[name] is hidden[name]),
        *((name, _raw.field(hook, name)) for name in ("_", "__", "___")),
    ]
    owners: dict[int, Owner] = {}
    for name, value in references:
        if gc.is_tracked(value):
            owner = Owner("output", name, _paths.describe(value), "", [])
            owners.setdefault(id(value), owner).roots.append(id(value))
    if id(result) in owners:
        owners[id(result)].roots.append(id(result))
    yield from owners.values()


def variables() -> Iterator[tuple[str, str, object]]:
    """The place, the name and the value of each variable of the user's. Those that can be dropped
    at the prompt, or in the script's own code, have no place."""
    shell = _notebook.shell()
    hidden = _table(shell, "user_ns_hidden")
    main = _table(shell, "user_ns") or vars(sys.modules["__main__"])
    scopes = _roots.Scopes(())
    # These lead to everything, and no variable of the user's is what keeps them.
    everlasting = set(map(id, [shell, *scopes.boundaries()]))
    for place, pairs in scopes.of(_roots.USER):
        is_global = place.startswith("global")
        is_main = is_global and len(pairs) == len(main)
        is_main = is_main and all(type(key) is str and main.get(key) is it for key, it in pairs)
        for name, value in pairs:
            if type(name) is not str or not name.isidentifier() or not gc.is_tracked(value):
                continue
            is_shells = is_main and name in hidden and hidden[name] is value
            is_pythons = name.startswith("__") and name.endswith("__") and len(name) > 4
            is_imported = _raw.is_a(value, type) and not _roots.is_users_class(value)
            if not (is_shells or is_pythons or is_imported or id(value) in everlasting):
                yield "" if is_main else place, name, value


def _variables() -> Iterator[Owner]:
    kinds = (("model", torch.nn.Module), ("optimizer", torch.optim.Optimizer))
    for place, name, value in variables():
        kind = next((kind for kind, cls in kinds if _raw.is_a(value, cls)), "variable")
        yield Owner(kind, name, _paths.describe(value), place, [id(value)])


def _exceptions(running: Running) -> Iterator[Owner]:
    """The finished frames of the exception that is being handled, and of the shell's last one."""
    taken = set(map(id, running.everywhere))
    for kind in ("handler", "shell"):
        errors = [error for each, error in _keepers.current_errors(running) if each == kind]
        frames = {id(frame) for error in errors for frame in _keepers.frames_of(error)} - taken
        taken |= frames
        yield Owner(kind, "", "", "", list(frames))


def _marked(boundaries: set[int]) -> set[int]:
    """The ids of all that the modules and the running frames' globals reach without passing
    `boundaries`. It goes a level at a time, which needs no loop in Python over the objects."""
    pending = _roots.Scopes(()).boundaries()
    seen = boundaries | set(map(id, pending))
    while pending:
        level, pending[-_LEVEL:] = pending[-_LEVEL:], []
        found = list(filter(gc.is_tracked, gc.get_referents(*level)))
        fresh = dict(zip(map(id, found), found, strict=True))
        keys = fresh.keys() - seen
        seen |= keys
        pending += map(fresh.__getitem__, keys)
    return seen - boundaries


def _unmarked(marked: set[int]) -> list[object]:
    objects = gc.get_objects()
    pool = list(compress(objects, map(not_, map(marked.__contains__, map(id, objects)))))
    _versions.adopt(pool)
    return pool


def _reach(starts: Iterable[int], links: list[list[int]], within: set[int] | None) -> set[int]:
    reached, pending = set[int](), set(starts)
    while pending := (pending if within is None else pending & within):
        reached |= pending
        pending = {target for entry in pending for target in links[entry]} - reached
    return reached


def _addresses(tensors: list[object], graphs: Graphs) -> dict[int, bool]:
    """The address of each block that these keep alive, with whether that needs no graph."""
    found: dict[int, bool] = {}
    for tensor, through_graph in graphs.tensors(tensors):
        found.setdefault(_tensors.tensor_address(tensor), not through_graph)
    return found


def find(running: Running, blocks: Blocks) -> tuple[list[Owner], dict[int, Claim]]:
    """The owners, and the claim on each block. If the heap is too large, there are no owners."""
    gc.unfreeze()
    owners = [*_variables(), *_outputs(_notebook.shell()), *_exceptions(running)]
    marked = _marked({root for owner in owners for root in owner.roots})
    pool = _unmarked(marked)
    try:
        links = _loose.link(pool, marked, thread_time() + _SECONDS)
        claims = {} if links is None else _claims(owners, pool, links, blocks)
    finally:
        pool.clear()  # It has this search's own objects too, which may lead back to it.
    return owners, {address: claims.get(address, Claim((), True)) for address in blocks}


def _claims(
    owners: list[Owner], pool: list[object], links: list[list[int]], blocks: Blocks
) -> dict[int, Claim]:
    """Adds the garbage to `owners`."""
    index = {key: at for at, key in enumerate(map(id, pool))}
    roots = [[index[root] for root in owner.roots if root in index] for owner in owners]
    tensors = {at for at in range(len(pool)) if _raw.is_a(pool[at], _tensors.TENSOR)}
    storages = {at for at in range(len(pool)) if _raw.is_a(pool[at], _tensors.STORAGE)}
    # A tensor that C++ owns lives as long as its graph, its parameter or its views.
    native = [at for at in tensors if _tensors.has_native_owner(pool[at])]
    known = [*links, *roots, native if _versions.NATIVE_OWNER_HOLDS_OBJECT else []]
    # A shell has its exception in many places, and replaces them all at once.
    frames = {at for it, each in zip(owners, roots, strict=True) if not it.name for at in each}
    outside = list(set(_loose.held_from_outside(pool, known)) - frames - storages)

    owned = [at for each in roots for at in each]
    cycles = _loose.garbage_cycles(links, [*outside, *owned, *native])
    owners.append(Owner("garbage", "", "", "", []))
    roots.append([at for cycle in cycles for at in cycle])

    # This comes first, since following a tensor's links gives new objects to others.
    of_libraries = _libraries_tensors(index)
    # Only the objects that lead to a block are followed for each owner.
    referrers: list[list[int]] = [[] for _ in pool]
    for source, targets in enumerate(links):
        for target in targets:
            referrers[target].append(source)
    ends = {at for at in tensors if _may_keep(pool[at], blocks)} | storages
    leading = _reach(ends, referrers, None)

    def kept_by(starts: list[int], within: set[int], others: list[object]) -> dict[int, bool]:
        reached = _reach(starts, links, within)
        direct = {_tensors.storage_address(pool[at]): True for at in reached & storages}
        return _addresses([pool[at] for at in reached & tensors] + others, Graphs()) | direct

    claims = defaultdict(list)
    pinned = kept_by(outside, leading - frames, of_libraries)
    for number, starts in enumerate(roots):
        for address, is_direct in kept_by(starts, leading, []).items():
            claims[address].append((number, is_direct))
    return {address: Claim(tuple(each), address in pinned) for address, each in claims.items()}


def _may_keep(tensor: object, blocks: Blocks) -> bool:
    has_links = any(link is not None for link in _tensors.tensor_links(tensor))
    return has_links or _tensors.tensor_address(tensor) in blocks


def _libraries_tensors(unmarked: dict[int, int]) -> list[object]:
    objects = gc.get_objects()
    tensors = compress(objects, map(issubclass, map(type, objects), repeat(_tensors.TENSOR)))
    return [it for it in tensors if id(it) not in unmarked]
