"""Dropping the optimizers' state."""

from dataclasses import dataclass

from ckptfs.formats.discovery.side_files import is_training_state
from ckptfs.formats.interface import Review
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.roles import Roles, owners


@dataclass(frozen=True)
class Stripped:
    removed: list[str]
    side_files: list[str]
    size: int
    warnings: list[str]


def strip(workspace: Workspace, dry_run: bool) -> Stripped:
    roles, owner_of, tensors = Roles(workspace), owners(workspace), workspace.tensors
    removed = sorted((path for path in tensors if roles.of(path) == "optimizer"), key=natural_order)
    warnings = []
    review = Batch(workspace, removed).review()
    if _loses_averages(workspace, roles, review):
        # An optimizer goes when the last of its own variables does, and averages restore only through it.
        slots = {slot for path in tensors for slot in roles.slots_of(path)} | owner_of.keys()
        scalars = dict.fromkeys(path for path in removed if not tensors[path].shape and path not in slots)
        removed = [path for path in removed if path not in scalars]
        review = Batch(workspace, removed).review()
        warnings.append(f"kept these, because the moving averages restore only through an optimizer: {some(scalars)}")
    files = {name: size for name, size in workspace.sides().sizes().items() if is_training_state(name)}
    size = sum(tensors[path].nbytes for path in removed) + sum(files.values())
    batch = Batch(workspace, removed, side_files=dict.fromkeys(files))
    return Stripped(removed, list(files), size, [*warnings, *batch.stage(dry_run, None if files else review)])


def _loses_averages(workspace: Workspace, roles: Roles, review: Review) -> bool:
    deleted = {change.origin for change in review.changes if change.op == "deleted"}
    return any(roles.of(path) == "ema" and workspace.origin_of(path) in deleted for path in workspace.tensors)
