"""Keeping one scope of a checkpoint alone, at its root."""

from dataclasses import dataclass

from ckptfs.errors import Refused, UsageError
from ckptfs.formats.metadata import LAYOUT
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.batch import Batch


@dataclass(frozen=True)
class Extraction:
    scope: str
    # From each old path to the new one.
    moves: dict[str, str]
    removed: list[str]
    # Of what is removed.
    size: int
    warnings: list[str]


def extract(workspace: Workspace, name: str, dry_run: bool) -> Extraction:
    scope, tensors, checkpoint = selection.existing_scope(workspace, name), workspace.tensors, workspace.checkpoint
    if not scope:
        raise UsageError("the root is extracted already", hint="Name a scope, such as state_dict")
    paths = sorted(tensors, key=natural_order)
    moves = {path: path.removeprefix(scope + "/") for path in paths if path.startswith(scope + "/")}
    removed = [path for path in paths if path not in moves]
    flat = checkpoint.flat_form()
    batch = Batch(workspace, removed, moves, metadata={LAYOUT: "flat"} if flat else {})
    review = batch.review()
    if review.refusals:
        raise Refused(review.refusals[0])
    lost = [f"also dropped at commit: {part}" for part in (flat.left_behind(None) if flat else ())]
    size = sum(tensors[path].nbytes for path in removed)
    return Extraction(scope, moves, removed, size, [*lost, *batch.stage(dry_run, review)])
