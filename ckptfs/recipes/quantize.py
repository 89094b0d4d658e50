"""Recipes whose results are stored in a quantized type."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptfs.recipes import Recipe
from ckptfs.tensors.quantized import packed, unpacked
from ckptfs.tensors.tensor import Packing, Shape, Tensor


@dataclass(frozen=True)
class Quantize(Recipe):
    """Its float32 input, as it reads once it is stored in one of `BLOCK_TYPES`."""

    block_type: str

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return unpacked(packed(inputs[0], self.block_type), inputs[0].shape)


@dataclass(frozen=True)
class Unpack(Recipe):
    """The values that the bytes of its input stand for, as blocks of a quantized type."""

    block_type: str
    shape: Shape

    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        return unpacked(Packing(self.block_type, inputs[0].data), self.shape)
