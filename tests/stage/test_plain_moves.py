"""The shortcuts of a move give what the general rules give."""

import itertools
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckptfs.errors import CkptfsError
from ckptfs.formats import role_names
from ckptfs.operations import mv_cp_rm
from ckptfs.stage import edit, files, revert
from ckptfs.stage.content import EMPTY
from ckptfs.stage.net import net_difference
from ckptfs.workspace import Workspace, locate

SCOPES, LEAVES = "abcd", "xy"


def step(workspace, rng):
    stage, (old, new) = workspace.stage, rng.sample(SCOPES, 2)
    source, target = (f"{scope}/{rng.choice(LEAVES)}" for scope in (old, new))
    is_directory = stage.tree.is_directory
    match rng.randrange(9):
        case 0 | 1:
            mv_cp_rm.move(workspace, old, new)
        case 2:
            mv_cp_rm.move(workspace, source, target)
        case 3 | 4 if is_directory(old):
            files.rename(stage, old, new, exchange=is_directory(new))
        case 5 if stage.is_file(source + ".npy"):
            files.rename(stage, source + ".npy", target + rng.choice([".npy", ".npy", ".bak"]))
        case 6:
            mv_cp_rm.copy(workspace, source, target, overwrite=True)
        case 7:
            revert.undo(stage)
        case 8 if rng.random() < 0.3:
            files.write(stage, target + ".npy", EMPTY)


def states(path, seed):
    rng, found = random.Random(seed), []
    with Workspace(locate(path), "private") as workspace:
        for _ in range(25):
            try:
                step(workspace, rng)
            except CkptfsError as error:
                found.append(str(error))
            changes = {(change.op, change.path, change.origin) for change in net_difference(workspace.stage).changes}
            found.append((dict(workspace.stage.copy_edits()), dict(workspace.stage.loose), changes))
    return found


def test_plain_moves_stage_what_the_general_rules_do(tmp_path, monkeypatch):
    path, dtypes = str(tmp_path / "model.safetensors"), {"a.x": "f4", "a.y": "f2", "b.x": "i4"}
    save_file({key: np.ones(2, dtype) for key, dtype in dtypes.items()}, path)
    quick = [states(path, seed) for seed in range(40)]
    for module in (edit, files):
        monkeypatch.setattr(module, "plain_moves", lambda stage, moves: {})
    assert [states(path, seed) for seed in range(40)] == quick


@pytest.mark.parametrize("run", [1, 2, 1000])
def test_ruling_out_runs_of_paths_loses_no_optimizer_state(monkeypatch, run):
    monkeypatch.setattr(role_names, "_RUN", run)
    names = ["dense", "kernel", "Adam_1", "m", "ema", "w_slot_v", "optimizer", "ExponentialMovingAverage"]
    paths = ["/".join(parts) for parts in itertools.product(names, repeat=2)]
    assert list(role_names.possible_state(paths)) == list(filter(role_names.may_be_state, paths))
