"""Reading the data files. Each is whole `torch.save` archives end to end, one for each chunk or item."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ckptfs import storage
from ckptfs.errors import Damaged, FormatError, NotFound, Refused
from ckptfs.formats.dcp.boxes import Box, whole
from ckptfs.formats.dcp.index import Chunk, Entry
from ckptfs.formats.dcp.places import Place
from ckptfs.formats.pytorch.contents import Saved
from ckptfs.formats.pytorch.rebuild import interpret, layers
from ckptfs.formats.pytorch.views import View
from ckptfs.formats.pytorch.zipped import read_zipped
from ckptfs.formats.zip.archive import Archive
from ckptfs.messages import Message
from ckptfs.storage import File, Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Concatenation, Deferred, Range, Unreadable
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import format_shape, some

_ZSTANDARD = "stream.zstd/1"
_WAY_OUT = "Copy the file again, or replace or remove this value"


class DataFiles:
    def __init__(self, directory: str, entries: Iterable[Entry], verify: bool) -> None:
        self._verify = verify
        # By file, the places that the index refers to.
        self.places = places_by_file(entries)
        limits.check(f"{directory}: the number of its data files", len(self.places), limits.SHARDS)
        self.files: dict[str, File] = {}
        # Why each file that cannot serve all its chunks cannot.
        self.damage: dict[str, str] = {}
        for name, places in sorted(self.places.items()):
            path = posixpath.join(directory, name)
            if not name.isprintable() or {"", ".", ".."} & {*name.split("/")}:
                self.damage[name] = Message(directory, f"its index names {name!r}, which is not a file inside it")
                continue
            try:
                file = self.files[name] = storage.open_file(path, among=len(self.places))
            except NotFound:
                self.damage[name] = Message(path, "this data file is missing", "Copy or download it")
                continue
            if (end := max(place.offset + place.length for place in places)) > file.size:
                cause = f"truncated at {file.size:,} of {end:,} bytes"
                self.damage[name] = Message(path, cause, "Copy or download it again")

    def stored(self, key: str, place: Place | None) -> Source:
        """The archive as it lies there."""
        if place is None:
            return Unreadable(1, Damaged(key, "the index gives no place for its bytes", "Replace or remove it"))
        file = self.files.get(place.file)
        if file is None or place.offset + place.length > file.size:
            return Unreadable(place.length, Damaged(key, self.damage[place.file]))
        return Range(file, place.offset, place.length)

    def load(self, key: str, place: Place | None) -> Saved:
        data = self.stored(key, place)
        data.verify()
        assert place is not None
        file = self.files[place.file]
        if place.transforms:
            data = _decompressed(key, data, place.transforms, array=(id(self), key))
        try:
            saved = read_zipped(Archive(_Window(file, data), self._verify))
        except (Damaged, FormatError, Refused):
            cause = f"what should be its chunk, at byte {place.offset:,} of {file.path}, cannot be read"
            raise Damaged(key, cause, _WAY_OUT) from None
        for found in saved.storages:
            found.users = key
        return saved

    def tensor(self, key: str, entry: Entry, dtype: DType) -> Tensor:
        if not dtype.itemsize:
            stored = Concatenation([self.stored(key, chunk.place) for chunk in entry.chunks])
            return Tensor(dtype, entry.shape, stored, key)
        if len(entry.chunks) == 1 and (chunk := entry.chunks[0]).shape == entry.shape:
            is_whole = chunk.corner == (0,) * len(entry.shape) and (size := math.prod(entry.shape) * dtype.itemsize)
            if is_whole and chunk.place and chunk.place.file not in self.damage:
                return Tensor(dtype, entry.shape, Deferred(size, _Unread(self, key, dtype, chunk)), key)
        boxes = []
        for chunk in entry.chunks:
            data = self.stored(key, chunk.place)
            if not isinstance(data, Unreadable):
                data = Deferred(math.prod(chunk.shape) * dtype.itemsize, _Unread(self, key, dtype, chunk))
            boxes.append(Box(chunk.corner, chunk.shape, data))
        return Tensor(dtype, entry.shape, whole(key, entry.shape, dtype.itemsize, boxes), key)

    def values(self, key: str, dtype: DType, chunk: Chunk) -> Source:
        root = self.load(key, chunk.place).document.root
        view = interpret(root, key) if layers(root) else None
        if not (isinstance(view, View) and view.dtype is dtype and _squeezed(view.shape) == _squeezed(chunk.shape)):
            expected = dtype.name + format_shape(chunk.shape)
            raise Damaged(key, f"its chunk at {format_shape(chunk.corner)} is not the {expected} that the index says")
        return view.values(key)

    def unused_bytes(self, name: str, places: Iterable[Place]) -> int:
        return max(self.files[name].size - sum(place.length for place in places), 0) if name in self.files else 0


@dataclass(slots=True)
class _Unread:
    """Called, it gives a chunk's values. It takes a third of the memory of a `partial`."""

    files: DataFiles
    key: str
    dtype: DType
    chunk: Chunk

    def __call__(self) -> Source:
        return self.files.values(self.key, self.dtype, self.chunk)


def places_by_file(entries: Iterable[Entry]) -> dict[str, set[Place]]:
    found: dict[str, set[Place]] = defaultdict(set)
    for entry in entries:
        for _, _, place in entry.chunks:
            if place:
                found[place.file].add(place)
    return dict(found)


def _decompressed(key: str, stored: Source, transforms: Sequence[str], array: object) -> Source:
    from ckptfs.formats.compressed import Decoded

    if tuple(transforms) != (_ZSTANDARD,):
        cause = f"was saved through an extension that ckptfs does not know ({some(transforms)})"
        raise FormatError(key, cause, "Load it with PyTorch and save it without")
    return Decoded(stored, "zstd", None, key, array)


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [length for length in shape if length != 1]


class _Window(File):
    """One archive in a data file, as if it were a file of its own."""

    def __init__(self, file: File, data: Source) -> None:
        self.path, self.mtime_ns, self._file, self._data = file.path, file.mtime_ns, file, data

    @property
    def size(self) -> int:
        return self._data.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_part(offset, buffer, offset + len(buffer))

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        self._data.read_part(offset, buffer, end)

    def is_current(self) -> bool:
        return self._file.is_current()
