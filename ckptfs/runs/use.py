"""Which of a run's steps are mounted or staged upon."""

import os
from dataclasses import dataclass

from ckptfs.errors import CkptfsError
from ckptfs.runs import claims
from ckptfs.runs.model import Run, Step
from ckptfs.stage import home


@dataclass(frozen=True)
class Use:
    mounted_at: str | None = None
    is_staged_upon: bool = False


class Uses:
    """It notes which stages and mounts there are when it is made, and asks them each time."""

    def __init__(self, run: Run) -> None:
        self._run, directories = run, home.stage_directories()
        self._claimants = [path for path in directories if os.path.isdir(os.path.join(path, claims.DIRECTORY))]
        self._checkpoints: list[str] = []
        if directories and any(step.is_directory for step in run.steps):
            from ckptfs.stage.inventory import summaries

            self._checkpoints = [summary.checkpoint for summary in summaries() if summary.checkpoint]

    def of(self, step: Step) -> Use:
        names = self._checkpoints_of(step)
        mounts = [home.stage_directory(name) for name in names]
        if step.location:
            mounts += (path for path in self._claimants if os.path.exists(claims.claim_path(path, step.location.name)))
        return Use(next(filter(None, map(home.mounted_at, mounts)), None), any(map(may_have_edits, names)))

    def _checkpoints_of(self, step: Step) -> set[str]:
        """A directory may hold more than its model, such as optimizer.pt."""
        path = self._run.path(step.name)
        inside = (name for name in self._checkpoints if name.startswith(path + "/"))
        return {step.location.name if step.location else path, *inside}


def may_have_edits(checkpoint: str) -> bool:
    from ckptfs.workspace import is_staged_upon

    try:
        return is_staged_upon(checkpoint)
    except CkptfsError:  # it is being edited this moment, or is no longer whole
        return True
