"""Creating a dataset for a value, in the manner of the dataset that it replaces."""

import math
from itertools import product
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t, h5z

from ckptfs.errors import Refused
from ckptfs.formats.keras.attributes import copy_attributes
from ckptfs.formats.keras.datasets import BFLOAT16, file_type, select, stored_as
from ckptfs.formats.keras.hdf5 import absolute
from ckptfs.storage import progress
from ckptfs.tensors.dtypes import STRING
from ckptfs.tensors.layout import boxes, c_strides, gather
from ckptfs.tensors.strings import strings_of
from ckptfs.tensors.tensor import Tensor

_LOSSLESS_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF)
_DTYPE_ATTRIBUTE = "dtype"


def link_settings(key: str) -> Any:
    settings = h5p.create(h5p.LINK_CREATE)
    settings.set_char_encoding(h5t.CSET_ASCII if key.isascii() else h5t.CSET_UTF8)
    return settings


def add_dataset(file: Any, key: str, value: Tensor, model: Any | None) -> int | None:
    """Returns the offset of the hole that is left for the value's bytes, unless it has written them."""
    settings = h5p.create(h5p.DATASET_CREATE)
    settings.set_obj_track_times(False)
    old_settings = None if model is None else model.get_create_plist()
    if old_settings is not None:
        settings.set_attr_creation_order(old_settings.get_attr_creation_order())
    chunk = _take_chunking(settings, old_settings, value)
    is_hole = not chunk and value.dtype is not STRING and value.count > 0
    if is_hole:
        settings.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        settings.set_fill_time(h5d.FILL_TIME_NEVER)
    stored = _string_dtype(value, model) if value.dtype is STRING else stored_as(value.dtype)
    kind = h5t.py_create(stored, logical=True)
    dataset = h5d.create(file, absolute(key), kind, h5s.create_simple(value.shape), settings, link_settings(key))
    _describe(dataset, key, value, model)
    if value.dtype is STRING:
        _write_strings(dataset, key, value, stored)
    elif chunk:
        _write_chunks(dataset, value, chunk)
    return int(dataset.get_offset()) if is_hole else None


def _take_chunking(settings: Any, old: Any | None, value: Tensor) -> tuple[int, ...]:
    """Give `settings` the old chunk shape and compression if they suit the value. Returns that shape, or ()."""
    if old is None or old.get_layout() != h5d.CHUNKED or value.dtype is STRING or not value.count:
        return ()
    if len(old.get_chunk()) != len(value.shape):
        return ()
    chunk = tuple(map(min, old.get_chunk(), value.shape))
    settings.set_chunk(chunk)
    for index in range(old.get_nfilters()):
        code, flags, parameters, _ = old.get_filter(index)
        if code in _LOSSLESS_FILTERS:
            # Only deflate's parameter is a choice. The others' are worked out from the type and the chunk.
            settings.set_filter(code, flags, parameters if code == h5z.FILTER_DEFLATE else ())
    return chunk


def _describe(dataset: Any, key: str, value: Tensor, model: Any | None) -> None:
    """The old attributes, but for the one by which Keras knows bfloat16."""
    is_bfloat16 = value.dtype is BFLOAT16
    was_bfloat16 = model is not None and model.get_type().get_class() == h5t.OPAQUE
    if model is not None:
        copy_attributes(model, dataset, key, [_DTYPE_ATTRIBUTE] if is_bfloat16 != was_bfloat16 else [])
    if is_bfloat16 and not was_bfloat16:
        h5py.Dataset(dataset).attrs[_DTYPE_ATTRIBUTE] = BFLOAT16.name


def _write_chunks(dataset: Any, value: Tensor, chunk: tuple[int, ...]) -> None:
    """Write the value one whole chunk at a time, so that each is compressed once."""
    strides = c_strides(value.shape)
    for corner in product(*(range(0, length, step) for length, step in zip(value.shape, chunk, strict=True))):
        shape = tuple(min(step, length - start) for step, length, start in zip(chunk, value.shape, corner, strict=True))
        box = np.empty(shape, f"V{value.dtype.itemsize}")
        gather(value.data, sum(start * stride for start, stride in zip(corner, strides, strict=True)), strides, box)
        dataset.write(*select(dataset, corner, shape), box, file_type(value.dtype))
        progress.advance(box.nbytes)


def _string_dtype(value: Tensor, model: Any | None) -> np.dtype[Any]:
    """Of variable length, as h5py would store them, unless they replace strings of a fixed length or hold a NUL."""
    strings = strings_of(value)
    is_text = model is not None and model.get_type().get_class() == h5t.STRING
    encoding = "utf-8" if model is not None and is_text and model.get_type().get_cset() == h5t.CSET_UTF8 else "ascii"
    is_fixed = model is not None and is_text and not model.get_type().is_variable_str()
    is_fixed = is_fixed or any(b"\0" in string for batch in strings.batches() for string in batch)
    dtype: np.dtype[Any] = h5py.string_dtype(encoding, np.dtype(strings.descr).itemsize if is_fixed else None)
    return dtype


def _write_strings(dataset: Any, key: str, value: Tensor, stored: np.dtype[Any]) -> None:
    strings, done = strings_of(value), 0
    if not isinstance(strings.descr, str):
        raise Refused(key, "HDF5 cannot hold a string that ends in NUL", "Save it as uint8")
    for batch in strings.batches():
        array, start = np.array(batch, stored), done
        for corner, shape in boxes(value.shape, start, start + len(batch)) if value.shape else [((), ())]:
            box = array[done - start : done - start + math.prod(shape)]
            dataset.write(*select(dataset, corner, shape), box, h5t.py_create(stored))
            done += len(box)
