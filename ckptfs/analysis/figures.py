"""Figures as files, with no display and no global state. It needs the `plot` extra."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptfs import storage
from ckptfs.errors import StorageError, UsageError, import_extra
from ckptfs.storage import disk
from ckptfs.text import printable

# Asking for one of these also keeps a slip of the hand from replacing a checkpoint's file.
_KINDS = ("png", "svg", "pdf")
_LONGEST_LABEL = 110


@contextmanager
def drawing(path: str, inches: tuple[float, float]) -> Iterator[Any]:
    """A matplotlib Figure, which is written to the absolute `path` on leaving, whole or not at all."""
    kind = path.rpartition(".")[2].lower()
    if kind not in _KINDS or storage.is_remote(path):
        raise UsageError(path, f"name a local file that ends in .{', .'.join(_KINDS)}")
    figure = import_extra("matplotlib.figure", "plot", "Plotting").Figure(inches, dpi=110, layout="constrained")
    yield figure
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(picture, format=kind)
    try:
        disk.make_directories(os.path.dirname(path))
        with disk.replace(path) as sink:
            sink.write(picture.getbuffer())
    except OSError as error:
        raise StorageError.of(error, path) from None


def label(name: str) -> str:
    """A user's text as matplotlib must be given it, to show it as it is."""
    text = printable(name)
    return (text if len(text) <= _LONGEST_LABEL else "..." + text[3 - _LONGEST_LABEL :]).replace("$", r"\$")
