"""Recipes that give or convert each element by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ckptfs.recipes import Recipe
from ckptfs.tensors.convert import converted
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.layout import c_strides, strided
from ckptfs.tensors.ranges import Memory, Zeros
from ckptfs.tensors.tensor import Shape, Tensor


@dataclass(frozen=True)
class Cast(Recipe):
    """Its input in another dtype, rounded to nearest even."""

    dtype: str
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return converted(inputs[0], DTYPES[self.dtype])


@dataclass(frozen=True)
class Reinterpret(Recipe):
    """The bytes of its input, taken as another dtype of the same size."""

    dtype: str
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return Tensor(DTYPES[self.dtype], inputs[0].shape, inputs[0].data)


@dataclass(frozen=True)
class Constant(Recipe):
    """A few given values broadcast to `shape`, or else zero bytes. It has no input."""

    dtype: str
    shape: Shape
    # The stored bytes of the values in hexadecimal, and their shape, which has as many axes as `shape`.
    given: str = ""
    given_shape: Shape = ()
    is_quick = True

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        dtype, given = DTYPES[self.dtype], self.given_shape
        if not self.given:
            return Tensor(dtype, self.shape, Zeros(math.prod(self.shape) * dtype.itemsize))
        strides = tuple(0 if length == 1 else stride for length, stride in zip(given, c_strides(given), strict=True))
        return Tensor(
            dtype, self.shape, strided(Memory(bytes.fromhex(self.given)), self.shape, strides, dtype.itemsize)
        )
