"""For recipes that do arithmetic: reading a run of an input's values, and a tensor that is calculated in such runs."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ckptfs.storage import CHUNK
from ckptfs.tensors.convert import narrow_bytes, widen
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.layout import Array, bytes_of
from ckptfs.tensors.ranges import Blocks
from ckptfs.tensors.tensor import Shape, Tensor

# How many values are worked on at a time, so that a few arrays of them fit the processor's cache.
STEP = CHUNK // 8


def read_values(tensor: Tensor, start: int, stop: int) -> Array:
    """Its elements from `start` to `stop` in C order, as a new flat array of `dtype.shown`."""
    stored = np.empty((stop - start) * tensor.dtype.itemsize, np.uint8)
    tensor.data.read_into(start * tensor.dtype.itemsize, stored.data)
    return widen(stored, tensor.dtype)


def calculated(
    dtype: DType, shape: Shape, values: Callable[[int, int], Array], inputs: Sequence[Tensor] = (), step: int = STEP
) -> Tensor:
    """A tensor whose elements from `start` to `stop` are `values(start, stop)`, rounded once to `dtype`.

    Whatever is read, `start` is a multiple of `step` and `stop` is the next or the end, so the bits never depend on
    the reader. One thread at a time calls `values`. `inputs` are checked for damage when the result is.
    """
    return Tensor(dtype, shape, _Calculated(dtype, math.prod(shape), values, inputs, step))


class _Calculated(Blocks):
    def __init__(
        self, dtype: DType, count: int, values: Callable[[int, int], Array], inputs: Sequence[Tensor], step: int
    ) -> None:
        super().__init__(count * dtype.itemsize)
        self._dtype, self._values, self._inputs, self.block_size = dtype, values, inputs, step * dtype.itemsize
        # The kernel reads ahead in several threads, each of which would repeat a recipe's first pass over the tensor.
        self._lock = threading.Lock()

    def make(self, start: int, stop: int) -> bytes:
        with self._lock:
            return bytes(self._calculate(start, stop))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            stop = min(offset - offset % self.block_size + self.block_size, self._size)
            part = buffer[: stop - offset]
            if offset % self.block_size or len(part) < stop - offset:
                super().read_into(offset, part)
            else:  # nobody will come back for the rest of this block, so it need not be kept
                with self._lock:
                    part[:] = self._calculate(offset, stop)
            buffer, offset = buffer[len(part) :], stop

    def _calculate(self, start: int, stop: int) -> memoryview:
        """Hold the lock until the result is copied: it may be the recipe's own array."""
        dtype = self._dtype
        with np.errstate(all="ignore"):
            values = self._values(start // dtype.itemsize, stop // dtype.itemsize).reshape(-1)
        is_stored_form = not dtype.is_widened and values.dtype == dtype.descr
        return bytes_of(values if is_stored_form else narrow_bytes(values, dtype))

    def verify(self) -> None:
        for tensor in self._inputs:
            tensor.data.verify()
