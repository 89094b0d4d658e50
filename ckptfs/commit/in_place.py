"""Committing a stage to its own checkpoint.

The checkpoint and the stage cannot change in one step. So just before the commit point the stage notes which files
are about to be put there. Whoever finds one of them in place knows that the edits have landed.
"""

import os
from contextlib import suppress

from ckptfs.commit.backup import back_up, withdraw
from ckptfs.commit.plan import Plan
from ckptfs.commit.publish import check_space, publish, shared_size
from ckptfs.commit.record import has_switched, patch_phase
from ckptfs.commit.recover import recover_locked
from ckptfs.commit.sides import require_unchanged, write_in_place
from ckptfs.commit.stale import require_current
from ckptfs.errors import CkptfsError, Refused, StorageError
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.stage.files import keep_parked_files
from ckptfs.stage.stage import Stage
from ckptfs.storage import disk, progress, rclone
from ckptfs.text import format_size

UNCHANGED = "The checkpoint is unchanged"
STILL_STAGED = f"{UNCHANGED} and the edits are still staged"
# When a commit is worth a word about `--patch`. With many changes, finding out would itself take a while.
_LARGE_COPY, _FEW_CHANGES = 10**9, 5000


def require_writable(location: Location) -> None:
    if not os.access(location.directory, os.W_OK) and os.path.isdir(location.directory):
        raise Refused(
            location.directory, "cannot be written", phrase("Write a new checkpoint with: `commit --to PATH`")
        )


def describe_in_place(plan: Plan, compact: bool, patch: bool) -> Publication:
    """What a commit in place would write."""
    if patch:
        from ckptfs.commit.patch import describe_patch

        return describe_patch(plan)
    publication = write_in_place(plan.sides, plan.changes, compact)
    if not compact and publication.size >= _LARGE_COPY and len(plan.changes) <= _FEW_CHANGES:
        _mention_patch(plan, publication)
    return publication


def _mention_patch(plan: Plan, publication: Publication) -> None:
    from ckptfs.commit.patch import describe_patch

    with suppress(CkptfsError, OSError):
        patched = describe_patch(plan).size
        copied = publication.size - shared_size(plan.sides.checkpoint.location.directory, publication)
        if copied >= max(_LARGE_COPY, 10 * patched):
            large, small = format_size(copied), format_size(patched)
            progress.notify(phrase("This commit writes {} anew. `--patch` would change only {}.", large, small))


def _refuse_where_only_patch_fits(plan: Plan, publication: Publication) -> None:
    """As `publish` would for want of room, but with the way out that needs no other disk."""
    directory = plan.sides.checkpoint.location.directory
    if (free := disk.free_space(directory)) >= publication.size:
        return
    from ckptfs.commit.patch import describe_patch, room_for

    try:
        room = room_for(describe_patch(plan))
    except (CkptfsError, OSError):
        return
    if room <= free:
        way_out = phrase("write only what changed, which needs {}, with: `commit --patch`", format_size(room))
        check_space(directory, publication.size - shared_size(directory, publication), way_out)


def commit_in_place(
    checkpoint: Checkpoint, stage: Stage, plan: Plan, compact: bool, backup: bool, patch: bool = False
) -> tuple[Publication, str | None]:
    """Returns what was published, and where the backup is. The caller then starts the stage over."""
    location, kept = checkpoint.location, None

    def before_switch(marks: list[str]) -> None:
        require_current(checkpoint)
        require_unchanged(plan.sides)
        stage.set_committing(marks)

    require_current(checkpoint)
    keep_parked_files(stage)
    try:
        with disk.locked(location.directory):
            recover_locked(location)
            require_current(checkpoint)
            try:
                publication = describe_in_place(plan, compact, patch)
                if not (patch or compact or backup):
                    _refuse_where_only_patch_fits(plan, publication)
                kept = back_up(checkpoint, publication) if backup else None
                if publication.patches:
                    from ckptfs.commit.patch import patch_in_place

                    patch_in_place(location, publication, before_switch)
                else:
                    publish(location, publication, before_switch)
            except BaseException:
                # A rename on rclone may have stopped halfway. The stage must know the new file once it is in place.
                is_halfway = rclone.holds(location.directory) and not os.path.lexists(location.path(location.anchor))
                if not (is_halfway or patch_phase(location) or has_switched(location, stage.committing)):
                    take_back(location, kept)
                    if stage.committing:
                        with suppress(CkptfsError):
                            stage.set_committing([])
                raise
    except OSError as error:
        raise StorageError.of(error, location.name, STILL_STAGED) from None
    return publication, kept


def take_back(location: Location, backup: str | None) -> None:
    """Clear up after a failure before the commit point. What fails here is done by the next command that writes."""
    with suppress(OSError, CkptfsError):
        if backup:
            withdraw(location, backup)
        recover_locked(location)
