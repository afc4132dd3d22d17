"""`inspect`, and its result as typed data. docs/inspect.md has the meaning of each field."""

import gc
import json
import sys
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _install, _native
from ._hooks import _notebook
from ._native import Error
from ._report import Census, Frame, Holder, Json, Remedy, _build, _census

_ROOM = 1 << 28  # For the copy's answer. Only the pages that it writes take memory.


@dataclass(frozen=True)
class Memory:
    """Where a device's bytes are. The last four are None where they are not known or not set."""

    reserved: int
    live: int
    cached: int
    gaps: int
    pending: int
    graph_pools: int
    total: int | None
    free: int | None
    outside: int | None
    limit: int | None


@dataclass(frozen=True)
class Holding(Holder):
    """A holder with its share of the live bytes. No byte has two holders."""

    name: str | None
    bytes: int
    blocks: int
    roles: dict[str, int] = field(hash=False)
    shared_with: tuple[str, ...]
    line: Frame | None


@dataclass(frozen=True)
class Cure(Remedy):
    """A remedy with the cells that carry it out, if code can be given."""

    cells: tuple[str, ...]


@dataclass(frozen=True)
class LineShare:
    line: Frame
    bytes: int
    blocks: int


@dataclass(frozen=True)
class InspectedDevice:
    name: str
    memory: Memory
    census: Census
    holders: tuple[Holding, ...]
    remedies: tuple[Cure, ...]
    sites: tuple[LineShare, ...]


@dataclass(frozen=True, repr=False)
class Inspection:
    """What `vramscope.inspect` returns. It refers to no tensor. `census`, `holders`, `remedies` and
    `sites` are those of the fullest device, which is the first."""

    allocator: Literal["pytorch", "vramscope"]
    devices: tuple[InspectedDevice, ...]
    notes: tuple[str, ...]
    _json: str
    _text: str
    _html: str

    @property
    def census(self) -> Census | None:
        return self.devices[0].census if self.devices else None

    @property
    def holders(self) -> tuple[Holding, ...]:
        return self.devices[0].holders if self.devices else ()

    @property
    def remedies(self) -> tuple[Cure, ...]:
        return self.devices[0].remedies if self.devices else ()

    @property
    def sites(self) -> tuple[LineShare, ...]:
        return self.devices[0].sites if self.devices else ()

    def to_dict(self) -> Json:
        return dict(json.loads(self._json))

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


def _with_line(cls: type[Any], data: Json, **parts: object) -> Any:
    return _build(cls, data, line=data["line"] and _build(Frame, data["line"]), **parts)


def _device(data: Json) -> InspectedDevice:
    holders = (
        _with_line(Holding, it, shared_with=tuple(it["shared_with"])) for it in data["holders"]
    )
    return InspectedDevice(
        name=data["name"],
        memory=_build(Memory, data["memory"]),
        census=_census(data["census"]),
        holders=tuple(holders),
        remedies=tuple(_build(Cure, it, cells=tuple(it["cells"])) for it in data["remedies"]),
        sites=tuple(_with_line(LineShare, it) for it in data["sites"]),
    )


def _observe(is_ours: bool) -> Json:
    # The first of these refuses a PyTorch on which the others would fail less clearly.
    from ._build import _adapter  # noqa: F401, I001
    from . import _segments
    from ._census import _ownership
    from ._hooks import _search

    _notebook.note_cells()
    pools, thread = _segments.pools(is_ours), threading.get_ident()
    seen: Json = {"pools": pools}
    if before := _segments.live_blocks(pools):
        try:
            seen["heap"] = json.loads(
                _search.in_copy(lambda: json.dumps(_ownership.observe(pools, thread)), _ROOM)
            )
        except Error as fault:
            seen["fault"] = str(fault)
        seen["has_changed"] = _segments.live_blocks(_segments.pools(is_ours)) != before
    for pool in pools:
        _segments.add_card(pool)
    return seen


def inspect() -> Inspection:
    """What this process has on its GPUs now: the census, the holders and what would free them.

    It works on PyTorch's own allocator too, and frees nothing. Raises `vramscope.Error` if another
    allocator is in use that does not list its blocks.
    """
    is_ours, was_collecting = _install.is_running(), gc.isenabled()
    # A collection would free blocks between their listing and the search.
    gc.disable()
    try:
        seen = _observe(is_ours) if "torch" in sys.modules else {}
    finally:
        if was_collecting:
            gc.enable()
    # A name can have lone surrogates, which are no text.
    observations = json.dumps(seen | {"is_ours": is_ours}, ensure_ascii=False)
    text, printed, html = _native.conclude(observations.encode(errors="replace").decode())
    data = json.loads(text)
    devices = tuple(map(_device, data["devices"]))
    return Inspection(data["allocator"], devices, tuple(data["notes"]), text, printed, html)
