"""One Zarr array, of version 2 or 3: a JSON description and a grid of chunks, each under a key.

    version 2   .zarray     0.1
    version 3   zarr.json   c/0/1, perhaps a *shard*: smaller chunks, a u64 offset and size for each, a CRC-32C of those

Chunks are in C order, and those at the edges have the full size.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from ckptfs.errors import CkptfsError, Corrupt, Damaged, FormatError
from ckptfs.formats.compressed import COMPRESSORS, Decoded
from ckptfs.formats.flax.msgpack import jax_dtype
from ckptfs.formats.orbax.folder import AGAIN
from ckptfs.formats.orbax.ocdbt import Stored, Value, part_of, source_of
from ckptfs.storage import Source
from ckptfs.storage.crc32c import crc32c
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import BY_DESCR, DType
from ckptfs.tensors.ranges import Concatenation, Memory, Range, Sized, Unreadable, Zeros
from ckptfs.tensors.tensor import Shape, Tensor

# By Zarr version.
DESCRIPTIONS = {2: ".zarray", 3: "zarr.json"}
MOST_CHUNKS = 1 << 20
_LARGEST_DESCRIPTION = 1 << 20
# tensorstore holds a whole chunk to read any of it.
NEW_CHUNK_BYTES = 64 << 20
_ABSENT = (1 << 64) - 1


def _grid(shape: Shape, chunk: Shape) -> Iterator[Shape]:
    counts = [-(-length // step) for length, step in zip(shape, chunk, strict=True)]
    return product(*map(range, counts)) if all(counts) else iter(())


def _lengths(value: Any, least: int) -> Shape:
    if not isinstance(value, list) or any(type(length) is not int or length < least for length in value):
        raise ValueError(value)
    return tuple(value)


class Description:
    """What a `.zarray` or `zarr.json` says. Arrays that are described alike share one."""

    dtype: DType

    def __init__(self, name: str, version: int, text: bytes, needs_every_chunk: bool) -> None:
        """`name` is for errors."""
        self.version, self.needs_every_chunk = version, needs_every_chunk
        self.inner: Shape | None = None
        self.unsupported: str | None = None
        try:
            fields = json.loads(text)
            self.shape = _lengths(fields["shape"], 0)
            self.fill = fields.get("fill_value")
            dtype = self._parse_2(fields) if version == 2 else self._parse_3(fields)
            if len(self.outer) != len(self.shape) or any(a % b for a, b in zip(self.outer, self.chunk, strict=True)):
                raise ValueError(self.outer)
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError):
            raise Corrupt(name, f"its {DESCRIPTIONS[version]} is malformed", AGAIN) from None
        if not (found := jax_dtype(dtype) or (BY_DESCR.get(dtype) if isinstance(dtype, str) else None)):
            raise FormatError(name, f"has the dtype {dtype}, which ckptfs does not read")
        self.dtype = found
        for shape in (self.shape, self.outer):
            limits.check_shape(name, shape, found.itemsize)
        cells = (-(-a // b) * (b // c) for a, b, c in zip(self.shape, self.outer, self.chunk, strict=True))
        limits.check(f"{name}: the number of chunks", math.prod(cells), MOST_CHUNKS)
        self.size = math.prod(self.shape) * found.itemsize
        # Within an array: that of the description, and then those of the chunks in C order.
        self.keys = (DESCRIPTIONS[version], *map(self._key, _grid(self.shape, self.outer)))

    def _parse_2(self, fields: dict[str, Any]) -> Any:
        self.outer = _lengths(fields["chunks"], 1)
        self._prefix: list[str] = []
        self._separator = fields.get("dimension_separator", ".")
        self._use(fields["compressor"]["id"] if fields["compressor"] else None)
        if fields.get("filters") or fields["order"] != "C":
            self.unsupported = "filters or Fortran order"
        return fields["dtype"]

    def _parse_3(self, fields: dict[str, Any]) -> Any:
        self.outer = _lengths(fields["chunk_grid"]["configuration"]["chunk_shape"], 1)
        encoding, codecs = fields["chunk_key_encoding"], fields["codecs"]
        self._prefix = [] if encoding["name"] == "v2" else ["c"]
        self._separator = encoding.get("configuration", {}).get("separator", "/" if self._prefix else ".")
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            self.inner, codecs = _lengths(sharding["chunk_shape"], 1), sharding["codecs"]
            index_codecs = [codec["name"] for codec in sharding["index_codecs"]]
            if index_codecs != ["bytes", "crc32c"] or sharding.get("index_location", "end") != "end":
                self.unsupported = "an unusual index of chunks"
        names = [codec["name"] for codec in codecs]
        self._use(names[1] if len(names) > 1 else None)
        if names[0] != "bytes" or len(names) > 2 or codecs[0].get("configuration", {}).get("endian") == "big":
            self.unsupported = f"the codecs {names}"
        return fields["data_type"]

    def _use(self, compressor: str | None) -> None:
        if self._separator not in (".", "/"):
            raise ValueError(self._separator)
        self.compressor = compressor
        if compressor not in (None, *COMPRESSORS):
            self.unsupported = f"the compressor {compressor}"

    @cached_property
    def endings(self) -> list[bytes]:
        """What follows an array's name in each of its keys."""
        return [f"/{key}".encode() for key in self.keys]

    @property
    def chunk(self) -> Shape:
        return self.outer if self.inner is None else self.inner

    def _key(self, index: Shape) -> str:
        return str(self._separator.join([*self._prefix, *map(str, index)]) or "0")


class Finder:
    """Finds the arrays among the keys of a store, or among files."""

    def __init__(self, version: int, get: Callable[[str], Value | None], needs_every_chunk: bool) -> None:
        self._version, self._get, self._needs_every_chunk = version, get, needs_every_chunk
        self._known: dict[bytes, Description] = {}

    def array(self, name: str) -> "Array":
        """Raises Damaged or FormatError if there is no usable description."""
        get, version = self._get, self._version
        if (value := get(f"{name}/{DESCRIPTIONS[version]}")) is None:
            raise Damaged(name, f"its {DESCRIPTIONS[version]} is missing", AGAIN)
        text = value[:_LARGEST_DESCRIPTION] if type(value) is bytes else source_of(value).read(0, _LARGEST_DESCRIPTION)
        if (form := self._known.get(text)) is None:
            form = self._known[text] = Description(name, version, text, self._needs_every_chunk)
        return Array(name, form, (value, *[get(f"{name}/{key}") for key in form.keys[1:]]))


class Array(Sized):
    """Its elements in C order."""

    __slots__ = ("_elements", "form", "name", "stored")

    def __init__(self, name: str, form: Description, stored: tuple[Value | None, ...]) -> None:
        """`stored` has what is under each of `form.keys`, and None for a chunk that is not there."""
        self.name, self.form, self.stored, self._size = name, form, stored, form.size
        self._elements: Source | None = None

    @property
    def values(self) -> dict[str, Value]:
        """What is stored, by key within the array."""
        return {key: value for key, value in zip(self.form.keys, self.stored, strict=True) if value is not None}

    def with_values(self, moved: Mapping[Value | None, Value]) -> "Array":
        """With those of its values that are in `moved` in their new places."""
        stored = tuple(map(moved.get, self.stored, self.stored))
        return self if stored == self.stored else Array(self.name, self.form, stored)

    def loss(self) -> CkptfsError | None:
        """What is known to be missing without reading anything."""
        for value in self.stored:
            if type(value) is Stored and isinstance(value.source, Unreadable):
                return value.source.error
        if self.form.needs_every_chunk and None in self.stored:
            return Damaged(self.name, f"its chunk {self.form.keys[self.stored.index(None)]} is missing", AGAIN)
        return None

    def absent_chunks(self) -> int:
        return self.stored.count(None)

    def _stored_chunks(self) -> dict[Shape, Source]:
        """The smallest chunks as they are stored, by their place in the grid of those."""
        form = self.form
        if form.unsupported:
            raise FormatError(self.name, f"is stored with {form.unsupported}, which ckptfs does not read")
        cells = zip(_grid(form.shape, form.outer), self.stored[1:], strict=True)
        found = {index: source_of(value) for index, value in cells if value is not None}
        if form.inner is None:
            return found
        chunks, places = {}, list(_grid(form.outer, form.inner))
        for index, shard in found.items():
            end = shard.size - 16 * len(places) - 4
            table = shard.read(max(end, 0))
            if end < 0 or struct.pack("<I", crc32c(table[:-4])) != table[-4:]:
                raise Damaged(self.name, "the index of a chunk fails its checksum", AGAIN)
            for place, (offset, size) in zip(places, struct.iter_unpack("<QQ", table[:-4]), strict=True):
                if offset != _ABSENT:
                    if offset + size > end:
                        raise Damaged(self.name, "a chunk is cut short", AGAIN)
                    axes = zip(index, form.outer, form.inner, place, strict=True)
                    chunks[tuple(i * (outer // inner) + p for i, outer, inner, p in axes)] = part_of(
                        shard, offset, size
                    )
        return chunks

    def in_other_version(self) -> dict[str, Source]:
        """The same array by the keys of the other Zarr version, which share its chunks' bytes."""
        form, chunks = self.form, self._stored_chunks()
        if any(index not in chunks for index in _grid(form.shape, form.chunk)):
            self._absent_chunk(0)
        return _described(5 - form.version, form.dtype, form.shape, form.chunk, form.compressor, chunks)

    def _absent_chunk(self, size: int) -> Source:
        if self.form.needs_every_chunk:
            raise Damaged(self.name, "a chunk is missing", AGAIN)
        if self.form.fill not in (None, 0, [0, 0]):
            raise FormatError(self.name, "leaves out chunks, and has a fill value other than zero")
        return Zeros(size)

    def _source(self) -> Source:
        self._elements = self._elements or self._assembled()
        return self._elements

    def _assembled(self) -> Source:
        form = self.form
        stored, chunk, itemsize, token = self._stored_chunks(), form.chunk, form.dtype.itemsize, object()
        size, chunks = math.prod(chunk) * itemsize, {}
        for index in _grid(form.shape, chunk):
            if index not in stored:
                chunks[index] = self._absent_chunk(size)
            elif form.compressor:
                chunks[index] = Decoded(stored[index], form.compressor, size, self.name, token)
            elif stored[index].size == size:
                chunks[index] = stored[index]
            else:
                raise Damaged(self.name, "a chunk does not have the size that its shape needs", AGAIN)
        if chunk[1:] == form.shape[1:]:
            return Concatenation(list(chunks.values()))
        from ckptfs.tensors.layout import Assembled, Piece, c_strides

        pieces = [
            Piece(tuple(i * step for i, step in zip(index, chunk, strict=True)), chunk, source, c_strides(chunk))
            for index, source in chunks.items()
        ]
        return Assembled(form.shape, itemsize, pieces)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._source().read_into(offset, buffer)

    def verify(self) -> None:
        self._source().verify()


def new_values(value: Tensor, version: int) -> dict[str, Source]:
    """The keys of an array that holds `value`. It is not compressed, so that its size is known before it is read."""
    shape, size = value.shape, value.dtype.itemsize
    chunk = [1] * len(shape)
    for axis in reversed(range(len(shape))):  # whole axes from the last, then a part of one: a chunk is a run of bytes
        count = -(-shape[axis] // max(NEW_CHUNK_BYTES // size, 1))
        chunk[axis] = -(-shape[axis] // count)
        size *= chunk[axis]
        if count > 1:
            break
    chunks: dict[Shape, Source] = {}
    start = 0
    for index in _grid(shape, tuple(chunk)):
        lengths = (min(step, length - i * step) for i, step, length in zip(index, chunk, shape, strict=True))
        used = math.prod(lengths) * value.dtype.itemsize
        data = value.data if used == value.nbytes else Range(value.data, start, used)
        chunks[index], start = data if used == size else Concatenation([data, Zeros(size - used)]), start + used
    return _described(version, value.dtype, shape, tuple(chunk), None, chunks)


def _described(
    version: int, dtype: DType, shape: Shape, chunk: Shape, compressor: str | None, chunks: dict[Shape, Source]
) -> dict[str, Source]:
    keyed = {".".join(["c"] * (version - 2) + list(map(str, index))) or "0": data for index, data in chunks.items()}
    return {DESCRIPTIONS[version]: _description(version, dtype, shape, chunk, compressor), **keyed}


@lru_cache(maxsize=256)
def _description(version: int, dtype: DType, shape: Shape, chunk: Shape, compressor: str | None) -> Memory:
    fields: dict[str, Any] = {"zarr_format": version, "shape": shape}
    if version == 2:
        fields |= {"chunks": chunk, "dtype": dtype.name if dtype.is_widened else dtype.descr, "order": "C"}
        fields |= {"compressor": compressor and {"id": compressor, "level": 1}, "fill_value": None, "filters": None}
    else:
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        codecs += [{"name": compressor, "configuration": {"level": 1}}] if compressor else []
        fields |= {
            "node_type": "array",
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": codecs,
            "fill_value": {"bool": False, "complex": [0, 0]}.get(dtype.kind, 0),
        }
    return Memory(json.dumps(fields).encode())
