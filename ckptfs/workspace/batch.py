"""Edits of many tensors as one undo step, and what the checkpoint's format has to say about an edit."""

import errno
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckptfs.commit import swaps
from ckptfs.commit.copies import with_copies
from ckptfs.commit.model_config import disagreements
from ckptfs.commit.numbered_state import after_removals
from ckptfs.commit.sides import plan_sides, stale_graph_warnings
from ckptfs.commit.trainer_optimizer import with_optimizer
from ckptfs.commit.wholeness import refusals_in_place
from ckptfs.errors import CkptfsError, StorageError
from ckptfs.formats.interface import Checkpoint, Review
from ckptfs.stage.edit import Edit
from ckptfs.stage.net import net_difference
from ckptfs.stage.stage import Stage
from ckptfs.stage.value import Value
from ckptfs.storage import Source, disk
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import format_size, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.sides import add_to_edit

# A review takes time for each edited name, and a move edits two. Beyond this many, quick commands leave it to status.
_MOST_REVIEWED = 2_000


@dataclass(frozen=True)
class Batch:
    """Its parts take effect in the order of these fields."""

    workspace: Workspace
    removals: Collection[str] = ()
    moves: Mapping[str, str] = field(default_factory=dict)
    # From each target to its source.
    copies: Mapping[str, str] = field(default_factory=dict)
    writes: Mapping[str, Tensor | Value] = field(default_factory=dict)
    # Whether the writes may change dtypes without the user being asked again at commit.
    retype: bool = False
    # New bytes by name. None removes a file.
    side_files: Mapping[str, Source | bytes | None] = field(default_factory=dict)
    # New values by path, such as `config.json/vocab_size`. `formats.metadata.REMOVED` deletes one.
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def review(self) -> Review:
        """What the format would make of the whole stage afterwards, less what it says already."""
        return _new_remarks(self.workspace.checkpoint, self.workspace.stage, self.edit().preview())

    def stage(self, dry_run: bool, review: Review | None = None) -> list[str]:
        """Returns what to warn of."""
        if not (self.removals or self.moves or self.copies or self.writes or self.side_files or self.metadata):
            return []
        edit = self.edit()
        edit.apply(dry_run=True)
        self._require_room(edit.size())
        warnings = _as_warnings(review or _new_remarks(self.workspace.checkpoint, self.workspace.stage, edit.preview()))
        edit.apply(dry_run)
        links = {link for value in self.writes.values() if isinstance(value, Value) for link in value.links}
        return warnings + [
            f"{name}: its signature or password is not stored, so a separate command cannot read from it. "
            "Make this edit and commit it within one mount, shell or Python program"
            for name in sorted(link.name for link in links if link.needs_secret())
        ]

    def edit(self) -> Edit:
        edit = self.workspace.edit()
        for path in self.removals:
            edit.remove(path)
        edit.move(self.moves)
        for target, source in self.copies.items():
            edit.copy(source, target)
        for path, value in self.writes.items():
            edit.write(path, value, self.retype)
        if self.side_files or self.metadata:
            add_to_edit(edit, self.workspace, self.side_files, self.metadata)
        return edit

    def _require_room(self, needed: int) -> None:
        """A mistyped size must not fill the disk before it fails."""
        directory = self.workspace.directory
        while not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        if needed > (free := disk.free_space(directory)):
            raise StorageError(
                some(self.writes),
                f"{format_size(needed)} is too large to stage in {directory}, which has {format_size(free)} free",
                "Make room, or set CKPTFS_STATE_DIR to a larger disk",
                errno=errno.ENOSPC,
            )


def warnings_between(workspace: Workspace, before: Stage, after: Stage | None = None) -> list[str]:
    """What the format warns of or refuses in the stage, or in the fork `after`, and did not in the fork `before`."""
    after = after or workspace.stage
    if after.count_edits() <= _MOST_REVIEWED:
        with suppress(CkptfsError):  # the edit is staged, so its command has not failed. Status reports this error
            return _as_warnings(_new_remarks(workspace.checkpoint, before, after))
    return []


def _review(checkpoint: Checkpoint, stage: Stage) -> Review:
    of_config = disagreements(checkpoint, stage) if stage.count_edits() else []  # first, as both take much memory
    net = net_difference(stage, count_losses=False)
    changes = net.changes
    changes.sort(key=lambda change: natural_order(change.path))
    sides = plan_sides(checkpoint, stage)
    if not (changes or sides.inner):
        return Review([], refusals=sides.blockers)
    numbered = after_removals(checkpoint, net, sides, changes)
    sides = numbered.sides
    copies = with_copies(sides.checkpoint, numbered.changes)
    review = swaps.review(sides.checkpoint, net, copies.changes)
    in_place = [*review.refusals_in_place, *refusals_in_place(checkpoint, review.changes)]
    refusals = [*sides.blockers, *copies.refusals, *review.refusals]
    in_place += with_optimizer(sides, checkpoint, stage).stale
    warnings = [*copies.warnings, *review.warnings, *numbered.warnings, *of_config]
    warnings += [] if refusals else stale_graph_warnings(sides.checkpoint, review.changes, sides)
    return Review(review.changes, warnings, refusals, in_place)


def _new_remarks(checkpoint: Checkpoint, before: Stage, after: Stage) -> Review:
    """The format's review of `after`, without the warnings and refusals that `before` draws too."""
    new = _review(checkpoint, after)
    remarks = new.warnings, new.refusals, new.refusals_in_place
    old = _review(checkpoint, before) if any(remarks) else new
    said = {*old.warnings, *old.refusals, *old.refusals_in_place}
    return Review(new.changes, *([remark for remark in kind if remark not in said] for kind in remarks))


def _as_warnings(review: Review) -> list[str]:
    return [*review.warnings, *("blocks commit: " + why for why in (*review.refusals, *review.refusals_in_place))]
