"""Finding and opening files by path or URL."""

import errno
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from stat import S_ISDIR

from ckptfs.errors import CkptfsError, FormatError, StorageError
from ckptfs.regexes import lazy_regex
from ckptfs.storage.local import LocalFile
from ckptfs.storage.source import File, Stat
from ckptfs.text import format_size

_URL = lazy_regex(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_remote(path: str) -> bool:
    return _URL.match(path) is not None and path[:7].lower() != "file://"


def name_of(typed: str) -> str:
    """What may be shown and kept of a path that the user gave: a URL loses its secrets, and file:// is a path."""
    if not _URL.match(typed):
        return typed
    from ckptfs.storage.remote import urls

    return urls.name_of(typed)


def argument_of(typed: str) -> str:
    """As `name_of`, but a final slash stays, since in a destination it means a directory."""
    name = name_of(typed)
    return name + "/" if is_remote(name) and typed.endswith("/") and "?" not in typed else name


def with_secrets(path: str) -> str:
    """For another process of ours to pass to `name_of`. It must never be on a command line."""
    if not is_remote(path):
        return path
    from ckptfs.storage.remote import urls

    return urls.with_secrets(path)


def absolute(typed: str) -> str:
    """The one name of a path that the user gave."""
    return resolved(name_of(typed))


def resolved(path: str) -> str:
    """Links among its directories are resolved; a linked file keeps its own name."""
    if _URL.match(path):
        return path.rstrip("/")
    if os.path.isdir(path):
        return os.path.realpath(path)
    directory, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(directory), name)


def look_afresh(path: str) -> None:
    """What a server has said is remembered for some seconds. Forget it, before looking at `path`."""
    if is_remote(path):
        from ckptfs.storage.remote import lookup

        lookup.look_afresh(path)


def listed_once(directory: str, is_walked: Callable[[str], bool] = lambda _: False) -> AbstractContextManager[None]:
    """For looking at all that is in a directory: meanwhile a server is not asked again and again what is there.

    `is_walked` tells by its name whether a subdirectory will be gone through to any depth.
    """
    if is_remote(directory):
        from ckptfs.storage.remote import lookup

        return lookup.holding(directory, is_walked)
    return nullcontext()


def stood_together(files: Iterable[File]) -> bool:
    """For files behind URLs: whether there was a moment at which all had the versions that were opened."""
    from ckptfs.storage.remote import lookup

    return lookup.stood_together({file.path: file.version for file in files})


def require_writable(typed: str) -> None:
    """Refuse a URL whose kind of server is only read, before anything is asked of it."""
    if is_remote(typed):
        from ckptfs.storage.remote.schemes import store_for

        store_for(name := name_of(typed)).upload(name, None)


def why_unseen(path: str) -> CkptfsError | None:
    """For a URL at which nothing was found: whether its server refused, or cannot list."""
    if is_remote(path):
        from ckptfs.storage.remote import lookup

        return lookup.why_unseen(path)
    return None


def stat(path: str) -> Stat | None:
    if is_remote(path):
        from ckptfs.storage.remote import lookup

        return lookup.stat(path)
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
    if is_remote(path):
        from ckptfs.storage.remote import lookup

        return lookup.list_directory(path)
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StorageError.of(error, path) from None


def open_file(path: str, among: int = 1) -> File:
    """`among` is how many files its checkpoint has. If they are very many, they are not all kept open."""
    if is_remote(path):
        from ckptfs.storage.remote.file import RemoteFile

        return RemoteFile(path)
    return LocalFile(path, among)


def read_small(path: str, limit: int) -> bytes:
    file = open_file(path)
    if file.size > limit:
        raise FormatError(path, f"{format_size(file.size)} is over the limit of {format_size(limit)}")
    return file.read()
