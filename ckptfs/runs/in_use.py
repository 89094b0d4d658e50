"""Which of a run's steps are mounted or have staged edits.

A mount of all steps holds no stage of theirs. It claims each step that is being read, with a file in its own directory:
STATE_DIR/ID/in-use/STAGE_ID.
"""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptfs.errors import CkptfsError
from ckptfs.runs.run import Run, Step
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


@dataclass(frozen=True)
class Use:
    mounted_at: str | None = None
    is_staged_upon: bool = False
    # Whether edits of another checkpoint read values from it, as after `merge` or `graft --link`.
    is_linked: bool = False


class Uses:
    """It notes which stages and mounts there are when it is made, and asks them each time."""

    def __init__(self, run: Run) -> None:
        self._run, directories = run, home.stage_directories()
        self._claimants = [path for path in directories if os.path.isdir(os.path.join(path, DIRECTORY))]
        self._checkpoints: list[str] = []
        self._linked: set[str] = set()
        if directories:
            from ckptfs.stage.inventory import linked_checkpoints

            self._linked = linked_checkpoints()
        if directories and any(step.is_directory for step in run.steps):
            from ckptfs.stage.inventory import summaries

            self._checkpoints = [summary.checkpoint for summary in summaries() if summary.checkpoint]

    def of(self, step: Step) -> Use:
        names = self._checkpoints_of(step)
        mounts = [home.stage_directory(name) for name in names]
        if step.location:
            mounts += (path for path in self._claimants if os.path.exists(claim_path(path, step.location.name)))
        inside = self._run.path(step.name) + "/"
        is_linked = any(name in names or name.startswith(inside) for name in self._linked)
        return Use(next(filter(None, map(home.mounted_at, mounts)), None), any(map(may_have_edits, names)), is_linked)

    def _checkpoints_of(self, step: Step) -> set[str]:
        """The step's checkpoint, and others in its directory, such as optimizer.pt."""
        path = self._run.path(step.name)
        inside = (name for name in self._checkpoints if name.startswith(path + "/"))
        return {step.location.name if step.location else path, *inside}


def may_have_edits(checkpoint: str) -> bool:
    from ckptfs.workspace import is_staged_upon

    try:
        return is_staged_upon(checkpoint)
    except CkptfsError:  # it is being edited this moment, or is no longer whole
        return True
