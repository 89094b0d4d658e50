"""Putting a backup in place of a workspace's checkpoint, which the workspace then shows."""

import os
from contextlib import suppress
from functools import partial

from ckptfs import formats, storage
from ckptfs.commit.backup import choose_backup
from ckptfs.commit.publish import NOT_CLEARED
from ckptfs.commit.rollback import Rollback, roll_back
from ckptfs.errors import CkptfsError, Damaged, FormatError, Frozen, NotFound, Refused, StorageError
from ckptfs.messages import phrase
from ckptfs.stage.files import keep_parked_files
from ckptfs.text import natural_order, some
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
    if snapshots := list(stage.snapshot_times()):
        raise Refused(
            name,
            f"a rollback would lose its snapshots ({some(snapshots)})",
            phrase("First: `snapshot --drop NAME`", python="First open it again"),
        )
    if paths := _frozen_and_changed(workspace, backup):
        raise Frozen(
            name,
            f"a rollback would change what is frozen ({some(paths)})",
            phrase("First: `thaw PATH`"),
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


def _frozen_and_changed(workspace: Workspace, backup: str | None) -> list[str]:
    """The frozen tensors that the backup lacks, or has with another value. A damaged one has nothing to protect."""
    location, live = workspace.location, workspace.checkpoint.tensors
    paths = sorted((path for path in workspace.stage.frozen if path in live), key=natural_order)
    if not paths or storage.is_remote(location.directory):
        return []
    anchor = os.path.join(choose_backup(location.name, backup), location.anchor)
    try:
        saved = formats.open_checkpoint(formats.locate_directly(anchor), workspace.options).tensors
    except (Damaged, FormatError, NotFound):
        return []  # the rollback refuses such a backup, and says why
    changed = []
    for path in paths:
        with suppress(Damaged, FormatError):
            live[path].data.verify()
            if path not in saved or not live[path].same_as(saved[path]):
                changed.append(path)
    return changed


def _empty_stage(workspace: Workspace) -> None:
    """Drop edits that cancel out. After a crash they would pass for real edits of the restored checkpoint."""
    if workspace.stage.count_edits():
        keep_parked_files(workspace.stage)
        workspace.stage.start_over(workspace.checkpoint.tensors, workspace.checkpoint.naming)
        workspace.stage.sync()


def _follow_checkpoint(workspace: Workspace, dry_run: bool) -> None:
    if not (dry_run or workspace.is_current()):
        workspace.reopen(recover=False)
