"""Looks at any object through the interpreter's own descriptors, which no class overrides."""

import contextlib
import gc
from collections import deque
from collections.abc import Iterator
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_HEAP_TYPE = 1 << 9
_TYPE: Any = vars(type)
_COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, deque, set, frozenset)


def is_a(value: object, bases: type | tuple[type, ...]) -> bool:
    """As `isinstance`, but without asking the object for its `__class__`."""
    return issubclass(type(value), bases)


def class_name(cls: object) -> str:
    return str.__str__(_TYPE["__name__"].__get__(cls))


def class_module(cls: object) -> str:
    module = _TYPE["__dict__"].__get__(cls).get("__module__")
    return module if type(module) is str else ""


def bases(cls: type) -> tuple[type, ...]:
    """The class, and all that it derives from."""
    return tuple(_TYPE["__mro__"].__get__(cls))


def is_static(cls: type) -> bool:
    """Whether the class is compiled in, not made at run time."""
    return not _TYPE["__flags__"].__get__(cls) & _HEAP_TYPE


def class_items(cls: object) -> list[tuple[object, Any]]:
    return list(_TYPE["__dict__"].__get__(cls).items())


def inherited_items(cls: type) -> Iterator[tuple[str, Any]]:
    for base in bases(cls):
        for name, member in class_items(base):
            if type(name) is str:
                yield name, member


def items(mapping: Any) -> list[tuple[object, object]]:
    return list(dict.items(mapping))


def elements(sequence: object) -> list[object]:
    """The items of a list, tuple or deque. Unlike iteration, this copes with a half-built one."""
    cls = type(sequence)
    if cls is list or cls is tuple:
        return gc.get_referents(sequence)[::-1]
    return next(list(base.__iter__(sequence)) for base in _COLLECTIONS if issubclass(cls, base))


def length(value: object) -> int | None:
    return next((base.__len__(value) for base in _COLLECTIONS if is_a(value, base)), None)


def instance_dict(value: object) -> object:
    """The object's `__dict__`, or None if it has none that can be read without running code."""
    for name, member in inherited_items(type(value)):
        if name == "__dict__" and is_a(member, (GetSetDescriptorType, MemberDescriptorType)):
            with contextlib.suppress(AttributeError, TypeError):
                found = member.__get__(value)
                return found if is_a(found, dict) else None
    return None


def own_items(value: object) -> list[tuple[object, object]]:
    """The items of the object's `__dict__`."""
    namespace = instance_dict(value)
    return [] if namespace is None else items(namespace)


def field(value: object, name: str) -> Any:
    """An entry of the object's `__dict__`, or None."""
    namespace: Any = instance_dict(value)
    return None if namespace is None else dict.get(namespace, name)


def attributes(value: object) -> Iterator[tuple[object, object]]:
    """What the object stores under a name: its `__dict__`, its slots and its C members."""
    if is_a(value, type):
        yield from class_items(value)
        return
    yield from own_items(value)
    for name, member in inherited_items(type(value)):
        if type(member) is MemberDescriptorType:
            with contextlib.suppress(AttributeError, TypeError):
                yield name, member.__get__(value)
