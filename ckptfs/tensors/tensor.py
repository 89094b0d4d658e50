"""A tensor: a type, a shape and a source of bytes."""

import math
from dataclasses import dataclass

from ckptfs.storage import Source
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import same_bytes
from ckptfs.text import format_shape

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    dtype: DType
    shape: Shape
    # Numbers are in C order, little-endian, in `dtype`. Strings are a `Strings`. Opaque values are as stored.
    data: Source
    # The name in the checkpoint that it was read from.
    key: str | None = None
    # For strings, whose `data.size` cannot be had without reading them.
    stored_size: int | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.size if self.stored_size is None else self.stored_size

    def describe(self) -> str:
        return self.dtype.name + format_shape(self.shape)

    def same_as(self, other: "Tensor") -> bool:
        """Whether type, shape and every bit agree."""
        if self.dtype is not other.dtype or self.shape != other.shape:
            return False
        # The records of strings can have equal bytes in different layouts. Finding the layout reads them all.
        if self.data is not other.data and getattr(self.data, "descr", None) != getattr(other.data, "descr", None):
            return False
        return same_bytes(self.data, other.data)
