"""Storages: the runs of bytes that tensors are views of.

The pickle refers to one as ("storage", class, key, device, count of elements).
"""

from dataclasses import dataclass

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.pytorch.dtypes import ELEMENTS
from ckptfs.formats.pytorch.nodes import Document, External, Global, Value
from ckptfs.formats.pytorch.pickle_writer import write_pickle
from ckptfs.formats.zip.member import Member
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Range, Unreadable, Zeros

_LONGEST_DEVICE = 256
_MOST_REMEMBERED = 1024


@dataclass(eq=False, slots=True)
class Storage(External):
    kind: Global
    device: str
    count: int
    # Where the bytes are, or why they are lost.
    origin: Member | Source | str
    is_big_endian: bool = False
    # Whose bytes they are, for errors.
    users: str | None = None
    _data: Source | None = None

    @property
    def element(self) -> DType:
        return ELEMENTS[self.kind.name]

    @property
    def size(self) -> int:
        return self.count * ELEMENTS[self.kind.name].itemsize

    def data(self) -> Source:
        """Little-endian and checked. All its tensors share it, so that it is checked once."""
        if self._data is None:
            origin, element = self.origin, ELEMENTS[self.kind.name]
            size = self.count * element.itemsize
            if type(origin) is Member and origin.size == size and not self.is_big_endian:  # nearly always
                self._data = origin.data(self.users)
                return self._data
            if isinstance(origin, str):
                origin = Unreadable(size, Damaged(self.users or "a storage", origin))
            elif isinstance(origin, Member):
                origin = origin.data(self.users)
            self._data = in_byte_order(part_of(origin, 0, size), element, self.is_big_endian)
        return self._data


def part_of(source: Source, start: int, size: int) -> Source:
    return source if size == source.size else Range(source, start, size)


def in_byte_order(data: Source, element: DType, is_big_endian: bool) -> Source:
    if not is_big_endian:
        return data
    from ckptfs.tensors.layout import byte_swapped

    return byte_swapped(data, element)


def is_count(value: Value) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def is_shape(value: Value) -> bool:
    return type(value) is tuple and len(value) <= limits.RANK and all(map(is_count, value))


class StorageTable:
    """The storages that a pickle refers to, by key. Each is lost for the reason `missing` until it is found."""

    def __init__(self, missing: str) -> None:
        self.by_key: dict[str, Storage] = {}
        self._missing = missing
        # By their ids, a class, device and count that have passed together. A few are repeated.
        self._sound: dict[tuple[int, int, int], tuple[Value, ...]] = {}

    def resolve(self, identifier: Value) -> Storage:
        # A match statement would take several times as long, for each tensor.
        is_five = type(identifier) in (tuple, list) and len(identifier) == 5
        parts: Value = identifier if is_five else (None,) * 5
        tag, kind, key, device, count = parts
        if not (tag == "storage" and isinstance(key, str) and (id(kind), id(device), id(count)) in self._sound):
            self._check(*parts)
        storage = Storage(kind, device, count, self._missing if count else Zeros(0))
        first = self.by_key.setdefault(key, storage)
        # Only an empty storage can be of several types.
        return first if count else storage

    def _check(self, tag: Value, kind: Value, key: Value, device: Value, count: Value) -> None:
        is_named = tag == "storage" and type(kind) is Global and isinstance(key, str) and isinstance(device, str)
        if not (is_named and is_count(count)):
            raise FormatError("its pickle refers to something outside itself that is not a storage")
        if (element := ELEMENTS.get(kind.name)) is None:
            raise FormatError(f"it has a storage of the unknown class {kind.name[:80]}")
        limits.check("the length of a device's name", len(device), _LONGEST_DEVICE)
        limits.check("the size of a storage", count * element.itemsize, limits.TENSOR_BYTES)
        if len(self._sound) < _MOST_REMEMBERED:
            self._sound[id(kind), id(device), id(count)] = kind, device, count


def pickled(document: Document, limit: int = limits.INDEX_BYTES) -> tuple[Source, list[Storage]]:
    """The pickle, and the storages that it refers to. The key of each is its place in the list."""
    keys: dict[Storage, int] = {}

    def identify(storage: Storage) -> tuple[Value, ...]:
        return "storage", storage.kind, str(keys.setdefault(storage, len(keys))), storage.device, storage.count

    return write_pickle(document, identify, limit), list(keys)
