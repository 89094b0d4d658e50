"""Following a directory that a trainer is writing to."""

import threading
import time
from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.runs.discovery import Survey
from ckptfs.runs.model import Run

# A look is good for a few times as long as it took, so that a large run is not looked at all the time.
_REST_PER_LOOK = 10
# At most for a local directory, and at least for a server.
_REST_SECONDS = 2.0


class Watch:
    def __init__(self, path: str, step_pattern: str | None) -> None:
        self._survey = Survey(path, step_pattern, by_size=True)
        self._is_remote = storage.is_remote(path)
        self._lock = threading.Lock()
        self._look()

    def run(self, afresh: bool = False) -> Run:
        """If a look fails, the last one stands.

        It never waits for another thread's look, which may itself be waiting for us through a link to the mount.
        """
        if self._lock.acquire(blocking=False):
            try:
                with suppress(CkptfsError):
                    if self._is_due(afresh):
                        self._look()
            finally:
                self._lock.release()
        return self._run

    def _is_due(self, afresh: bool) -> bool:
        if time.monotonic() >= self._good_until:
            return True
        return not self._is_remote and (afresh or storage.stat(self._survey.directory) != self._status)

    def _look(self) -> None:
        started = time.monotonic()
        try:
            storage.look_afresh(self._survey.directory)
            self._status = storage.stat(self._survey.directory)
            self._run = self._survey.look()
        finally:
            rest = _REST_PER_LOOK * (time.monotonic() - started)
            rest = max(rest, _REST_SECONDS) if self._is_remote else min(rest, _REST_SECONDS)
            self._good_until = time.monotonic() + rest
