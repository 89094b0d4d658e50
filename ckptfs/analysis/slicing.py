"""Reading part of a tensor, chosen as NumPy's indexing would, in bounded memory."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ckptfs.errors import UsageError
from ckptfs.storage import CHUNK
from ckptfs.tensors.convert import numpy_dtype, widen
from ckptfs.tensors.dtypes import DTYPES, STRING
from ckptfs.tensors.layout import Array, boxes, bytes_of, gather_ranges
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.strings import RecordStrings, strings_of
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import format_shape

_MOST_IN_BATCH = 16_384


class Part:
    """The elements of `tensor` that `index`, such as `0, ..., :5`, picks. An opaque value is its bytes."""

    def __init__(self, path: str, tensor: Tensor, index: str = "") -> None:
        if tensor.dtype.kind == "opaque":
            tensor = Tensor(DTYPES["uint8"], (tensor.data.size,), tensor.data)
        self._tensor = tensor
        picks = picks_of(path, index, tensor.shape)
        self.shape: Shape = tuple(len(pick) for pick in picks if isinstance(pick, range))
        self._axes = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks] or [range(1)]
        tensor.data.verify()
        self._itemsize = tensor.dtype.itemsize or np.dtype(strings_of(tensor).descr).itemsize

    def batches(self) -> Iterator[Array]:
        """All the values in C order, as flat arrays of `dtype.shown`, or of bytes objects."""
        shape = tuple(map(len, self._axes))
        count, step = math.prod(shape), max(min(CHUNK // self._itemsize, _MOST_IN_BATCH), 1)
        for start in range(0, count, step):
            for corner, box in boxes(shape, start, min(start + step, count)):
                axes = [axis[first : first + size] for axis, first, size in zip(self._axes, corner, box, strict=True)]
                yield self._values(self._read(axes))

    def array(self) -> Array:
        """All the values in the stored dtype, or as bytes objects."""
        dtype = self._tensor.dtype
        kind = np.dtype(object) if dtype is STRING else numpy_dtype(dtype)
        if not math.prod(self.shape):
            return np.empty(self.shape, kind)
        box = self._read(self._axes)
        return (self._values(box) if dtype is STRING else np.frombuffer(bytes_of(box), kind)).reshape(self.shape)

    def edges(self, width: int) -> Array:
        """Like one batch, but with only the first and last `width` places of each axis."""

        def read(axes: list[range]) -> Array:
            for number, axis in enumerate(axes):
                if len(axis) > 2 * width:
                    ends = ([*axes[:number], end, *axes[number + 1 :]] for end in (axis[:width], axis[-width:]))
                    return np.concatenate([read(end) for end in ends], number)
            return self._read(axes)

        return self._values(read(self._axes))

    def _read(self, axes: Sequence[range]) -> Array:
        return gather_ranges(self._tensor.data, self._tensor.shape or (1,), self._itemsize, axes)

    def _values(self, box: Array) -> Array:
        if self._tensor.dtype is not STRING:
            return widen(np.frombuffer(bytes_of(box), np.uint8), self._tensor.dtype)
        records = RecordStrings(Memory(bytes_of(box)), box.size, strings_of(self._tensor).descr)
        return np.array(records.elements(0, box.size), object)


def picks_of(path: str, index: str, shape: Shape) -> list[int | range]:
    """For each axis, a place or a range of them."""
    text = index.strip().replace("][", ",").removeprefix("[").removesuffix("]").removesuffix(",")
    words = [word.strip() for word in text.split(",")] if text else []
    split = words.index("...") if "..." in words else len(words)
    before, after = words[:split], words[split + 1 :]
    if len(before) + len(after) > len(shape):
        raise UsageError(path, f"{index} has more indices than the shape {format_shape(shape)} has axes")
    words = [*before, *[":"] * (len(shape) - len(before) - len(after)), *after]
    picks: list[int | range] = []
    for word, length in zip(words, shape, strict=True):
        try:
            if ":" in word:
                picks.append(range(length)[slice(*(int(end) if end.strip() else None for end in word.split(":")))])
            else:
                picks.append(range(length)[int(word)])
        except (ValueError, TypeError):
            raise UsageError(path, f"{index} is not a slice", "Write it like 0, -1, 2:5, ::2 or '..., :3'") from None
        except IndexError:
            raise UsageError(path, f"the index {word} is outside the shape {format_shape(shape)}") from None
    return picks
