"""The frames of the thread that is allocating, and the names that they give to things."""

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

from .. import _frames, _native, _privacy
from .._holders import _raw, _roots, _tensors
from ._code import Position

_MAIN_THREAD = threading.main_thread().ident
_NOT_THE_JOB = (os.path.dirname(torch.__file__) + os.sep, _frames.OWN_FOLDER + os.sep)
_THREAD_START = threading.Thread._bootstrap.__code__  # type: ignore[attr-defined]
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_MODULE_MOVE = torch.nn.Module._apply.__code__
_MAX_ITEMS = 2000  # A name reaches this far into one container,
_MAX_NAMED = 100_000  # and all names together this far.
_MAX_DEPTH = 2


class Name(NamedTuple):
    text: str
    place: str
    is_users: bool


def stack(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return _roots.is_users(file) and not file.startswith(_NOT_THE_JOB)


def is_in_backward(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in frames)


def global_place(frame: FrameType) -> str:
    return _roots.global_place(frame.f_globals, frame.f_code.co_filename)


def _members(value: object) -> Iterator[tuple[str, object]]:
    """What a container or an object has, each with the text that leads there. A module's tensors
    have names of their own."""
    if _raw.is_a(value, dict):
        yield from (("[...]", it) for _, it in _raw.items(value)[:_MAX_ITEMS])
    elif _raw.is_a(value, (list, tuple)):
        yield from (("[...]", it) for it in _raw.elements(value)[:_MAX_ITEMS])
    elif not _raw.is_static(type(value)) and not _raw.is_a(value, (type, _tensors.TENSOR)):
        for key, member in _raw.own_items(value)[:_MAX_ITEMS]:
            if type(key) is str and key[:1] != "_" and _privacy.may_show_attribute(key):
                yield f".{key}", member


class Running:
    def __init__(self, thread: int) -> None:
        others = sys._current_frames()
        del others[threading.get_ident()]
        stacks = {key: stack(frame) for key, frame in others.items()}
        self.everywhere = [frame for frames in stacks.values() for frame in frames]
        self.thread, self.frames = thread, stacks.get(thread, [])
        # A thread that Python did not start is autograd's, and works for the one that waits for it.
        if thread != _MAIN_THREAD and not any(it.f_code is _THREAD_START for it in self.frames):
            for key, frames in stacks.items():
                if key != thread and is_in_backward(frames):
                    self.thread, self.frames = key, self.frames + frames
                    break
        self.in_thread = self.thread != _MAIN_THREAD

    def module_calls(self) -> list[dict[str, object]]:
        """The variables of each running call or move of a module, outermost first."""
        calls = [it for it in self.frames if it.f_code is _MODULE_CALL or it.f_code is _MODULE_MOVE]
        return [dict(_native.frame_locals(frame)) for frame in reversed(calls)]

    def layer_width(self) -> int:
        """The `out_features` of the innermost running module, or 0."""
        for call in self.module_calls()[-1:]:
            if type(width := _raw.field(call.get("self"), "out_features")) is int:
                return min(max(width, 0), sys.maxsize)
        return 0

    def names(self) -> dict[int, Name]:
        """The shortest name of each object that a variable leads to in a step or two, by the
        object's id. The user's variables come first."""
        found: list[tuple[Name, object]] = []
        own = [frame for frame in reversed(self.frames) if is_users(frame)]
        for frame in {id(it.f_globals): it for it in own}.values():
            pairs = [it for it in _raw.items(frame.f_globals) if type(it[0]) is str]
            public = [(str(key), value) for key, value in pairs if str(key)[:1] != "_"]
            found += [(Name(key, global_place(frame), True), value) for key, value in public]
        for frame in own:
            place = f"local to {_roots.function_place(frame.f_code)}"
            found += [(Name(key, place, True), value) for key, value in _native.frame_locals(frame)]
        theirs = [frame for frame in reversed(self.frames) if not is_users(frame)]
        pairs = [pair for frame in theirs for pair in _native.frame_locals(frame)]
        names: dict[int, Name] = {}
        for level in (found, [(Name(str(key), "", False), value) for key, value in pairs]):
            for depth in range(_MAX_DEPTH + 1):
                fresh = [it for it in level if names.setdefault(id(it[1]), it[0]) is it[0]]
                level = [
                    (name._replace(text=name.text + step), member)
                    for name, value in (
                        fresh if depth < _MAX_DEPTH and len(names) < _MAX_NAMED else ()
                    )
                    for step, member in _members(value)
                ]
        return names

    def calls_ahead(self) -> list[str]:
        """What `Position.calls_ahead` finds in the frames around the running model, each once."""
        calls = [at for at, frame in enumerate(self.frames) if frame.f_code is _MODULE_CALL]
        # A model can take gradients itself, so the user's frames within it count too.
        around = [
            frame
            for at, frame in enumerate(self.frames)
            if is_users(frame)
            or (
                at > max(calls, default=-1)
                and not frame.f_code.co_filename.startswith(_NOT_THE_JOB)
            )
        ]
        return list(dict.fromkeys(call for it in around for call in Position(it).calls_ahead()))

    def operands(self) -> list[dict[str, object]]:
        """The tensors that the user's innermost statement reads, or else that of its caller."""
        for frame in [it for it in self.frames if is_users(it)][:2]:
            variables = dict(_native.frame_locals(frame))
            pairs = [
                (name, variables[name] if name in variables else dict.get(frame.f_globals, name))
                for name in Position(frame).operands()
            ]
            tensors = [it for it in pairs if _raw.is_a(it[1], _tensors.TENSOR)]
            if plain := [it for it in tensors if _tensors.plain_parts(it[1], depth=0)]:
                return [{"name": name, "shape": _tensors.shape(value)} for name, value in plain]
        return []
