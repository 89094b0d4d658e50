"""Saying what a path is when no format knows it."""

from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import Blocked, CkptfsError, Corrupt, FormatError, NotFound, StorageError
from ckptfs.formats.discovery import foreign
from ckptfs.formats.discovery.directory import first_members, is_file
from ckptfs.formats.publication import BLOCKER
from ckptfs.formats.registry import every_format
from ckptfs.messages import phrase

_LFS_POINTER = b"version https://git-lfs"
# gzip, bzip2, xz and Zstandard.
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def refuse_placeholder(file: storage.File) -> None:
    """Raise if `file` is what a failed download or clone leaves in place of the real one."""
    start = file.read(0, 64)
    if not start:
        raise Corrupt(file.path, "the file is empty", "Copy or download it again")
    if start == BLOCKER[:64]:
        raise Blocked(file.path, "a commit is running or was interrupted", phrase("Finish it with: `commit MODEL_DIR`"))
    if start.startswith(_LFS_POINTER):
        raise FormatError(file.path, "a Git LFS pointer, not the file itself", "Run: git lfs pull")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise FormatError(file.path, "a web page, not a checkpoint", "Download the raw file")


def explain(path: str) -> CkptfsError:
    status = storage.stat(path)
    if status is None:
        return _ask_formats(path) or NotFound(
            path, "no such checkpoint", "Name its directory, its prefix or one of its files"
        )
    return _explain_directory(path) if status.is_directory else _explain_file(path)


def _ask_formats(path: str) -> CkptfsError | None:
    return next(filter(None, (candidate.explain(path) for candidate in every_format())), None)


def _explain_file(path: str) -> CkptfsError:
    file = storage.open_file(path)
    try:
        refuse_placeholder(file)
    except FormatError as error:
        return error
    if named := foreign.explain_file(path, file.read(0, 3)):
        return named
    if file.read(0, 6).startswith(_COMPRESSED) or file.read(257, 5) == b"ustar":
        return FormatError(path, "an archive or compressed file", "Unpack it, and name what comes out")
    return _ask_formats(path) or FormatError(path, "not a checkpoint in any format that ckptfs reads")


def _explain_directory(path: str) -> CkptfsError:
    if named := foreign.explain_directory(path, first_members(path)):
        return named
    for member in first_members(path):
        with suppress(StorageError):
            if is_file(member) and storage.open_file(member).read(0, 64).startswith(_LFS_POINTER):
                return _explain_file(member)
    return _ask_formats(path) or NotFound(
        path, "no checkpoint in this directory", "Name the directory that holds its files"
    )
