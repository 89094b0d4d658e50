"""Describing new data files, and the publication that puts them in place with an index."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, product

from ckptfs import storage
from ckptfs.errors import AlreadyExists
from ckptfs.formats.dcp.filenames import COMPANIONS, DATA_SUFFIX, INDEX, unused_names
from ckptfs.formats.dcp.index import Chunk, Entry, Index, read_index, write_index
from ckptfs.formats.dcp.places import Place
from ckptfs.formats.interface import Contents, Location
from ckptfs.formats.keyed import by_key
from ckptfs.formats.publication import Detour, Output, Publication
from ckptfs.formats.pytorch.dtypes import unstorable
from ckptfs.formats.pytorch.nodes import Document
from ckptfs.formats.pytorch.rebuild import rebuilt
from ckptfs.formats.pytorch.storages import part_of, pickled
from ckptfs.formats.pytorch.views import View
from ckptfs.formats.zip.writer import ZipWriter
from ckptfs.storage import File, Source
from ckptfs.tensors.ranges import Collector, Concatenation, Deferred, Memory, Sized
from ckptfs.tensors.tensor import Shape, Tensor

# PyTorch holds a whole chunk in memory on every rank that needs a part of it.
LARGEST_CHUNK = 64 << 20


class NewFile:
    """A data file that is being put together from sources."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0
        self._parts: list[Source] = []

    def add(self, *parts: Source) -> Place:
        place = Place(self.name, self.size, sum(part.size for part in parts))
        self._parts += parts
        self.size += place.length
        return place

    def add_tensor(self, value: Tensor) -> Entry:
        chunks, start = [], 0
        for corner, shape in _cut(value.shape, value.dtype.itemsize):
            size = math.prod(shape) * value.dtype.itemsize
            archive = _archive(Tensor(value.dtype, shape, part_of(value.data, start, size)))
            chunks.append(Chunk(corner, shape, self.add(*archive)))
            start += size
        return Entry(value.dtype, value.shape, tuple(chunks))

    def outputs(self) -> list[Output]:
        return [Output.of(self.name, *self._parts)] if self._parts else []


def _cut(shape: Shape, itemsize: int) -> Iterator[tuple[Shape, Shape]]:
    """The corners and shapes of chunks that lie end to end in C order."""
    if math.prod(shape) * itemsize <= LARGEST_CHUNK:
        yield (0,) * len(shape), shape
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * itemsize <= LARGEST_CHUNK)
    rest = shape[axis + 1 :]
    rows = LARGEST_CHUNK // (math.prod(rest) * itemsize)
    for corner in product(*map(range, shape[:axis]), range(0, shape[axis], rows)):
        yield corner + (0,) * len(rest), (1,) * axis + (min(rows, shape[axis] - corner[-1]), *rest)


class _Summed(Sized):
    """Bytes whose CRC is found while they are written, or else when it is asked for."""

    def __init__(self, data: Source) -> None:
        super().__init__(data.size)
        self._data = data
        self._crc: int | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._data.read_into(offset, buffer)

    def chunks(self) -> Iterator[memoryview]:
        crc = 0
        for chunk in self._data.chunks():
            crc = zlib.crc32(chunk, crc)
            yield chunk
        self._crc = crc

    def crc(self) -> int:
        for _ in self.chunks() if self._crc is None else ():
            pass
        assert self._crc is not None
        return self._crc


def _archive(value: Tensor) -> list[Source]:
    """What `torch.save` would write, with nothing read yet: only the bytes after the values depend on them."""
    data, pickle = _Summed(value.data), pickled(Document(rebuilt(View.of(value))))[0].read()

    def around(crc: int) -> tuple[Source, Source]:
        writer = ZipWriter(sink := Collector())
        for name, content in (("data.pkl", pickle), ("byteorder", b"little"), ("version", b"3\n")):
            writer.add_unread(f"archive/{name}", Memory(content), zlib.crc32(content))
        writer.add_unread("archive/data/0", data, crc)
        writer.finish()
        at = sink.parts.index(data)
        return Memory(Concatenation(sink.parts[:at]).read()), Memory(Concatenation(sink.parts[at + 1 :]).read())

    head, tail = around(0)
    return [head, data, Deferred(tail.size, lambda: around(data.crc())[1])]


def create(target: Location, contents: Contents) -> Publication:
    file = NewFile(next(unused_names(storage.list_directory(target.directory))))
    tensors = by_key(contents, ".", lambda key, value: unstorable(value))
    index = Index({key: file.add_tensor(value) for key, value in tensors.items()}, {key: (key,) for key in tensors})
    return write_new(target, file.outputs(), index, {})


def write_new(target: Location, data: Sequence[Output], index: Index, companions: Mapping[str, File]) -> Publication:
    """In place of any checkpoint that is there. The `data` must have names that are not in use."""
    old = target.format.occupants(target)
    if taken := [name for name in companions if name not in old and storage.stat(target.path(name))]:
        raise AlreadyExists(target.path(taken[0]), "already exists", "Choose another directory")
    return Publication(
        "written",
        [*data, Output.of(INDEX, write_index(index))],
        obsolete=[name for name in old if name != INDEX and name not in COMPANIONS],
        side_files=[Output.of(name, file) for name, file in companions.items()],
        obsolete_side_files=[name for name in old if name in COMPANIONS and name not in companions],
    )


def detour(anchor: File, target: Location, names: Sequence[str]) -> Detour:
    taken, index = set(storage.list_directory(target.directory)), read_index(anchor)
    free = (alias for number in count() if (alias := f".interim-{number}{DATA_SUFFIX}") not in taken)
    aliases = dict(zip(names, free, strict=False))

    def aliased(place: Place) -> Place:
        return place._replace(file=aliases.get(place.file, place.file))

    interim = write_index(replace(index, entries={key: entry.moved(aliased) for key, entry in index.entries.items()}))
    return Detour({alias: name for name, alias in aliases.items()}, Output.of(INDEX, interim).write)
