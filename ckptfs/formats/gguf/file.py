"""Reading and writing one GGUF file.

"GGUF", u32 version, u64 tensors, u64 pairs
pairs      key, value (see `pairs`)
records    name, u32 rank, u64 lengths with the last axis first, u32 type, u64 offset into the data
data       it and each tensor start at a multiple of general.alignment
"""

import hashlib
import math
import struct
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from ckptfs.errors import Corrupt, Damaged, FormatError, Refused
from ckptfs.formats import gapless
from ckptfs.formats.accounting import Span, unexplained
from ckptfs.formats.gguf import pairs
from ckptfs.formats.gguf.filenames import MAGIC
from ckptfs.formats.gguf.pairs import Cursor, Pairs
from ckptfs.formats.patching import refuse_blocked
from ckptfs.formats.publication import Output
from ckptfs.messages import Message
from ckptfs.storage import File, Source, is_remote
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.quantized import BLOCK_TYPES, unpacked
from ckptfs.tensors.ranges import Range, Unreadable, Zeros
from ckptfs.tensors.tensor import Packing, Shape, Tensor
from ckptfs.text import counted

ALIGNMENT = "general.alignment"
# The data follows the header at once, so only a key can pad that. It holds spaces, and is no part of the metadata.
PADDING = "ckptfs.padding"
LEAST_PADDING = len(pairs.string(PADDING)) + 4 + len(pairs.string(""))
PART_NUMBER, PART_COUNT, TENSOR_COUNT = SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
_PLAIN = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
CODES = {DTYPES[name]: code for code, name in _PLAIN.items()}
_QUANTIZED = {kind.code: name for name, kind in BLOCK_TYPES.items() if kind.code not in _PLAIN}
_USUAL_ALIGNMENT = 32
_RANK = struct.Struct("<I")
# A key, a shape, a type and an offset into the data.
_Entry = tuple[str, Shape, int, int]


class Record(NamedTuple):
    """A tensor as a file holds it."""

    key: str
    shape: Shape
    code: int
    stored: Source

    def tensor(self) -> Tensor:
        if self.code in _QUANTIZED:
            return unpacked(Packing(_QUANTIZED[self.code], self.stored), self.shape, self.key)
        dtype = DTYPES[_PLAIN[self.code]] if self.code in _PLAIN else _unknown_type(self.code)
        return Tensor(dtype, self.shape, self.stored, self.key)


@cache
def _unknown_type(code: int) -> DType:
    return DType(f"ggml_type_{code}", "opaque", 0, "|V")


class GgufFile:
    """Opening reads the header only."""

    def __init__(self, file: File) -> None:
        self.file, cursor = file, Cursor(file)
        self.version, tensor_count, pair_count = self._start(cursor)
        self.pairs: Pairs = {}
        for _ in range(pair_count):
            if (key := cursor.name()) in self.pairs:
                raise Corrupt(file.path, f"its metadata has the key {key} twice")
            self.pairs[key] = cursor.value()
        self.pairs.pop(PADDING, None)
        entries = list(_entries(cursor, tensor_count))
        self.digest = hashlib.sha256(memoryview(cursor.buffer)[: cursor.position]).digest()
        self._header_size = cursor.position
        self.data_start = cursor.position + -cursor.position % self._alignment()
        self.starts = [self.data_start + entry[3] for entry in entries]
        self.records = self._records(entries)
        lost = sum(isinstance(record.stored, Unreadable) for record in self.records)
        cause = f"is cut short, so {counted(lost, 'tensor')} cannot be read"
        self.damage = Message(file.path, cause, "Copy or download it again") if lost else None

    def _start(self, cursor: Cursor) -> tuple[int, int, int]:
        path = self.file.path
        _, version = cursor.numbers("II")
        if not cursor.buffer.startswith(MAGIC):
            raise Corrupt(path, "is not a GGUF file", "Copy or download it again")
        if version in (2 << 24, 3 << 24):
            raise FormatError(
                path, "a big-endian GGUF file, which ckptfs does not read", "Convert it with gguf-convert-endian"
            )
        if version not in (2, 3):
            refuse_blocked(self.file)
            raise FormatError(path, f"is GGUF of version {version:,}, and ckptfs reads 2 and 3")
        tensor_count, pair_count = cursor.numbers("QQ")
        cursor.require(24 * tensor_count + 13 * pair_count)
        limits.check(f"{path}: the number of tensors", tensor_count, limits.TENSORS)
        limits.check(f"{path}: the number of keys in its metadata", pair_count, limits.GGUF_KEYS)
        return version, tensor_count, pair_count

    def _alignment(self) -> int:
        alignment = alignment_of(self.pairs)
        if alignment < 1 or alignment & (alignment - 1):
            raise Corrupt(self.file.path, f"its {ALIGNMENT} is not a power of two")
        limits.check(f"{self.file.path}: its {ALIGNMENT}", alignment, limits.GGUF_ALIGNMENT)
        return alignment

    def _records(self, entries: Sequence[_Entry]) -> list[Record]:
        file, records, starts = self.file, [], sorted(self.starts)
        for (key, shape, code, _), start in zip(entries, self.starts, strict=True):
            count = math.prod(shape)
            if code in _PLAIN:
                size = count * DTYPES[_PLAIN[code]].itemsize
            elif code in _QUANTIZED:
                if not (kind := BLOCK_TYPES[_QUANTIZED[code]]).fits(shape):
                    raise Corrupt(file.path, f"the rows of {key} are not whole blocks of {_QUANTIZED[code]}")
                size = kind.bytes_for(count)
            else:  # its size is unknown, so it keeps all up to the next tensor
                following = bisect_right(starts, start)
                size = max((starts[following] if following < len(starts) else file.size) - start, 1) if count else 0
            stored: Source = Range(file, start, size)
            if size and start + size > file.size:
                stored = Unreadable(size, Damaged(key, f"{file.path} ends before it does", "Copy or download it again"))
            records.append(Record(key, shape, code, stored))
        return records

    def integer(self, key: str) -> int:
        return pairs.integer(self.pairs.get(key)) or 0

    def _spans(self) -> Iterator[Span]:
        return ((start, start + record.stored.size) for start, record in zip(self.starts, self.records, strict=True))

    @cached_property
    def unaccounted(self) -> list[str]:
        # At a URL, looking at the padding would take a request for each tensor, and no commit replaces the file.
        alignment = self._alignment() if is_remote(self.file.path) else 1
        spans = ((start, stop + -stop % alignment) for start, stop in chain([(0, self._header_size)], self._spans()))
        return unexplained(self.file.path, self.file, spans, "its header and tensors")

    @cached_property
    def is_padded_with_zeros(self) -> bool:
        """Whether its tensors lie in order, and all that is between them is known to be their padding."""
        if is_remote(self.file.path) or self.unaccounted:
            return False
        alignment, expected = self._alignment(), self.data_start
        for start, stop in self._spans():
            if start != expected:
                return False
            expected = stop + -stop % alignment
        return True


def _entries(cursor: Cursor, count: int) -> Iterator[_Entry]:
    # By the lengths as they are stored. Many tensors have each of a few shapes.
    shapes: dict[tuple[int, ...], Shape] = {}
    for _ in range(count):
        key = cursor.name()
        (rank,) = _RANK.unpack_from(cursor.buffer, cursor.skip(_RANK.size))
        if rank > limits.RANK:
            limits.check(f"{key}: the number of axes", rank, limits.RANK)
        rest = _after_name(rank)
        numbers = rest.unpack_from(cursor.buffer, cursor.skip(rest.size - _RANK.size) - _RANK.size)
        if (shape := shapes.get(lengths := numbers[1:-2])) is None:
            limits.check_shape(key, lengths, 8)
            shape = shapes[lengths] = lengths[::-1]
        yield key, shape, numbers[-2], numbers[-1]


@cache
def _after_name(rank: int) -> struct.Struct:
    return struct.Struct(f"<I{rank}QIQ")


def alignment_of(values: Pairs) -> int:
    return pairs.integer(values[ALIGNMENT]) or 0 if ALIGNMENT in values else _USUAL_ALIGNMENT


def file_output(
    name: str, version: int, values: Pairs, records: Sequence[Record], compact: bool, sources: Iterable[GgufFile]
) -> Output:
    """The data is in the order of the records and has no gaps, as llama.cpp requires. `sources` are the old files.

    Unless it is `compact`, the header gets the length at which most of the old file's blocks can be shared.
    """
    alignment = alignment_of(values)
    alike = (old for old in sources if alignment_of(old.pairs) == alignment and old.is_padded_with_zeros)
    padded = {record.stored for old in alike for record in old.records}
    data = list(_padded((record.stored for record in records), alignment, padded))
    offsets = accumulate((record.stored.size + -record.stored.size % alignment for record in records), initial=0)
    entries = list(zip(records, offsets, strict=False))
    text = header_of(name, version, values, entries)
    start = None if compact else gapless.best_start(data, alignment)
    if start and (len(text) + -len(text) % alignment - start.offset) % start.block:
        text = header_of(name, version, values, entries, (start.offset - len(text) - LEAST_PADDING) % start.block)
    return Output.of(name, text + bytes(-len(text) % alignment), *data)


def _padded(tensors: Iterable[Source], alignment: int, padded: Collection[Source]) -> Iterator[Source]:
    """Each with its padding. Those that are `padded` in their file are one range with their neighbours there."""
    run: Range | None = None
    end = 0
    for stored in chain(tensors, [Zeros(0)]):
        if isinstance(stored, Unreadable):
            stored.verify()  # a loss must show before anything is written
        old = stored if type(stored) is Range and stored in padded else None
        if run and not (old and old.source is run.source and old.start == end + -end % alignment):
            yield from _with_zeros(Range(run.source, run.start, end - run.start), alignment)
            run = None
        if old:
            run, end = run or old, old.start + old.size
        else:
            yield from _with_zeros(stored, alignment)


def _with_zeros(stored: Source, alignment: int) -> list[Source]:
    return [part for part in (stored, Zeros(-stored.size % alignment)) if part.size]


def header_of(
    name: str, version: int, values: Pairs, entries: Sequence[tuple[Record, int]], spaces: int | None = None
) -> bytes:
    """`entries` have their offsets into the data. With `spaces`, it is longer by those and LEAST_PADDING."""
    if spaces is not None:
        values = values | {PADDING: struct.pack("<I", pairs.STRING) + pairs.string(" " * spaces)}
    text = bytearray(MAGIC + struct.pack("<IQQ", version, len(entries), len(values)))
    for key, value in values.items():
        text += pairs.string(key) + value
    for (key, shape, code, _), offset in entries:
        text += pairs.string(key) + _after_name(len(shape)).pack(len(shape), *shape[::-1], code, offset)
    if len(text) > limits.GGUF_HEADER_BYTES:
        raise Refused(name, "its metadata would be too large to read again", "Shorten it")
    return bytes(text)
