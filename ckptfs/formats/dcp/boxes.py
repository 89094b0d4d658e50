"""One tensor from the boxes that it was cut into, on any axes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

from ckptfs.errors import Damaged
from ckptfs.storage import CHUNK, Source
from ckptfs.tensors.ranges import Concatenation, Deferred, Unreadable, Zeros
from ckptfs.tensors.tensor import Shape

# Of boxes that no straight cut separates, and so must be compared in pairs.
_MOST_INTERLOCKED = 1024
_WAY_OUT = "Replace or remove it"


class Box(NamedTuple):
    corner: Shape
    shape: Shape
    # Its elements in C order.
    data: Source


class _Slabs(Concatenation):
    def chunks(self) -> Iterator[memoryview]:
        """By each part's own pass, which checks its checksum on the way and so reads it only once."""
        buffer, filled = memoryview(bytearray(min(CHUNK, self.size))), 0
        for part in self.parts:
            for chunk in part.chunks():
                if not filled and len(chunk) == CHUNK:
                    yield chunk
                    continue
                while chunk:
                    count = min(len(chunk), len(buffer) - filled)
                    buffer[filled : filled + count] = chunk[:count]
                    chunk, filled = chunk[count:], (filled + count) % len(buffer)
                    if not filled:
                        yield buffer
        if filled:
            yield buffer[:filled]


def whole(key: str, shape: Shape, itemsize: int, boxes: Sequence[Box]) -> Source:
    """The tensor's bytes in C order. Unless the boxes make it up exactly, it is damaged."""
    count = math.prod(shape)
    if not count:
        return Zeros(0)
    size, boxes = count * itemsize, list({box[:2]: box for box in boxes if 0 not in box.shape}.values())
    if lost := next((box.data for box in boxes if isinstance(box.data, Unreadable)), None):
        return Unreadable(size, lost.error)
    if (missing := count - sum(math.prod(box.shape) for box in boxes)) > 0:
        cause = (
            f"no chunk holds {missing:,} of its {count:,} values, which PyTorch would leave as they were initialised"
        )
        return Unreadable(size, Damaged(key, cause, _WAY_OUT))
    return Deferred(size, partial(_checked, key, shape, itemsize, boxes))


def _checked(key: str, shape: Shape, itemsize: int, boxes: Sequence[Box]) -> Source:
    if not all(_is_inside(box, shape) for box in boxes) or _any_overlap(boxes, len(shape)):
        error = Damaged(key, "its chunks overlap or lie outside it, so they do not make up one tensor", _WAY_OUT)
        return Unreadable(math.prod(shape) * itemsize, error)
    return _joined(shape, itemsize, boxes)


def _is_inside(box: Box, shape: Shape) -> bool:
    if not len(box.corner) == len(box.shape) == len(shape):
        return False
    return all(start + length <= limit for start, length, limit in zip(box.corner, box.shape, shape, strict=True))


def _separated(boxes: Sequence[Box], axis: int) -> list[list[Box]]:
    """The groups, in order, that cuts across `axis` leave when they pass through no box."""
    groups: list[list[Box]] = []
    reached = 0
    for box in sorted(boxes, key=lambda box: box.corner[axis]):
        if box.corner[axis] >= reached:
            groups.append([])
        groups[-1].append(box)
        reached = max(reached, box.corner[axis] + box.shape[axis])
    return groups


def _any_overlap(boxes: Sequence[Box], rank: int) -> bool:
    pending = [boxes]
    while pending:
        group = pending.pop()
        if len(group) == 1:
            continue
        cuts = (_separated(group, axis) for axis in range(rank))
        if parts := next((parts for parts in cuts if len(parts) > 1), None):
            pending += parts
        elif len(group) > _MOST_INTERLOCKED or any(
            all(len(_separated(pair, axis)) == 1 for axis in range(rank)) for pair in combinations(group, 2)
        ):
            return True
    return False


def _joined(shape: Shape, itemsize: int, boxes: Sequence[Box]) -> Source:
    """Slabs along the first axis lie end to end. Only within one do elements have to be gathered."""
    if len(boxes) == 1:
        return boxes[0].data
    if shape[0] == 1:
        return _joined(shape[1:], itemsize, [Box(box.corner[1:], box.shape[1:], box.data) for box in boxes])
    slabs = _separated(boxes, 0)
    if len(slabs) == 1:
        from ckptfs.tensors.layout import Assembled, Piece, c_strides

        return Assembled(shape, itemsize, [Piece(*box, c_strides(box.shape)) for box in boxes])
    parts = []
    for slab in slabs:
        start, stop = slab[0].corner[0], max(box.corner[0] + box.shape[0] for box in slab)
        shifted = [box._replace(corner=(box.corner[0] - start, *box.corner[1:])) for box in slab]
        parts.append(_joined((stop - start, *shape[1:]), itemsize, shifted))
    return _Slabs(parts)
