"""How far the running command is, and whether its caller still wants it. Deep code reports; the edge watches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ckptfs.errors import Cancelled


@dataclass
class Progress:
    label: str = ""
    done: int = 0
    total: int = 0
    on_change: Callable[["Progress"], None] | None = None
    is_cancelled: Callable[[], bool] | None = None
    on_notice: Callable[[str], None] | None = None


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)
_written: ContextVar[list[str] | None] = ContextVar("written", default=None)


@contextmanager
def watched_by(progress: Progress) -> Iterator[Progress]:
    token = _current.set(progress)
    try:
        yield progress
    finally:
        _current.reset(token)


@contextmanager
def noting_written() -> Iterator[list[str]]:
    """The checkpoints that pass their commit point within it, for the message of a command that is then cut short."""
    token = _written.set(names := list[str]())
    try:
        yield names
    finally:
        _written.reset(token)


def note_written(name: str) -> None:
    if (names := _written.get()) is not None and name not in names:
        names.append(name)


def notify(notice: str) -> None:
    """Tell whoever is watching something that cannot wait for the command's end."""
    if (progress := _current.get()) and progress.on_notice:
        progress.on_notice(notice)


def start(label: str, total: int, done: int = 0) -> None:
    """Begin a phase that will get through `total` bytes."""
    if progress := _current.get():
        progress.label, progress.done, progress.total = label, done, total
        advance(0)


def advance(amount: int) -> None:
    """Count `amount` bytes as done. Raises Cancelled if the caller has gone."""
    if progress := _current.get():
        progress.done += amount
        if progress.is_cancelled and progress.is_cancelled():
            raise Cancelled("interrupted before it took effect; nothing was changed")
        if progress.on_change:
            progress.on_change(progress)
