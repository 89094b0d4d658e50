"""Flax's msgpack, read without touching the arrays' bytes and written as sources. The msgpack package can do neither.

An array is extension 1 around [shape, dtype name, bytes in C order], and a NumPy scalar is extension 3 around the same.
An array of over 1 GiB is a map of its shape and of flat pieces.
"""

import math
import re
import struct
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

from ckptfs.errors import Corrupt, FormatError, Refused
from ckptfs.formats.flax.pytree import DEPTH, Keys, Leaf, PyTree
from ckptfs.formats.keyed import lacks_dtype
from ckptfs.formats.metadata import Unshown, path_of
from ckptfs.regexes import lazy_regex
from ckptfs.storage import File, Source
from ckptfs.storage.stream import Window
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.paths import decode, encode
from ckptfs.tensors.ranges import Concatenation, Memory, Range
from ckptfs.tensors.tensor import Shape, Tensor

_ARRAY, _SCALAR = 1, 3
_CHUNKED = "__msgpack_chunked_array__"
LARGEST_PIECE = 1 << 30
_LONGEST_TEXT = 16 << 20
_LONGEST_REPEATED = 128
_MOST_REPEATED = 4096
_AHEAD = 256
# How an array starts, up to its values. It only finds bytes to look up, among those that were parsed before.
_ARRAY_START = lazy_regex(
    rb"(?:\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03]\x93.+?[\xa4-\xb2][a-z][a-z0-9_]+(?:\xc4.|\xc5..|\xc6....)", re.DOTALL
)
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# The first byte of what has a length: its kind, and how that length is stored.
_SIZED = {
    first + step: (kind, code)
    for first, kind, codes in [
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for step, code in enumerate(codes)
}
_FIRST_BYTES = {form: first for first, form in _SIZED.items()}
# Those whose first byte holds a short length: that byte for length 0, and the first length that is too long.
_SHORT = {"map": (0x80, 16), "list": (0x90, 16), "text": (0xA0, 32)}
_SHORT_FORMS = {zero + length: (kind, length) for kind, (zero, end) in _SHORT.items() for length in range(end)}


class _Item(NamedTuple):
    # A dict or list of items, a Tensor, a Source for bytes, or a plain value.
    value: Any
    start: int
    stop: int


def jax_dtype(name: object) -> DType | None:
    dtype = DTYPES.get(name) if isinstance(name, str) else None
    return dtype if dtype and dtype.itemsize and not dtype.name.startswith("q") else None


class _Parser:
    def __init__(self, source: Source, path: str) -> None:
        self.source, self.path, self.position, self.count = source, path, 0, 0
        self._window, self._size = Window(source), source.size
        # The bytes that come next. Most reads are of a few, and going to the window for each doubles the time.
        self._ahead, self._ahead_start = b"", 0
        # By their bytes: short keys, and what the starts of arrays said. Few of either differ.
        self._keys: dict[bytes, str] = {}
        self._arrays: dict[bytes, tuple[DType, Shape, int]] = {}

    def _advance(self, size: int) -> int:
        """Returns where the bytes that it passes start."""
        if (start := self.position) + size > self._size:
            raise Corrupt(self.path, f"ends early, at byte {self._size:,}", "Copy or download it again")
        self.position = start + size
        return start

    def _skip(self, size: int) -> Range:
        return Range(self.source, self._advance(size), size)

    def _take(self, size: int) -> bytes:
        start = self.position - self._ahead_start
        if start + size > len(self._ahead):
            self._ahead_start, start = self._advance(size), 0
            self._ahead = self._window.read(self._ahead_start, max(size, min(_AHEAD, self._size - self._ahead_start)))
        else:
            self.position += size
        return self._ahead[start : start + size]

    def _number(self, code: str) -> Any:
        return struct.unpack(">" + code, self._take(struct.calcsize(">" + code)))[0]

    def item(self, depth: int = 0) -> _Item:
        start = self.position
        return _Item(self._value(depth + 1), start, self.position)

    def add_leaves(self, tree: PyTree[Leaf], keys: Keys) -> None:
        """Those of the next value. Maps go straight into the tree, and all else is parsed as an item first."""
        start, count, leaves, containers = self.position, self.count, len(tree.leaves), len(tree.containers)
        first = self._take(1)[0]
        length = self._number(_SIZED[first][1]) if first in (0xDE, 0xDF) else first - 0x80 if first < 0x90 else 0
        if length > 0 and self._add_map(tree, keys, length):
            return
        while len(tree.leaves) > leaves:
            tree.leaves.popitem()
        while len(tree.containers) > containers:
            tree.containers.popitem()
        self.position, self.count, self._ahead, self._ahead_start = start, count, b"", start
        item = self.item(len(keys))
        if not (keys or isinstance(item.value, dict | list)):
            raise FormatError(self.path, "holds one value, not a tree")
        data = item.value.data if isinstance(item.value, Tensor) else None
        if isinstance(data, Range) and data.start - start <= _LONGEST_REPEATED and len(self._arrays) < _MOST_REPEATED:
            self._arrays[self._window.read(start, data.start - start)] = item.value.dtype, item.value.shape, data.size
        _add_leaves(tree, self.source, keys, item)

    def _add_map(self, tree: PyTree[Leaf], keys: Keys, length: int) -> bool:
        """Its header has been read. Returns False, part of the way through, if it is an array in pieces."""
        self.count += 2 * length
        if self.count > limits.GRAPH_NODES or len(keys) >= DEPTH:
            return False  # the limits are checked there
        seen: set[str | int] = set()
        for _ in range(length):
            ahead = self._window.read(self.position, _AHEAD)
            at = ahead[0] - 0x9F if ahead else 0
            key: str | int | None = self._keys.get(ahead[:at])
            if key is None or key in seen or keys in tree.containers:
                start, key = self.position, self._key(seen, len(keys) + 1)
                self.count -= 1
                if key == _CHUNKED:
                    return False
                if isinstance(key, int):
                    tree.containers[keys] = "numbered"
                elif self.position - start == at and len(self._keys) < _MOST_REPEATED:
                    self._keys[ahead[:at]] = key
                at = self.position - start
            else:
                self.position += at
            seen.add(key)
            inner, start = (*keys, str(key)), self.position
            if (match := _ARRAY_START.match(ahead, at)) and (like := self._arrays.get(match[0])):
                dtype, shape, size = like
                self._advance(whole := match.end() - at + size)
                tensor = Tensor(dtype, shape, Range(self.source, self.position - size, size), "/".join(inner))
                tree.leaves[inner] = Leaf(tensor, None, Range(self.source, start, whole))
            else:
                self.add_leaves(tree, inner)
        return True

    def _value(self, depth: int) -> Any:
        self.count += 1
        if self.count > limits.GRAPH_NODES or depth > DEPTH:
            limits.check(f"{self.path}: the number of values", self.count, limits.GRAPH_NODES)
            limits.check(f"{self.path}: the depth of nesting", depth - 1, DEPTH + 4)
        first = self._take(1)[0]
        if first < 0x80 or first >= 0xE0:
            return first if first < 0x80 else first - 0x100
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        if first in _NUMBERS:
            return self._number(_NUMBERS[first])
        if first < 0xC0:
            kind, length = _SHORT_FORMS[first]
        elif first in _SIZED:
            kind, length = _SIZED[first][0], self._number(_SIZED[first][1])
        elif 0xD4 <= first <= 0xD8:
            kind, length = "extension", 1 << (first - 0xD4)
        else:
            raise self._malformed("no msgpack value")
        if kind == "list":
            return [self.item(depth) for _ in range(length)]
        if kind == "map":
            return self._map(length, depth)
        if kind == "extension":
            return self._extension(length, depth)
        return decode(self._take(length)) if kind == "text" and length <= _LONGEST_TEXT else self._skip(length)

    def _malformed(self, what: str) -> Corrupt:
        return Corrupt(self.path, f"has {what} before byte {self.position:,}", "Copy or download it again")

    def _key(self, others: Collection[str | int], depth: int) -> str | int:
        """The next key of a map."""
        key = self._value(depth + 1)
        if type(key) not in (str, int) or (others and type(key) is not type(next(iter(others)))):
            raise FormatError(self.path, "has a map whose keys are neither all text nor all integers")
        if key in others:
            raise self._malformed(f"the key {key} twice in one map")
        return sys.intern(key) if isinstance(key, str) else int(key)

    def _map(self, length: int, depth: int) -> Any:
        items: dict[Any, _Item] = {}
        for _ in range(length):
            key = self._key(items, depth)
            items[key] = self.item(depth)
        if _CHUNKED not in items:
            return items
        try:
            shape, pieces = ([item.value for item in items[key].value.values()] for key in ("shape", "chunks"))
            (dtype,) = {piece.dtype for piece in pieces}
            return self._tensor(dtype, shape, Concatenation([piece.data for piece in pieces]))
        except (KeyError, AttributeError, ValueError):
            raise self._malformed("a malformed array in pieces") from None

    def _extension(self, length: int, depth: int) -> Any:
        code, end = self._take(1)[0], self.position + length
        if code not in (_ARRAY, _SCALAR):
            self._skip(length)
            return Unshown("complex" if code == 2 else f"msgpack extension {code}")
        fields = self._value(depth + 1)
        if self.position != end or not isinstance(fields, list) or len(fields) != 3:
            raise self._malformed("a malformed array")
        shape, name, data = (field.value for field in fields)
        if not (isinstance(shape, list) and isinstance(data, Source)):
            raise self._malformed("a malformed array")
        if dtype := jax_dtype(name):
            return self._tensor(dtype, [axis.value for axis in shape], data)
        return Unshown(f"array of {name}" if isinstance(name, str) else "array")

    def _tensor(self, dtype: DType, shape: list[Any], data: Source) -> Tensor:
        if any(type(length) is not int for length in shape):
            raise self._malformed("a malformed shape")
        limits.check_shape(self.path, shape, dtype.itemsize)
        if math.prod(shape) * dtype.itemsize != data.size:
            raise self._malformed("an array whose bytes do not fit its shape")
        return Tensor(dtype, tuple(shape), data)


def read_tree(source: Source, path: str) -> tuple[PyTree[Leaf], int]:
    """The tree, and the offset at which it ends."""
    parser, tree = _Parser(source, path), PyTree[Leaf]()
    parser.add_leaves(tree, ())
    return tree, parser.position


def _add_leaves(tree: PyTree[Leaf], source: Source, keys: Keys, item: _Item) -> None:
    value, start, stop = item
    if isinstance(value, Tensor):
        tensor = Tensor(value.dtype, value.shape, value.data, "/".join(keys))
        tree.leaves[keys] = Leaf(tensor, None, Range(source, start, stop - start))
    elif isinstance(value, dict) and (value or not keys):
        if any(isinstance(key, int) for key in value):
            tree.containers[keys] = "numbered"
        for key, inner in value.items():
            _add_leaves(tree, source, (*keys, str(key)), inner)
    elif isinstance(value, list) and not (keys and all(map(_is_plain, value))):
        tree.containers[keys] = "list"
        for index, inner in enumerate(value):
            _add_leaves(tree, source, (*keys, str(index)), inner)
    else:
        plain = [inner.value for inner in value] if isinstance(value, list) else value
        shown = Unshown("bytes") if isinstance(plain, Source) else plain
        tree.leaves[keys] = Leaf(None, shown, Range(source, start, stop - start))


def _is_plain(item: _Item) -> bool:
    """Text is not: old Orbax lists its arrays by placeholders."""
    return isinstance(item.value, int | float)


def unstorable(value: Tensor) -> str | None:
    return None if jax_dtype(value.dtype.name) else lacks_dtype("a JAX tree", value)


def leaf_for(value: Tensor | None, old: Leaf | None) -> Leaf:
    return Leaf(value, packed=tensor_bytes(value, old) if value and not unstorable(value) else None)


def tensor_bytes(value: Tensor, old: Leaf | None) -> Source:
    """In place of a NumPy scalar, it is one too."""
    start = old.packed.read(0, 3) if old and old.packed and not value.shape else b""
    was_scalar = start[:2] == bytes([0xD8, _SCALAR]) or start[::2] == bytes([0xC7, _SCALAR])
    return _joined(_array(value, _SCALAR) if was_scalar else _pack(value))


def value_bytes(keys: Keys, value: Any) -> Source:
    try:
        return _joined(_pack(value))
    except struct.error:
        raise Refused(path_of(keys), "msgpack cannot hold an integer of more than 64 bits") from None


def tree_bytes(tree: PyTree[Any]) -> Concatenation:
    parts: list[Source | bytes] = []
    _add_parts(parts, tree, (), tree.nested())
    return _joined(parts)


@lru_cache(maxsize=4096)
def _packed_key(key: str) -> bytes:
    return _text(key)


def _add_parts(parts: list[Source | bytes], tree: PyTree[Any], keys: Keys, items: dict[str, Any]) -> None:
    container = tree.containers.get(keys)
    parts.append(_header("list" if container == "list" else "map", len(items)))
    for key, item in items.items():
        if not container:
            parts.append(_packed_key(key))
        elif container != "list":
            parts += _pack(int(key))
        if isinstance(item, dict):
            _add_parts(parts, tree, (*keys, key), item)
        elif item.packed:
            parts.append(item.packed)
        else:
            parts += _pack(item.tensor or item.value)


def _joined(parts: Iterable[Source | bytes]) -> Concatenation:
    """One flat run of parts, so that the kernel can copy those that are ranges of files.

    Two ranges become one where their file has the very bytes between them that are to be there, as within a scope
    that has only moved.
    """
    sources: list[Source] = []
    run: list[bytes] = []
    # The names between two arrays are mostly those between two others.
    held, window = lru_cache(maxsize=4096)(Memory), lru_cache(maxsize=1)(Window)
    for part in parts:
        if type(part) is bytes:
            run.append(part)
            continue
        between, last = b"".join(run), sources[-1] if sources else None
        run.clear()
        if type(part) is Range and type(last) is Range and isinstance(file := part.source, File):
            end = last.start + last.size
            is_next = last.source is file and part.start == end + len(between)
            if is_next and window(file).read(end, len(between)) == between:
                sources[-1] = Range(file, last.start, part.start + part.size - last.start)
                continue
        if between:
            sources.append(held(between))
        sources += parts_of(cast(Source, part))
    return Concatenation([*sources, Memory(b"".join(run))] if run else sources)


def _text(value: str) -> bytes:
    encoded = encode(value)
    return _header("text", len(encoded)) + encoded


def parts_of(source: Source) -> Sequence[Source]:
    return source.parts if isinstance(source, Concatenation) else [source]


@lru_cache(maxsize=256)
def _header(kind: str, length: int) -> bytes:
    zero, end = _SHORT.get(kind, (0, 0))
    if length < end:
        return bytes([zero + length])
    code = next(code for code in "BHI" if (kind, code) in _FIRST_BYTES and length < 256 ** struct.calcsize(">" + code))
    return struct.pack(">B" + code, _FIRST_BYTES[kind, code], length)


def _pack(value: Any) -> Iterator[Source | bytes]:
    if isinstance(value, Tensor):
        yield from _array(value, _ARRAY) if value.nbytes <= LARGEST_PIECE else _pack(_in_pieces(value))
    elif isinstance(value, dict | list):
        yield _header("map" if isinstance(value, dict) else "list", len(value))
        for item in (part for pair in value.items() for part in pair) if isinstance(value, dict) else value:
            yield from _pack(item)
    elif isinstance(value, str):
        yield _text(value)
    elif value is None or isinstance(value, bool):
        yield bytes(first for first, constant in _CONSTANTS.items() if constant is value)
    elif isinstance(value, float):
        yield struct.pack(">Bd", 0xCB, value)
    elif 0 <= value < 0x80:
        yield bytes([value])
    else:
        yield struct.pack(">Bq", 0xD3, value) if value < 0 else struct.pack(">BQ", 0xCF, value)


def _array(value: Tensor, code: int) -> Iterator[Source | bytes]:
    fields = _joined(_pack([list(value.shape), value.dtype.name])).read()[1:]
    start = _header("list", 3) + fields + _header("bytes", value.nbytes)
    yield _header("extension", len(start) + value.nbytes) + bytes([code]) + start
    yield value.data


def _in_pieces(value: Tensor) -> dict[str, Any]:
    sizes = ((start, min(LARGEST_PIECE, value.nbytes - start)) for start in range(0, value.nbytes, LARGEST_PIECE))
    pieces = (Tensor(value.dtype, (size // value.dtype.itemsize,), Range(value.data, at, size)) for at, size in sizes)
    shape, chunks = ({str(index): item for index, item in enumerate(items)} for items in (value.shape, pieces))
    return {_CHUNKED: True, "shape": shape, "chunks": chunks}
