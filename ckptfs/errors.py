"""Every error that ckptfs raises. Each has a subject (the file or tensor), a cause and a hint (the way out).

    raise Refused(path, "is frozen", "Thaw it first")
    raise AlreadyExists(path, "already exists", phrase("Choose another name, or add `--overwrite`"))
    raise UsageError("the path is empty", hint="Name a file")  # no subject
    raise InvalidArray(path, error) from None  # wraps another error, and keeps its hint

A flag or a command goes in backticks in a `messages.phrase`, so that Python's users read `overwrite=True`. Names go in
as its values, never into its template. A refusal or a warning that travels as text is a `messages.Message`.
"""

import importlib
import os
import sys
from types import ModuleType

from ckptfs.messages import Message, phrase


class CkptfsError(Exception):
    """The base of all ckptfs errors. It reads `subject: cause. hint`, and a lone argument is the cause."""

    def __init__(self, subject: object = "", cause: object = None, hint: str | None = None) -> None:
        self._say(Message(subject, cause, hint))

    def _say(self, message: Message) -> None:
        self._message, self.args = message, (str(message),)
        self.subject, self.cause, self.hint = message.subject, message.cause, message.hint

    def __str__(self) -> Message:
        """So an error that is kept as text keeps its parts."""
        return self._message


class UsageError(CkptfsError):
    """A command or call whose arguments make no sense."""


class NotFound(CkptfsError):
    """No such checkpoint, tensor, scope or file."""


class NoSuchTensor(NotFound, KeyError):
    """A path or pattern that names nothing. To a mapping, it is a missing key."""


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
    """A tensor or a file whose bytes are missing, malformed or fail their checksum."""


class Corrupt(FormatError, Damaged):
    """A checkpoint's file that is cut short or malformed. Not one that is only unsupported or past a limit."""


class Stale(CkptfsError):
    """Someone else changed the checkpoint."""


class Refused(CkptfsError):
    """An edit or commit that would give a wrong or unusable result."""


class Blocked(Refused):
    """A file of tensors that a commit has made unreadable while it runs, or when it was interrupted."""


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

    def __init__(
        self, subject: object, cause: object = None, hint: str | None = None, *, errno: int | None = None
    ) -> None:
        super().__init__(subject, cause, hint)
        self.errno = errno

    @classmethod
    def of(cls, error: OSError, path: str | None = None, advice: str = "") -> "StorageError":
        name = path or error.filename
        subject = os.fsdecode(name) if isinstance(name, str | bytes) else None
        return cls(subject, error.strerror or error, advice, errno=error.errno)


class Unreachable(StorageError):
    """A server that keeps failing. It says nothing about the file that was asked for."""


def reword_for_python(error: CkptfsError) -> None:
    """From here on, its way out names arguments and calls rather than flags and commands."""
    error._say(Message(error).in_python())


def refuse_windows() -> None:
    """Call it before importing what reads files, which needs modules that Python lacks there."""
    if sys.platform == "win32":
        raise Unavailable("Windows is not supported, as it lacks POSIX file locks and FUSE", hint="Use WSL 2")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(
            phrase("{} needs {}, which cannot be imported ({})", purpose, module.partition(".")[0], error),
            hint=f"In the ckptfs source directory, run: pip install '.[{extra}]'",
        ) from None
