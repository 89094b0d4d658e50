"""Interpreting a pickle's opcodes into inert nodes. Only the opcodes' names come from the `pickle` module."""

import pickle as op
import re
import struct
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from ckptfs.errors import Corrupt
from ckptfs.formats.pytorch.nodes import (
    METADATA,
    ORDERED_DICT,
    TENSOR_V2,
    Call,
    Dict,
    Document,
    Global,
    OldString,
    Repeated,
    Value,
    Verbatim,
)
from ckptfs.storage import CHUNK, Source
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode
from ckptfs.tensors.ranges import Range

# A longer argument is left in the file.
_LONGEST_ARGUMENT = limits.KEY_BYTES
_LOOKAHEAD = 2 * _LONGEST_ARGUMENT + 16
_NEWEST_PROTOCOL = 5
_MOST_SEEN, _LONGEST_SEEN = 32, 1 << 14
# A text up to this long is likely to come again, as a part of many keys.
_LONGEST_WORD = 16
_UNSET = object()
MALFORMED = IndexError, ValueError, struct.error
_KNOWN_GLOBALS = {known: known for known in (ORDERED_DICT, TENSOR_V2)}
_FOUR_BYTES, _OPCODE_AND_FOUR = struct.Struct("<I"), struct.Struct("<cI")
_VERSION_PUTS, _DICT_AND_PUT = struct.Struct("<cI2sI"), op.EMPTY_DICT + op.LONG_BINPUT

# The 30 opcodes that call TENSOR_V2 with ((tag, class, key, device, count), offset, shape, strides, learns, hooks).
# They are most of a large pickle, so they are matched at once. Any other spelling is interpreted one by one.
INTEGER, GET = rb"(?:K.|M..|J....)", rb"(?:h.|j....)"
_AXES = rb"(%(n)b\x85|%(n)b{2}\x86|%(n)b{3}\x87|\(%(n)b{4,8}t|\))" % {b"n": INTEGER}
# A scalar's, the empty tuple, is never put in the memo.
_SHAPE = _AXES + rb"(?:(?<!\))%b|(?<=\)))"
_TENSOR = (
    rb"\((%(get)b|X\x07\0\0\0storage)(%(get)b)X(.)\0\0\0([0-9]+)%(put)b(%(get)b)(%(integer)b)t%(put)bQ"
    rb"(%(integer)b)%(shape)b%(shape)b([\x88\x89])(%(get)b)\)R%(put)bt%(put)bR%(put)b"
)
# PyTorch puts each of the objects in the memo, and ckptfs none.
TENSOR_PATTERNS = [
    _TENSOR % {b"get": GET, b"integer": INTEGER, b"shape": _SHAPE % put, b"put": put} for put in (rb"r(....)", rb"()")
]
_TENSORS = [re.compile(pattern, re.DOTALL) for pattern in TENSOR_PATTERNS]
puts_in = itemgetter(4, 7, 10, 12, 15, 16, 17)
form_in = itemgetter(0, 1, 5, 6, 8, 9, 11, 13, 14)
# What follows a key in a state dict: the start of a tensor's call, or in `_metadata` all of {"version": 1}.
# Again as PyTorch spells it, and as ckptfs does.
_AFTER_KEY = re.compile(
    rb"(?:r(....))?(?:(%(get)b)\(|\}r(....)(%(get)b)K(.)s|\}\((%(get)b)K(.)u)" % {b"get": GET}, re.DOTALL
)
# What lies between a key and the state of its object, from protocol 4 on.
_KEY_TO_OBJECT = re.compile(rb"\x94(%b)\)\x81" % GET, re.DOTALL)

Resolve = Callable[[Value], Value]
Shortcut = Callable[["Reader"], None]


def read_pickle(
    source: Source,
    start: int = 0,
    resolve: Resolve | None = None,
    alike: str | None = None,
    shortcut: Shortcut | None = None,
) -> tuple[Document, int]:
    """The pickle at `start`, and where it ends. `resolve` says what a persistent id stands for.

    `alike` names a class of which there are many objects with the same opcodes. Those are given as one node.
    `shortcut` is called after each object that is given a state, and may interpret some of the opcodes that follow.
    """
    reader = Reader(source, start, resolve, alike, shortcut)
    try:
        document = reader.run()
    except MALFORMED:
        document = None
    if reader.version_tables and not (document and reader.versions_are_private()):
        reader, document = Reader(source, start, resolve, alike, shortcut), None
        reader.shares_versions = False
        with suppress(*MALFORMED):
            document = reader.run()
    if document:
        return document, reader.position
    if reader.position >= source.size:
        raise Corrupt("its pickle is truncated")
    raise Corrupt(f"its pickle is malformed near byte {reader.position:,}")


class _Seen(NamedTuple):
    """An object, the opcodes after its NEWOBJ up to its BUILD, and what they put in the memo."""

    node: Call
    opcodes: bytes
    remembered: list[Value]


class Reader:
    def __init__(
        self, source: Source, start: int, resolve: Resolve | None, alike: str | None, shortcut: Shortcut | None
    ) -> None:
        self.source, self.resolve, self.alike, self.shortcut = source, resolve, alike, shortcut
        # The last few different objects of the class `alike`. Of the one being made: it, its place, the memo's size.
        self.seen: deque[_Seen] = deque(maxlen=_MOST_SEEN)
        self.making: tuple[Call | None, int, int] = None, 0, 0
        # A window on the source, where it starts, and the place in it.
        self.data, self.base, self.at = b"", start, 0
        self.interpreted = 0
        self.stack: list[Value] = []
        self.marked: list[list[Value]] = []
        self.memo: list[Value] = []
        self.document = Document(None)
        # By their opcodes, the parts of a tensor that others repeat: all but the key of its storage.
        # Their empty dict of hooks is one node too. It is not `shared`, so each is written with its own.
        self.forms: dict[tuple[bytes, ...], tuple[Value, ...]] = {}
        # In a state dict's `_metadata`, the modules of one version share a node. These are by its key and number.
        self.shares_versions = True
        self.versions: dict[tuple[int, int], Repeated] = {}
        # Each table that has such nodes, with what was taken for its state dict and that one's attributes.
        self.version_tables: dict[Call, tuple[Call, Dict]] = {}

    @property
    def position(self) -> int:
        return self.base + self.at

    def run(self) -> Document:
        stop, memoize, refill_at, memo = op.STOP[0], op.MEMOIZE[0], -1, self.memo
        while True:
            if (at := self.at) > refill_at:
                refill_at, at = self._refill(), 0
            code = self.data[at]
            self.at = at + 1
            if code == memoize:  # a third of all, where it is used
                memo.append(self.stack[-1])
            elif code != stop:
                _ACTIONS[code](self)
            else:
                self.document.root = self.stack.pop()
                self.document.effects += [left for left in self.stack if type(left) is Call]
                return self.document

    def _refill(self) -> int:
        """Move the window on. Returns the last place in it from which any opcode can be read whole."""
        self.interpreted += min(self.at, len(self.data))
        limits.check("the size of its pickle", self.interpreted, limits.BLOCK_BYTES)
        self.base, self.at = self.position, 0
        self.data = self.source.read(self.base, CHUNK)
        return len(self.data) - (_LOOKAHEAD if len(self.data) == CHUNK else 0)

    def take(self, size: int) -> bytes:
        start = self.at
        self.at = end = start + size
        if end > len(self.data):
            raise IndexError
        return self.data[start:end]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def four_bytes(self) -> int:
        self.at += 4
        number: int = _FOUR_BYTES.unpack_from(self.data, self.at - 4)[0]
        return number

    def line(self) -> bytes:
        return self.take(self.data.index(b"\n", self.at, self.at + _LONGEST_ARGUMENT) + 1 - self.at)[:-1]

    def pop_many(self, count: int) -> tuple[Value, ...]:
        stack = self.stack
        if len(stack) < count:
            raise ValueError
        values = tuple(stack[-count:])
        del stack[-count:]
        return values

    def mark(self) -> None:
        if not (self.stack and self.stack[-1] is TENSOR_V2 and self.whole_tensor()):
            self.marked.append(self.stack)
            self.stack = []

    def whole_tensor(self) -> bool:
        """Interpret all of a tensor's call, if it is spelled in the usual way."""
        found = _TENSORS[0].match(self.data, self.at) or _TENSORS[1].match(self.data, self.at)
        if tensor := found and self.tensor(found):
            self.stack[-1] = tensor
        return bool(tensor)

    def tensor(self, found: re.Match[bytes]) -> Call | None:
        """The call that one of `_TENSORS` has matched, unless that uses the memo in an unusual way."""
        groups, memo = found.groups(b""), self.memo
        puts, spelling, key, first = b"".join(puts_in(groups)), form_in(groups), groups[3], len(memo)
        if groups[2][0] != len(key) or self.resolve is None:
            return None
        form = self.forms.get(spelling) or self.form(spelling)
        if not form or (puts and puts != numbered(first, len(puts) // 4)):
            return None
        tag, kind, device, count, offset, shape, strides, learns, hooks = form
        identifier = tag, kind, key.decode(), device, count
        arguments = self.resolve(identifier), offset, shape, strides, learns, hooks
        tensor = Call(op.REDUCE, (TENSOR_V2, arguments))
        if puts:
            memo += identifier[2], identifier, *filter(None, (shape, strides)), hooks, arguments, tensor
        self.at = found.end()
        return tensor

    def form(self, spelling: tuple[bytes, ...]) -> tuple[Value, ...]:
        """The values that `spelling` stands for. Nothing, unless the memo has all that it gets."""
        tag, kind, device, count, offset, shape, strides, learns, hooks = spelling
        places = [int.from_bytes(get[1:], "little") for get in (tag, kind, device, hooks) if get[:1] != op.BINUNICODE]
        if any(place >= len(self.memo) or self.memo[place] is _UNSET for place in places):
            return ()
        got = [self.memo[place] for place in places]
        self.document.shared.update((id(value), value) for value in got)
        *names, function = ["storage", *got][-4:]
        numbers = *integers_in(count + offset), integers_in(shape), integers_in(strides)
        self.forms[spelling] = form = *names, *numbers, learns == op.NEWTRUE, Call(op.REDUCE, (function, ()))
        return form

    def text(self) -> None:
        """As `sized`, with fewer calls, since there is a key for each tensor. Its value is often read with it."""
        data, at = self.data, self.at + 4
        size = _FOUR_BYTES.unpack_from(data, at - 4)[0]
        if size > _LONGEST_ARGUMENT:
            self.at = at
            self.verbatim(at - 5, size)
            return
        self.at = end = at + size
        if end > len(data):
            raise IndexError
        self.keep_text(data[at:end].decode("utf-8", "surrogatepass"), at - 5)
        if found := _AFTER_KEY.match(data, end):
            self.after_key(found)

    def keep_text(self, text: str, start: int) -> None:
        """`start` is where its opcode is in the window."""
        self.stack.append(text)

    def after_key(self, found: re.Match[bytes]) -> None:
        """Interpret the opcodes that were found, unless they use the memo in an unusual way."""
        key_put, function, put, name, version, own_name, own_version = found.groups()
        memo, stack, get = self.memo, self.stack, function or name or own_name
        first, place = len(memo), int.from_bytes(get[1:], "little")
        if place >= first or (got := memo[place]) is _UNSET or (key_put and key_put != _FOUR_BYTES.pack(first)):
            return
        if put and (not key_put or put != _FOUR_BYTES.pack(first + 1)):
            return
        if key_put:
            memo.append(stack[-1])
        self.document.shared[id(got)], self.at = got, found.end()
        stack.append(got if function else Dict((got, (version or own_version)[0])))
        if function:
            self.mark()
            if got is TENSOR_V2 and self.stack is stack:
                self.like_tensors(function + op.MARK, has_puts=bool(key_put))
        elif put:
            memo.append(stack[-1])
            self.like_versions(self.data[found.end(3) : self.at], has_puts=True)
        elif not key_put:
            self.like_versions(found[0], has_puts=False)

    def like_tensors(self, opening: bytes, has_puts: bool) -> None:
        """Interpret the keys and tensors that follow, for as long as each call starts as the last did."""
        data, stack, memo, expected = self.data, self.stack, self.memo, opening
        last, match = len(data) - _OPCODE_AND_FOUR.size, _TENSORS[not has_puts].match
        while (at := self.at) <= last:
            code, size = _OPCODE_AND_FOUR.unpack_from(data, at)
            end = at + 5 + size
            if has_puts:
                expected = _OPCODE_AND_FOUR.pack(op.LONG_BINPUT, len(memo)) + opening
            if code != op.BINUNICODE or size > _LONGEST_ARGUMENT or not data.startswith(expected, end):
                return
            if not (found := match(data, end + len(expected))):
                return
            key = data[end - size : end].decode("utf-8", "surrogatepass")
            if has_puts:
                memo.append(key)
            if (tensor := self.tensor(found)) is None:
                del memo[len(memo) - has_puts :]
                return
            stack += key, tensor

    def like_versions(self, ending: bytes, has_puts: bool) -> None:
        """Interpret the entries of `_metadata` that follow, for as long as only their keys differ from the last."""
        data, at, stack, memo = self.data, self.at, self.stack, self.memo
        version, last, expected = stack[-1], len(data) - _OPCODE_AND_FOUR.size, ending
        one = self.one_version(version)
        while at <= last:
            code, size = _OPCODE_AND_FOUR.unpack_from(data, at)
            end = at + 5 + size
            if has_puts:
                expected = _VERSION_PUTS.pack(op.LONG_BINPUT, len(memo), _DICT_AND_PUT, len(memo) + 1) + ending
            if code != op.BINUNICODE or size > _LONGEST_ARGUMENT or not data.startswith(expected, end):
                return
            stack += (entry := (data[end - size : end].decode("utf-8", "surrogatepass"), one or Dict(version)))
            if has_puts:
                memo += entry
            self.at = at = end + len(expected)

    def one_version(self, version: Dict) -> Repeated | None:
        """A node for all that are like `version`, if the entries being read seem to be for `_metadata`."""
        below = [value for stack in self.marked[-2:] for value in stack[-4:]][-4:]
        if not self.shares_versions or [*map(type, below), type(version[0])] != [Call, Dict, str, Call, str]:
            return None
        owner, state, name, table = below
        if name != METADATA or owner.function is not ORDERED_DICT:
            return None
        self.version_tables[table] = owner, state
        return self.versions.setdefault((id(version[0]), version[1]), Repeated(Dict(version)))

    def versions_are_private(self) -> bool:
        """Whether the shared versions did end up in `_metadata`, and nothing else leads to them."""
        ways: list[Value] = [*self.versions.values()]
        for table, (owner, state) in self.version_tables.items():
            if owner.state is not state or state.get(METADATA) is not table or not table.pairs:
                return False
            ways += table, state
        return self.document.shared.keys().isdisjoint(map(id, ways))

    def short_text(self) -> None:
        text = self.take(self.byte()).decode("utf-8", "surrogatepass")
        self.stack.append(sys.intern(text) if len(text) <= _LONGEST_WORD else text)

    def pop_marked(self) -> list[Value]:
        values, self.stack = self.stack, self.marked.pop()
        return values

    def collect(self, make: Callable[[list[Value]], Value]) -> None:
        value = make(self.pop_marked())
        self.stack.append(value)

    def sized(self, width: int, convert: Callable[[bytes], Value] | None) -> None:
        start, size = self.at - 1, self.number(width)
        if convert and size <= _LONGEST_ARGUMENT:
            self.stack.append(convert(self.take(size)))
        else:
            self.verbatim(start, size)

    def verbatim(self, start: int, size: int) -> None:
        self.stack.append(Verbatim(self.data[start : self.at], Range(self.source, self.position, size)))
        self.at += size

    def put(self, index: int) -> None:
        memo = self.memo
        if index == len(memo):
            memo.append(self.stack[-1])
            return
        # No pickler numbers faster than it writes, so the memo cannot outgrow the pickle.
        limits.check("an index in its pickle's memo", index, self.interpreted + len(self.data))
        memo += [_UNSET] * (index + 1 - len(memo))
        memo[index] = self.stack[-1]
        self.forms.clear()  # they may have got what was there
        self.seen.clear()

    def again(self, value: Value) -> None:
        if value is _UNSET:
            raise ValueError
        self.document.shared[id(value)] = value
        self.stack.append(value)

    def long_get(self) -> None:
        at = self.at
        self.at = at + 4
        self.again(self.memo[_FOUR_BYTES.unpack_from(self.data, at)[0]])

    def got(self, get: bytes) -> Value:
        """What these opcodes would fetch from the memo, or None if that has nothing there."""
        place = int.from_bytes(get[1:], "little")
        return self.memo[place] if place < len(self.memo) and self.memo[place] is not _UNSET else None

    @staticmethod
    def unset(count: int) -> tuple[Value, ...]:
        """For places in the memo that cannot be fetched."""
        return (_UNSET,) * count

    def name(self, module: Value, name: Value) -> None:
        if type(module) is not str or type(name) is not str:
            raise ValueError
        found = Global(module, name)
        self.stack.append(_KNOWN_GLOBALS.get(found, found))

    def reduce(self) -> None:
        node = Call(op.REDUCE, self.pop_many(2))
        function, arguments = node.operands
        if function is ORDERED_DICT and type(arguments) is tuple and len(arguments) == 1:
            # Python 2 passes the contents as a list of pairs.
            listed = arguments[0]
            is_own = type(listed) is list and not {id(listed), id(arguments)} & self.document.shared.keys()
            if is_own and all(type(pair) in (list, tuple) and len(pair) == 2 for pair in listed):
                node = Call(op.REDUCE, (ORDERED_DICT, ()), pairs=Dict.of(listed))
        self.stack.append(node)

    def new_object(self) -> None:
        arguments, kind = self.stack.pop(), self.stack.pop()
        is_alike = type(kind) is Global and kind.name == self.alike and type(arguments) is tuple and not arguments
        if is_alike and self.like_seen(kind, self.at):
            self.like_objects(kind)
            return
        self.stack.append(node := Call(op.NEWOBJ, (kind, arguments)))
        if is_alike:
            self.making = node, self.position, len(self.memo)

    def like_seen(self, kind: Global, at: int, key: tuple[str, ...] = ()) -> bool:
        """Interpret the opcodes from `at` on, if they are those of an object that was seen. Its `key` goes first."""
        for node, opcodes, remembered in self.seen:
            if self.data.startswith(opcodes, at) and node.operands[0] is kind:
                self.stack += *key, node
                self.memo += key
                self.memo += remembered
                self.at = at + len(opcodes)
                return True
        return False

    def like_objects(self, kind: Global) -> None:
        """Interpret the keys and objects that follow, for as long as each object is like one that was seen."""
        data, opening = self.data, b""
        while (at := self.at) < len(data) - 1 and data[at] == op.SHORT_BINUNICODE[0]:
            end = at + 2 + data[at + 1]
            if not opening and (found := _KEY_TO_OBJECT.match(data, end)) and self.got(found[1]) is kind:
                opening = found[0]
            if not (opening and data.startswith(opening, end)):
                return
            self.at = end
            if not self.like_seen(kind, end + len(opening), (_text(data[at + 2 : end]),)):
                self.at = at
                return

    def append(self, values: list[Value]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.items = target.items or []
            target = target.items
        if type(target) is not list:
            raise ValueError
        target += values

    def set_items(self, values: list[Value]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.pairs = target.pairs or Dict()
            target = target.pairs
        if type(target) is not Dict or len(values) % 2:
            raise ValueError
        target += values

    def build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is not Call:
            raise ValueError
        if target.state is None and state is not None and not target.later:
            target.state = state
            node, start, first = self.making
            if target is node and self.base <= start and self.position - start <= _LONGEST_SEEN:
                self.seen.appendleft(_Seen(target, self.data[start - self.base : self.at], self.memo[first:]))
        else:
            _do_later(target, op.BUILD, state)
        if self.shortcut:
            self.shortcut(self)

    def discard(self, values: list[Value]) -> None:
        """A call whose result is thrown away was made for its effect, which must not be lost."""
        for value in values:
            if type(value) is Call and self.stack and type(self.stack[-1]) is Call:
                _do_later(self.stack[-1], op.POP, value)
            elif type(value) is Call:
                self.document.effects.append(value)

    def persistent(self) -> None:
        if self.resolve is None:
            raise ValueError
        self.stack.append(self.resolve(self.stack.pop()))

    def protocol(self) -> None:
        version = self.number(1)
        limits.check("the protocol of its pickle", version, _NEWEST_PROTOCOL)
        self.document.protocol = max(version, 2)

    def extension(self, width: int) -> None:
        self.take(width)
        self.verbatim(self.at - width - 1, 0)

    def unknown(self) -> None:
        raise ValueError


def _do_later(target: Call, opcode: bytes, operand: Value) -> None:
    target.later = target.later or []
    target.later.append((opcode, operand))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_string(data: bytes) -> OldString:
    return OldString(decode(data))


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def numbered(first: int, count: int) -> bytes:
    """The arguments of `count` opcodes that put one value after another in the memo."""
    return struct.pack(f"<{count}I", *range(first, first + count))


def integers_in(opcodes: bytes) -> tuple[int, ...]:
    each = re.findall(INTEGER, opcodes, re.DOTALL)
    return tuple(int.from_bytes(found[1:], "little", signed=found[:1] == op.BININT) for found in each)


def _decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _pairs(values: list[Value]) -> Dict:
    if len(values) % 2:
        raise ValueError
    return Dict(values)


def _marked_call(opcode: bytes, operands: list[Value]) -> Call:
    return Call(opcode, tuple(operands))


# Protocol 0, which is all text, cannot hold a tensor.
_BY_OPCODE: dict[bytes, Callable[[Reader], object]] = {
    op.PROTO: Reader.protocol,
    op.FRAME: lambda r: r.take(8),
    op.MARK: Reader.mark,
    op.POP: lambda r: r.discard([r.stack.pop()] if r.stack else r.pop_marked()),
    op.POP_MARK: lambda r: r.discard(r.pop_marked()),
    op.DUP: lambda r: r.again(r.stack[-1]),
    op.BINPUT: lambda r: r.put(r.number(1)),
    op.LONG_BINPUT: lambda r: r.put(r.four_bytes()),
    op.BINGET: lambda r: r.again(r.memo[r.byte()]),
    op.LONG_BINGET: Reader.long_get,
    op.NONE: lambda r: r.stack.append(None),
    op.NEWTRUE: lambda r: r.stack.append(True),
    op.NEWFALSE: lambda r: r.stack.append(False),
    op.INT: lambda r: r.stack.append(_decimal(r.line())),
    op.LONG: lambda r: r.stack.append(_decimal(r.line())),
    op.BININT: lambda r: r.stack.append(_signed(r.take(4))),
    op.BININT1: lambda r: r.stack.append(r.byte()),
    op.BININT2: lambda r: r.stack.append(r.number(2)),
    op.LONG1: lambda r: r.sized(1, _signed),
    op.LONG4: lambda r: r.sized(4, None),
    op.BINFLOAT: lambda r: r.stack.extend(struct.unpack(">d", r.take(8))),
    op.SHORT_BINUNICODE: Reader.short_text,
    op.BINUNICODE: Reader.text,
    op.BINUNICODE8: lambda r: r.sized(8, _text),
    op.SHORT_BINSTRING: lambda r: r.sized(1, _old_string),
    op.BINSTRING: lambda r: r.sized(4, _old_string),
    op.SHORT_BINBYTES: lambda r: r.sized(1, bytes),
    op.BINBYTES: lambda r: r.sized(4, bytes),
    op.BINBYTES8: lambda r: r.sized(8, bytes),
    op.BYTEARRAY8: lambda r: r.sized(8, None),
    op.EMPTY_TUPLE: lambda r: r.stack.append(()),
    op.TUPLE1: lambda r: r.stack.append((r.stack.pop(),)),
    op.TUPLE2: lambda r: r.stack.append(r.pop_many(2)),
    op.TUPLE3: lambda r: r.stack.append(r.pop_many(3)),
    op.TUPLE: lambda r: r.collect(tuple),
    op.EMPTY_LIST: lambda r: r.stack.append([]),
    op.LIST: lambda r: r.collect(list),
    op.APPEND: lambda r: r.append([r.stack.pop()]),
    op.APPENDS: lambda r: r.append(r.pop_marked()),
    op.EMPTY_DICT: lambda r: r.stack.append(Dict()),
    op.DICT: lambda r: r.collect(_pairs),
    op.SETITEM: lambda r: r.set_items([r.stack.pop(-2), r.stack.pop()]),
    op.SETITEMS: lambda r: r.set_items(r.pop_marked()),
    op.EMPTY_SET: lambda r: r.stack.append(Call(op.EMPTY_SET, ())),
    op.ADDITEMS: lambda r: r.append(r.pop_marked()),
    op.FROZENSET: lambda r: r.collect(partial(_marked_call, op.FROZENSET)),
    op.GLOBAL: lambda r: r.name(_text(r.line()), _text(r.line())),
    op.STACK_GLOBAL: lambda r: r.name(*r.pop_many(2)),
    op.EXT1: lambda r: r.extension(1),
    op.EXT2: lambda r: r.extension(2),
    op.EXT4: lambda r: r.extension(4),
    op.REDUCE: Reader.reduce,
    op.NEWOBJ: Reader.new_object,
    op.NEWOBJ_EX: lambda r: r.stack.append(Call(op.NEWOBJ_EX, r.pop_many(3))),
    op.OBJ: lambda r: r.collect(partial(_marked_call, op.OBJ)),
    op.BUILD: Reader.build,
    op.BINPERSID: Reader.persistent,
}
_ACTIONS = [_BY_OPCODE.get(bytes([code]), Reader.unknown) for code in range(256)]
