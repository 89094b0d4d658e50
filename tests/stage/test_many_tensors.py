"""Edits of thousands of tensors, which take short cuts in the stage and have short forms in its journal."""

import sqlite3

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs.operations import mv_cp_rm
from ckptfs.operations.commit import commit
from ckptfs.stage import revert
from ckptfs.stage.journal import DamagedStage
from ckptfs.workspace import Workspace, locate

KEYS = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight" for layer in range(3) for expert in range(200)]


@pytest.fixture
def path(tmp_path):
    path = str(tmp_path / "model.safetensors")
    save_file({key: np.full((2, 2), number, np.float32) for number, key in enumerate(KEYS)}, path)
    return path


def editing(path):
    return Workspace(locate(path), "edit")


def firsts(path):
    return {key: int(array[0, 0]) for key, array in load_file(path).items()}


def test_a_large_move_outlives_its_process_and_commits(path):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model", "net")
    with editing(path) as workspace:
        commit(workspace)
    assert firsts(path) == {key.replace("model", "net"): number for number, key in enumerate(KEYS)}


def test_a_large_step_is_undone_with_the_edits_that_it_moved(path):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model/layers/0/mlp/experts/0", "model/é\\")
        mv_cp_rm.copy(workspace, KEYS[1], KEYS[2], overwrite=True)
        before = workspace.stage.copy_edits()
        mv_cp_rm.move(workspace, "model", "net")
        assert workspace.stage.journal.rows("SELECT count(*) FROM history WHERE step = 3") == [(3,)]
    with editing(path) as workspace:
        assert len(revert.undo(workspace.stage)) == 2 * len(KEYS)
        assert workspace.stage.copy_edits() == before


def test_a_damaged_large_step_is_reported(path):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model", "net")
        journal = workspace.stage.journal.path
    database = sqlite3.connect(journal, isolation_level=None)
    database.execute("UPDATE history SET node = x'7800'")
    database.close()
    with editing(path) as workspace, pytest.raises(DamagedStage):
        revert.undo(workspace.stage)
