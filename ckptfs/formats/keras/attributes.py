"""Copying attributes exactly, and keeping up the lists by which Keras 2 finds layers and weights.

A group's `layer_names` lists groups under it, and `weight_names` datasets, in the order of loading. A list that is
too long for one attribute is split into `weight_names0`, `weight_names1` and so on.
"""

from collections.abc import Collection, Sequence
from itertools import count, takewhile
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5s, h5t

from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.tensors.paths import decode, encode

LAYER_NAMES, WEIGHT_NAMES = "layer_names", "weight_names"

_LARGEST_ATTRIBUTE = 64_000


def refuse_references(kind: Any, key: str) -> None:
    if kind.detect_class(h5t.REFERENCE):
        raise Refused(
            f"/{key}",
            "holds HDF5 references, which would not survive a new layout",
            phrase("Keep every name, shape and dtype, or write another format with: `commit --to PATH`"),
        )


def names_of(item: Any) -> list[bytes]:
    names: list[bytes] = []
    is_ordered = item.get_create_plist().get_attr_creation_order()
    h5a.iterate(item, names.append, index_type=h5py.h5.INDEX_CRT_ORDER if is_ordered else h5py.h5.INDEX_NAME)
    return names


def copy_attributes(old: Any, new: Any, key: str, leave_out: Collection[str] = ()) -> None:
    for name in names_of(old):
        if decode(name) in leave_out:
            continue
        attribute = h5a.open(old, name)
        kind, space = attribute.get_type().copy(), attribute.get_space()
        refuse_references(kind, key)
        copy = h5a.create(new, name, kind, space)
        if space.get_simple_extent_type() == h5s.NULL:
            continue
        if kind.detect_class(h5t.VLEN) or kind.dtype.hasobject:
            values, memory_type = np.zeros(attribute.shape, kind.dtype), h5t.py_create(kind.dtype)
        else:
            values, memory_type = np.zeros(attribute.shape, f"V{kind.get_size()}"), kind
        attribute.read(values, memory_type)
        copy.write(values, memory_type)


def parts_of_list(group: Any, name: str) -> list[str]:
    if h5a.exists(group, name.encode()):
        return [name]
    return list(takewhile(lambda part: h5a.exists(group, part.encode()), (f"{name}{number}" for number in count())))


def read_list(group: Any, name: str) -> list[str] | None:
    """None if there is no such list of strings. Keras stores an empty one as floats."""
    attributes, parts = h5py.Group(group).attrs, parts_of_list(group, name)
    entries = [entry for part in parts for entry in np.ravel(attributes[part]).tolist()]
    if not parts or not all(isinstance(entry, bytes | str) for entry in entries):
        return None
    return [decode(entry) if isinstance(entry, bytes) else entry for entry in entries]


def write_list(group: Any, name: str, entries: Sequence[str]) -> None:
    attributes, values = h5py.Group(group).attrs, np.array([encode(entry) for entry in entries], "S")
    step = max(_LARGEST_ATTRIBUTE // values.itemsize, 1)
    if len(values) <= step:
        attributes[name] = values
        return
    for number, start in enumerate(range(0, len(values), step)):
        attributes[f"{name}{number}"] = values[start : start + step]
