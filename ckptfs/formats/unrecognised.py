"""Saying what a path is when no format knows it."""

import posixpath

from ckptfs import storage
from ckptfs.errors import CkptfsError, FormatError, NotFound

_LFS_POINTER = b"version https://git-lfs"


def refuse_placeholder(file: storage.File) -> None:
    """Raise if `file` is what a failed download or clone leaves in place of the real one."""
    start = file.read(0, 64)
    if not start:
        raise FormatError(f"{file.path}: the file is empty. Copy or download it again")
    if start.startswith(_LFS_POINTER):
        raise FormatError(f"{file.path}: a Git LFS pointer, not the file itself. Run: git lfs pull")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise FormatError(f"{file.path}: a web page, not a checkpoint. Download the raw file")


def explain(path: str) -> CkptfsError:
    status = storage.stat(path)
    if status is None:
        return NotFound(f"{path}: no such checkpoint. Name its directory, its prefix or one of its files")
    if not status.is_directory:
        refuse_placeholder(storage.open_file(path))
        return FormatError(f"{path}: not a checkpoint in any format that ckptfs reads")
    if _is_orbax(path):
        return FormatError(f"{path}: an Orbax checkpoint, which ckptfs does not read. Export it with Orbax")
    return NotFound(f"{path}: no checkpoint in this directory. Name the directory that holds its files")


def _is_orbax(directory: str) -> bool:
    names = storage.list_directory(directory)
    if {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"} & set(names):
        return True
    state = posixpath.join(directory, "checkpoint")
    status = storage.stat(state)
    if status is None or status.is_directory or not status.size:
        return False
    first = storage.open_file(state).read(0, 1)[0]
    return 0x80 <= first <= 0x8F or first in (0xDE, 0xDF)  # a msgpack map
