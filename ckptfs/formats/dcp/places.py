"""The places of chunks, and their table in the index as opcodes. It is half of the pickle, and too slow as nodes.

Each row is two objects, in the usual spelling:

    MetadataIndex(fqn=key, index=number, offset=Size(corner))   _StorageInfo(relative_path=file, offset=, length=)

Any other row is read and written as nodes, like the rest of the index.
"""

import pickle as op
import re
from collections.abc import Callable
from typing import NamedTuple

from ckptfs.formats.pytorch.nodes import Global, Value
from ckptfs.formats.pytorch.pickle_reader import GET, INTEGER, Reader, integers_in
from ckptfs.formats.pytorch.pickle_writer import spell_shape
from ckptfs.formats.pytorch.storages import is_shape
from ckptfs.tensors.tensor import Shape

SIZE = Global("torch", "Size")
_CLASSES = "MetadataIndex", "_StorageInfo"
_FIELDS = "fqn", "index", "offset", "relative_path", "offset", "length"

_PARTS = {
    b"get": GET,
    b"n": INTEGER,
    # Never negative.
    b"count": rb"(?:K.|M..|J...[\0-\x7f]|\x8a\x05....[\0-\x7f]|\x8a\x06.....[\0-\x7f])",
}
_SHAPE = rb"(?:\)|(?:%(n)b\x85|%(n)b{2}\x86|%(n)b{3}\x87|\(%(n)b{4,8}t)%(put)b)"
_OBJECT = rb"(%(get)b)\)\x81%(put)b\}%(put)b\("
# A row has these two parts, with its key between them.
_BEFORE_KEY = _OBJECT + rb"(%(get)b)"
_AFTER_KEY = (
    rb"((%(get)b)%(n)b(%(get)b)(%(get)b)(" + _SHAPE + rb")\x85%(put)bR%(put)bub" + _OBJECT + rb"(%(get)b)(%(get)b)"
    rb"(%(get)b))(%(count)b)(%(get)b)(%(count)b)ub"
)
# PyTorch puts each object in the memo, and ckptfs none.
_SPELLINGS = [
    (bool(put), re.compile(_BEFORE_KEY % parts, re.DOTALL), re.compile(_AFTER_KEY % parts, re.DOTALL))
    for put in (rb"\x94", b"")
    for parts in [{**_PARTS, b"put": put}]
]


class Place(NamedTuple):
    """Where one `torch.save` archive lies."""

    file: str
    offset: int
    length: int
    # What was done to the archive, such as compressing it.
    transforms: tuple[str, ...] = ()


class Rows(dict[tuple[str, Shape], Place]):
    """Some rows in a row, by key and corner. In the table they stand as one key, whose value is None."""


class RowReader:
    """A shortcut for `read_pickle`. It leaves the rows' objects out of the memo, so a reference to one fails."""

    def __init__(self) -> None:
        self.made: list[Rows] = []

    def __call__(self, reader: Reader) -> None:
        for has_puts, before_key, after_key in _SPELLINGS:
            if before_key.match(reader.data, reader.at) and (rows := _read(reader, has_puts, before_key, after_key)):
                self.made.append(rows)
                reader.stack += rows, None
                return


def _read(reader: Reader, has_puts: bool, before_key: re.Pattern[bytes], after_key: re.Pattern[bytes]) -> Rows:
    rows, data, memo, forms = Rows(), reader.data, reader.memo, reader.forms
    while head := before_key.match(data, reader.at):
        at = head.end()
        code = data[at : at + 1]
        # The key is fetched, or else written out as a rank other than the first has sent it.
        is_new = has_puts and code == op.SHORT_BINUNICODE
        end = at + 3 + data[at + 1] if is_new else at + (5 if code == op.LONG_BINGET else 2)
        if not (tail := after_key.match(data, end)):
            break
        if is_new and data[end - 1 : end] == op.MEMOIZE:
            key: Value = data[at + 2 : end - 1].decode("utf-8", "surrogatepass")
        else:
            key = reader.got(data[at:end]) if code in (op.BINGET, op.LONG_BINGET) else None
        middle, offset, length_name, length = tail.group(1, 10, 11, 12)
        form = forms.get(spelling := (head[0], middle, length_name)) or _form(reader, head, tail)
        if not form or type(key) is not str:
            break
        forms[spelling] = corner, file, unset = form
        rows[key, corner] = Place(file, _count(offset), _count(length))
        if has_puts:
            first = len(memo)
            memo += unset
            if is_new:
                memo.insert(first + 2, key)
        reader.at = tail.end()
    return rows


def _form(reader: Reader, head: re.Match[bytes], tail: re.Match[bytes]) -> tuple[Value, ...]:
    """The corner, the file, and what stands for its objects in the memo. Nothing unless this is a row."""
    classes = map(reader.got, (head[1], tail[6]))
    fields = tuple(map(reader.got, (head[2], *tail.group(2, 3, 7, 9, 11))))
    size, file, corner = reader.got(tail[4]), reader.got(tail[8]), integers_in(tail[5])
    if tuple(type(found) is Global and found.name for found in classes) != _CLASSES or not is_shape(corner):
        return ()
    if {type(file), *map(type, fields)} != {str} or fields != _FIELDS or size != SIZE:
        return ()
    return corner, file, reader.unset(7 if corner else 6)


def _count(opcodes: bytes) -> int:
    return int.from_bytes(opcodes[2:] if len(opcodes) > 5 else opcodes[1:], "little")


def row_parts(
    fetch: Callable[[Value], bytes], makers: tuple[Global, Global], number: bytes, corner: Shape, file: str
) -> tuple[bytes, bytes, bytes, bytes]:
    """The opcodes around a row's key, offset and length. `fetch` gives those for a name that has been written."""
    index, info = (fetch(maker) + op.EMPTY_TUPLE + op.NEWOBJ + op.EMPTY_DICT + op.MARK for maker in makers)
    fqn, place, offset, path, _, length = map(fetch, _FIELDS)
    size, end = fetch(SIZE) + spell_shape(corner) + op.TUPLE1 + op.REDUCE, op.SETITEMS + op.BUILD
    return index + fqn, place + number + offset + size + end + info + path + fetch(file) + offset, length, end
