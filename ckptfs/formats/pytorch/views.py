"""A dense tensor as a view of a storage."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from ckptfs.errors import Damaged
from ckptfs.formats.pytorch.dtypes import STORAGE_CLASSES, UNTYPED_STORAGE
from ckptfs.formats.pytorch.storages import Storage, part_of
from ckptfs.storage import Source
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Unreadable, Zeros
from ckptfs.tensors.tensor import Shape, Tensor

if TYPE_CHECKING:
    from ckptfs.tensors.layout import Array

# Operations that PyTorch has put off: the values are the conjugates, or the negatives, of what is stored.
FLAGS = ("conj", "neg")


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one takes four times as long to make
class View:
    storage: Storage
    dtype: DType
    shape: Shape
    # These two count elements.
    offset: int
    strides: Shape
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor, device: str = "cpu", flags: tuple[str, ...] = ()) -> "View":
        """`tensor` in a storage of its own."""
        kind = STORAGE_CLASSES.get(tensor.dtype)
        storage = Storage(kind or UNTYPED_STORAGE, device, tensor.count if kind else tensor.nbytes, tensor.data)
        return cls(storage, tensor.dtype, tensor.shape, 0, packed_strides(tensor.shape), flags)

    @property
    def span(self) -> tuple[int, int]:
        """From its first byte in the storage to just after its last."""
        if 0 in self.shape:
            return 0, 0
        itemsize = self.dtype.itemsize
        return self.offset * itemsize, (self.offset + _reach(self.shape, self.strides) + 1) * itemsize

    @property
    def is_whole_storage(self) -> bool:
        """Whether its values are just the bytes of its storage, and there are some."""
        is_packed = self.strides == packed_strides(self.shape) and not self.flags
        return is_packed and self.storage.size > 0 and self.span == (0, self.storage.size)

    @property
    def has_gaps(self) -> bool:
        """Whether its span holds bytes that are not its own."""
        covered = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride > covered:
                return 0 not in self.shape
            covered += (length - 1) * stride
        return False

    def stored(self, name: str) -> Source:
        """Its elements in C order, before `flags`."""
        (start, stop), size = self.span, math.prod(self.shape) * self.dtype.itemsize
        if not size:
            return Zeros(0)
        if stop > self.storage.size:
            return Unreadable(size, Damaged(name, "reaches past the end of its storage", "Replace or remove it"))
        data, packed = part_of(self.storage.data(), start, stop - start), packed_strides(self.shape)
        if self.strides == packed:
            return data
        from ckptfs.tensors.layout import strided

        return strided(data, self.shape, self.strides, self.dtype.itemsize)

    def values(self, name: str) -> Source:
        if not self.flags:
            return self.stored(name)
        from ckptfs.tensors.layout import Translated

        return Translated(self.stored(name), self.dtype.itemsize, self.dtype.itemsize, self._apply_flags)

    def _apply_flags(self, stored: "Array") -> "Array":
        size = self.dtype.itemsize
        if self.dtype.kind == "int":
            return -stored.view(self.dtype.descr) if "neg" in self.flags else stored
        # A float's sign is the top bit of its last byte.
        if "neg" in self.flags:
            step = size // 2 if self.dtype.kind == "complex" else size
            stored[step - 1 :: step] ^= 0x80
        if "conj" in self.flags and self.dtype.kind == "complex":
            stored[size - 1 :: size] ^= 0x80
        return stored


@lru_cache(maxsize=256)
def _reach(shape: Shape, strides: Shape) -> int:
    """How many elements the last one is after the first."""
    return sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=256)
def packed_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length or 1
    return tuple(reversed(strides))
