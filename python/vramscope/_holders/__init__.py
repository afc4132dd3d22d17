"""Names what keeps leaked blocks alive.

`_walk` goes breadth first from the variables that `_roots` lists, and through the tensors and
graphs that `_tensors` opens. `_loose` adds the objects that no variable reaches. `_blame` picks
one holder for a group of blocks, and `_wording` and `_paths` put it into words.

The search runs in a copy of the job, with no other thread and with the collector off. The job's
code could still write a file from there, so none of it is run: its objects are never compared,
hashed, tested for truth, iterated or given to `isinstance`. `_raw` has the safe ways to look.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from time import thread_time
from types import FrameType
from typing import NamedTuple

from . import _loose, _tensors, _wording
from ._blame import Blame, Tally
from ._roots import LIBRARY, USER, Scopes
from ._walk import Walk

__all__ = ["Group", "Holder", "search"]

# Each round of the walk ends by its share of the time, so that one huge structure cannot starve
# the rest. The time is this thread's own, so that a busy machine does not change the answer.
_USER_SHARE, _LIBRARY_SHARE, _BACKLOG_SHARE, _LOOSE_SHARE = 0.4, 0.6, 0.7, 0.92


class Group(NamedTuple):
    """The live blocks of one allocation site, or a sample of them."""

    addresses: Sequence[int]
    grad_mode: bool


class Holder(NamedTuple):
    """`kind` is python, traceback, cycle, autograd or unknown."""

    kind: str
    path: str
    advice: str

    @property
    def basis(self) -> str:
        """`found` if an object owns the blocks, `absent` if none does, or `unfinished`."""
        if self == _wording.OUT_OF_BUDGET:
            return "unfinished"
        return "absent" if self in _wording.WITHOUT_OWNER else "found"


def search(
    groups: Sequence[Group],
    seconds: float = 2.0,
    frames: Iterable[FrameType] = (),
    hidden: Mapping[str, object] | None = None,
    scale: int = 1,
) -> list[Holder]:
    """One holder for each group. The variables of `frames` count as live locals, and those
    in `hidden` are passed over. `scale` multiplies the limits on objects."""
    wanted = {address for group in groups for address in group.addresses}
    with _tensors.undisturbed(), contextlib.closing(Walk(wanted, scale)) as walk:
        scopes = Scopes(frames)
        scopes.hide(hidden or {})
        return _holders(walk, groups, _tally(walk, groups, seconds, scopes))


def _tally(walk: Walk, groups: Sequence[Group], seconds: float, scopes: Scopes) -> list[Tally]:
    """Walks on, a round at a time, until every group is explained."""
    start = thread_time()
    walk.exclude(scopes.boundaries())

    def user(deadline: float) -> None:
        walk.start_from(USER, scopes.of(USER))
        walk.advance(deadline)

    def libraries(deadline: float) -> None:
        walk.start_from(LIBRARY, scopes.of(LIBRARY))
        walk.advance(deadline)

    def loose(deadline: float) -> None:
        _loose.explore(walk, deadline)

    tallies = _tallies(walk, groups)
    for stage, share in (
        (user, _USER_SHARE),
        (libraries, _LIBRARY_SHARE),
        (walk.work_off_backlog, _BACKLOG_SHARE),
        (loose, _LOOSE_SHARE),
    ):
        if all(tally.settled for tally in tallies):
            break
        hits, deadline = len(walk.hits), start + share * seconds
        if thread_time() >= start + _LOOSE_SHARE * seconds:
            walk.cut_short = True
            break
        stage(deadline)
        if len(walk.hits) > hits or walk.coverage:
            tallies = _tallies(walk, groups)
    return tallies


def _tallies(walk: Walk, groups: Sequence[Group]) -> list[Tally]:
    owners = defaultdict(list)
    for entry, address in walk.hits.items():
        owners[address].append(entry)
    return [Tally(walk, [owners[address] for address in set(it.addresses)]) for it in groups]


def _holders(walk: Walk, groups: Sequence[Group], tallies: Sequence[Tally]) -> list[Holder]:
    blames = [tally.blame() for tally in tallies]
    # A holder is worded once, so that its groups make one finding. Where it keeps both tensors and
    # their graphs, the graphs are the larger matter.
    telling: dict[int, Blame] = {}
    for blame in blames:
        if blame is not None and (blame.holder not in telling or blame.through_graph):
            telling[blame.holder] = blame
    worded = {entry: _wording.found(walk, blame) for entry, blame in telling.items()}
    return [
        Holder(*(worded[blame.holder] if blame else _not_found(walk, group, tally)))
        for group, tally, blame in zip(groups, tallies, blames, strict=True)
    ]


def _not_found(walk: Walk, group: Group, tally: Tally) -> _wording.Words:
    if not tally.size:
        return _wording.NO_BLOCKS
    if not walk.complete:
        return _wording.OUT_OF_BUDGET
    if not group.grad_mode:
        return _wording.NATIVE
    # A node that hides what it saved typically holds a block or two.
    if 2 * walk.opaque_nodes >= tally.missing:
        return _wording.OPAQUE_GRAPH
    return _wording.AUTOGRAD_CYCLE
