"""Variables that are stored as several boxes, each under a key made of the name and the box."""

import math
from collections.abc import Sequence

from ckptfs.errors import CkptfsError, Damaged
from ckptfs.storage import Source
from ckptfs.tensors.dtypes import STRING, DType
from ckptfs.tensors.ranges import Concatenation, Unreadable
from ckptfs.tensors.tensor import Shape, Tensor

Extents = Sequence[tuple[int, int]]


def slice_key(name: bytes, extents: Extents) -> bytes:
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_ordered(number) for axis in extents for number in axis)


def _ordered(number: int) -> bytes:
    """Sorts as the numbers do: n bytes of two's complement, with the top n bits flipped."""
    size = (number if number >= 0 else ~number).bit_length() // 7 + 1
    flipped = ((1 << size) - 1) << 7 * size
    return (number % (1 << 8 * size) ^ flipped).to_bytes(size, "big")


def lengths_of(extents: Extents, shape: Shape) -> Shape:
    return tuple(whole if length == -1 else length for (_, length), whole in zip(extents, shape, strict=False))


def assemble(key: str, dtype: DType, shape: Shape, slices: Sequence[tuple[Extents, Tensor | None]]) -> Tensor:
    """One tensor from its slices. If they do not make it up exactly, it is damaged."""
    boxes = []
    for extents, tensor in slices:
        corner = tuple(start for start, _ in extents)
        if (
            tensor
            and tensor.dtype is dtype
            and tensor.shape == lengths_of(extents, shape)
            and len(corner) == len(shape)
        ):
            boxes.append((corner, tensor))
    size = math.prod(shape) * dtype.itemsize
    stored_size = None if dtype.itemsize else sum(tensor.nbytes for _, tensor in boxes)
    boxes.sort(key=lambda box: box[0])
    data: Source
    if len(boxes) < len(slices) or dtype.kind == "opaque" or not _cover(shape, boxes):
        error = Damaged(key, "its slices do not make up the whole tensor", "Replace or remove it")
        data = unreadable(dtype, shape, error)
    elif len(boxes) == 1 and boxes[0][1].shape == shape:
        data = boxes[0][1].data
    elif dtype is STRING:
        from ckptfs.formats.tensorflow.strings import SlicedStrings

        data = SlicedStrings(shape, boxes)
    elif not size or all(tensor.shape[1:] == shape[1:] for _, tensor in boxes):
        data = Concatenation([tensor.data for _, tensor in boxes])
    else:
        from ckptfs.tensors.layout import Assembled, Piece, c_strides

        pieces = [Piece(corner, tensor.shape, tensor.data, c_strides(tensor.shape)) for corner, tensor in boxes]
        data = Assembled(shape, dtype.itemsize, pieces)
    return Tensor(dtype, shape, data, key, stored_size)


def unreadable(dtype: DType, shape: Shape, error: CkptfsError) -> Source:
    if dtype is STRING:
        from ckptfs.formats.tensorflow.strings import StoredStrings

        return StoredStrings("", Unreadable(0, error), math.prod(shape), None, False)
    return Unreadable(math.prod(shape) * dtype.itemsize, error)


def _cover(shape: Shape, boxes: Sequence[tuple[Shape, Tensor]]) -> bool:
    """Whether boxes, sorted by corner, fill `shape` with no overlap."""
    spans = [
        [(start, start + length) for start, length in zip(corner, tensor.shape, strict=True)]
        for corner, tensor in boxes
        if tensor.count
    ]
    if any(low < 0 or high > whole for span in spans for (low, high), whole in zip(span, shape, strict=True)):
        return False
    for index, span in enumerate(spans):
        for later in range(index + 1, len(spans)):
            if shape and spans[later][0][0] >= span[0][1]:
                break
            if all(a[0] < b[1] and b[0] < a[1] for a, b in zip(span, spans[later], strict=True)):
                return False
    return sum(tensor.count for _, tensor in boxes) == math.prod(shape)
