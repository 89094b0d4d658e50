"""One undo step that the format can judge before it is staged."""

import errno
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ckptfs.commit.wholeness import refusals_in_place
from ckptfs.errors import StorageError
from ckptfs.formats.interface import Review
from ckptfs.stage.net import net_difference
from ckptfs.storage import disk
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import format_size, some
from ckptfs.workspace import Workspace


@dataclass(frozen=True)
class Batch:
    """Its parts take effect in the order of these fields."""

    workspace: Workspace
    removals: Collection[str] = ()
    moves: Mapping[str, str] = field(default_factory=dict)
    # From each target to its source.
    copies: Mapping[str, str] = field(default_factory=dict)
    writes: Mapping[str, Tensor] = field(default_factory=dict)
    # Whether the writes may change dtypes without the user being asked again at commit.
    retype: bool = False

    def review(self) -> Review:
        """What the format would make of the whole stage afterwards, less what it says already."""
        checkpoint, staged = self.workspace.checkpoint, net_difference(self.workspace.stage).changes
        after = checkpoint.review(self._changes(staged))
        before = checkpoint.review(staged) if staged else Review([])

        said = {*before.warnings, *before.refusals, *before.refusals_in_place}
        said.update(refusals_in_place(checkpoint, before.changes) if staged else ())
        remarks = (
            after.warnings,
            after.refusals,
            [*after.refusals_in_place, *refusals_in_place(checkpoint, after.changes)],
        )
        return Review(after.changes, *([remark for remark in kind if remark not in said] for kind in remarks))

    def stage(self, dry_run: bool, review: Review | None = None) -> list[str]:
        """Returns what to warn of."""
        if not (self.removals or self.moves or self.copies or self.writes):
            return []
        edit = self.workspace.edit()
        for path in self.removals:
            edit.remove(path)
        edit.move(self.moves)
        for target, source in self.copies.items():
            edit.copy(source, target)
        for path, value in self.writes.items():
            edit.write(path, value, self.retype)
        edit.apply(dry_run=True)
        self._require_room()
        review = review or self.review()
        edit.apply(dry_run)
        return [*review.warnings, *(f"blocks commit: {why}" for why in (*review.refusals, *review.refusals_in_place))]

    def _require_room(self) -> None:
        """A mistyped size must not fill the disk before it fails."""
        needed, directory = sum(value.nbytes for value in self.writes.values()), self.workspace.directory
        while not os.path.isdir(directory):
            directory = os.path.dirname(directory)
        if needed > (free := disk.free_space(directory)):
            raise StorageError(
                some(self.writes),
                f"{format_size(needed)} is too large to stage in {directory}, which has {format_size(free)} free",
                "Make room, or set CKPTFS_STATE_DIR to a larger disk",
                errno=errno.ENOSPC,
            )

    def _changes(self, staged: list[Change]) -> list[Change]:
        stored = self.workspace.checkpoint.tensors
        tensors, gone = apply(stored, staged), {*self.removals, *self.moves}
        origins = {change.path: change.origin for change in staged if change.op == "renamed"}
        origins |= {
            target: source if source in stored else origins.get(source) for source, target in self.moves.items()
        }
        after = {path: tensor for path, tensor in tensors.items() if path not in gone}
        after |= {target: tensors[source] for source, target in self.moves.items() if source in tensors}
        after |= {target: after[source] for target, source in self.copies.items() if source in after}
        after.update(self.writes)
        changes, vacated = [], {path: None for path in stored if path not in after}
        for path, value in after.items():
            if path in stored:
                changes += [Change("modified", path, path, value)] * (value is not stored[path])
            elif (origin := origins.get(path)) in vacated:
                changes.append(Change("renamed", path, origin, value))
                del vacated[origin]
            else:
                changes.append(Change("added", path, None, value))
        return [*changes, *(Change("deleted", path, path, None) for path in vacated)]
