"""The pickle of a large state dict that has nothing but ordinary tensors, read as a table and without nodes.

    a dict or OrderedDict    key -> a tensor, given by its form and the key of its storage
    perhaps `_metadata`      module -> {"version": number}

Nodes for 100,000 tensors take twice the time and memory. Any other pickle, damage included, is left to them.
"""

import re
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch.nodes import METADATA, ORDERED_DICT, TENSOR_V2, Call, Dict, Value, call, is_plain_tensor
from ckptfs.formats.pytorch.pickle_reader import GET, MALFORMED, TENSOR_PATTERNS, Reader, form_in, numbered, puts_in
from ckptfs.formats.pytorch.pickle_writer import spell_text
from ckptfs.formats.pytorch.storages import Storage, StorageTable
from ckptfs.tensors.ranges import Memory

# An entry's groups: all of it, its key's length, its key, the key's place in the memo, and then those of its value.
# The last alternative takes all that follows the entries, so that `findall` never skips to a later one.
_ENTRY = rb"(X(.)\0\0\0([^\0]*)%b%b)|.+"
_PUTS = rb"r(....)", rb"()"
_TENSORS = [
    re.compile(_ENTRY % (put, rb"(%b\()" % GET + tensor), re.DOTALL)
    for put, tensor in zip(_PUTS, TENSOR_PATTERNS, strict=True)
]
_VERSIONS = [
    re.compile(_ENTRY % (put, version % GET), re.DOTALL)
    for put, version in zip(_PUTS, (rb"\}r(....)(%b)K.s", rb"\}()\((%b)K.u"), strict=True)
]
# Tensors and texts that may be read as nodes: so many, and one more for every few rows.
_SPARE_NODES, _ROWS_PER_NODE = 500, 8
# Later protocols have frames, whose lengths a new key would make wrong.
_NEWEST_PROTOCOL = 3
_FOUR_BYTES = struct.Struct("<I")


class PlainPickle(NamedTuple):
    data: bytes
    # For each tensor: its key, the key of its storage, and a call that differs from its own only in that storage.
    keys: list[str]
    storage_keys: list[str]
    likes: list[Call]
    # Where in `data` the opcode for each key starts, and for each name in `_metadata`.
    key_starts: "array[int]"
    module_starts: "array[int]"

    def modules(self) -> Iterator[str]:
        return (text.decode("utf-8", "surrogatepass") for _, text in self._texts(self.module_starts))

    def renamed(self, old: str, new: str) -> bytearray:
        """The pickle, with `new` for `old` in the keys and modules at or under that."""
        before, after = spell_text(old)[5:], spell_text(new)[5:]
        data, under, result, done = self.data, before + b".", bytearray(), 0
        for start, text in self._texts(sorted(chain(self.key_starts, self.module_starts))):
            if text.startswith(under) or text == before:
                result += data[done : start + 1] + _FOUR_BYTES.pack(len(text) + len(after) - len(before)) + after
                done = start + 5 + len(before)
        result += data[done:]
        return result

    def _texts(self, starts: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        data, length_at = self.data, _FOUR_BYTES.unpack_from
        return ((start, data[start + 5 : start + 5 + length_at(data, start + 1)[0]]) for start in starts)


def read_plain_pickle(data: bytes) -> PlainPickle | None:
    """None unless all of `data` is such a pickle."""
    try:
        return _RowReader(data).table()
    except (*MALFORMED, FormatError):
        return None


class _Text(str):
    """A text that was read as a node, and where its opcode starts."""

    start: int


class _Rows(NamedTuple):
    """Entries in a row. In their dict they stand as one key, whose value is None. Modules have only `starts`."""

    starts: Sequence[int]
    keys: Sequence[str] = ()
    storage_keys: Sequence[str] = ()
    likes: Sequence[Call] = ()


class _RowReader(Reader):
    """It leaves the rows' objects out of the memo, so a reference to one fails. ValueError means any other pickle."""

    def __init__(self, data: bytes) -> None:
        super().__init__(Memory(data), 0, None, None, None)
        self.whole, self.storages = data, StorageTable("")
        self.resolve = self._storage
        self.spare = _SPARE_NODES

    def _spend(self) -> None:
        """Give up early on a pickle that is mostly something else."""
        self.spare -= 1
        if self.spare < 0:
            raise ValueError

    def _storage(self, identifier: Value) -> Storage:
        self._spend()
        return self.storages.resolve(identifier)

    def keep_text(self, text: str, start: int) -> None:
        self._spend()
        self.stack.append(kept := _Text(text))
        kept.start = self.base + start

    def _columns(self, pattern: re.Pattern[bytes]) -> tuple[list[int], list[tuple[bytes, ...]]]:
        """Pass over the entries that match. Gives where each starts, and the groups from the key on."""
        rows = pattern.findall(self.data, self.at)
        if rows and not rows[-1][0]:
            rows.pop()
        if not rows:
            return [], []
        entries, lengths, *columns = zip(*rows, strict=True)
        if b"".join(lengths) != bytes(map(len, columns[0])):
            raise ValueError
        *starts, end = accumulate(map(len, entries), initial=self.position)
        self.at, self.spare = end - self.base, self.spare + len(rows) // _ROWS_PER_NODE + 2
        return starts, columns

    def _pass_puts(self, columns: Sequence[tuple[bytes, ...]]) -> None:
        """Each column has one of the places that a row may take in the memo."""
        puts = b"".join(chain.from_iterable(zip(*columns, strict=True)))
        if puts != numbered(len(self.memo), count := len(puts) // 4):
            raise ValueError
        self.memo += self.unset(count)

    def like_tensors(self, opening: bytes, has_puts: bool) -> None:
        starts, columns = self._columns(_TENSORS[not has_puts])
        if not starts:
            return
        keys, key_puts, openings, *tensor = columns
        if set(openings) != {opening} or b"".join(tensor[2]) != bytes(map(len, tensor[3])):
            raise ValueError
        spellings = list(zip(*form_in(tensor), strict=True))
        likes = {spelling: self._like(spelling) for spelling in set(spellings)}
        storage_keys = list(map(bytes.decode, tensor[3]))
        if has_puts:
            self._pass_puts((key_puts, *puts_in(tensor)))
            for (place,), key in zip(_FOUR_BYTES.iter_unpack(b"".join(tensor[4])), storage_keys, strict=True):
                self.memo[place] = key  # a tied tensor refers back to it
        texts = [key.decode("utf-8", "surrogatepass") for key in keys]
        self.stack += _Rows(starts, texts, storage_keys, list(map(likes.__getitem__, spellings))), None

    def _like(self, spelling: tuple[bytes, ...]) -> Call:
        tag, kind, device, count, *rest = self.forms.get(spelling) or self.form(spelling)
        return call(TENSOR_V2, StorageTable("").resolve((tag, kind, "", device, count)), *rest)

    def like_versions(self, ending: bytes, has_puts: bool) -> None:
        starts, columns = self._columns(_VERSIONS[not has_puts])
        if not starts:
            return
        names, name_puts, puts, gets = columns
        b"\0".join(names).decode("utf-8", "surrogatepass")  # raises ValueError unless they are text
        for word in map(self.got, set(gets)):
            if word != "version":
                raise ValueError
            self.document.shared[id(word)] = word
        if has_puts:
            self._pass_puts((name_puts, puts))
        self.stack += _Rows(starts), None

    def table(self) -> PlainPickle:
        root = self.run().root
        if self.position != len(self.whole) or self.document.protocol > _NEWEST_PROTOCOL:
            raise ValueError
        found = PlainPickle(self.whole, [], [], [], array("q"), array("q"))
        for rows in self._tensor_rows(self._pairs(root)):
            found.key_starts.extend(rows.starts)
            found.keys.extend(rows.keys)
            found.storage_keys.extend(rows.storage_keys)
            found.likes.extend(rows.likes)
        if type(root) is Call and root.state is not None:
            ((name, table),) = self._pairs(root.state)
            if name != METADATA or type(root.state) is not Dict or (type(table) is Call and table.state is not None):
                raise ValueError
            found.module_starts.extend(self._module_starts(self._pairs(table)))
        return found

    def _pairs(self, value: Value) -> list[tuple[Value, Value]]:
        """Of a dict or OrderedDict that nothing else refers to."""
        if id(value) in self.document.shared:
            raise ValueError
        if type(value) is Call and value.function is ORDERED_DICT and not value.operands[1]:
            value = None if value.items or value.later else value.pairs
        if type(value) is not Dict or not value:
            raise ValueError
        return list(zip(value[::2], value[1::2], strict=True))

    def _start_of(self, key: Value) -> int:
        if type(key) is not _Text or id(key) in self.document.shared:
            raise ValueError
        return key.start

    def _tensor_rows(self, pairs: list[tuple[Value, Value]]) -> Iterator[_Rows]:
        storage_keys = {storage: key for key, storage in self.storages.by_key.items() if key.isdigit()}
        for key, value in pairs:
            if type(key) is _Rows and key.keys and value is None:
                yield key
                continue
            storage = value.operands[1][0] if is_plain_tensor(value) and value.state is None else None
            if type(storage) is not Storage or storage not in storage_keys:
                raise ValueError
            yield _Rows([self._start_of(key)], [str(key)], [storage_keys[storage]], [value])

    def _module_starts(self, pairs: list[tuple[Value, Value]]) -> Iterator[int]:
        for name, version in pairs:
            if type(name) is _Rows and not name.keys and version is None:
                yield from name.starts
            elif type(version) is Dict and {_Text, int}.issuperset(map(type, version)):
                yield self._start_of(name)
            else:
                raise ValueError
