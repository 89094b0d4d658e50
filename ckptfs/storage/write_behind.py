"""One write at a time on another thread, so that a writer's next bytes can arrive while the last go to the file."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from ckptfs.storage import disk
from ckptfs.storage.source import Bytes

_jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
_worker: threading.Thread | None = None
_starting = threading.Lock()


def _work() -> None:
    while True:
        _jobs.get()()


class PendingWrite:
    """A write under way. It owns a copy of the bytes and of the descriptor, so the caller is free of both."""

    def __init__(self, descriptor: int, data: Bytes, offset: int) -> None:
        global _worker
        self.offset, self._data, self._descriptor = offset, bytes(data), os.dup(descriptor)
        self._error: OSError | None = None
        self._running = threading.Lock()
        self._running.acquire()
        with _starting:
            if _worker is None:
                _worker = threading.Thread(target=_work, daemon=True)
                _worker.start()
        _jobs.put(self._write)

    def _write(self) -> None:
        try:
            try:
                disk.write_at(self._descriptor, self._data, self.offset)
            finally:
                os.close(self._descriptor)
        except OSError as error:
            self._error = error
        finally:
            self._data = b""
            self._running.release()

    def wait(self) -> OSError | None:
        with self._running:
            return self._error
