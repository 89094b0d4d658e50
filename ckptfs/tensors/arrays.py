"""Between tensors and NumPy arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptfs.errors import InvalidArray
from ckptfs.tensors.convert import numpy_dtype, widen
from ckptfs.tensors.dtypes import DTYPES, STRING
from ckptfs.tensors.frameworks import as_numpy
from ckptfs.tensors.layout import Array, Translated, bytes_of
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.strings import ListedStrings, strings_of
from ckptfs.tensors.tensor import Tensor


def to_array(tensor: Tensor) -> Array:
    """The whole tensor in its stored dtype. Strings are objects of bytes; an opaque value is its bytes."""
    if tensor.dtype is STRING:
        values = [value for batch in strings_of(tensor).batches() for value in batch]
        return np.array(values, object).reshape(tensor.shape)
    try:
        stored = np.empty(tensor.data.size, np.uint8)
    except MemoryError:
        tensor.data.verify()  # the size may be only what a damaged file claims
        raise
    tensor.data.read_into(0, stored.data)
    if tensor.dtype.kind == "opaque":
        return stored
    return stored.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def from_array(value: Any) -> Tensor:
    """A tensor over an array of NumPy or of a framework. It may share that array's memory."""
    try:
        array = np.array(value, object) if isinstance(value, bytes | str) else as_numpy(value)
    except (TypeError, ValueError) as error:
        raise InvalidArray(f"not an array: {error}") from None
    if array.dtype.kind in "SUOT":
        return Tensor(STRING, array.shape, ListedStrings([_as_bytes(item) for item in array.flat]))
    dtype = DTYPES.get(array.dtype.name)
    if dtype is None:
        raise InvalidArray(f"no checkpoint can hold the dtype {array.dtype}", hint="Convert it with astype")
    return Tensor(dtype, array.shape, Memory(bytes_of(array.astype(numpy_dtype(dtype), copy=False))))


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode("utf-8", "surrogateescape")
    if isinstance(item, bytes):
        return bytes(item)
    raise InvalidArray(f"an array of objects may hold only strings, not {type(item).__name__}")


def values(tensor: Tensor) -> Iterator[Array]:
    """A numeric tensor's values as flat arrays of `dtype.shown`. Each may be overwritten by the next."""
    for chunk in tensor.data.chunks():
        yield widen(np.frombuffer(chunk, np.uint8), tensor.dtype)


def widened(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    data = Translated(tensor.data, dtype.itemsize, dtype.shown.itemsize, lambda stored: widen(stored, dtype))
    return Tensor(dtype.shown, tensor.shape, data)
