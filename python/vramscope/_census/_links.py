"""The references that can lead from an object to a tensor, in Python and inside autograd."""

import gc
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType

import torch

from .._holders import _raw, _tensors

_MAX_REFERENTS = 20_000  # A larger container is not entered.
_ENDS = (type, ModuleType, CodeType, FrameType, TracebackType)


def referents(value: object) -> list[object]:
    """What an object refers to, once for each reference. Classes, modules, frames and a function's
    globals are left out, since they lead everywhere."""
    if type(value) is FunctionType:
        found: list[object] = [value.__closure__, value.__defaults__]
    else:
        found = gc.get_referents(value)
    tracked = filter(gc.is_tracked, found if len(found) <= _MAX_REFERENTS else ())
    return [it for it in tracked if not _raw.is_a(it, _ENDS)]


class Graphs:
    """Walks autograd graphs. Each object is visited once, and kept so that its id stays its own."""

    def __init__(self, passed_over: Iterable[int] = ()) -> None:
        self.seen: dict[int, object] = dict.fromkeys(passed_over)
        self._classes: dict[int, _tensors.NodeClass | None] = {}

    def _node_class(self, value: object) -> _tensors.NodeClass | None:
        cls = type(value)
        if id(cls) not in self._classes:
            self._classes[id(cls)] = _tensors.node_class(cls)
        return self._classes[id(cls)]

    def nodes(
        self, starts: Iterable[object]
    ) -> Iterator[tuple[object, list[object], list[object]]]:
        """Each new node that `starts` lead to, with its next nodes and the tensors it keeps."""
        pending = list(starts)
        while pending:
            node = pending.pop()
            cls = None if id(node) in self.seen else self._node_class(node)
            if cls is not None:
                self.seen[id(node)] = node
                following, tensors = self._kept(_tensors.node_links(node, cls) + referents(node))
                pending += following
                yield node, following, tensors

    def _kept(self, links: list[object]) -> tuple[list[object], list[object]]:
        """The nodes and the tensors among `links`, and in what pack hooks and contexts hold."""
        nodes, tensors = [], []
        while links:
            value = links.pop()
            if _raw.is_a(value, _tensors.TENSOR):
                tensors.append(value)
            elif value is None or _raw.is_a(value, (torch.nn.Module, *_ENDS)):
                pass
            elif self._node_class(value) is not None:
                nodes.append(value)
            elif id(value) not in self.seen:
                self.seen[id(value)] = value
                links += referents(value)
                for saved in gc.get_referents(value)[:_MAX_REFERENTS]:
                    links += _tensors.saved_links(saved) if type(saved) is _tensors.SAVED else ()
        return nodes, tensors

    def tensors(self, starts: Iterable[object]) -> Iterator[tuple[object, bool]]:
        """Each new tensor that `starts` keep alive, and whether only through a graph."""
        pending, nodes, through_graph = list(starts), list[object](), False
        while pending or nodes:
            if not pending:
                pending = [tensor for *_, kept in self.nodes(nodes) for tensor in kept]
                nodes, through_graph = [], True
                continue
            value = pending.pop()
            if not _raw.is_a(value, _tensors.TENSOR):
                nodes.append(value)
            elif id(value) not in self.seen:
                self.seen[id(value)] = value
                pending += [link for link in _tensors.tensor_links(value) if link is not None]
                yield value, through_graph
