"""One Zarr array, of version 2 or 3: a JSON description and a grid of chunks, each under a key.

    version 2   .zarray     0.1
    version 3   zarr.json   c/0/1, perhaps a *shard*: smaller chunks, a u64 offset and size for each, a CRC-32C of those

Chunks are in C order, and those at the edges have the full size.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import product
from typing import Any

from ckptfs.errors import CkptfsError, Corrupt, Damaged, FormatError
from ckptfs.formats.compressed import COMPRESSORS, Decoded
from ckptfs.formats.flax.msgpack import jax_dtype
from ckptfs.formats.orbax.folder import AGAIN
from ckptfs.formats.orbax.ocdbt import Stored, part_of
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
# The attributes of an Array that its description settles.
_DESCRIBED = (
    "dtype",
    "shape",
    "_size",
    "_fill",
    "_outer",
    "_inner",
    "_prefix",
    "_separator",
    "_compressor",
    "_unsupported",
    "_keys",
)
_ABSENT = (1 << 64) - 1


def _grid(shape: Shape, chunk: Shape) -> Iterator[Shape]:
    counts = [-(-length // step) for length, step in zip(shape, chunk, strict=True)]
    return product(*map(range, counts)) if all(counts) else iter(())


def _lengths(value: Any, least: int) -> Shape:
    if not isinstance(value, list) or any(type(length) is not int or length < least for length in value):
        raise ValueError(value)
    return tuple(value)


class Array(Sized):
    """Its elements in C order. Raises Damaged or FormatError if there is no usable description."""

    dtype: DType

    def __init__(
        self,
        name: str,
        version: int,
        get: Callable[[str], Source | None],
        needs_every_chunk: bool,
        described: "dict[bytes, Array]",
    ) -> None:
        """`get` finds a key of the store. `described` has its first array with each description, and gains this."""
        self.name, self.version, self._needs_every_chunk = name, version, needs_every_chunk
        description = get(f"{name}/{DESCRIPTIONS[version]}")
        if description is None:
            raise Damaged(name, f"its {DESCRIPTIONS[version]} is missing", AGAIN)
        # What is stored, by key within the array.
        self.values = {DESCRIPTIONS[version]: description}
        if like := described.get(text := description.read(0, _LARGEST_DESCRIPTION)):
            self._take_after(like)
        else:
            self._parse(text)
            described[text] = self
        self.values |= {key: value for key in self._keys.values() if (value := get(f"{name}/{key}"))}

    def _take_after(self, like: "Array") -> None:
        for field in _DESCRIBED:
            setattr(self, field, getattr(like, field))

    def _parse(self, text: bytes) -> None:
        name, version = self.name, self.version
        self._inner: Shape | None = None
        self._unsupported: str | None = None
        try:
            fields = json.loads(text)
            self.shape = _lengths(fields["shape"], 0)
            self._fill = fields.get("fill_value")
            dtype = self._parse_2(fields) if version == 2 else self._parse_3(fields)
            if len(self._outer) != len(self.shape) or any(a % b for a, b in zip(self._outer, self._chunk, strict=True)):
                raise ValueError(self._outer)
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError):
            raise Corrupt(name, f"its {DESCRIPTIONS[version]} is malformed", AGAIN) from None
        if not (found := jax_dtype(dtype) or (BY_DESCR.get(dtype) if isinstance(dtype, str) else None)):
            raise FormatError(name, f"has the dtype {dtype}, which ckptfs does not read")
        self.dtype = found
        for shape in (self.shape, self._outer):
            limits.check_shape(name, shape, found.itemsize)
        cells = (-(-a // b) * (b // c) for a, b, c in zip(self.shape, self._outer, self._chunk, strict=True))
        limits.check(f"{name}: the number of chunks", math.prod(cells), MOST_CHUNKS)
        self._size = math.prod(self.shape) * found.itemsize
        self._keys = {index: self._key(index) for index in _grid(self.shape, self._outer)}

    def _parse_2(self, fields: dict[str, Any]) -> Any:
        self._outer = _lengths(fields["chunks"], 1)
        self._prefix: list[str] = []
        self._separator = fields.get("dimension_separator", ".")
        self._use(fields["compressor"]["id"] if fields["compressor"] else None)
        if fields.get("filters") or fields["order"] != "C":
            self._unsupported = "filters or Fortran order"
        return fields["dtype"]

    def _parse_3(self, fields: dict[str, Any]) -> Any:
        self._outer = _lengths(fields["chunk_grid"]["configuration"]["chunk_shape"], 1)
        encoding, codecs = fields["chunk_key_encoding"], fields["codecs"]
        self._prefix = [] if encoding["name"] == "v2" else ["c"]
        self._separator = encoding.get("configuration", {}).get("separator", "/" if self._prefix else ".")
        if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
            sharding = codecs[0]["configuration"]
            self._inner, codecs = _lengths(sharding["chunk_shape"], 1), sharding["codecs"]
            index_codecs = [codec["name"] for codec in sharding["index_codecs"]]
            if index_codecs != ["bytes", "crc32c"] or sharding.get("index_location", "end") != "end":
                self._unsupported = "an unusual index of chunks"
        names = [codec["name"] for codec in codecs]
        self._use(names[1] if len(names) > 1 else None)
        if names[0] != "bytes" or len(names) > 2 or codecs[0].get("configuration", {}).get("endian") == "big":
            self._unsupported = f"the codecs {names}"
        return fields["data_type"]

    def _use(self, compressor: str | None) -> None:
        if self._separator not in (".", "/"):
            raise ValueError(self._separator)
        self._compressor = compressor
        if compressor not in (None, *COMPRESSORS):
            self._unsupported = f"the compressor {compressor}"

    @property
    def _chunk(self) -> Shape:
        return self._outer if self._inner is None else self._inner

    def _key(self, index: Shape) -> str:
        return str(self._separator.join([*self._prefix, *map(str, index)]) or "0")

    def loss(self) -> CkptfsError | None:
        """What is known to be missing without reading anything."""
        for value in self.values.values():
            if isinstance(value, Stored) and isinstance(value.source, Unreadable):
                return value.source.error
        if self._needs_every_chunk and (key := next((k for k in self._keys.values() if k not in self.values), None)):
            return Damaged(self.name, f"its chunk {key} is missing", AGAIN)
        return None

    def absent_chunks(self) -> int:
        return len(self._keys) + 1 - len(self.values)

    def _stored_chunks(self) -> dict[Shape, Source]:
        """The smallest chunks as they are stored, by their place in the grid of those."""
        if self._unsupported:
            raise FormatError(self.name, f"is stored with {self._unsupported}, which ckptfs does not read")
        found = {index: self.values[key] for index, key in self._keys.items() if key in self.values}
        if self._inner is None:
            return found
        chunks, places = {}, list(_grid(self._outer, self._inner))
        for index, shard in found.items():
            end = shard.size - 16 * len(places) - 4
            table = shard.read(max(end, 0))
            if end < 0 or struct.pack("<I", crc32c(table[:-4])) != table[-4:]:
                raise Damaged(self.name, "the index of a chunk fails its checksum", AGAIN)
            for place, (offset, size) in zip(places, struct.iter_unpack("<QQ", table[:-4]), strict=True):
                if offset != _ABSENT:
                    if offset + size > end:
                        raise Damaged(self.name, "a chunk is cut short", AGAIN)
                    axes = zip(index, self._outer, self._inner, place, strict=True)
                    chunks[tuple(i * (outer // inner) + p for i, outer, inner, p in axes)] = part_of(
                        shard, offset, size
                    )
        return chunks

    def in_other_version(self) -> dict[str, Source]:
        """The same array by the keys of the other Zarr version, which share its chunks' bytes."""
        chunks = self._stored_chunks()
        if any(index not in chunks for index in _grid(self.shape, self._chunk)):
            self._absent_chunk(0)
        return _described(5 - self.version, self.dtype, self.shape, self._chunk, self._compressor, chunks)

    def _absent_chunk(self, size: int) -> Source:
        if self._needs_every_chunk:
            raise Damaged(self.name, "a chunk is missing", AGAIN)
        if self._fill not in (None, 0, [0, 0]):
            raise FormatError(self.name, "leaves out chunks, and has a fill value other than zero")
        return Zeros(size)

    @cached_property
    def _elements(self) -> Source:
        stored, chunk, itemsize, token = self._stored_chunks(), self._chunk, self.dtype.itemsize, object()
        size, chunks = math.prod(chunk) * itemsize, {}
        for index in _grid(self.shape, chunk):
            if index not in stored:
                chunks[index] = self._absent_chunk(size)
            elif self._compressor:
                chunks[index] = Decoded(stored[index], self._compressor, size, self.name, token)
            elif stored[index].size == size:
                chunks[index] = stored[index]
            else:
                raise Damaged(self.name, "a chunk does not have the size that its shape needs", AGAIN)
        if chunk[1:] == self.shape[1:]:
            return Concatenation(list(chunks.values()))
        from ckptfs.tensors.layout import Assembled, Piece, c_strides

        pieces = [
            Piece(tuple(i * step for i, step in zip(index, chunk, strict=True)), chunk, source, c_strides(chunk))
            for index, source in chunks.items()
        ]
        return Assembled(self.shape, itemsize, pieces)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._elements.read_into(offset, buffer)

    def verify(self) -> None:
        self._elements.verify()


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
    keyed = {".".join(["c"] * (version - 2) + list(map(str, index))) or "0": data for index, data in chunks.items()}
    return {DESCRIPTIONS[version]: Memory(json.dumps(fields).encode()), **keyed}
