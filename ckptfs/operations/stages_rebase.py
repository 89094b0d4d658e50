"""Carrying staged edits over to a checkpoint that was touched, copied back or moved since they were made."""

import os
from dataclasses import dataclass, field

from ckptfs import formats
from ckptfs.errors import NotFound, Refused
from ckptfs.formats.interface import Location
from ckptfs.messages import phrase
from ckptfs.stage import home, revert
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.rebase import carry_over
from ckptfs.storage import disk
from ckptfs.workspace import Workspace


@dataclass(frozen=True)
class Rebased:
    id: str
    checkpoint: str
    # The edited tensors that could not be compared with what they were.
    unverified: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def rebase(summary: StageSummary, to: str | None, force: bool) -> Rebased:
    """Tie a stage to the checkpoint that is now at its path, or at `to`. A refusal changes nothing."""
    if summary.problem or summary.checkpoint is None:
        raise Refused(summary.problem or f"{summary.id}: this stage holds nothing to carry over")
    if point := home.mounted_at(summary.directory):
        raise Refused(summary.checkpoint, f"is mounted at {point}", "Unmount it first, which keeps the edits")
    if to is None and summary.is_gone():
        raise NotFound(summary.checkpoint, "is gone", phrase("Say where it is now, with: `--to CHECKPOINT`"))
    location = formats.locate(to or summary.checkpoint)
    destination = home.stage_directory(location.name)
    if destination != summary.directory:
        if summary.is_committing:
            raise Refused(
                summary.checkpoint,
                "a commit was interrupted, and may have written these edits",
                phrase("Move the checkpoint back, and finish it with: `commit`"),
            )
        _check_destination(destination, location)
    with Workspace(location, "edit", directory=summary.directory) as workspace:
        unverified, warnings = carry_over(workspace.stage, workspace.identity(), summary, force)
    if destination != summary.directory and os.path.isdir(summary.directory):
        _check_destination(destination, location, remove=True)
        _move(summary, destination)
    return Rebased(os.path.basename(destination), location.name, unverified, warnings)


def _check_destination(directory: str, location: Location, remove: bool = False) -> None:
    """Refuse if the new checkpoint has a stage of its own with more than undo steps in it."""
    if not os.path.isdir(directory):
        return
    with Workspace(location, "edit") as workspace:
        stage = workspace.stage
        if not stage.is_empty(but_for_undo=True):
            raise Refused(
                location.name,
                "has a stage of its own",
                phrase("Commit it, or discard it and run: `ckptfs stages --drop {}`", os.path.basename(directory)),
            )
        if remove:
            revert.forget_history(stage)


def _move(summary: StageSummary, destination: str) -> None:
    """Rename the stage's directory. Its journal names the new checkpoint, so after a crash a rebase ends the move."""
    hold = home.Hold.exclusive(summary.directory, summary.checkpoint or summary.id)
    try:
        disk.rename(summary.directory, destination)
        disk.sync_path(os.path.dirname(destination))
    finally:
        hold.release()
