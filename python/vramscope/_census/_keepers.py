"""What would be freed if the job dropped what it is done with.

The candidates are dead variables, and the finished frames that tracebacks keep. Nothing is really
dropped, which would run the job's finalizers. It is a trial deletion, as the collector makes: an
object with more references than the candidates and their own objects account for stays alive, and
so does all that it leads to. A reference that this code cannot see thus never frees anything.
"""

import gc
import inspect
import linecache
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .. import _native, _versions
from .._holders import _raw, _roots, _tensors
from . import _code, _running
from ._blocks import Blocks
from ._heap import Heap
from ._links import Graphs, referents
from ._running import Running

_MAX_OBJECTS = 200_000
_MAX_KEEPERS = 4
_MAX_NAMES = 5
_WORTH_ADDING = 0.15  # Another variable joins a keeper if it frees this share more.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CELL = re.compile(r"<(ipython-input|stdin|python-input)|.*/ipykernel_\d+/")
_traceback = vars(BaseException)["__traceback__"].__get__
_context = vars(BaseException)["__context__"].__get__


class Candidate(NamedTuple):
    """A dead variable, or the exceptions of one origin. It has only ids, and so no references."""

    kind: str
    name: str
    place: str
    roots: list[int]
    is_reassigned: bool = False


def _dead_variables(heap: Heap, running: Running) -> Iterator[tuple[Candidate, object]]:
    for frame in filter(_running.is_users, running.frames):
        code, kind = frame.f_code, "variables"
        if (fates := _code.Position(frame).fates()) is None:
            continue
        needed = {*fates[0], *code.co_cellvars, *code.co_freevars}
        variables: list[Any] = _native.frame_locals(frame)
        place = f"local to {_roots.function_place(code)}"
        if code.co_name == "<module>" and dict.get(frame.f_globals, "__name__") == "__main__":
            variables = [it for it in _raw.items(frame.f_globals) if type(it[0]) is str]
            place = _running.global_place(frame)
            functions = [it.__code__ for it in heap.functions if it.__globals__ is frame.f_globals]
            # The interpreter runs a module's own code as a function too.
            functions = [it for it in functions if it is not code]
            inner = [it for it in code.co_consts if type(it) is CodeType]
            needed.update(name for it in functions + inner for name in _code.mentioned(it))
            if _CELL.match(code.co_filename):
                # A shell compiles each statement of a cell by itself.
                entry = linecache.cache.get(code.co_filename, ())
                rest = entry[2][frame.f_lineno :] if len(entry) > 2 else []
                needed.update(re.findall(r"\w+", "".join(rest)), ("In", "Out"))
                kind, place = "cell_variables", "global in the notebook"
        for name, value in variables:
            is_hidden = not name.isidentifier() or name.startswith(
                "__" if kind == "variables" else "_"
            )
            if name not in needed and not is_hidden and gc.is_tracked(value):
                yield Candidate(kind, name, place, [id(value)], name in fates[1]), value


def _chain(error: object) -> list[object]:
    """An exception, and those that were being handled when it was raised."""
    errors: dict[int, object] = {}
    while _raw.is_a(error, BaseException) and id(error) not in errors:
        errors[id(error)], error = error, _context(error)
    return list(errors.values())


def current_errors(running: Running) -> list[tuple[str, object]]:
    """The exceptions that are being handled, and those that last reached a shell, by kind."""
    handled: Any = sys._current_exceptions().get(running.thread)
    errors = [("handler", it) for it in _chain(handled[1] if type(handled) is tuple else handled)]
    return errors + [("shell", it) for it in _chain(vars(sys).get("last_value"))]


def frames_of(error: object) -> list[FrameType]:
    """The frames that an exception's traceback keeps, innermost first."""
    entry, frames = _traceback(error), list[FrameType]()
    while entry is not None:
        frames, entry = _running.stack(entry.tb_frame) + frames, entry.tb_next
    return frames


def _finished_frames(heap: Heap, running: Running) -> Iterator[tuple[Candidate, FrameType]]:
    errors = current_errors(running)
    errors += [("exception", it) for it in heap.exceptions if _traceback(it) is not None]
    names = running.names() if errors else {}
    taken = set(map(id, running.everywhere))
    candidates: dict[tuple[str, ...], Candidate] = {}
    for kind, error in errors:
        frames = frames_of(error)
        name = names.get(id(error)) if kind == "exception" else None
        origin = _roots.function_place(frames[0].f_code) if frames and kind == "exception" else ""
        key = (kind, name.text, name.place) if name and name.is_users else (kind, "", origin)
        for frame in frames:
            if id(frame) not in taken and not frame.f_code.co_flags & _RESUMABLE:
                taken.add(id(frame))
                candidate = candidates.setdefault(key, Candidate(key[0], key[1], key[2], []))
                candidate.roots.append(id(frame))
                yield candidate, frame


class _Trial:
    """The objects that the candidates lead to, and every tensor, with the references among them."""

    def __init__(self, heap: Heap, running: Running) -> None:
        self.objects: list[object] = []
        self.index: dict[int, int] = {}
        self.links: list[list[int]] = []
        self.candidates: list[Candidate] = []
        self._gather(heap, running)
        self.alive = self.reach(self._held_from_outside(heap), set())

    def _enter(self, value: object) -> int:
        if id(value) not in self.index:
            self.index[id(value)] = len(self.objects)
            self.objects.append(value)
        return self.index[id(value)]

    def _gather(self, heap: Heap, running: Running) -> None:
        # A CUDA graph reads tensors by their addresses, so no variable is sure to be dead.
        variables = [] if heap.graphs else list(_dead_variables(heap, running))
        found = [*variables, *_finished_frames(heap, running)]
        self.candidates = list({id(candidate): candidate for candidate, _ in found}.values())
        for value in [value for _, value in found] + heap.tensors:
            self._enter(value)
        namespaces = {id(frame.f_globals) for frame in running.everywhere}
        for value in self.objects:
            is_open = len(self.objects) < _MAX_OBJECTS and id(value) not in namespaces
            self.links.append(list(map(self._enter, referents(value) if is_open else ())))

    def _held_from_outside(self, heap: Heap) -> list[int]:
        self.objects.append([])  # Shows how many references an object has from this list alone.
        counts = list(map(sys.getrefcount, self.objects))
        self.objects.pop()
        baseline = counts.pop()
        known = Counter(target for links in self.links for target in links)
        known.update(self.index.get(id(value), -1) for each in heap.lists for value in each)
        for candidate in self.candidates:
            for root in map(self.index.__getitem__, candidate.roots):
                # Clearing a frame frees its variables, whoever refers to the frame.
                known[root] += 1 if candidate.kind.endswith("variables") else counts[root]
        if _versions.NATIVE_OWNER_HOLDS_OBJECT:
            known.update(self.index[id(it)] for it in heap.tensors if _tensors.has_native_owner(it))
        return [at for at, count in enumerate(counts) if count - baseline > known[at]]

    def reach(self, starts: Iterable[int], passed_over: set[int]) -> set[int]:
        reached = set(starts) - passed_over
        pending = list(reached)
        while pending:
            fresh = set(self.links[pending.pop()]) - reached - passed_over
            reached |= fresh
            pending += fresh
        return reached

    def dying_with(self, candidates: Iterable[Candidate]) -> set[int]:
        roots = (self.index[root] for candidate in candidates for root in candidate.roots)
        return self.reach(roots, self.alive)

    def tensors(self, entries: Iterable[int]) -> list[object]:
        values = (self.objects[entry] for entry in entries)
        return [value for value in values if _raw.is_a(value, _tensors.TENSOR)]

    def needs_collector(self, candidates: list[Candidate]) -> bool:
        """Whether any tensor would be left in a cycle, by Kahn's algorithm."""
        left = self.dying_with(candidates)
        referrers = Counter(target for entry in left for target in self.links[entry])
        pending = [entry for entry in left if not referrers[entry]]
        while pending:
            left.remove(entry := pending.pop())
            for target in self.links[entry]:
                referrers[target] -= 1
                pending += [target] if target in left and not referrers[target] else []
        return bool(self.tensors(left))


def find(heap: Heap, running: Running, blocks: Blocks) -> list[dict[str, object]]:
    """The keepers that would free the most, with no block in two. It marks their blocks."""
    trial = _Trial(heap, running)
    dying = [trial.tensors(trial.dying_with([candidate])) for candidate in trial.candidates]
    if not any(dying):
        return []
    staying = Graphs()
    alive = {_tensors.tensor_address(it) for it, _ in staying.tensors(trial.tensors(trial.alive))}
    owners: dict[int, frozenset[int]] = defaultdict(frozenset)
    direct = set()
    for number, tensors in enumerate(dying):
        for tensor, through_graph in Graphs(staying.seen).tensors(tensors) if tensors else ():
            address = _tensors.tensor_address(tensor)
            if address in blocks and address not in alive:
                owners[address] |= {number}
                direct |= set() if through_graph else {address}
    by_owners = defaultdict(list)
    for address, numbers in owners.items():
        by_owners[numbers].append(address)

    keepers: list[dict[str, object]] = []
    sizes = {key: sum(blocks[it].size for it in each) for key, each in by_owners.items()}
    while len(keepers) < _MAX_KEEPERS and (numbers := _best(sizes, trial.candidates)):
        freed = [it for key in sizes if key <= numbers for it in by_owners[key]]
        own = Counter[int]()
        for key in [key for key in sizes if key <= numbers]:
            own.update(dict.fromkeys(key, sizes.pop(key)))
        chosen = [trial.candidates[number] for number, _ in own.most_common()]
        sites: dict[int, list[int]] = defaultdict(lambda: [0, 0])
        for block in map(blocks.__getitem__, freed):
            block.is_kept = True
            sites[block.site][0] += block.size
            sites[block.site][1] += 1
        in_graphs = sum(blocks[it].size * (-1 if it in direct else 1) for it in freed)
        keepers.append(
            {
                "kind": chosen[0].kind,
                "names": list(dict.fromkeys(it.name for it in chosen if it.name)),
                "place": chosen[0].place,
                "is_reassigned": chosen[0].is_reassigned,
                "through_graph": in_graphs > 0,
                "in_cycle": trial.needs_collector(chosen),
                "sites": [(site, *amount) for site, amount in sites.items()],
            }
        )
    return keepers


def _best(sizes: dict[frozenset[int], int], candidates: list[Candidate]) -> frozenset[int]:
    """The few candidates of one kind that free the most together. `sizes` has the bytes that each
    set of candidates shares."""

    def gain(numbers: frozenset[int]) -> int:
        is_one_edit = (
            len({candidates[it].kind for it in numbers}) == 1 and len(numbers) <= _MAX_NAMES
        )
        return sum(size for key, size in sizes.items() if key <= numbers) if is_one_edit else 0

    best = frozenset[int]()
    while True:
        more = max((best | key for key in sizes), key=gain, default=best)
        if gain(more) <= gain(best) * (1 + _WORTH_ADDING):
            return best
        best = more
