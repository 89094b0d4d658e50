"""The calls that stand for NumPy arrays in the pickle: recognising them, and making them.

    _reconstruct(ndarray, (0,), b"b"), given the state (1, shape, dtype, is_fortran, bytes)
    _frombuffer(bytes, dtype, shape, order[, axes]), from protocol 5 on

An array's bytes are in the pickle itself. Protocol 2, which `torch.save` uses, has no opcode for bytes and spells them
`_codecs.encode(text, "latin1")`.
"""

import math
import pickle as op
from dataclasses import replace
from typing import NamedTuple

from ckptfs.errors import Damaged
from ckptfs.formats.pytorch.dtypes import BY_NAME
from ckptfs.formats.pytorch.latin1 import FromText
from ckptfs.formats.pytorch.nodes import Call, Global, OldString, Payload, Value, Verbatim, call
from ckptfs.formats.pytorch.storages import in_byte_order, is_shape
from ckptfs.formats.pytorch.views import View, packed_strides
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import BY_DESCR, DType
from ckptfs.tensors.paths import encode
from ckptfs.tensors.ranges import Memory, Unreadable
from ckptfs.tensors.tensor import Shape, Tensor

_MODULES = {f"numpy.{core}.{name}" for core in ("core", "_core") for name in ("multiarray", "numeric")}
_CLASSES = ("ndarray", "memmap", "matrix")
_DTYPE, _ENCODE = Global("numpy", "dtype"), Global("_codecs", "encode")


class _Array(NamedTuple):
    dtype: DType
    is_big_endian: bool
    pickled_dtype: Call
    # Its bytes are those of a C-ordered array of this shape, transposed by `axes`.
    stored_shape: Shape
    axes: Shape
    content: Value


def _parse(value: Value) -> _Array | None:
    """None for all but an array of numbers. One of objects is a container, and one of text or records is carried."""
    function = value.function if type(value) is Call else None
    if function is None or function.module not in _MODULES or value.items or value.pairs or value.later:
        return None
    rest: list[Value] = []
    match function.name, value.operands[1], value.state:
        case "_reconstruct", (Global(name=kind), *_), (1, shape, dtype, is_fortran, content) if kind in _CLASSES:
            order = "F" if is_fortran else "C"
        case "_frombuffer", (content, dtype, shape, str(order), *rest), None:
            pass
        case _:
            return None
    if not is_shape(shape) or (element := _element(dtype)) is None:
        return None
    axes = tuple(range(len(shape)))
    if order == "F":
        shape, axes = shape[::-1], axes[::-1]
    elif order == "K" and rest and is_shape(rest[0]) and tuple(sorted(rest[0])) == axes:
        axes = rest[0]
    elif order != "C":
        return None
    return _Array(*element, dtype, shape, axes, content)


def _element(dtype: Value) -> tuple[DType, bool] | None:
    """The type, and whether it is big-endian."""
    if type(dtype) is not Call or dtype.function != _DTYPE:
        return None
    match dtype.operands[1], dtype.state:
        case (str(code), *_), (_, str(order), None, None, None, *_):
            found = BY_DESCR.get(f"<{code}") or BY_DESCR.get(f"|{code}")
        case (Global("ml_dtypes", name), *_), (_, str(order), *_):
            found = BY_NAME.get(name)
        case _:
            return None
    return None if found is None else (found, order == ">")


def is_array(value: Value) -> bool:
    return _parse(value) is not None


def array_view(value: Call, name: str) -> View:
    """The array, as a view of a storage that stands for its bytes in the pickle."""
    array = _parse(value)
    assert array is not None
    dtype, stored = array.dtype, array.stored_shape
    limits.check_shape(name, stored, dtype.itemsize)
    size = math.prod(stored) * dtype.itemsize
    damage = Damaged(name, f"this NumPy array does not hold the {size:,} bytes of its shape", "Replace or remove it")
    data = _bytes(array.content, size, damage) if size else Memory(b"")
    if data is None or data.size != size:
        data = Unreadable(size, damage)
    view = View.of(Tensor(dtype, stored, in_byte_order(data, dtype, array.is_big_endian)))
    shape, strides = (tuple(each[axis] for axis in array.axes) for each in (stored, packed_strides(stored)))
    return replace(view, shape=shape, strides=strides)


def _bytes(content: Value, size: int, damage: Damaged) -> Source | None:
    if type(content) is Call and content.function == _ENCODE:
        match content.operands[1]:
            case (Verbatim(body=text), "latin1"):
                return FromText(text, size, damage) if size <= text.size else None
            case (str(text), "latin1"):
                return FromText(Memory(encode(text)), size, damage) if size == len(text) else None
    if type(content) is Verbatim:
        return content.body
    if type(content) is OldString:
        return Memory(encode(content))
    return Memory(content) if type(content) is bytes else None


def can_hold(array: Call, dtype: DType) -> bool:
    """Whether the array can be given values of `dtype`, and still load with the packages that it needs now."""
    old = _parse(array)
    return old is not None and (dtype is old.dtype or dtype in BY_DESCR.values())


def rebuilt_array(view: View, like: Call) -> Call:
    """The call for an array with the values of `view`, spelled as the array `like` is."""
    old, data = _parse(like), view.values("a NumPy array")
    assert old is not None
    dtype = old.pickled_dtype
    if view.dtype is not old.dtype or old.is_big_endian:
        order, code = view.dtype.descr[0], view.dtype.descr[1:]
        dtype = replace(call(_DTYPE, code, False, True), state=(3, order, None, None, None, -1, -1, 0))
    if like.state is None:
        return call(like.operands[0], Payload(op.BYTEARRAY8, data), dtype, view.shape, "C")
    # Text, where the file has it, because `weights_only=True` reads no other spelling.
    is_text = type(old.content) is Call and data.size < 1 << 31
    content = call(_ENCODE, Payload(op.BINUNICODE, data), "latin1") if is_text else Payload(op.BINBYTES8, data)
    return replace(like, state=(1, view.shape, dtype, False, content))
