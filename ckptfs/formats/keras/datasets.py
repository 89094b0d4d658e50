"""Datasets as tensors. A contiguous one of an ordinary type is a range of the file; h5py decodes any other."""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t

from ckptfs.errors import Damaged
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.keras.plain_objects import Contiguous
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import BY_DESCR, DTYPES, STRING, DType
from ckptfs.tensors.layout import Array, boxes
from ckptfs.tensors.ranges import Blocks, Range, Unreadable
from ckptfs.tensors.strings import RecordStrings, Strings
from ckptfs.tensors.tensor import Shape, Tensor

BFLOAT16 = DTYPES["bfloat16"]
# Records, references, and data that lies in other files. They can be moved and removed.
_OTHER = DType("hdf5_dataset", "opaque", 0, "|V")


def stored_as(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of a dataset for `dtype`. Keras stores bfloat16 as two opaque bytes."""
    return np.dtype("V2" if dtype is BFLOAT16 else dtype.descr)


@cache
def file_type(dtype: DType) -> Any:
    return h5t.py_create(stored_as(dtype), logical=True)


def read_tensors(hdf5: Hdf5File, contents: Source) -> dict[str, Tensor]:
    """Every dataset, by key. `contents` are the bytes of the file, checked if it has a checksum."""
    tensors: dict[str, Tensor] = {}
    # The library judges the first dataset of each form. If that is a plain range, so are the others.
    ranges: dict[Hashable, Tensor] = {}
    for key, found in hdf5.datasets():
        if not isinstance(found, Contiguous):
            tensors[key] = _tensor_of(hdf5, contents, key, found)
        elif like := ranges.get(found.form):
            tensors[key] = Tensor(like.dtype, like.shape, Range(contents, found.start, like.data.size), key)
        else:
            tensors[key] = tensor = _tensor_of(hdf5, contents, key, hdf5.open(key))
            is_range = isinstance(tensor.data, Range) and tensor.data.start == found.start
            if is_range and hdf5.names.overlong[-1:] != [key]:
                ranges[found.form] = tensor
    return tensors


def _tensor_of(hdf5: Hdf5File, contents: Source, key: str, dataset: Any) -> Tensor:
    settings = dataset.get_create_plist()
    layout = settings.get_layout()
    if layout == h5d.VIRTUAL or settings.get_external_count():  # even asking for its shape may open those files
        return _unreadable(key, "its data is in other files, which ckptfs does not follow")
    shape = dataset.shape
    if shape is None:
        return _unreadable(key, "it has neither a shape nor values")
    kind = dataset.get_type()
    limits.check_shape(f"{hdf5.path}: {key}", shape, kind.get_size())
    element_count = math.prod(settings.get_chunk()) if layout == h5d.CHUNKED else 1
    limits.check(f"{hdf5.path}: {key}: the size of a chunk", element_count * kind.get_size(), limits.BLOCK_BYTES * 4)
    try:
        stored = kind.dtype
    except (TypeError, ValueError):
        return _unreadable(key, "NumPy has no type for its values")
    reader = _Reader(hdf5, contents, key, shape)
    if h5py.check_string_dtype(stored):
        return Tensor(STRING, shape, _strings(reader, stored), key, dataset.get_storage_size())
    if stored.hasobject:
        return _unreadable(key, "it holds references or ragged rows, not numbers or strings")
    dtype = _dtype_of(stored)
    if dtype is None:
        return Tensor(_OTHER, shape, _Decoded(reader, stored), key)
    size = math.prod(shape) * dtype.itemsize
    if layout == h5d.CONTIGUOUS and (stored_size := dataset.get_storage_size()):
        start = dataset.get_offset()
        if start is None or start + stored_size > contents.size or stored_size < math.prod(shape) * kind.get_size():
            error = Damaged(key, f"{hdf5.path} lacks its bytes", "Copy it again, or replace or remove this tensor")
            return Tensor(dtype, shape, Unreadable(size, error), key)
        if stored_size > math.prod(shape) * kind.get_size():
            hdf5.names.overlong.append(key)
        if kind == file_type(dtype):
            return Tensor(dtype, shape, Range(contents, start, size), key)
    return Tensor(dtype, shape, _Decoded(reader, stored_as(dtype)), key)


def _dtype_of(stored: np.dtype[Any]) -> DType | None:
    return BFLOAT16 if stored == stored_as(BFLOAT16) else BY_DESCR.get(stored.newbyteorder("<").str)


def _unreadable(key: str, reason: str) -> Tensor:
    error = Damaged(key, reason, "It can only be moved or removed")
    return Tensor(_OTHER, (), Unreadable(1, error), key, stored_size=0)


def select(dataset: Any, corner: Shape, shape: Shape) -> tuple[Any, Any]:
    """HDF5's memory and file dataspaces for the part of a dataset that starts at `corner`."""
    if not shape:
        return h5s.ALL, h5s.ALL
    space = dataset.get_space()
    space.select_hyperslab(corner, shape)
    return h5s.create_simple(shape), space


class _Reader:
    """Opens its dataset for each read: an open one holds much memory, and there may be very many."""

    __slots__ = ("_contents", "_hdf5", "_key", "shape")

    def __init__(self, hdf5: Hdf5File, contents: Source, key: str, shape: Shape) -> None:
        self._hdf5, self._contents, self._key, self.shape = hdf5, contents, key, shape

    def verify(self) -> None:
        self._contents.verify()

    def probe_strings(self) -> None:
        self._hdf5.probe({"strings": self._key})

    def elements(self, start: int, stop: int, dtype: np.dtype[Any]) -> Array:
        self.verify()
        values, done = np.zeros(stop - start, dtype), 0
        with self._hdf5.reading(Damaged, self._key):
            dataset = self._hdf5.open(self._key)
            kind = dataset.get_type()
            # Opaque bytes have no conversion, not even to other opaque bytes.
            memory_type = kind if kind.get_class() == h5t.OPAQUE else h5t.py_create(dtype)
            for corner, shape in boxes(self.shape, start, stop) if self.shape else [((), ())]:
                box = values[done : done + math.prod(shape)]
                dataset.read(*select(dataset, corner, shape), box, memory_type)
                done += len(box)
        return values


class _Decoded(Blocks):
    def __init__(self, reader: _Reader, dtype: np.dtype[Any]) -> None:
        super().__init__(math.prod(reader.shape) * dtype.itemsize)
        self._reader, self._dtype = reader, dtype
        self.block_size = max(Blocks.block_size // dtype.itemsize, 1) * dtype.itemsize

    def make(self, start: int, stop: int) -> bytes:
        itemsize = self._dtype.itemsize
        return self._reader.elements(start // itemsize, stop // itemsize, self._dtype).tobytes()

    def verify(self) -> None:
        self._reader.verify()


def _strings(reader: _Reader, stored: np.dtype[Any]) -> Strings:
    if stored.hasobject:
        return _VariableStrings(reader, stored)
    return RecordStrings(_Decoded(reader, stored), math.prod(reader.shape), stored.str)


class _VariableStrings(Strings):
    def __init__(self, reader: _Reader, stored: np.dtype[Any]) -> None:
        super().__init__(math.prod(reader.shape))
        self._reader, self._stored = reader, stored
        self._widest: int | None = None
        self._is_probed = False

    def elements(self, start: int, stop: int) -> list[bytes]:
        if not self._is_probed:
            self._reader.probe_strings()
            self._is_probed = True
        return list(self._reader.elements(start, stop, self._stored))

    def widest(self) -> int:
        if self._widest is None:
            starts = range(0, self.count, step := 256)
            batches = (self.elements(start, min(start + step, self.count)) for start in starts)
            self._widest = max((len(value) for batch in batches for value in batch), default=0)
        return self._widest

    def verify(self) -> None:
        self._reader.verify()
