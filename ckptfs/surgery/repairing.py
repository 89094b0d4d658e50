"""Collapsing repeated slashes in keys, as part of a commit."""

import re

from ckptfs.commit.plan import Plan, make_plan
from ckptfs.errors import AlreadyExists
from ckptfs.stage.edit import Edit
from ckptfs.stage.journal import Journal
from ckptfs.stage.net import DtypeChoice
from ckptfs.stage.stage import Stage
from ckptfs.workspace import Workspace


def repaired_plan(workspace: Workspace, dtypes: DtypeChoice) -> Plan:
    """The renames are made on a copy of the stage, so no refusal, failure or crash can leave them staged."""
    stage, trial = workspace.stage, Stage(Journal(), workspace.stage.blobs)
    with stage.lock:
        trial.attach(stage.base, stage.naming)
        trial.overlay, trial.loose, trial.frozen = dict(stage.overlay), dict(stage.loose), stage.frozen
    edit = Edit(trial)
    edit.move(_moves(workspace))
    edit.apply()
    return make_plan(workspace.checkpoint, trial, dtypes)


def _moves(workspace: Workspace) -> dict[str, str]:
    moves, holders = {}, {path: path for path in workspace.tensors}
    for path in workspace.tensors:
        if "//" in (key := workspace.key_of(path)):
            repaired = re.sub("/{2,}", "/", key)
            moves[path] = workspace.checkpoint.naming.path_of(repaired)
            if (other := holders.setdefault(moves[path], path)) != path:
                raise AlreadyExists(
                    f"{key}: would collide with {workspace.key_of(other)} once repaired. Move or remove one of them"
                )
    return moves
