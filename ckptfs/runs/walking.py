"""The files of a step that is a directory."""

import os
import posixpath
from collections.abc import Iterator

from ckptfs import storage
from ckptfs.storage import Stat


def walk(directory: str, name: str) -> Iterator[tuple[str, Stat]]:
    """`name` and all that is under it. Links and mounts inside it are not entered."""
    path = posixpath.join(directory, name)
    if status := storage.stat(path):
        yield name, status
        is_boundary = "/" in name and status.is_directory and (os.path.islink(path) or os.path.ismount(path))
        if status.is_directory and not is_boundary:
            for member in sorted(storage.list_directory(path)):
                yield from walk(directory, posixpath.join(name, member))
