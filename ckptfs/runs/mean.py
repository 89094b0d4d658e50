"""The weighted mean of tensors, computed as it is read."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ckptfs.storage import CHUNK
from ckptfs.storage.source import Bytes
from ckptfs.tensors.convert import narrow, widen
from ckptfs.tensors.layout import Array, bytes_of
from ckptfs.tensors.ranges import Sized
from ckptfs.tensors.tensor import Tensor

# A pass over a tensor checks it on the way, but holds a chunk of it. More tensors than this are checked first instead.
_MOST_PASSES = 32


def mean(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The tensors are floats of one dtype and shape, and the weights are positive."""
    return Tensor(tensors[0].dtype, tensors[0].shape, _Mean(tensors, weights))


class _Mean(Sized):
    def __init__(self, tensors: Sequence[Tensor], weights: Sequence[float]) -> None:
        super().__init__(tensors[0].data.size)
        self._tensors, self._weights, self._dtype = tensors, weights, tensors[0].dtype

    def verify(self) -> None:
        for tensor in self._tensors:
            tensor.data.verify()

    def chunks(self) -> Iterator[memoryview]:
        if len(self._tensors) > _MOST_PASSES:
            return super().chunks()
        return map(self._combine, zip(*(tensor.data.chunks() for tensor in self._tensors), strict=True))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        itemsize = self._dtype.itemsize
        while buffer:
            skipped = offset % itemsize
            size = min(CHUNK, math.ceil((skipped + len(buffer)) / itemsize) * itemsize)
            whole = self._combine(tensor.data.read(offset - skipped, size) for tensor in self._tensors)
            part = whole[skipped : skipped + len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def _combine(self, parts: Iterable[Bytes]) -> memoryview:
        blocks = map(self._reals, parts)
        # Dividing by a power of two is exact, and keeps the sum from overflowing.
        scale = math.ldexp(1, -math.frexp(math.fsum(self._weights))[1])
        first = next(blocks)
        with np.errstate(all="ignore"):
            total = np.multiply(first, self._weights[0] * scale, dtype=np.float64)
            term = np.empty_like(total)
            # Only float64 is fine enough to show the sum's rounding, which must not move a frozen value.
            is_frozen = np.ones(first.shape, bool) if first.dtype == np.float64 else None
            for block, weight in zip(blocks, self._weights[1:], strict=True):
                total += np.multiply(block, weight * scale, out=term, dtype=np.float64)
                if is_frozen is not None:
                    is_frozen &= block == first
            total /= math.fsum(self._weights) * scale
        if is_frozen is not None:
            np.copyto(total, first, where=is_frozen)
        return bytes_of(narrow(total.view(np.complex128) if self._dtype.kind == "complex" else total, self._dtype))

    def _reals(self, part: Bytes) -> Array:
        values = widen(np.frombuffer(part, np.uint8), self._dtype)
        return values.view(values.real.dtype)
