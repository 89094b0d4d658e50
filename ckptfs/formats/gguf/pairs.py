"""GGUF's metadata: typed values under flat keys. A value stays bytes until it is asked for, or changed.

string   u64 length, UTF-8
value    u32 type, then a number, a string or an array
array    u32 type of the items, u64 count, the items without their type
"""

import struct
from typing import Any

from ckptfs.errors import Corrupt, Refused
from ckptfs.storage import File
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode, encode

UINT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64 = 2, 4, 5, 6, 7, 8, 9, 10, 11
# By type, the code that `struct` has for it and its name.
_NUMBERS = {
    0: ("B", "uint8"),
    1: ("b", "int8"),
    UINT16: ("H", "uint16"),
    3: ("h", "int16"),
    UINT32: ("I", "uint32"),
    INT32: ("i", "int32"),
    FLOAT32: ("f", "float32"),
    BOOL: ("?", "bool"),
    UINT64: ("Q", "uint64"),
    INT64: ("q", "int64"),
    12: ("d", "float64"),
}
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 1 << 14

# Each value as it is stored, from its type on.
Pairs = dict[str, bytes]


class Cursor:
    """Reads a header from the start of a file. Nothing states its length, so the buffer grows as it is needed."""

    def __init__(self, file: File) -> None:
        self.file, self.buffer, self.position = file, bytearray(), 0

    def require(self, size: int) -> None:
        """That the file has, and the limit allows, `size` more bytes."""
        if self.position + size > self.file.size:
            raise Corrupt(self.file.path, "its header is cut short or damaged", "Copy or download it again")
        limits.check(f"{self.file.path}: the size of its header", self.position + size, limits.GGUF_HEADER_BYTES)

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes start."""
        start, have = self.position, len(self.buffer)
        if start + size > have:
            self.require(size)
            self.buffer += self.file.read(have, max(start + size - have, have // 2, _FIRST_READ))
        self.position += size
        return start

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack_from("<" + codes, self.buffer, self.skip(struct.calcsize("<" + codes)))

    def name(self) -> str:
        (length,) = _LENGTH.unpack_from(self.buffer, self.skip(8))
        if length > limits.KEY_BYTES:
            self.require(length)
            limits.check(f"{self.file.path}: the length of a name", length, limits.KEY_BYTES)
        start = self.skip(length)
        return self.buffer[start : start + length].decode("utf-8", "surrogateescape")

    def value(self) -> bytes:
        start = self.position
        self._skip_items(self.numbers("I")[0], 1, 0)
        return self._since(start)

    def _since(self, start: int) -> bytes:
        return bytes(self.buffer[start : self.position])

    def _skip_items(self, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBERS:
            self.skip(count * struct.calcsize(_NUMBERS[kind][0]))
        elif kind == STRING:
            self._skip_strings(count)
        elif kind == ARRAY:
            self.require(12 * count)
            limits.check(f"{self.file.path}: the depth of an array", depth + 1, limits.METADATA_DEPTH)
            for _ in range(count):
                inner, length = self.numbers("IQ")
                self._skip_items(inner, length, depth + 1)
        else:
            raise Corrupt(self.file.path, f"its metadata has a value of the unknown type {kind}")

    def _skip_strings(self, count: int) -> None:
        """Opening a model is mostly this loop, over its vocabulary."""
        self.require(8 * count)
        buffer, position, length_at = self.buffer, self.position, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(buffer):
                self.skip(position + 8 - self.position)
            position += 8 + length_at(buffer, position)[0]
        self.skip(position - self.position)


def string(text: str) -> bytes:
    encoded = encode(text)
    return _LENGTH.pack(len(encoded)) + encoded


def number(kind: int, value: int) -> bytes:
    return struct.pack("<I" + _NUMBERS[kind][0], kind, value)


def length_of(stored: bytes | None) -> int | None:
    """How many items the value has, if it is an array."""
    return _LENGTH.unpack_from(stored, 8)[0] if stored and stored[0] == ARRAY else None


def integer(stored: bytes | None) -> int | None:
    """The value, if it is one whole number."""
    return value if stored and stored[0] in _NUMBERS and type(value := decoded(stored)) is int else None


def decoded(stored: bytes) -> Any:
    (value,), _ = _items(stored, 4, stored[0], 1)
    if stored[0] == FLOAT32 and abs(value) < 1e38:  # 1e-05 and not 9.999999747378752e-06
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((short for short in shorter if struct.pack("<f", short) == stored[4:]), value)
    return value


def _items(stored: bytes, position: int, kind: int, count: int) -> tuple[list[Any], int]:
    if kind in _NUMBERS:
        codes = f"<{count}{_NUMBERS[kind][0]}"
        return list(struct.unpack_from(codes, stored, position)), position + struct.calcsize(codes)
    items: list[Any] = []
    for _ in range(count):
        if kind == STRING:
            start = position + 8
            position = start + _LENGTH.unpack_from(stored, position)[0]
            items.append(decode(stored[start:position]))
        else:
            inner, position = _items(stored, position + 12, *struct.unpack_from("<IQ", stored, position))
            items.append(inner)
    return items, position


def encoded(key: str, value: Any, old: bytes | None) -> bytes:
    """In the type that the key has, because llama.cpp takes no other. Raises Refused if that cannot hold it."""
    items = value if isinstance(value, list) else [value]
    types = set(map(type, items))
    if not types <= {bool, int, float, str}:
        raise Refused(key, "a value in GGUF is text, a number, true or false, or a list of one of those")
    kind = _usual_type(items, types, isinstance(value, list)) if old is None else old[4 if old[0] == ARRAY else 0]
    start = struct.pack("<IIQ", ARRAY, kind, len(items)) if isinstance(value, list) else struct.pack("<I", kind)
    if kind == STRING:
        if types <= {str}:
            return start + b"".join(map(string, items))
        raise Refused(key, "holds text", "To have a value taken as text, put it in JSON's double quotes")
    if kind == ARRAY:
        raise Refused(key, "holds lists within a list, which can be deleted but not changed")
    code, name = _NUMBERS[kind]
    if types <= ({bool} if kind == BOOL else {int, float}):
        try:
            return start + struct.pack(f"<{len(items)}{code}", *items)
        except (struct.error, OverflowError):
            pass
    raise Refused(key, f"is stored as {name}, which cannot hold this value")


def _usual_type(items: list[Any], types: set[type], is_array: bool) -> int:
    """For a new key, the one that llama.cpp's own writers would choose."""
    if types != {int}:
        return FLOAT32 if float in types else BOOL if bool in types else STRING
    low, high = min(items), max(items)
    if (is_array or low < 0) and low >= -(1 << 31) and high < 1 << 31:
        return INT32
    return INT64 if low < 0 else UINT32 if high < 1 << 32 else UINT64
