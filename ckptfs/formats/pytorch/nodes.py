"""A pickle as inert data: what it would build and call, with nothing imported, built or called.

None, bool, int, float, str, bytes, tuple and list stand for themselves. Nothing is hashed or compared in depth.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pickle import REDUCE
from typing import Any

from ckptfs.storage import Source

Value = Any


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


ORDERED_DICT = Global("collections", "OrderedDict")
# What makes nearly every tensor. The reader gives this very object for it, so a test of identity finds the usual case.
TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
# The attribute in which a state dict has the version of each module.
METADATA = "_metadata"


class OldString(str):
    """A Python 2 `str`. Whoever loads it chooses its encoding, so it is written back as the same bytes."""

    __slots__ = ()


@dataclass(frozen=True, eq=False, slots=True)
class Verbatim:
    """An opcode whose argument is left in the file, such as the bytes of a large NumPy array."""

    head: bytes
    body: Source


@dataclass(frozen=True, eq=False, slots=True)
class Payload:
    """The bytes of a new NumPy array, and the opcode to write them with. They are not read until then."""

    opcode: bytes
    data: Source


@dataclass(eq=False, slots=True)
class Repeated:
    """A value to be written at many places, as a new object at each. Its opcodes are worked out once."""

    value: Value


@dataclass(frozen=True, eq=False, slots=True)
class Spelled:
    """A value whose maker spells it. Given the writer, `write` adds opcodes, and yields any node that is due there."""

    write: Callable[[Any], Iterator[Value]]


class Dict(list[Value]):
    """Keys and values in turn."""

    __slots__ = ()

    @classmethod
    def of(cls, pairs: Iterable[Iterable[Value]]) -> "Dict":
        return cls(chain.from_iterable(pairs))

    def columns(self) -> tuple[list[Value], list[Value]]:
        """The keys and the values. Of two equal keys the later counts, as in a dict."""
        keys, values = self[::2], self[1::2]
        if set(map(type, keys)) <= {str, int} and len(set(keys)) == len(keys):
            return keys, values
        last = {_identity(key): at for at, key in enumerate(keys)}.values()
        return [keys[at] for at in last], [values[at] for at in last]

    def pairs(self) -> list[tuple[Value, Value]]:
        return list(zip(*self.columns(), strict=True))

    def get(self, key: str) -> Value:
        return next((value for found, value in self.pairs() if found == key), None)


def _identity(key: Value) -> Hashable:
    return key if isinstance(key, str | int) else (id(key),)


@dataclass(eq=False, slots=True)
class Call:
    """An object that `opcode` would make from `operands`, and what would then be done to it."""

    opcode: bytes
    operands: tuple[Value, ...]
    items: list[Value] | None = None
    pairs: Dict | None = None
    state: Value = None
    # Each is an opcode and its operand: BUILD for a further state, POP for a call made only for its effect.
    later: list[tuple[bytes, Value]] | None = None

    @property
    def function(self) -> Global | None:
        """What a plain call calls. Its arguments are then a tuple, `operands[1]`."""
        is_plain = self.opcode == REDUCE and type(self.operands[0]) is Global and type(self.operands[1]) is tuple
        return self.operands[0] if is_plain else None


def is_plain_tensor(value: Value) -> bool:
    """Whether it calls TENSOR_V2. It is asked of every tensor, and quicker than `Call.function`."""
    if type(value) is not Call or value.opcode != REDUCE:
        return False
    return value.operands[0] is TENSOR_V2 and type(value.operands[1]) is tuple


def call(function: Value, *arguments: Value) -> Call:
    return Call(REDUCE, (function, arguments))


class External:
    """Something that the pickle only refers to, by a persistent id."""

    __slots__ = ()


@dataclass
class Document:
    root: Value
    protocol: int = 2
    # By id, the values that are referred to more than once. Every cycle passes through one.
    shared: dict[int, Value] = field(default_factory=dict)
    # Calls made only for their effect, on nothing in particular.
    effects: list[Value] = field(default_factory=list)
    # By id, values that stand for others wherever those are still referred to.
    replaced: dict[int, Value] = field(default_factory=dict)
    # By the id of a Dict of texts, a module's old and new name. Keys at or under the old are written with the new.
    renamed: dict[int, tuple[str, str]] = field(default_factory=dict)


def parts(value: Value) -> Iterable[Value]:
    """All that `value` refers to directly."""
    if type(value) is Call:
        return value.operands, value.items, value.pairs, value.state, value.later
    return value if isinstance(value, list | tuple) else ()
