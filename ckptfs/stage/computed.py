"""Staged values that take no room: a recipe over other values, and a tensor of another checkpoint."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckptfs import recipes
from ckptfs.errors import Damaged
from ckptfs.stage.content import Content
from ckptfs.stage.links import Link
from ckptfs.stage.value import Value
from ckptfs.storage import File, Source
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.quantized import BLOCK_TYPES
from ckptfs.tensors.ranges import Sized
from ckptfs.tensors.tensor import Packing, Shape, Tensor

# A value that nests recipes deeper than this, or is made of more values in all, is written into the stage instead.
MOST_DEPTH = 16
MOST_PARTS = 4096


class _Deferred(Sized):
    """The bytes of the source that `find` gives, which is not asked until they are read."""

    __slots__ = ("_find", "packing")

    def __init__(self, size: int, find: Callable[[], Source], packing: Packing | None = None) -> None:
        self._size, self._find, self.packing = size, find, packing

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._find().read_into(offset, buffer)

    def read_part(self, offset: int, buffer: memoryview, end: int) -> None:
        self._find().read_part(offset, buffer, end)

    def chunks(self) -> Iterator[memoryview]:
        return self._find().chunks()

    def verify(self) -> None:
        self._find().verify()

    def extent(self) -> tuple[File, int] | None:
        return self._find().extent()


def _deferred(dtype: DType, shape: Shape, block_type: str, find: Callable[[], Tensor]) -> Tensor:
    def blocks() -> Source:
        if (found := find().packing) is None or found.name != block_type:
            raise Damaged(f"its value is no longer in {block_type}", hint="Discard that edit")
        return found.data

    count = math.prod(shape)
    packing = Packing(block_type, _Deferred(BLOCK_TYPES[block_type].bytes_for(count), blocks)) if block_type else None
    return Tensor(dtype, shape, _Deferred(count * dtype.itemsize, lambda: find().data, packing))


@dataclass(frozen=True, slots=True)
class Linked(Value):
    """A tensor of another checkpoint. That is not opened until the tensor is read, unless it holds no numbers."""

    link: Link
    path: str
    dtype: DType
    shape: Shape
    label: str = ""
    # The name of the tensor's `packing`, if it has one.
    block_type: str = ""
    _memo: dict[Any, Any] = field(default_factory=dict, compare=False, init=False)
    is_compared = False

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        link, path = self.link, self.path
        if not self.dtype.itemsize:
            found = link.tensors()[path]
            return Tensor(found.dtype, found.shape, found.data, stored_size=found.stored_size)
        return _deferred(self.dtype, self.shape, self.block_type, lambda: link.tensors()[path])

    def encode(self) -> dict[str, Any]:
        link = [self.link.name, self.link.pin, self.link.raw]
        described = [link, self.path, self.dtype.name, self.shape, self.label]
        return {"kind": "linked", "is": described, **_optional(self.block_type)}

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "Linked":
        link, path, dtype, shape, label = fields["is"]
        return cls(Link.named(*link), path, DTYPES[dtype], tuple(shape), label, fields.get("blocks", ""))

    @property
    def links(self) -> tuple[Link, ...]:
        return (self.link,)

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    @property
    def memo(self) -> dict[Any, Any]:
        return self._memo


@dataclass(frozen=True, slots=True)
class Computed(Value):
    """The result of a recipe, worked out as it is read. Its dtype and shape are known without loading the recipe."""

    # As `recipes.encode` gives it.
    recipe: str
    inputs: tuple[Value, ...]
    dtype: DType
    shape: Shape
    # What status says of it, such as `merged with ft-b, slerp 0.5`.
    label: str = ""
    # The name of the result's `packing`, if it has one.
    block_type: str = ""
    _memo: dict[Any, Any] = field(default_factory=dict, compare=False, init=False)
    is_compared = False

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        # Every reader gets one source, so what that has worked out, such as a norm or a block, is kept.
        known: tuple[object, Tensor] | None = self._memo.get("tensor")
        if known is None or known[0] is not base:
            # Not a method: a cycle through this object would keep its blobs on disk until a garbage collection.
            find = _Once(partial(_result, self.recipe, self.inputs, base, self.dtype, self.shape))
            tensor = _deferred(self.dtype, self.shape, self.block_type, find)
            known = self._memo["tensor"] = base, tensor
        return known[1]

    def encode(self) -> dict[str, Any]:
        inputs = [value.encode() for value in self.inputs]
        described = [json.loads(self.recipe), inputs, self.dtype.name, self.shape, self.label]
        return {"kind": "computed", "is": described, **_optional(self.block_type)}

    @classmethod
    def decode(cls, fields: dict[str, Any], decode_input: Callable[[Any], Value]) -> "Computed":
        recipe, inputs, dtype, shape, label = fields["is"]
        values = tuple(map(decode_input, inputs))
        return cls(_compact(recipe), values, DTYPES[dtype], tuple(shape), label, fields.get("blocks", ""))

    @property
    def paths_read(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(path for value in self.inputs for path in value.paths_read))

    @property
    def contents(self) -> tuple[Content, ...]:
        return tuple(dict.fromkeys(content for value in self.inputs for content in value.contents))

    @property
    def links(self) -> tuple[Link, ...]:
        return tuple(dict.fromkeys(link for value in self.inputs for link in value.links))

    @property
    def labels(self) -> tuple[str, ...]:
        earlier = self.inputs[0].labels if self.inputs else ()
        return (*earlier, self.label) if self.label and earlier[-1:] != (self.label,) else earlier

    @property
    def memo(self) -> dict[Any, Any]:
        return self._memo


_compact = json.JSONEncoder(separators=(",", ":")).encode


def _optional(block_type: str) -> dict[str, str]:
    return {"blocks": block_type} if block_type else {}


class _Once:
    __slots__ = ("_make", "_tensor")

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make = make
        self._tensor: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._make()
        return self._tensor


def _result(recipe: str, inputs: tuple[Value, ...], base: Mapping[str, Tensor], dtype: DType, shape: Shape) -> Tensor:
    tensors = [value.tensor(base) for value in inputs]
    try:
        result = recipes.decode(recipe).tensor(tensors)
    except (ValueError, TypeError, LookupError):
        result = None
    if result is None or result.dtype is not dtype or result.shape != shape:
        raise Damaged(f"its recipe {recipe[:60]} cannot be followed", hint="Upgrade ckptfs, or discard that edit")
    return result


def is_too_deep(value: Value) -> bool:
    """Whether it is beyond MOST_DEPTH or MOST_PARTS."""
    level, parts = [value], 1
    for _ in range(MOST_DEPTH + 1):
        level = [part for whole in level if isinstance(whole, Computed) for part in whole.inputs]
        parts += len(level)
        if not level or parts > MOST_PARTS:
            break
    return bool(level)
