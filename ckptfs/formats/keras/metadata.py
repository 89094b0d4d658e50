"""The texts among an HDF5 file's own attributes, as metadata. In a legacy .h5 they hold the model's configuration."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ckptfs.errors import Refused
from ckptfs.formats.keras.attributes import LAYER_NAMES, names_of
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.metadata import REMOVED, Unshown, keys_of, path_of
from ckptfs.tensors.paths import decode, encode

_JSON_ATTRIBUTES = ("model_config", "training_config")


def read_metadata(hdf5: Hdf5File) -> dict[str, Any]:
    """The library can hang or crash on a damaged attribute, so probe first."""
    with hdf5.reading():
        names = [name for name in map(decode, names_of(hdf5.open(""))) if not name.startswith(LAYER_NAMES)]
        return {path_of([name]): _value(hdf5.file.attrs, name) for name in names}


def _value(attributes: Any, name: str) -> Any:
    attribute = attributes.get_id(encode(name))
    if attribute.shape != () or attribute.get_type().get_class() != h5py.h5t.STRING:
        return Unshown("HDF5 attribute")
    text = attributes[encode(name)]
    text = decode(text) if isinstance(text, bytes) else text
    if name in _JSON_ATTRIBUTES:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def as_attributes(changes: Mapping[str, Any]) -> dict[str, str | None]:
    """The new text of each attribute, or None to remove it."""
    texts = {}
    for path, value in changes.items():
        name, *inner = keys_of(path)
        if inner or not name.isprintable() or not name or name.startswith(LAYER_NAMES):
            raise Refused(path, "is not a name that an HDF5 file can get an attribute of")
        is_json = name in _JSON_ATTRIBUTES or not isinstance(value, str)
        texts[name] = text = None if value is REMOVED else json.dumps(value) if is_json else value
        if text and "\0" in text:
            raise Refused(path, "a text in HDF5 cannot hold NUL")
    return texts


def write_attributes(old: h5py.File, new: h5py.File, texts: Mapping[str, str | None]) -> None:
    """Each keeps its kind of string: older versions of Keras call `decode` on what they read."""
    for name, text in texts.items():
        kind = h5py.check_string_dtype(old.attrs.get_id(name).dtype) if name in old.attrs else None
        if name in new.attrs:
            del new.attrs[name]
        if text is not None:
            new.attrs.create(name, np.array(encode(text), h5py.string_dtype(kind.encoding if kind else "utf-8")))
