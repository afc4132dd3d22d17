"""Reports as typed data. docs/report.md has the meaning of each field."""

import dataclasses
import functools
import html
import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from . import _install, _native
from ._hooks import _notebook
from ._native import Error

Verdict = Literal[
    "healthy",
    "leak",
    "garbage",
    "spike",
    "capacity",
    "fragmentation",
    "stream_cache",
    "pending",
    "outside",
]
T = TypeVar("T")
Json = dict[str, Any]

_FRAME_HEIGHT = 720


def _build(cls: type[T], data: Json, **parts: object) -> T:
    names = [each.name for each in dataclasses.fields(cls)]  # type: ignore[arg-type]
    return cls(**{name: data[name] for name in names if name in data} | parts)


@dataclass(frozen=True)
class Frame:
    """In a notebook, `file` is the name that the cell was compiled under, and `cell` its number."""

    file: str
    line: int
    function: str
    library: bool
    cell: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return _native.name_frame(self.file, self.line, self.function, self.cell)


@dataclass(frozen=True)
class Holder:
    kind: Literal["python", "traceback", "cycle", "autograd", "unknown"]
    path: str


@dataclass(frozen=True)
class Growth:
    since_step: int
    bytes: int
    blocks_per_step: float
    every_steps: float | None
    steps_until_full: int | None


@dataclass(frozen=True)
class Remedy:
    """`enough` is None if the run cannot tell."""

    kind: str
    text: str
    bytes: int | None
    enough: bool | None


@dataclass(frozen=True)
class Finding:
    """`site` is the line that stands for `stack` (docs/names.md), and `source` its text."""

    kind: Verdict | Literal["survivor"]
    device: str
    summary: str
    bytes: int
    blocks: int
    bytes_per_step: float | None
    site: Frame | None
    source: str | None
    holder: Holder | None
    advice: str
    purpose: Literal["parameters", "optimizer_state", "gradients", "workspace", "other"]
    growth: Growth | None
    stack: tuple[Frame, ...] = field(repr=False)
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class Step:
    """A row of the timeline: the pool at the end of a step."""

    step: int
    epoch: int
    phase: str
    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


@dataclass(frozen=True)
class ModuleShare:
    name: str
    bytes: int
    roles: dict[str, int] = field(hash=False)


@dataclass(frozen=True)
class TensorEntry:
    bytes: int
    shape: tuple[int, ...]
    dtype: str
    role: str
    holder: str | None
    line: Frame | None


@dataclass(frozen=True)
class Census:
    """Every live byte, at the error that ended the job or else at its peak."""

    at_error: bool
    searched: bool
    roles: dict[str, int] = field(hash=False)
    modules: tuple[ModuleShare, ...] = field(repr=False)
    tensors: tuple[TensorEntry, ...] = field(repr=False)


@dataclass(frozen=True)
class Fit:
    batch: int
    largest_batch: int
    need_bytes: int | None
    bound: Literal["estimate", "at_most"]
    input: tuple[int, ...]


@dataclass(frozen=True)
class Rescue:
    """A shortage that the job was brought through, with the verdict of the error it was spared."""

    action: Literal["collect", "spill"]
    step: int
    steps: int
    bytes: int
    line: Frame | None
    slowdown: float | None
    verdict: Verdict
    advice: str


@dataclass(frozen=True)
class Device:
    name: str
    driver: Literal["cuda", "host"]
    tracked: bool
    steps: int
    epochs: int
    peak_allocated: int
    peak_reserved: int
    error_count: int
    timeline: tuple[Step, ...] = field(repr=False)
    judged: bool | None = None
    census: Census | None = None
    fit: Fit | None = None
    rescue_count: int = 0
    rescues: tuple[Rescue, ...] = ()


@dataclass(frozen=True)
class Process:
    program: str
    host: str
    pid: int
    rank: int | None
    python: str
    pytorch: str


def _finding(data: Json, sources: dict[tuple[str, int], str]) -> Finding:
    stack = tuple(_build(Frame, frame) for frame in data["stack"])
    own = _native.own_frame([(it.file, it.line, it.function, it.library) for it in stack])
    site = None if own is None else stack[own]
    return _build(
        Finding,
        data,
        stack=stack,
        site=site,
        source=sources.get((site.file, site.line)) if site else None,
        holder=data["holder"] and _build(Holder, data["holder"]),
        growth=data["growth"] and _build(Growth, data["growth"]),
        remedies=tuple(_build(Remedy, remedy) for remedy in data.get("remedies", ())),
    )


def _tensor(data: Json) -> TensorEntry:
    line = data["line"] and _build(Frame, data["line"])
    return _build(TensorEntry, data, shape=tuple(data["shape"]), line=line)


def _census(data: Json) -> Census:
    modules = tuple(_build(ModuleShare, module) for module in data["modules"])
    return _build(Census, data, modules=modules, tensors=tuple(map(_tensor, data["tensors"])))


def _rescue(data: Json) -> Rescue:
    return _build(Rescue, data, line=data["line"] and _build(Frame, data["line"]))


def _device(data: Json) -> Device:
    census, fit = data.get("census"), data.get("fit")
    return _build(
        Device,
        data,
        timeline=tuple(_build(Step, row) for row in data["timeline"]),
        census=census and _census(census),
        fit=fit and _build(Fit, fit, input=tuple(fit["input"])),
        rescues=tuple(map(_rescue, data.get("rescues", ()))),
    )


@dataclass(frozen=True, repr=False)
class Report:
    """What `vramscope.report` returns. `str` gives the terminal's text; Jupyter shows the page."""

    verdict: Verdict
    summary: str
    findings: tuple[Finding, ...]
    devices: tuple[Device, ...]
    process: Process
    notes: tuple[str, ...]
    origin: Literal["job", "trace", "snapshot"]
    running: bool
    path: str | None
    _json: str
    _file: "_native.Opened | None" = field(compare=False)

    @classmethod
    def _parse(cls, text: str, file: "_native.Opened | None" = None) -> "Report":
        data = json.loads(text)
        sources = {
            (excerpt["file"], line): source.strip()
            for excerpt in data["excerpts"]
            for line, source in enumerate(excerpt["text"], excerpt["first_line"])
        }
        return _build(
            cls,
            data,
            findings=tuple(_finding(finding, sources) for finding in data["findings"]),
            devices=tuple(map(_device, data["devices"])),
            process=_build(Process, data["process"]),
            notes=tuple(data["notes"]),
            path=file["path"] if file else None,
            _json=text,
            _file=file,
        )

    @functools.cached_property
    def ranks(self) -> tuple["Report", ...]:
        """Each process of the run, in the order of ranks. They are read on first use."""
        paths = self._file["members"] if self._file else []
        return tuple(map(report, paths)) if len(paths) > 1 else (self,)

    def to_dict(self) -> Json:
        """Every field of `report.json`."""
        return dict(json.loads(self._file["printed_json"] if self._file else self._json))

    def to_html(self) -> str:
        """The page of `vramscope report --html`. A run's other processes are read for it."""
        if not self._file:
            return _native.render_page(self._json, [])
        return _native.render_page(self._json, self._file["preface"], self._file.get("run"))

    def __str__(self) -> str:
        return self._file["text"] if self._file else _native.render_text(self._json)

    def __repr__(self) -> str:
        return f"<vramscope.Report: {self.summary!r}>"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """The page's scripts run, but with no access to the notebook."""
        return (
            f'<iframe sandbox="allow-scripts" title="vramscope report" '
            f'style="width:100%;height:{_FRAME_HEIGHT}px;border:0;resize:vertical" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def report(path: str | os.PathLike[str] | None = None) -> Report:
    """The report of this process so far, or of a run's folder, a report, a trace or a snapshot.

    Raises `vramscope.Error` if the path cannot be read, or without one, if vramscope is off.
    """
    _notebook.note_cells()
    if path is not None:
        file = _native.open_report(os.fsdecode(path))
        return Report._parse(file["json"], file)
    if not _install.is_running():
        raise Error(
            "vramscope is off in this process; call vramscope.install() before the work, or set "
            "PYTORCH_CUDA_ALLOC_CONF=backend:vramscope"
        )
    if "torch" in sys.modules:
        from ._hooks import _search

        _native.search_findings(_search.find_after_errors())
    return Report._parse(_native.report() or _native.empty_report())
