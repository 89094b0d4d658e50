"""Putting a backup in place of a workspace's checkpoint, which the workspace then shows."""

from contextlib import suppress
from functools import partial

from ckptfs.commit.in_place import keep_parked_files
from ckptfs.commit.publish import NOT_CLEARED
from ckptfs.commit.rollback import Rollback, roll_back
from ckptfs.errors import CkptfsError, Refused, StorageError
from ckptfs.messages import phrase
from ckptfs.text import some
from ckptfs.workspace import Workspace


def rollback(workspace: Workspace, backup: str | None, keep_replaced: bool, dry_run: bool) -> Rollback:
    """`backup` is a backup's directory, or None for the latest. Refused if staged edits or snapshots would be lost."""
    name, stage = workspace.location.name, workspace.stage
    if not dry_run:
        if stage.committing:
            workspace.reopen()
        stage.check_writable()
    if stage.stale or workspace.has_edits():
        raise Refused(name, "has staged edits, which a rollback would lose", "First commit or discard them")
    if snapshots := list(stage.snapshots.created):
        raise Refused(
            name,
            f"a rollback would lose its snapshots ({some(snapshots)})",
            phrase("First: `snapshot --drop NAME`", python="First open it again"),
        )
    try:
        outcome = roll_back(workspace.location, backup, keep_replaced, dry_run, partial(_empty_stage, workspace))
    except BaseException:
        with suppress(CkptfsError, OSError):  # it may have failed after its commit point
            _follow_checkpoint(workspace, dry_run)
        raise
    try:
        _follow_checkpoint(workspace, dry_run)
    except StorageError as error:
        raise StorageError(error, hint=NOT_CLEARED, errno=error.errno) from None
    return outcome


def _empty_stage(workspace: Workspace) -> None:
    """Drop edits that cancel out. After a crash they would pass for real edits of the restored checkpoint."""
    if workspace.stage.overlay:
        keep_parked_files(workspace.stage)
        workspace.stage.start_over(workspace.checkpoint.tensors, workspace.checkpoint.naming)
        workspace.stage.sync()


def _follow_checkpoint(workspace: Workspace, dry_run: bool) -> None:
    if not (dry_run or workspace.is_current()):
        workspace.reopen(recover=False)
