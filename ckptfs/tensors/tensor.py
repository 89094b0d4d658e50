"""A tensor: a type, a shape and a source of bytes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs.storage import Source
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import same_bytes
from ckptfs.text import format_shape

Shape = tuple[int, ...]
# The packing of a tensor that the user has chosen not to have quantized again.
UNQUANTIZED = "F32"


class Packing(NamedTuple):
    """The blocks that float32 values are stored in (see `quantized`). Their source has it as `packing`."""

    # Such as Q4_K.
    name: str
    data: Source


# Never changed, but not frozen: one is made for every tensor, which would take three times as long.
@dataclass(eq=False, slots=True)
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

    @property
    def packing(self) -> Packing | None:
        return getattr(self.data, "packing", None) if self.dtype.name == "float32" else None

    @property
    def quantization(self) -> str | None:
        """The quantized type that it is stored in, if any."""
        return packing.name if (packing := self.packing) and packing.name != UNQUANTIZED else None

    @property
    def stored_bytes(self) -> int:
        """As `nbytes`, but of a quantized tensor's blocks."""
        return packing.data.size if (packing := self.packing) else self.nbytes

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
