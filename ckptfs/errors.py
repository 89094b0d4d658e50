"""Every error that ckptfs raises. A message is one line: the file or tensor, the cause, the way out."""

import importlib
import os
from types import ModuleType


class CkptfsError(Exception):
    """The base of all ckptfs errors."""


class UsageError(CkptfsError):
    """A command or call whose arguments make no sense."""


class NotFound(CkptfsError):
    """No such checkpoint, tensor, scope or file."""


class NoSuchTensor(NotFound, KeyError):
    """A path or pattern that names nothing. To a mapping, it is a missing key."""

    __str__ = Exception.__str__  # KeyError's would quote the message


class AlreadyExists(CkptfsError):
    """The name is taken."""


class NotADirectory(CkptfsError):
    """A file stands where a directory is needed."""


class IsADirectory(CkptfsError):
    """A directory stands where a file is needed."""


class NotEmpty(CkptfsError):
    """The directory still holds something."""


class InvalidName(CkptfsError):
    """A name that no key maps to."""


class InvalidArray(CkptfsError):
    """Bytes that can never become a usable .npy file."""


class IncompleteArray(InvalidArray):
    """The beginning of a .npy file, which more bytes could complete."""


class FormatError(CkptfsError):
    """A file that is not what its format requires, or is past a limit."""


class Damaged(CkptfsError):
    """A tensor whose bytes are missing or fail their checksum."""


class Stale(CkptfsError):
    """Someone else changed the checkpoint."""


class Refused(CkptfsError):
    """An edit or commit that would give a wrong or unusable result."""


class ReadOnly(CkptfsError):
    """An edit where none is allowed."""


class Frozen(CkptfsError):
    """An edit of a frozen tensor."""


class Busy(CkptfsError):
    """Another process holds what is needed."""


class Cancelled(CkptfsError):
    """The caller gave up before the command took effect."""


class Unavailable(CkptfsError):
    """This machine lacks a package, device or privilege."""


class StorageError(CkptfsError):
    """A read or write that the operating system or a server refused."""

    def __init__(self, message: str, errno: int | None = None) -> None:
        super().__init__(message)
        self.errno = errno

    @classmethod
    def of(cls, error: OSError, path: str | None = None, advice: str = "") -> "StorageError":
        name = path or error.filename
        place = f"{os.fsdecode(name)}: " if isinstance(name, str | bytes) else ""
        return cls(f"{place}{error.strerror or error}{'. ' + advice if advice else ''}", error.errno)


class Unreachable(StorageError):
    """A server that keeps failing. It says nothing about the file that was asked for."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f"In the ckptfs source directory, run: pip install '.[{extra}]'"
        ) from None
