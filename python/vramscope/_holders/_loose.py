"""Objects that no variable reaches: garbage, and what native code or a running expression holds.

The two are told apart as the collector would do it, but with nothing freed. An object with more
references than these objects account for is held from outside, and so is all that it leads to.
"""

import gc
import sys
from collections import defaultdict
from itertools import chain, compress, count, repeat
from operator import is_, not_
from time import thread_time
from types import GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType

from .. import _versions
from . import _orphans, _paths, _raw, _tensors
from ._roots import GARBAGE, HIDDEN, UNNAMED, Root
from ._walk import Walk

# Any subset may be examined: a reference from beyond it only makes an object look alive.
MAX_LOOSE = 200_000
# How many to take from each of the collector's generations, where all cannot be examined.
_NEWEST = 15_000

_SKIPPED = set(map(id, (tuple, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType)))


def explore(walk: Walk, deadline: float) -> None:
    """Walks on from the objects that it has not reached."""
    reached_all = walk.complete
    if not reached_all:
        walk.give_up()
    pool = _unreached(gc.get_objects(), walk.seen) if reached_all else []
    if not reached_all or len(pool) > MAX_LOOSE * walk.scale:
        pool.clear()
        pool = _unreached(_newest(walk), walk.seen)
        walk.cut_short = True
    walk.exclude([pool])
    try:
        _explore(walk, pool, reached_all, deadline)
    finally:
        pool.clear()  # It holds the search's own objects too, which may lead back to it.


def _explore(walk: Walk, pool: list[object], reached_all: bool, deadline: float) -> None:
    links = link(pool, walk.seen, deadline)
    if links is None:
        walk.cut_short = True
        return
    held = held_from_outside(pool, links)
    cycles = garbage_cycles(links, held)
    # What an unfinished walk has left out would pass for having no variable.
    outside = [pool[index] for index in held] if reached_all else []
    orphans = [value for value in pool if _raw.is_a(value, _tensors.TENSOR)] if reached_all else []

    # A node's hooks look held from outside, and would pass for having no variable.
    _orphans.explore_hooked(walk, orphans, deadline)

    for value in outside:
        if walk.is_plain(value) and id(value) not in walk.seen:
            walk.start_from_all(Root(UNNAMED, "", ""), [value])
    walk.work_off_backlog(deadline)

    alike = defaultdict(list)
    for cycle in cycles:
        member = _paths.most_telling([pool[index] for index in cycle])
        alike[_paths.identify(member)].append(member)
        if thread_time() >= deadline:
            walk.cut_short = True
            break
    for name, members in alike.items():
        walk.start_from_all(Root(GARBAGE, name, ""), members)
    walk.work_off_backlog(deadline)

    # A tensor that C++ owns keeps its Python object, so that it too looks held from outside.
    tensors = [value for value in outside if _raw.is_a(value, _tensors.TENSOR)]
    hidden = [tensor for tensor in tensors if not _tensors.has_native_owner(tensor)]
    walk.start_from_all(Root(HIDDEN, "", ""), hidden)
    walk.work_off_backlog(deadline)

    _orphans.explore(walk, list(filter(_tensors.has_native_owner, orphans)), deadline)


def everything() -> list[object]:
    return _unreached(gc.get_objects(), set())


def _newest(walk: Walk) -> list[object]:
    """The last that each generation has gained, but for the search's own, which follow `walk`."""
    young, *older = (gc.get_objects(generation) for generation in range(3))
    end = next(compress(count(), map(is_, young, repeat(walk))), len(young))
    return [value for each in (young[:end], *older) for value in each[-_NEWEST:]]


def _unreached(objects: list[object], seen: set[int]) -> list[object]:
    """Those not seen, but for tuples and descriptors, which are many. `link` adds the tuples that
    matter."""
    skipped = map(_SKIPPED.__contains__, map(id, map(type, objects)))
    kept = list(compress(objects, map(not_, skipped)))
    pool = list(compress(kept, map(not_, map(seen.__contains__, map(id, kept)))))
    _versions.adopt(pool)
    return pool


def link(pool: list[object], seen: set[int], deadline: float) -> list[list[int]] | None:
    """Each object's references within the pool, which grows by the tuples they lead to."""
    positions = {id(value): index for index, value in enumerate(pool)}
    links: list[list[int]] = []
    for value in pool:
        if len(links) % 64 == 0 and thread_time() >= deadline:
            return None
        targets = []
        for target in filter(gc.is_tracked, gc.get_referents(value)):
            key = id(target)
            if type(target) is tuple and key not in positions and key not in seen:
                positions[key] = len(pool)
                pool.append(target)
            if key in positions:
                targets.append(positions[key])
        links.append(targets)
    return links


def held_from_outside(pool: list[object], links: list[list[int]]) -> list[int]:
    """Those with more references than `links` account for."""
    pool.append([])  # Shows how many references an object has when only the pool holds it.
    counts = list(map(sys.getrefcount, pool))
    pool.pop()
    baseline = counts.pop()
    for target in chain.from_iterable(links):
        counts[target] -= 1
    return [index for index, left in enumerate(counts) if left > baseline]


def garbage_cycles(links: list[list[int]], held: list[int]) -> list[list[int]]:
    """Cycles from which all the garbage can be reached."""
    done, pending = set(held), list(held)
    while pending:
        fresh = set(links[pending.pop()]) - done
        done |= fresh
        pending += fresh
    referrers = {
        target: source
        for source, targets in enumerate(links)
        if source not in done
        for target in targets
    }
    cycles = []
    for index in referrers:
        climbed = []
        while index in referrers and index not in done:
            done.add(index)
            climbed.append(index)
            index = referrers[index]
        if index in climbed:
            cycles.append(climbed[climbed.index(index) :])
    return cycles
