"""The kind, the path and the one-line fix that are reported for each sort of holder."""

import _thread
import queue
from collections import deque
from collections.abc import Sequence
from types import AsyncGeneratorType, CellType, CoroutineType, FunctionType, GeneratorType
from typing import Any

import torch

from .. import _native
from . import _descent, _orphans, _paths, _raw, _tensors
from ._blame import Blame, Sample
from ._roots import AUTOCAST, GARBAGE, GRAPH_CYCLE, HIDDEN, UNNAMED, Root
from ._walk import Walk

Words = tuple[str, str, str]

IN_NO_VARIABLE = "in no variable (held by an unfinished expression, or by native code)"
_READ_THE_STACK = "follow the tensor from the line that allocated it"
NO_BLOCKS = ("unknown", "the site has no live blocks", _READ_THE_STACK)
OUT_OF_BUDGET = ("unknown", "the search ran out of time or space", _READ_THE_STACK)
_UNOWNED = "no Python object owns these blocks, so native code holds them"
NATIVE = (
    "unknown",
    _UNOWNED,
    "look for an extension or a library that keeps the tensors it is given, or for an autocast "
    "region that stays open",
)
NATIVE_IN_GRAD_MODE = (
    "unknown",
    _UNOWNED,
    "look for an extension or a library that keeps the tensors it is given or their graphs, or for "
    "an in-place write into a tensor that its own graph saved",
)
OPAQUE_GRAPH = (
    "unknown",
    "no Python variable owns these blocks, but a live autograd graph has nodes that hide theirs",
    "look for a result kept without .detach(), or an in-place write into a saved tensor",
)
_CLOSE_AUTOCAST = (
    "the autocast region after each step, pass it cache_enabled=False, or call "
    "torch.clear_autocast_cache()"
)
AUTOCAST_CACHE = (
    "python",
    "autocast's cache, which keeps each leaf tensor and its cast until the outermost region ends",
    f"Close {_CLOSE_AUTOCAST}",
)
PERHAPS_AUTOCAST = (
    "unknown",
    "no Python object owns these blocks, and autocast's cache has enough casts to account for them",
    f"if they are casts, close {_CLOSE_AUTOCAST}",
)
_HIDDEN = (
    "unknown",
    "an object that Python's collector cannot see into, such as a NumPy array or an extension's",
    "keep a copy of the values, not an array or a handle that shares the tensor's memory",
)
WITHOUT_OWNER = (
    NO_BLOCKS,
    NATIVE,
    NATIVE_IN_GRAD_MODE,
    OPAQUE_GRAPH,
    AUTOCAST_CACHE,
    PERHAPS_AUTOCAST,
    _HIDDEN,
)

_CYCLE = "break the cycle (del, or weakref), or call gc.collect() every few steps"
_TRACEBACK = "keep str(error) instead, or call traceback.clear_frames(error.__traceback__)"
_GRAPH = "keep .item() or .detach() of it, or compute it under torch.no_grad()"
_GRADIENT_GRAPH = "use torch.autograd.grad() with create_graph=True, or set .grad to None after use"
_MEMOISED = "give the cache a small maxsize, call cache_clear(), or keep tensors out of it"
_VIEW = "keep a .clone() of the slice: a view keeps all of its base alive"
_GRADIENT = "set .grad to None once it is used, or stop keeping the tensor that has it"
_TENSOR_ATTRIBUTE = "delete the attribute once it is used: it lives as long as its tensor"
_HOOK = "remove the hook with its handle's remove(), or have it keep {less}"
_BUFFER = "update the buffer in place, or give it a fixed size"
_DEFAULT = "default the argument to None: a mutable default is shared by all calls"
_GENERATOR = "finish or close() the generator, or del the variable before it yields"
_THREAD_LOCAL = "clear the thread-local after each use: it lives as long as its thread"
_CLOSURE = "clear the captured variable, or drop the function that captured it"
_CLASS = "clear the class attribute, or move it to the instance: all instances share it"
_CALLS = "let those calls return or end them, or del the variable before they wait"
_QUEUE = "give the queue a small maxsize, and move each item to the card only when it is used"
_DEQUE = "give the deque a small maxlen, or keep {less} in it"
_DICT = "delete entries once they are used, or keep {less} in them"
_SET = "discard tensors once they are used, or keep them in a weakref.WeakSet"
_LIST = "keep {less} instead, or clear it once it is used"
_TENSOR = "collect {less} instead if it grows, and otherwise del it once it is used"
_OBJECT = "drop the reference once it is used, or have it keep {less}"
# What to keep in place of a tensor. A CPU copy saves nothing if the tensor is there already.
_LESS, _LESS_ON_HOST = ".cpu() copies or .item() numbers", ".item() numbers"

# What closes a cycle inside autograd, and the fix.
_GRAPH_CYCLES = {
    _orphans.SAVED_TENSOR: (
        "an in-place write into a tensor that its own graph saved",
        "write the result to a new tensor instead of in place, or do it under torch.no_grad()",
    ),
    _orphans.GRADIENT: ("a tensor's .grad has a graph that leads back to it", _GRADIENT_GRAPH),
    _orphans.HOOK: (
        "a tensor's hook refers to that tensor",
        "remove the hook with its handle's remove(), or have it use a .detach() of the tensor",
    ),
    _orphans.PYTHON_OBJECT: (
        "a custom Function's ctx, or what a hook packed, keeps a tensor whose graph it is part of",
        "keep the tensor with ctx.save_for_backward(), or keep a .detach() of it",
    ),
}


def found(walk: Walk, blame: Blame, samples: Sequence[Sample]) -> Words:
    """`samples` are of all the groups that have this holder."""
    root, values, fork = blame.root, [walk.objects[entry] for entry in blame.trail], blame.depth
    if root.origin == HIDDEN:
        return _HIDDEN
    if root.origin == AUTOCAST:
        return AUTOCAST_CACHE
    if root.origin == GRAPH_CYCLE:
        cause, fix = _GRAPH_CYCLES[root.name]
        return "autograd", f"a cycle inside autograd that no Python variable owns ({cause})", fix
    if root.origin == GARBAGE:
        path = f"a reference cycle through {root.name}, unreachable and awaiting the collector"
        return "cycle", path, _CYCLE
    name, place = root.name, root.place
    if root.origin == UNNAMED:
        values, fork = values[1:], max(fork - 1, 0)
        name = f"<{_raw.class_name(type(values[0]))}>" if fork else ""
        place = IN_NO_VARIABLE
    if blame.calls > 1:
        place += f", in each of {blame.calls:,} unfinished calls"
    rest, depth = "", fork
    can_descend = root.origin != UNNAMED and not (blame.through_traceback or blame.through_cache)
    if can_descend and (descent := _descent.descend(samples, fork)):
        rest, values, depth = descent
    holder, description = _described(values[fork], values[depth])
    description = "" if blame.through_cache or blame.calls > 1 else description
    path = _paths.spell(Root(root.origin, name, place), values[: fork + 1], rest, description)
    if blame.through_traceback:
        return "traceback", f"the traceback of {path}", _TRACEBACK
    if blame.through_cache:
        return "python", f"the cache of {path}", _MEMOISED
    if not blame.through_graph and (
        advice := _native.advice_for_owner(_owners(name, place, values))
    ):
        return "python", path, advice
    if blame.calls > 1 and not blame.through_graph:
        return "python", path, _CALLS
    if blame.through_graph:
        owner = values[-2] if len(values) > 1 else None
        gradient = _raw.is_a(owner, _tensors.TENSOR) and _tensors.is_gradient(owner, values[-1])
        return "autograd", f"the autograd graph of {path}", _GRADIENT_GRAPH if gradient else _GRAPH
    if _tensors.is_small_view(values[-1]):
        return "python", f"{path}, through a small view of a larger tensor", _VIEW
    fix = _fix_for_route(values, depth) or _fix_for_holder(holder)
    return (
        "python",
        path,
        fix.format(less=_LESS_ON_HOST if _tensors.is_on_host(values[-1]) else _LESS),
    )


def _described(fork: object, end: object) -> tuple[object, str]:
    """The object to advise on, and its description. Two may be growing: the one over which the
    blocks are spread, and the one at the end of the path. The longer is taken, since a path has
    room for one count."""
    spread = _raw.length(fork) or 0
    inner = (_raw.length(end) or 0) if _raw.is_a(end, (list, deque, dict, set)) else 0
    if end is fork or inner >= spread:
        return end, _paths.describe(end)
    return fork, f"in {_paths.describe(fork)}"


def _owners(name: str, place: str, values: list[object]) -> list[str]:
    """The first variable as `function:variable`, and the classes of the two innermost objects on
    the path, with their bases. Containers and tensors do not count."""
    objects = [it for it in values if not _raw.is_a(it, (_tensors.TENSOR, dict, list, tuple))]
    classes = [base for it in objects[-2:] for base in _raw.bases(type(it))]
    function = place.removeprefix("local to ").partition(" ")[0]
    return [
        f"{function}:{name}",
        *(f"{_raw.class_module(it)}.{_raw.class_name(it)}" for it in classes),
    ]


def _fix_for_route(values: list[Any], depth: int) -> str | None:
    """The fix for the innermost mechanism on the way that is not a plain reference."""
    to_holder = values[: depth + 1]
    for above, owner in enumerate(to_holder[:-1]):
        if _raw.is_a(owner, (torch.nn.Module, _tensors.TENSOR)):
            ahead = to_holder[above + 1 : above + 3]
            for name, table in _raw.attributes(owner):
                if type(name) is str and any(table is value for value in ahead):
                    if name.startswith("_") and name.endswith("_hooks"):
                        return _HOOK
                    if name == "_buffers":
                        return _BUFFER
    for above in range(len(values) - 2, -1, -1):
        owner, value = values[above : above + 2]
        if _raw.is_a(owner, _tensors.TENSOR):
            if _tensors.is_gradient(owner, value):
                return _GRADIENT
            if not _tensors.is_part(owner, value):
                return _TENSOR_ATTRIBUTE
        elif type(owner) is FunctionType:
            if value is owner.__defaults__ or value is owner.__kwdefaults__:
                return _DEFAULT
        elif type(owner) is CellType and above >= 2 and type(values[above - 2]) is FunctionType:
            return _CLOSURE
        elif _raw.is_a(owner, (GeneratorType, CoroutineType, AsyncGeneratorType)):
            return _GENERATOR
        elif _raw.is_a(owner, (queue.Queue, queue.SimpleQueue)):
            return _QUEUE
        elif _raw.is_a(owner, _thread._local):
            return _THREAD_LOCAL
        elif _raw.is_a(owner, type):
            return _CLASS
    return None


def _fix_for_holder(holder: object) -> str:
    fixes: tuple[tuple[type | tuple[type, ...], str], ...] = (
        (deque, _DEQUE),
        (dict, _DICT),
        ((set, frozenset), _SET),
        ((list, tuple), _LIST),
        (_tensors.TENSOR, _TENSOR),
    )
    return next((fix for cls, fix in fixes if _raw.is_a(holder, cls)), _OBJECT)
