"""How a mount of all steps tells gc which of them are in use.

It holds no stage of theirs. It keeps a file for each in its own directory: STATE_DIR/ID/in-use/STAGE_ID.
"""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ckptfs.stage import home

DIRECTORY = "in-use"
# A script that reads one tensor after another has no file open in between.
LINGER_SECONDS = 60.0


def claim_path(mount_home: str, checkpoint: str) -> str:
    return os.path.join(mount_home, DIRECTORY, os.path.basename(home.stage_directory(checkpoint)))


class Claims:
    """A step is claimed while one of its files is open, and for a while after."""

    def __init__(self, mount_home: str) -> None:
        self._home, self._lock = mount_home, threading.Lock()
        self._open: Counter[str] = Counter()
        self._last_used: dict[str, float] = {}
        os.makedirs(os.path.join(mount_home, DIRECTORY), exist_ok=True)

    def opened(self, checkpoint: str) -> None:
        with self._lock:
            if checkpoint not in self._last_used:
                Path(claim_path(self._home, checkpoint)).touch()
            self._open[checkpoint] += 1
            self._last_used[checkpoint] = time.monotonic()

    def closed(self, checkpoint: str) -> None:
        with self._lock:
            self._open[checkpoint] -= 1
            self._last_used[checkpoint] = time.monotonic()

    def expire(self) -> None:
        with self._lock:
            for checkpoint, last_used in list(self._last_used.items()):
                if not self._open[checkpoint] and time.monotonic() - last_used >= LINGER_SECONDS:
                    del self._last_used[checkpoint], self._open[checkpoint]
                    with suppress(FileNotFoundError):
                        os.unlink(claim_path(self._home, checkpoint))
