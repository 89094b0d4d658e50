"""Listing a stage in which some values are not to be had, because the checkpoint that they came from has changed."""

import copy

from ckptfs.stage.values import StagedTensors, unknown_paths
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace


def for_listing(workspace: Workspace) -> Workspace:
    """The same workspace, in which such a tensor can be looked up and has the dtype `unknown`. Do not close it."""
    listing = copy.copy(workspace)
    listing.tensors = StagedTensors(workspace.stage, shows_unknown=True)
    return listing


def notices(workspace: Workspace) -> list[str]:
    if not (paths := sorted(unknown_paths(workspace.stage), key=natural_order)):
        return []
    return [f"{some(paths)}: came from a checkpoint that has changed or gone, so dtype, shape and size are unknown"]
