"""Staged values that take no room: a recipe over other values, and a tensor of another checkpoint."""

import json
import math
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from ckptfs import recipes
from ckptfs.errors import Damaged
from ckptfs.stage.content import Content
from ckptfs.stage.links import Link
from ckptfs.stage.value import Value, shared
from ckptfs.storage import File, Source
from ckptfs.tensors.dtypes import DTYPES, DType
from ckptfs.tensors.quantized import BLOCK_TYPES
from ckptfs.tensors.ranges import Sized
from ckptfs.tensors.tensor import Packing, Shape, Tensor

# A value that nests recipes deeper than this, or is made of more values in all, is written into the stage instead.
MOST_DEPTH = 16
MOST_PARTS = 4096
# A result takes a few kB. There is room for all those that one value is made of, twice over.
_MOST_KEPT = 2 * MOST_PARTS
_kept: "deque[weakref.ref[_ComputedValues]]" = deque()


class _Deferred(Sized):
    """The bytes of the source that `_find` gives, which is not asked until they are read."""

    __slots__ = ()

    @abstractmethod
    def _find(self) -> Source: ...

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


class _Values(_Deferred):
    """Those of the tensor that `found` gives. There may be one for each of 100,000 tensors, so it has no closures."""

    __slots__ = ("_block_type", "_dtype", "_shape")

    def __init__(self, dtype: DType, shape: Shape, block_type: str) -> None:
        self._size, self._dtype, self._shape = math.prod(shape) * dtype.itemsize, dtype, shape
        self._block_type = block_type

    @abstractmethod
    def found(self) -> Tensor: ...

    def _find(self) -> Source:
        return self.found().data

    @property
    def packing(self) -> Packing | None:
        name = self._block_type
        return Packing(name, _Blocks(self, name, math.prod(self._shape))) if name else None

    def as_tensor(self) -> Tensor:
        return Tensor(self._dtype, self._shape, self)


class _Blocks(_Deferred):
    __slots__ = ("_name", "_values")

    def __init__(self, values: _Values, name: str, count: int) -> None:
        self._size, self._values, self._name = BLOCK_TYPES[name].bytes_for(count), values, name

    def _find(self) -> Source:
        if (found := self._values.found().packing) is None or found.name != self._name:
            raise Damaged(f"its value is no longer in {self._name}", hint="Discard that edit")
        return found.data


class _LinkedValues(_Values):
    __slots__ = ("_link", "_path")

    def __init__(self, value: "Linked") -> None:
        super().__init__(value.dtype, value.shape, value.block_type)
        self._link, self._path = value.link, value.path

    def found(self) -> Tensor:
        return self._link.tensors()[self._path]


class _ComputedValues(_Values):
    """It does not refer to its value: such a cycle would keep blobs on disk until a garbage collection."""

    __slots__ = ("_inputs", "_recipe", "_result", "base")

    def __init__(self, value: "Computed", base: Mapping[str, Tensor]) -> None:
        super().__init__(value.dtype, value.shape, value.block_type)
        self._recipe, self._inputs, self.base = value.recipe, value.inputs, base
        self._result: Tensor | None = None

    def found(self) -> Tensor:
        """It is kept with what it has worked out, such as a norm or a block, until many others have been."""
        if (result := self._result) is not None:
            return result
        tensors = [value.tensor(self.base) for value in self._inputs]
        try:
            result = recipes.decode(self._recipe).tensor(tensors)
        except (ValueError, TypeError, LookupError):
            result = None
        if result is None or result.dtype is not self._dtype or result.shape != self._shape:
            advice = "Upgrade ckptfs, or discard that edit"
            raise Damaged(f"its recipe {self._recipe[:60]} cannot be followed", hint=advice)
        self._result = result
        _kept.append(weakref.ref(self))
        if len(_kept) > _MOST_KEPT and (oldest := _kept.popleft()()) is not None:
            oldest._result = None
        return result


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
    _memo: dict[Any, Any] | None = field(default=None, compare=False, init=False)
    is_compared = False

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        if not self.dtype.itemsize:
            found = self.link.tensors()[self.path]
            return Tensor(found.dtype, found.shape, found.data, stored_size=found.stored_size)
        return _LinkedValues(self).as_tensor()

    def encode(self) -> dict[str, Any]:
        link = [self.link.name, self.link.pin, self.link.raw]
        described = [link, self.path, self.dtype.name, self.shape, self.label]
        return {"kind": "linked", "is": described, **_optional(self.block_type)}

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "Linked":
        link, path, dtype, shape, label = fields["is"]
        path, shape, label = shared(path), shared(tuple(shape)), shared(label)
        return cls(Link.named(*link), path, DTYPES[dtype], shape, label, fields.get("blocks", ""))

    @property
    def links(self) -> tuple[Link, ...]:
        return (self.link,)

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.label,) if self.label else ()

    @property
    def memo(self) -> dict[Any, Any]:
        return _memo_of(self)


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
    _memo: dict[Any, Any] | None = field(default=None, compare=False, init=False)
    _tensor: Tensor | None = field(default=None, compare=False, init=False, repr=False)
    is_compared = False

    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        known = self._tensor
        if known is None or cast(_ComputedValues, known.data).base is not base:
            # Every reader gets one source, so what that has worked out is kept.
            object.__setattr__(self, "_tensor", known := _ComputedValues(self, base).as_tensor())
        return known

    def encode(self) -> dict[str, Any]:
        inputs = [value.encode() for value in self.inputs]
        described = [json.loads(self.recipe), inputs, self.dtype.name, self.shape, self.label]
        return {"kind": "computed", "is": described, **_optional(self.block_type)}

    @classmethod
    def decode(cls, fields: dict[str, Any], decode_input: Callable[[Any], Value]) -> "Computed":
        recipe, inputs, dtype, shape, label = fields["is"]
        values = tuple(map(decode_input, inputs))
        recipe, shape, label = shared(_compact(recipe)), shared(tuple(shape)), shared(label)
        return cls(recipe, values, DTYPES[dtype], shape, label, fields.get("blocks", ""))

    @property
    def paths_read(self) -> tuple[str, ...]:
        if len(self.inputs) == 1:
            return self.inputs[0].paths_read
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
        return _memo_of(self)


def _memo_of(value: Linked | Computed) -> dict[Any, Any]:
    """Few values need one, so it is made when asked for."""
    if (memo := value._memo) is None:
        object.__setattr__(value, "_memo", memo := {})
    return memo


_compact = json.JSONEncoder(separators=(",", ":")).encode


def _optional(block_type: str) -> dict[str, str]:
    return {"blocks": block_type} if block_type else {}


def is_too_deep(value: Value) -> bool:
    """Whether it is beyond MOST_DEPTH or MOST_PARTS."""
    level, parts = [value], 1
    for _ in range(MOST_DEPTH + 1):
        level = [part for whole in level if isinstance(whole, Computed) for part in whole.inputs]
        parts += len(level)
        if not level or parts > MOST_PARTS:
            break
    return bool(level)
