"""Finding and opening files by path."""

import errno
import os
import re
from stat import S_ISDIR

from ckptfs.errors import FormatError, StorageError
from ckptfs.storage.local import LocalFile
from ckptfs.storage.source import File, Stat
from ckptfs.text import format_size

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_remote(path: str) -> bool:
    return _URL.match(path) is not None


def absolute(path: str) -> str:
    """The one name of `path`. Links among its directories are resolved; a linked file keeps its own name."""
    if is_remote(path):
        return path.rstrip("/")
    if os.path.isdir(path):
        return os.path.realpath(path)
    directory, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(directory), name)


def stat(path: str) -> Stat | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:  # a long name with a suffix tried on it
            return None
        raise StorageError.of(error, path) from None
    return Stat(status.st_size, status.st_mtime_ns, S_ISDIR(status.st_mode))


def list_directory(path: str) -> list[str]:
    """The names in `path`; none if there is no such directory."""
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StorageError.of(error, path) from None


def open_file(path: str) -> File:
    return LocalFile(path)


def read_small(path: str, limit: int) -> bytes:
    file = open_file(path)
    if file.size > limit:
        raise FormatError(f"{path}: {format_size(file.size)} is over the limit of {format_size(limit)}")
    return file.read()
