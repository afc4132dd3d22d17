"""The variables that a search starts from: the locals of threads and greenlets, and all globals."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from .. import _frames, _native
from . import _greenlets, _raw

_SEARCH = os.path.dirname(__file__) + os.sep
_OWN = _frames.OWN_FOLDER + os.sep
_LOCAL = "local to "
_LIBRARIES = [*_frames.LIBRARY_FOLDERS, os.path.dirname(torch.__file__)]

USER, LIBRARY, UNNAMED, GARBAGE, HIDDEN, AUTOCAST, GRAPH_CYCLE = range(7)

Variables = Sequence[tuple[object, object]]
Scope = tuple[str, Variables]  # Its place in words, and its variables.


class Root(NamedTuple):
    """Where a path starts. Of two that explain the same blocks, the lower `origin` wins."""

    origin: int
    name: str
    place: str

    @property
    def is_local(self) -> bool:
        return self.place.startswith(_LOCAL)


def function_place(code: CodeType) -> str:
    return f"{code.co_name} ({_native.name_frame(code.co_filename, code.co_firstlineno)})"


def global_place(namespace: Any, file: str) -> str:
    """Where the variables of `namespace` are, which code from `file` has as its globals. Those of a
    notebook belong to no one cell."""
    if dict.__contains__(namespace, "get_ipython") and dict.__contains__(namespace, "_ih"):
        return "global in the notebook"
    name, module = _native.name_frame(file), _text(namespace, "__name__")
    return f"global in {(name if name != '__init__.py' else '') or module or 'a script'}"


def is_users(file: str) -> bool:
    return bool(file) and not _native.is_library_file(file, _LIBRARIES)


def _text(namespace: Any, key: str) -> str:
    value = dict.get(namespace, key)
    return value if type(value) is str else ""


def _author_of(cls: type) -> int | None:
    """USER or LIBRARY, by the module that defines the class, or None if that has no file."""
    name = "" if _raw.is_static(cls) else _raw.class_module(cls)
    if name == "__main__":
        return USER
    file = _raw.field(sys.modules.get(name), "__file__")
    if type(file) is not str:
        return None
    return USER if is_users(file) else LIBRARY


def is_users_class(cls: Any) -> bool:
    """Whether the class is the user's, or derives from one as those do that FSDP makes."""
    return USER in map(_author_of, _raw.bases(cls))


def is_users_object(value: object) -> bool:
    return is_users_class(type(value))


def is_library_object(cls: type) -> bool:
    """Whether instances are a library's machinery, such as a trainer. Models, tensors, containers
    and classes are not, whoever defines them."""
    open_to_users = (torch.nn.Module, torch.Tensor, dict, list, tuple, type)
    return not issubclass(cls, open_to_users) and _author_of(cls) == LIBRARY


def _stacks(innermost: list[FrameType]) -> list[FrameType]:
    """These frames and their callers, outermost first. Keeping one of the search's own would make a
    cycle, so those are left out, and `innermost` is emptied."""
    frames = []
    while innermost:
        frame: FrameType | None = innermost.pop()
        while frame is not None:
            if not frame.f_code.co_filename.startswith(_SEARCH):
                frames.append(frame)
            frame = frame.f_back
    return frames[::-1]


class Scopes:
    """The frames and the global namespaces of the process, as they are when this is made."""

    def __init__(self, extra_frames: Iterable[FrameType]) -> None:
        running = _stacks(list(sys._current_frames().values()))
        suspended = _stacks(_greenlets.innermost_frames())
        self._frames = list({id(f): f for f in (*running, *suspended, *extra_frames)}.values())
        self._suspended = set(map(id, suspended))
        self._modules = [m for _, m in _raw.items(sys.modules) if _raw.is_a(m, ModuleType)]
        namespaces = [frame.f_globals for frame in self._frames]
        namespaces += map(vars(ModuleType)["__dict__"].__get__, self._modules)
        self._namespaces = list({id(n): n for n in namespaces if n is not None}.values())
        self._hidden: set[tuple[str, int]] = set()
        self._user_namespaces = {
            id(frame.f_globals)
            for frame in self._frames
            if frame.f_code.co_name == "<module>" and is_users(frame.f_code.co_filename)
        }

    def hide(self, variables: Mapping[str, object]) -> None:
        """No path starts at a variable with one of these names and values."""
        self._hidden = {(name, id(value)) for name, value in variables.items()}

    def _shown(self, variables: Variables) -> Variables:
        if not self._hidden:
            return variables
        return [(k, v) for k, v in variables if type(k) is str and (k, id(v)) not in self._hidden]

    def boundaries(self) -> list[object]:
        """A path does not pass through these, since their variables start paths of their own."""
        return [*self._frames, *self._modules, *self._namespaces]

    def of(self, origin: int) -> Iterator[Scope]:
        """The user's variables or the libraries'. The longer-lived come first, to win ties."""
        user = origin == USER
        for namespace in self._namespaces:
            module, file = _text(namespace, "__name__"), _text(namespace, "__file__")
            users = module == "__main__" or is_users(file) or id(namespace) in self._user_namespaces
            if users == user and not file.startswith(_OWN):
                place = global_place(namespace, file if user else "")
                yield place, self._shown(_raw.items(namespace))
        for frame in self._frames:
            file = frame.f_code.co_filename
            if is_users(file) == user and not file.startswith(_OWN):
                yield self._scope(frame)

    def lent(self) -> Iterator[Scope]:
        """The libraries' locals that have an instance of one of the user's classes."""
        for frame in self._frames:
            file = frame.f_code.co_filename
            if not is_users(file) and not file.startswith(_OWN):
                place, variables = self._scope(frame)
                yield place, [it for it in variables if is_users_object(it[1])]

    def _scope(self, frame: FrameType) -> Scope:
        place = _LOCAL + function_place(frame.f_code)
        if id(frame) in self._suspended:
            place += " in a suspended greenlet"
        return place, self._shown(_native.frame_locals(frame))
