"""String tensors in a bundle.

    a varint length for each element | masked CRC of the lengths, u32 | the bytes of all elements

Both that CRC and the entry's take the lengths as u32 (u64 if they need it), not as they are stored.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.table import varint
from ckptfs.formats.tensorflow.varints import varint_batches
from ckptfs.storage import Sink, Source
from ckptfs.tensors.layout import Array
from ckptfs.tensors.ranges import Range
from ckptfs.tensors.strings import Strings, strings_of
from ckptfs.tensors.tensor import Shape, Tensor


def _lengths_crc(crc: int, lengths: Array, big_endian: bool) -> int:
    order = ">" if big_endian else "<"
    if lengths.max(initial=0) < 1 << 32:
        return checksum.extend(crc, lengths.astype(order + "u4").tobytes())
    return checksum.extend(crc, b"".join(np.array(n, f"{order}u{8 if n >> 32 else 4}").tobytes() for n in lengths))


class StoredStrings(Strings):
    def __init__(self, damage: str, stored: Source, count: int, crc: int | None, big_endian: bool) -> None:
        super().__init__(count)
        self._damage, self._stored, self._crc, self._big_endian = damage, stored, crc, big_endian

    @cached_property
    def _offsets(self) -> Array:
        """Where each element starts, and where the last ends. Getting them checks everything."""
        self._stored.verify()
        if self.count > self._stored.size:
            raise Damaged(self._damage)
        offsets, done, after_lengths, crc = np.zeros(self.count + 1, np.int64), 1, 0, 0
        try:
            for lengths, after_lengths in varint_batches(self._stored, 0, self.count):
                if lengths.sum(dtype=np.float64) > self._stored.size - after_lengths:
                    raise Damaged(self._damage)
                offsets[done : done + lengths.size] = lengths
                done, crc = done + lengths.size, _lengths_crc(crc, lengths, self._big_endian)
        except FormatError:
            raise Damaged(self._damage) from None
        offsets[0] = after_lengths + 4
        if np.cumsum(offsets, out=offsets)[-1] != self._stored.size:
            raise Damaged(self._damage)
        if self._crc is not None:
            for chunk in Range(self._stored, after_lengths, self._stored.size - after_lengths).chunks():
                crc = checksum.extend(crc, chunk)
            if crc != self._crc:
                raise Damaged(self._damage)
        return offsets

    def elements(self, start: int, stop: int) -> list[bytes]:
        offsets = self._offsets[start : stop + 1]
        data = self._stored.read(int(offsets[0]), int(offsets[-1] - offsets[0]))
        return [data[low:high] for low, high in pairwise((offsets - offsets[0]).tolist())]

    @cached_property
    def _widest(self) -> int:
        return int(np.diff(self._offsets).max(initial=0))

    def widest(self) -> int:
        return self._widest

    def verify(self) -> None:
        self.widest()


class SlicedStrings(Strings):
    def __init__(self, shape: Shape, boxes: Sequence[tuple[Shape, Tensor]]) -> None:
        super().__init__(math.prod(shape))
        self._shape, self._boxes = shape, boxes

    def elements(self, start: int, stop: int) -> list[bytes]:
        found = [b""] * (stop - start)
        positions = np.stack(np.unravel_index(np.arange(start, stop), self._shape), axis=1)
        for corner, tensor in self._boxes:
            inside = positions - corner
            wanted = np.flatnonzero(((inside >= 0) & (inside < tensor.shape)).all(axis=1))
            if wanted.size:
                # Both orders are C's, so the part of a run that lies in a box is a run of the box.
                first = int(np.ravel_multi_index(tuple(inside[wanted[0]]), tensor.shape))
                values = strings_of(tensor).elements(first, first + wanted.size)
                for index, value in zip(wanted, values, strict=True):
                    found[index] = value
        return found

    def widest(self) -> int:
        return max((strings_of(tensor).widest() for _, tensor in self._boxes), default=0)

    def verify(self) -> None:
        self.widest()


def write_strings(sink: Sink, strings: Strings, big_endian: bool) -> int:
    """Write a string tensor as a bundle stores it, and return its entry's CRC."""
    strings.verify()
    crc = 0
    for batch in strings.batches():
        lengths = list(map(len, batch))
        sink.write(b"".join(map(varint, lengths)))
        crc = _lengths_crc(crc, np.array(lengths), big_endian)
    order: Literal["big", "little"] = "big" if big_endian else "little"
    lengths_crc = checksum.mask(crc).to_bytes(4, order)
    sink.write(lengths_crc)
    crc = checksum.extend(crc, lengths_crc)
    for batch in strings.batches():
        data = b"".join(batch)
        sink.write(data)
        crc = checksum.extend(crc, data)
    return crc
