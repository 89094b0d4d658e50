"""Long runs of varints, decoded a batch at a time."""

from collections.abc import Iterator

import numpy as np

from ckptfs.errors import Corrupt
from ckptfs.storage import Source
from ckptfs.tensors.layout import Array

_WIDEST = 10
_BATCH_BYTES = 1 << 17


def varint_batches(source: Source, offset: int, count: int) -> Iterator[tuple[Array, int]]:
    """`count` numbers from `offset` on, as arrays of uint64, each with the offset that follows it."""
    while count:
        data = np.frombuffer(source.read(offset, min(count * _WIDEST, _BATCH_BYTES)), np.uint8)
        ends = np.flatnonzero(data < 0x80)[:count] + 1
        widths = np.diff(ends, prepend=0)
        if not ends.size or widths.max() > _WIDEST:
            raise Corrupt("a number is cut short")
        starts = ends - widths
        numbers = (data[starts] & 0x7F).astype(np.uint64)
        for place in range(1, widths.max()):
            longer = np.flatnonzero(widths > place)
            numbers[longer] |= (data[starts[longer] + place] & 0x7F).astype(np.uint64) << np.uint64(7 * place)
        offset, count = offset + int(ends[-1]), count - ends.size
        yield numbers, offset
