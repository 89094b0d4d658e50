"""Tensors that are stored in ggml's quantized blocks, and shown as float32. The gguf package does the arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptfs.errors import Refused, Unavailable, import_extra
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.ranges import Blocks, Concatenation, Range
from ckptfs.tensors.tensor import UNQUANTIZED, Packing, Shape, Tensor


class BlockType(NamedTuple):
    # In a GGUF file.
    code: int
    # A block is this many neighbours along the last axis, in `size` bytes.
    values: int
    size: int
    can_be_made: bool = False

    def bytes_for(self, count: int) -> int:
        return count // self.values * self.size

    def fits(self, shape: Shape) -> bool:
        return (shape[-1] if shape else 1) % self.values == 0


BLOCK_TYPES = {
    UNQUANTIZED: BlockType(0, 1, 4),
    "Q4_0": BlockType(2, 32, 18, True),
    "Q4_1": BlockType(3, 32, 20, True),
    "Q5_0": BlockType(6, 32, 22, True),
    "Q5_1": BlockType(7, 32, 24, True),
    "Q8_0": BlockType(8, 32, 34, True),
    "Q2_K": BlockType(10, 256, 84),
    "Q3_K": BlockType(11, 256, 110),
    "Q4_K": BlockType(12, 256, 144),
    "Q5_K": BlockType(13, 256, 176),
    "Q6_K": BlockType(14, 256, 210),
    "IQ2_XXS": BlockType(16, 256, 66),
    "IQ2_XS": BlockType(17, 256, 74),
    "IQ3_XXS": BlockType(18, 256, 98),
    "IQ1_S": BlockType(19, 256, 50),
    "IQ4_NL": BlockType(20, 32, 18),
    "IQ3_S": BlockType(21, 256, 110),
    "IQ2_S": BlockType(22, 256, 82),
    "IQ4_XS": BlockType(23, 256, 136),
    "IQ1_M": BlockType(29, 256, 56),
    "TQ1_0": BlockType(34, 256, 54, True),
    "TQ2_0": BlockType(35, 256, 66, True),
    "MXFP4": BlockType(39, 32, 17, True),
    "NVFP4": BlockType(40, 64, 36),
}
FLOAT32 = DTYPES["float32"]
# How many values are converted at a time. Every block's length divides it.
_STEP = 1 << 17
# Below this, no block's float16 scale can overflow.
_SURELY_HELD = 3e4


def unpacked(packing: Packing, shape: Shape, key: str | None = None) -> Tensor:
    """The values that the blocks stand for."""
    data = _Unquantized(packing) if packing.name == UNQUANTIZED else _Dequantized(packing, math.prod(shape))
    return Tensor(FLOAT32, shape, data, key)


def packed(tensor: Tensor, name: str, subject: str = "") -> Packing:
    """A float32 tensor in blocks of a type that fits it and can be made. Reading raises if a value cannot be held."""
    return Packing(name, tensor.data if name == UNQUANTIZED else _Quantized(tensor, name, subject))


def some_rows(tensor: Tensor, axes: Sequence[range], shape: Shape) -> Tensor | None:
    """A part of a quantized tensor with its blocks as they are, if it is a run along the first of several axes."""
    packing, row = tensor.packing, tensor.shape[1:]
    if not (packing and row and axes[0] and axes[0].step == 1 and list(axes[1:]) == list(map(range, row))):
        return None
    size = BLOCK_TYPES[packing.name].bytes_for(math.prod(row))
    return unpacked(Packing(packing.name, Range(packing.data, axes[0].start * size, len(axes[0]) * size)), shape)


def joined_rows(tensors: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """Tensors end to end with their blocks as they are, if all have one quantized type."""
    packings = [tensor.packing for tensor in tensors if tensor.packing]
    if len(packings) < len(tensors) or len({packing.name for packing in packings}) > 1:
        return None
    return unpacked(Packing(packings[0].name, Concatenation([packing.data for packing in packings])), shape)


def _convert(function: str, array: Any, name: str) -> Any:
    import numpy as np

    gguf = import_extra("gguf", "gguf", f"A tensor in {name}")
    try:
        with np.errstate(all="ignore"):
            return getattr(gguf.quants, function)(array, gguf.GGMLQuantizationType[name])
    except (KeyError, NotImplementedError):
        raise Unavailable(f"this version of gguf cannot {function} {name}", hint="Run: pip install -U gguf") from None


class _Unquantized(Range):
    def __init__(self, packing: Packing) -> None:
        super().__init__(packing.data, 0, packing.data.size)
        self.packing = packing


class _Dequantized(Blocks):
    block_size = _STEP * 4

    def __init__(self, packing: Packing, count: int) -> None:
        super().__init__(count * 4)
        self.packing = packing

    def make(self, start: int, stop: int) -> bytes:
        import numpy as np

        name, data = self.packing
        first, last = (BLOCK_TYPES[name].bytes_for(offset // 4) for offset in (start, stop))
        return bytes(_convert("dequantize", np.frombuffer(data.read(first, last - first), np.uint8), name).data)

    def verify(self) -> None:
        self.packing.data.verify()


class _Quantized(Blocks):
    def __init__(self, tensor: Tensor, name: str, subject: str) -> None:
        super().__init__(BLOCK_TYPES[name].bytes_for(tensor.count))
        self._values, self._name, self._subject = tensor.data, name, subject
        self.block_size = BLOCK_TYPES[name].bytes_for(_STEP)

    def make(self, start: int, stop: int) -> bytes:
        import numpy as np

        name, kind = self._name, BLOCK_TYPES[self._name]
        first, last = (offset // kind.size * kind.values * 4 for offset in (start, stop))
        values = np.frombuffer(self._values.read(first, last - first), "<f4")
        blocks = _convert("quantize", values, name)
        if not np.abs(values).max() < _SURELY_HELD and not (
            np.isfinite(values).all() and np.isfinite(_convert("dequantize", blocks, name)).all()
        ):
            cause = f"{name} cannot hold NaN, infinity or values this large"
            raise Refused(self._subject, cause, "Write values that fit, or cast it to float32")
        return bytes(blocks.data)

    def verify(self) -> None:
        self._values.verify()
