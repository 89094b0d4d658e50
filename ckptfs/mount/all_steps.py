"""What the daemon does differently for a mount of all steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.commands.request import Reply, Request
from ckptfs.errors import UsageError
from ckptfs.formats.interface import Options
from ckptfs.mount import wire
from ckptfs.mount.launch import MountSettings
from ckptfs.runs.discovery import Watch
from ckptfs.runs.run import Run
from ckptfs.stage import home
from ckptfs.storage.progress import Progress
from ckptfs.vfs.all_steps import AllSteps, StepViews
from ckptfs.vfs.interface import Kernel

_TIDY_SECONDS = 5.0


class AllStepsMount:
    """A mount of every step of a run. It has no stage, only a directory for its socket, its log and its claims."""

    def __init__(self, settings: MountSettings, kernel: Kernel) -> None:
        self._kernel = kernel
        self._settings, self._watch = settings, Watch(settings.checkpoint, settings.step_pattern)
        self.run: Run = self._watch.run()
        self.directory = home.private_directory()

    @contextmanager
    def held(self, point: str) -> Iterator[AllSteps]:
        home.remove_abandoned_private_stages()
        hold, is_over = home.Hold.exclusive(self.directory, self.run.directory), threading.Event()
        try:
            hold.name_mount_point(point)
            options, view_format = Options(self._settings.verify, self._settings.raw), self._settings.view_format
            if view_format:
                filesystem: AllSteps = StepViews(self._watch, options, self.directory, self._kernel, view_format)
                if self.run.latest:
                    filesystem.listing(self.run.latest.name)  # a refusal is better heard now
            else:
                filesystem = AllSteps(self._watch, options, self.directory)
            threading.Thread(target=_keep_tidy, args=[filesystem, is_over], daemon=True).start()
            yield filesystem
        finally:
            is_over.set()
            hold.release(remove=True)

    def account(self) -> wire.Message:
        run = self.run
        notices = [f"{step.name} is incomplete, and is not shown: {step.problem}" for step in run.steps if step.problem]
        if not run.whole:
            notices.append(f"{run.directory} has no whole step yet. Each will appear once it is saved")
        size = sum(step.size for step in run.whole.values())
        return {
            "checkpoint": run.directory,
            "steps": len(run.whole),
            "bytes": size,
            "staged": 0,
            "notices": notices[-5:],
        }

    def refuse(self, request: Request, _: Progress) -> Reply:
        example = self.run.latest.checkpoint.name if self.run.latest else self.run.directory
        raise UsageError(
            self._settings.mount_point,
            f"shows all steps of a run, and {request.verb.name} takes one",
            f"Name it in the run's own directory, such as {example}",
        )


def _keep_tidy(filesystem: AllSteps, is_over: threading.Event) -> None:
    while not is_over.wait(_TIDY_SECONDS):
        filesystem.tidy()
