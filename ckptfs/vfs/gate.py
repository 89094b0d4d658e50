"""One edit or command at a time.

libfuse turns a rename onto an open file into two calls: it renames that file to `.fuse_hidden...`, exactly as it does
to unlink it, and then makes the rename that was asked for. Nobody else may act, or see the name missing, in between.
So after a hiding the gate stays shut to other callers until the same caller is heard from again, or a moment passes.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ckptfs.tensors.paths import leaf

_HIDDEN = re.compile(r"\.fuse_hidden[0-9a-f]{16}")
_MOMENT = 0.25


def is_hidden(name: str) -> bool:
    return ".fuse_hidden" in name and _HIDDEN.fullmatch(leaf(name)) is not None


@dataclass
class Hiding:
    name: str
    hidden_as: str
    caller: int
    put_back: Callable[[], None]
    deadline: float = field(default_factory=lambda: time.monotonic() + _MOMENT)
    over: threading.Event = field(default_factory=threading.Event)

    def time_left(self) -> float:
        return 0.0 if self.over.is_set() else max(self.deadline - time.monotonic(), 0.0)


class Gate:
    def __init__(self, caller: Callable[[], int]) -> None:
        self._caller = caller
        self._lock = threading.Lock()
        self._hiding: Hiding | None = None

    @contextmanager
    def entered(self, while_waiting: Callable[[], None] | None = None) -> Iterator[Hiding | None]:
        """Yields the hiding that this call may be the second half of."""
        while True:
            while not self._lock.acquire(timeout=0.05):
                if while_waiting:
                    while_waiting()
            hiding = self._hiding
            if hiding is None or hiding.caller == self._caller() or not hiding.time_left():
                break
            self._lock.release()
            hiding.over.wait(hiding.time_left())
        try:
            yield hiding if hiding and hiding.caller == self._caller() and not hiding.over.is_set() else None
        finally:
            if hiding:
                hiding.over.set()
                if self._hiding is hiding:
                    self._hiding = None
            self._lock.release()

    def begin_hiding(self, name: str, hidden_as: str, put_back: Callable[[], None]) -> None:
        """Call it inside the gate."""
        self._hiding = Hiding(name, hidden_as, self._caller(), put_back)

    def await_name(self, name: str) -> None:
        """Before saying that a name is missing."""
        hiding = self._hiding
        if hiding and hiding.name == name:
            if hiding.caller == self._caller():
                hiding.over.set()  # its call has returned, so that was an unlink
            hiding.over.wait(hiding.time_left())
