"""One edit at a time, whether a file operation or a command makes it.

libfuse turns a rename onto an open file into two calls: it renames that file to `.fuse_hidden...`, exactly as it does
to unlink it, and then makes the rename that was asked for. Nobody else may act, or look at the name, in between. So
after a hiding the gate stays shut to other callers until that system call has been answered.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import leaf

_HIDDEN = lazy_regex(r"\.fuse_hidden[0-9a-f]{16}")
_POLL_INTERVAL = 0.0005


def is_hidden(name: str) -> bool:
    return ".fuse_hidden" in name and _HIDDEN.fullmatch(leaf(name)) is not None


@dataclass(frozen=True)
class Hiding:
    """An open file that libfuse has just renamed to `.fuse_hidden...`, either to unlink it or to replace it."""

    name: str
    caller: int
    is_answered: Callable[[], bool]
    # Called inside the gate if no rename follows. It does not raise.
    finish_unlink: Callable[[], None]


class Gate:
    def __init__(self, caller: Callable[[], int]) -> None:
        self._caller = caller
        self._lock = threading.Lock()
        # Set it only inside the gate.
        self.hiding: Hiding | None = None

    @contextmanager
    def entered(
        self, while_waiting: Callable[[], None] | None = None, replacing: str | None = None
    ) -> Iterator[Hiding | None]:
        """For a rename onto `replacing`, yields the hiding that it is the second half of."""
        while True:
            while not self._lock.acquire(timeout=0.05):
                if while_waiting:
                    while_waiting()
            hiding = self.hiding
            if hiding is None or hiding.caller == self._caller() or hiding.is_answered():
                break
            self._lock.release()
            time.sleep(_POLL_INTERVAL)
        try:
            if hiding and (hiding.name, hiding.caller) != (replacing, self._caller()):
                hiding.finish_unlink()
                self.hiding = hiding = None
            yield hiding
        finally:
            if self.hiding is hiding:
                self.hiding = None
            self._lock.release()

    def settle(self, name: str | None = None) -> None:
        """Wait until a hiding of `name`, or any hiding, has turned out to be an unlink or a rename."""
        hiding = self.hiding
        if hiding and name in (None, hiding.name):
            with self.entered():
                pass
