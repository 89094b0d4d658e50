"""Strings as NumPy's Unicode type. They are shown as UTF-8 bytes, but a program that saved str expects str."""

import numpy as np

from ckptfs.storage import Source
from ckptfs.tensors.layout import Array, Translated
from ckptfs.tensors.paths import decode
from ckptfs.tensors.strings import strings_of
from ckptfs.tensors.tensor import Tensor


def as_unicode(value: Tensor) -> tuple[str, Source] | None:
    """The descr and data; None if a string ends in NUL, which that type would drop."""
    strings = strings_of(value)
    if not isinstance(strings.descr, str):
        return None
    stored = np.dtype(strings.descr)
    longest = max((len(decode(string)) for batch in strings.batches() for string in batch), default=0)
    text = np.dtype(f"<U{max(longest, 1)}")

    def translate(records: Array) -> Array:
        return np.array([decode(string) for string in records.view(stored).tolist()], text)

    return text.str, Translated(strings, stored.itemsize, text.itemsize, translate)
