"""Which blocks a guarded block may keep, and why. The walks run in a copy of the job.

The claims are those of `src/guard/verdict.rs`.
"""

import ast
import contextlib
import inspect
import linecache
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from time import thread_time
from types import FrameType
from typing import Any

import torch

from .. import _native
from .._holders import _loose, _raw, _tensors
from .._holders._roots import USER, Scope, Scopes
from .._holders._walk import NO_PARENT, Walk

# Time limits for the walks from the block's own variables and from all others. Running out of the
# first can fail a guarded block wrongly; running out of the second can only pass one.
_SECONDS_FOR_OWN, _SECONDS_FOR_OTHERS = 20.0, 2.0
# The walk avoids these packages' classes, which lead to tens of thousands of objects.
_LIBRARIES = {"", "torch", "_pytest", *sys.stdlib_module_names}
_RESULT = "<result>"
_COLLECTIONS = (list, dict, set, deque)
# Of two claims on one block, the earlier stands.
_ORDER = ("named", "listed", "inside", "graph")


def variables(frame: FrameType) -> dict[str, object]:
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(_native.frame_locals(frame))
    return dict(frame.f_locals)


def own_variables(frame: FrameType | None, before: dict[str, int]) -> dict[str, object]:
    """The variables that were assigned since `before`, and any that is a tensor, since a tensor
    hides nothing."""
    return {
        name: value
        for name, value in (variables(frame) if frame else {}).items()
        if before.get(name) != id(value) or _raw.is_a(value, _tensors.TENSOR)
    }


def _assignments(frame: FrameType | None) -> dict[str, set[int]]:
    """By variable, the lines of the statements that give it a whole new value."""
    lines: dict[str, set[int]] = defaultdict(set)
    source = linecache.getlines(frame.f_code.co_filename, frame.f_globals) if frame else []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse("".join(source))):
            if isinstance(node, ast.Assign | ast.AnnAssign):
                names = [it for it in ast.walk(node) if isinstance(it, ast.Name)]
                read = {it.id for it in names if isinstance(it.ctx, ast.Load)}
                for name in {it.id for it in names} - read:
                    lines[name].update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return lines


def _module_of(cls: type) -> str:
    name = vars(type)["__dict__"].__get__(cls).get("__module__")
    return name if type(name) is str else ""


class _OwnWalk(Walk):
    """A walk that stays out of classes, since what a class holds is not its instance's, and out of
    the test runner, which leads to every test."""

    def _visit(self, entry: int) -> None:
        value = self.objects[entry]
        if not (self._avoids(value) if _raw.is_a(value, type) else _is_pytests(type(value))):
            super()._visit(entry)

    def _avoids(self, cls: Any) -> bool:
        return True


class _OthersWalk(_OwnWalk):
    def _avoids(self, cls: Any) -> bool:
        return _module_of(cls).partition(".")[0] in _LIBRARIES


def _is_pytests(cls: type) -> bool:
    return not _raw.is_static(cls) and _module_of(cls).startswith("_pytest.")


def _reached(
    walk: Walk, scopes: Scopes, roots: Iterable[Scope], seconds: float
) -> Iterator[tuple[int, str, str]]:
    """Each block that the roots lead to, with the root's name and the claim that it makes."""
    with contextlib.closing(walk):
        walk.exclude(scopes.boundaries())
        walk.start_from(USER, roots)
        walk.work_off_backlog(thread_time() + seconds)
        for hit, address in walk.hits.items():
            root = hit
            while walk.parents[root] != NO_PARENT:
                root = walk.parents[root]
            name, value = walk.roots[root].name, walk.objects[root]
            if walk.in_graph[hit]:
                yield address, name, "graph"
            elif name == _RESULT or _raw.is_a(value, _tensors.TENSOR):
                yield address, name, "named"
            else:
                is_collection = any(type(value) is cls for cls in _COLLECTIONS)
                yield address, name, "listed" if is_collection else "inside"


def of_variables(
    blocks: dict[int, list[int]], frame: FrameType | None, own: dict[str, object], result: object
) -> tuple[dict[int, str], set[str]]:
    """The blocks that only the block's own variables and result hold, of all the user's variables.
    Also the variables that share theirs with another. Each block has the lines of its stack."""
    scopes = Scopes([frame] if frame else [])
    with _tensors.undisturbed():
        mine = [("", [(_RESULT, [result]), *own.items()])]
        found = list(_reached(_OwnWalk(set(blocks)), scopes, mine, _SECONDS_FOR_OWN))
        found.sort(key=lambda it: -_ORDER.index(it[2]))
        claims = {address: claim for address, _, claim in found}
        if inner := [(at, name) for at, name, claim in found if claim in ("listed", "inside")]:
            made = _assignments(frame)
            claims |= {at: "named" for at, name in inner if not made[name].isdisjoint(blocks[at])}
        scopes.hide(own)
        others = _reached(_OthersWalk(set(claims)), scopes, scopes.of(USER), _SECONDS_FOR_OTHERS)
        for address, _, _ in others if claims else ():
            claims.pop(address, None)
    kept = {name for address, name, claim in found if address in claims and claim != "named"}
    shared = {name for address, name, _ in found if address not in claims}
    return claims, shared - kept - {_RESULT}


def _parts(value: Any) -> list[object]:
    """The parts of an object that count as training state."""
    if _raw.is_a(value, _tensors.TENSOR):
        links = _tensors.tensor_links(value)
        parts = [it for it in links if _raw.is_a(it, _tensors.TENSOR)]
        gradients = [it for it in parts if not _tensors.is_part(value, it)]
        return [value, *gradients] if _raw.is_a(value, torch.nn.Parameter) else gradients
    attributes = dict(_raw.attributes(value))
    if _raw.is_a(value, torch.amp.GradScaler):
        return list(attributes.values())
    return [attributes.get(name) for name in ("state", "param_groups", "_buffers")]


def of_training_state(blocks: set[int]) -> dict[int, str]:
    """Parameters, buffers, gradients and the state of optimizers, whoever holds them."""
    kinds = (_tensors.TENSOR, torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
    with _tensors.undisturbed():
        owners = [value for value in _loose.everything() if issubclass(type(value), kinds)]
        state = [("", [("state", [part for owner in owners for part in _parts(owner)])])]
        found = _reached(_OwnWalk(blocks), Scopes([]), state, _SECONDS_FOR_OWN)
        return {address: "state" for address, _, claim in found if claim != "graph"}
