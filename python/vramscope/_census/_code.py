"""What a running frame will go on to do, as its bytecode shows.

A variable is *dead* if no path from the current instruction reads it before it is assigned again.
This is the usual backward analysis of live variables.
"""

import dis
from collections.abc import Iterator
from types import CodeType, FrameType

_READS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_WRITES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "DELETE_FAST", "DELETE_NAME")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_STATEMENT_ENDS = ("POP_TOP", "STORE_", "DELETE_", "POP_JUMP", "FOR_ITER")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
# Code that names one of these can read any of its variables.
_REFLECTION = frozenset(("locals", "vars", "globals", "eval", "exec"))
# What is stepped under such a name is no optimizer.
_NOT_OPTIMIZERS = ("sched", "env", "prof", "ema", "vramscope")


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """The names that an instruction has. From 3.13, one can have two."""
    if instruction.opname.startswith(("LOAD_CONST", "RETURN_CONST", "KW_NAMES")):
        return ()
    value = instruction.argval
    return tuple(it for it in (value if type(value) is tuple else (value,)) if type(it) is str)


def _effects(instruction: dis.Instruction) -> tuple[frozenset[str], frozenset[str]]:
    """The variables that an instruction reads, and those that it assigns or deletes."""
    name, names = instruction.opname, _names(instruction)
    if name == "STORE_FAST_LOAD_FAST":
        return frozenset(names[1:]) - {names[0]}, frozenset(names[:1])
    reads, writes = name.startswith(_READS), name.startswith(_WRITES)
    return frozenset(names if reads else ()), frozenset(names if writes else ())


def _may_be_optimizer(name: str) -> bool:
    return not any(part in name.lower() for part in _NOT_OPTIMIZERS)


def mentioned(code: CodeType) -> Iterator[str]:
    """The global names and attributes in `code`, and in all that is defined within it."""
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from mentioned(inner)


class Position:
    """A frame's instructions, and where it is among them."""

    def __init__(self, frame: FrameType) -> None:
        self._code = frame.f_code
        self._all = list(dis.get_instructions(self._code))
        self._now = max(sum(it.offset <= frame.f_lasti for it in self._all) - 1, 0)
        self._start = self._now
        while self._start and not self._all[self._start - 1].opname.startswith(_STATEMENT_ENDS):
            self._start -= 1

    def operands(self) -> list[str]:
        """The variables that the current statement has read so far, in order."""
        begun = self._all[max(self._start - 1, 0) : self._now + 1]
        return list(dict.fromkeys(name for it in begun for name in sorted(_effects(it)[0])))

    def _successors(self) -> list[list[int]]:
        index = {it.offset: at for at, it in enumerate(self._all)}
        handlers = [
            (entry.start, entry.end, entry.target)
            for entry in getattr(dis.Bytecode(self._code), "exception_entries", ())
        ]
        # In 3.10 an instruction sets each handler up.
        handlers += [
            (it.offset, it.argval, it.argval)
            for it in self._all
            if it.opname in ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")
        ]
        successors = []
        for at, it in enumerate(self._all):
            targets = [to for start, end, to in handlers if start <= it.offset < end]
            targets += [it.argval] if it.opcode in _JUMPS else []
            goes_on = not it.opname.startswith(_ENDS + _GOTOS) and at + 1 < len(self._all)
            successors.append([index[to] for to in targets if to in index] + [at + 1] * goes_on)
        return successors

    def fates(self) -> tuple[frozenset[str], frozenset[str]] | None:
        """The variables that may be read again, and those that may be assigned again. None if any
        could be read."""
        if not _REFLECTION.isdisjoint(self._code.co_names):
            return None
        successors, effects = self._successors(), list(map(_effects, self._all))
        live: list[frozenset[str]] = [frozenset()] * len(self._all)
        has_changed = True
        while has_changed:
            has_changed = False
            for at in reversed(range(len(live))):
                after = frozenset[str]().union(*(live[it] for it in successors[at]))
                before = effects[at][0] | (after - effects[at][1])
                has_changed |= before != live[at]
                live[at] = before
        reached, pending = {self._now}, [self._now]
        while pending:
            fresh = set(successors[pending.pop()]) - reached
            reached |= fresh
            pending += fresh
        stores = (at for at in reached if self._all[at].opname.startswith("STORE_"))
        assigned = frozenset(name for at in stores for name in effects[at][1])
        return live[self._now].union(self.operands()), assigned

    def calls_ahead(self) -> Iterator[str]:
        """`backward`, `step`, `zero_grad` and `train`, as the rest of the code's text names them.
        A function is named before its arguments, so the current statement counts whole."""
        owner = ""
        for at, instruction in enumerate(self._all[self._start :], self._start):
            for name in _names(instruction) if instruction.opname.startswith("LOAD_") else ():
                is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
                is_ahead = at > self._now
                if "backward" in name or (
                    name == "grad" and (owner == "autograd" or not is_attribute)
                ):
                    yield "backward"
                elif is_ahead and "zero_grad" in name:
                    yield "zero_grad"
                elif is_ahead and name == "train":
                    yield "train"
                elif is_ahead and is_attribute and name == "step" and _may_be_optimizer(owner):
                    yield "step"
                owner = name
