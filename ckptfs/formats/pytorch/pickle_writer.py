"""Emitting inert nodes as a pickle. Plain data takes only opcodes that `torch.load(weights_only=True)` knows."""

import pickle as op
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator

from ckptfs.formats.pytorch.latin1 import as_text
from ckptfs.formats.pytorch.nodes import (
    ORDERED_DICT,
    TENSOR_V2,
    Call,
    Dict,
    Document,
    External,
    Global,
    OldString,
    Payload,
    Repeated,
    Spelled,
    Value,
    Verbatim,
    call,
    is_plain_tensor,
)
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.paths import encode
from ckptfs.tensors.ranges import Concatenation, Memory

_CONSTANTS = {None: op.NONE, True: op.NEWTRUE, False: op.NEWFALSE}
_SHORT_TUPLES = {0: op.EMPTY_TUPLE, 1: op.TUPLE1, 2: op.TUPLE2, 3: op.TUPLE3}
_TAKE_A_MARK = (op.TUPLE, op.OBJ, op.FROZENSET)
_TEXT_HEAD = struct.Struct("<cI")

# Gives the tag that all have, a class, a key, a device and a count.
Identify = Callable[[Value], tuple[Value, ...]]


def write_pickle(document: Document, identify: Identify, limit: int = limits.INDEX_BYTES) -> Source:
    """`identify` gives the persistent id of each External that is met."""
    writer = Writer(document, identify)
    # Each yields the values to be written at that point, so that depth costs no recursion.
    pending = [writer.whole()]
    while pending:
        for value in pending[-1]:
            if inner := writer.write(value):
                pending.append(inner)
                break
        else:
            pending.pop()
        if writer.flushed + len(writer.out) > limit:
            limits.check("the size of the pickle to be written", writer.flushed + len(writer.out), limit)
    return Concatenation([*writer.parts, Memory(writer.out)])


class Writer:
    def __init__(self, document: Document, identify: Identify) -> None:
        self.document, self.identify = document, identify
        self.parts: list[Source] = []
        self.out, self.flushed = bytearray(), 0
        # The opcode that fetches each value that has been remembered.
        self.memo: dict[Hashable, bytes] = {}
        # The opcodes for a tensor's offset, shape, strides and flag, by the ids of these.
        self.forms: dict[tuple[int, ...], bytes] = {}
        # A tensor's opcodes before and after the key of its storage, once they put nothing more in the memo.
        self.around_key: dict[tuple[int, ...], tuple[bytes, bytes]] = {}
        self.repeated: dict[Repeated, bytes] = {}
        # An empty dict of hooks that was found to be plain. The reader gives one to many tensors.
        self.last_hooks: Value = call(ORDERED_DICT)

    def whole(self) -> Iterator[Value]:
        self.out += op.PROTO + bytes([self.document.protocol])
        yield self.document.root
        yield from self._steps((op.POP, effect) for effect in self.document.effects)
        self.out += op.STOP

    def write(self, value: Value) -> Iterator[Value] | None:
        """Write `value`, or return what will."""
        kind = type(value)
        if kind is str and id(value) not in self.document.shared:
            self.out += spell_text(value)
        elif kind is int:
            self.out += spell_integer(value)
        elif kind is bool or value is None:
            self.out += _CONSTANTS[value]
        elif kind is float:
            self.out += op.BINFLOAT + struct.pack(">d", value)
        elif kind is Repeated:
            if value not in self.repeated:
                return self._first_times(value)
            self.out += self.repeated[value]
        elif kind is Spelled:
            steps: Iterator[Value] = value.write(self)
            return steps
        elif isinstance(value, External):
            self.out += op.MARK
            for part in self.identify(value):
                self.write(part)
            self.out += op.TUPLE + op.BINPERSID
        else:
            return self._write_object(self.document.replaced.get(id(value), value))
        return None

    def _write_object(self, value: Value) -> Iterator[Value] | None:
        kind = type(value)
        if fetch := self.memo.get(value if kind is Global else id(value)):
            self.out += fetch
        elif kind is Call:
            return None if self._write_tensor(value) else self._make(value, value.operands, value.opcode)
        elif kind is tuple:
            return self._make(value, value, _SHORT_TUPLES.get(len(value), op.TUPLE))
        elif kind is list or kind is Dict:
            self.out += op.EMPTY_LIST if kind is list else op.EMPTY_DICT
            self._remember_if_shared(value)
            return self._batch(value, op.APPENDS if kind is list else op.SETITEMS)
        elif kind is Global:
            self.out += _name(value, self.document.protocol)
            self.remember(value)
        else:
            self._literal(_spelled(value) if kind is Payload else value)
            self._remember_if_shared(value)
        return None

    def _write_tensor(self, node: Call) -> bool:
        """Write an ordinary tensor at once, if `node` is one. Those are most of a large pickle."""
        if not (is_plain_tensor(node) and _is_bare(node, 6)):
            return False
        arguments, shared = node.operands[1], self.document.shared
        storage, offset, shape, strides, learns, hooks = arguments
        if not isinstance(storage, External) or id(arguments) in shared:
            return False
        if hooks is not self.last_hooks and (id(hooks) in shared or not _is_empty_ordered_dict(hooks)):
            return False
        self.last_hooks, identities = hooks, (id(offset), id(shape), id(strides), id(learns))
        if (form := self.forms.get(identities)) is None:
            form = self.forms[identities] = _form(offset, shape, strides, learns)
        if not form:
            return False
        tag, kind, key, device, count = self.identify(storage)
        if around := self.around_key.get(alike := (*identities, id(kind), id(device), count)):
            self.out += around[0] + spell_text(key) + around[1]
        else:
            start, remembered = len(self.out), len(self.memo)
            self._write_object(TENSOR_V2)
            self.out += op.MARK + op.MARK
            self.write(tag)
            self.write(kind)
            before = bytes(self.out[start:])
            self.out += spell_text(key)
            start = len(self.out)
            self.write(device)
            self.out += spell_integer(count) + op.TUPLE + op.BINPERSID + form
            self._write_object(ORDERED_DICT)
            self.out += op.EMPTY_TUPLE + op.REDUCE + op.TUPLE + op.REDUCE
            if len(self.memo) == remembered:
                self.around_key[alike] = before, bytes(self.out[start:])
        if id(node) in shared:
            self.remember(id(node))
        return True

    def _first_times(self, repeated: Repeated) -> Iterator[Value]:
        """Write it, and keep its opcodes once they put nothing more in the memo."""
        start, before = len(self.out), (len(self.memo), len(self.parts))
        yield repeated.value
        if before == (len(self.memo), len(self.parts)):
            self.repeated[repeated] = bytes(self.out[start:])

    def _literal(self, value: str | bytes | Verbatim) -> None:
        if isinstance(value, Verbatim):
            self.parts += [Memory(self.out + value.head), value.body]
            self.out, self.flushed = bytearray(), self.flushed + len(self.out) + len(value.head)
        elif isinstance(value, OldString):
            self.out += _sized(op.BINSTRING, encode(value), op.SHORT_BINSTRING)
        else:
            self.out += spell_text(value) if isinstance(value, str) else _sized(op.BINBYTES, value)

    def _make(self, value: Value, operands: tuple[Value, ...], opcode: bytes) -> Iterator[Value]:
        is_marked = opcode in _TAKE_A_MARK
        self.out += op.MARK * is_marked
        yield from operands
        if fetch := self.memo.get(id(value)):  # it is part of its own operands, and was made on the way
            self.out += (op.POP_MARK if is_marked else op.POP * len(operands)) + fetch
            return
        self.out += opcode
        self._remember_if_shared(value)
        if type(value) is Call:
            yield from self._fill(value)

    def _fill(self, node: Call) -> Iterator[Value]:
        if node.items:
            yield from self._batch(node.items, op.ADDITEMS if node.opcode == op.EMPTY_SET else op.APPENDS)
        if node.pairs:
            yield from self._batch(node.pairs, op.SETITEMS)
        if node.state is not None:
            yield from self._steps([(op.BUILD, node.state)])
        if node.later:
            yield from self._steps(node.later)

    def _batch(self, values: list[Value], opcode: bytes) -> Iterator[Value]:
        if values:
            self.out += op.MARK
            yield from self._entries(values) if opcode == op.SETITEMS else values
            self.out += opcode

    def _entries(self, pairs: list[Value]) -> Iterator[Value]:
        """Write what fills a large state dict: keys, tensors and {"version": 1}. Yields any other value."""
        shared, replaced, entries = self.document.shared, self.document.replaced, iter(pairs)
        old, new = self.document.renamed.get(id(pairs), ("", ""))
        under = old + "."
        for key, value in zip(entries, entries, strict=True):
            if old and (key.startswith(under) or key == old):
                self.out += spell_text(new + key[len(old) :])
            elif type(key) is str and id(key) not in shared:
                self.out += spell_text(key)
            else:
                yield key
            kind = type(value)
            if kind is Repeated and value in self.repeated:
                self.out += self.repeated[value]
            elif id(value) in shared or id(value) in replaced:
                yield value
            elif kind is Dict and len(value) == 2 and type(value[1]) is int and (get := self._fetch(value[0])):
                self.out += op.EMPTY_DICT + op.MARK + get + spell_integer(value[1]) + op.SETITEMS
            elif not (kind is Call and self._write_tensor(value)):
                yield value

    def _fetch(self, key: Value) -> bytes | None:
        return self.memo.get(id(key)) if type(key) is str else None

    def _steps(self, steps: Iterable[tuple[bytes, Value]]) -> Iterator[Value]:
        for opcode, operand in steps:
            yield operand
            self.out += opcode

    def _remember_if_shared(self, value: Value) -> None:
        if id(value) in self.document.shared:
            self.remember(id(value))

    def remember(self, key: Hashable) -> None:
        """Put the value that was just written in the memo."""
        index = len(self.memo)
        put, get, width = (op.BINPUT, op.BINGET, 1) if index < 256 else (op.LONG_BINPUT, op.LONG_BINGET, 4)
        place = index.to_bytes(width, "little")
        self.out += put + place
        self.memo[key] = get + place


def _is_bare(node: Call, count: int) -> bool:
    """Whether this plain call has `count` arguments, and nothing is done to its result."""
    return len(node.operands[1]) == count and node.state is None and not (node.items or node.pairs or node.later)


def _is_empty_ordered_dict(node: Value) -> bool:
    return type(node) is Call and node.function is ORDERED_DICT and _is_bare(node, 0)


def _form(offset: Value, shape: Value, strides: Value, learns: Value) -> bytes:
    """The opcodes for these arguments of a tensor; none unless they are of the usual types."""
    if (type(offset), type(shape), type(strides), type(learns)) != (int, tuple, tuple, bool):
        return b""
    if len(shape) + len(strides) > 2 * limits.RANK or any(type(number) is not int for number in shape + strides):
        return b""
    return spell_integer(offset) + spell_shape(shape) + spell_shape(strides) + _CONSTANTS[learns]


def spell_shape(numbers: tuple[int, ...]) -> bytes:
    return spell_tuple([*map(spell_integer, numbers)])


def spell_tuple(parts: list[bytes]) -> bytes:
    """From the opcodes for each of its parts."""
    return op.MARK * (len(parts) > 3) + b"".join(parts) + _SHORT_TUPLES.get(len(parts), op.TUPLE)


def _spelled(payload: Payload) -> Verbatim:
    body, width = (as_text(payload.data), 4) if payload.opcode == op.BINUNICODE else (payload.data, 8)
    return Verbatim(payload.opcode + body.size.to_bytes(width, "little"), body)


def spell_integer(value: int) -> bytes:
    if 0 <= value < 256:
        return op.BININT1 + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return op.BININT + value.to_bytes(4, "little", signed=True)
    return _sized(op.LONG4, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True), op.LONG1)


def spell_text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return _TEXT_HEAD.pack(op.BINUNICODE, len(data)) + data


def _name(value: Global, protocol: int) -> bytes:
    if protocol >= 4 or "\n" in value.module + value.name:
        return spell_text(value.module) + spell_text(value.name) + op.STACK_GLOBAL
    return op.GLOBAL + f"{value.module}\n{value.name}\n".encode("utf-8", "surrogatepass")


def _sized(opcode: bytes, data: bytes, short_opcode: bytes | None = None) -> bytes:
    if short_opcode and len(data) < 256:
        return short_opcode + bytes([len(data)]) + data
    return opcode + len(data).to_bytes(4, "little") + data
