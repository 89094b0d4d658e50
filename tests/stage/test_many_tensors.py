"""Edits of thousands of tensors, which take short cuts in the stage and have short forms in its journal."""

import os
import sqlite3
from collections import deque

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs import formats
from ckptfs.cli.main import run
from ckptfs.errors import NotADirectory
from ckptfs.operations import mv_cp_rm
from ckptfs.operations.cast import cast
from ckptfs.operations.commit import commit
from ckptfs.stage import computed, files, inventory, revert, rows
from ckptfs.stage.content import EMPTY
from ckptfs.stage.journal import DamagedStage
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.workspace import Workspace, locate
from tests.support import cli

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
        assert workspace.stage.journal.rows("SELECT count(*) FROM history WHERE step = 3") == [(2,)]
    with editing(path) as workspace:
        assert len(revert.undo(workspace.stage)) == 2 * len(KEYS)
        assert workspace.stage.copy_edits() == before


def test_small_edits_after_a_large_one_are_kept_and_counted(path):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model", "net")
        mv_cp_rm.move(workspace, "net/layers/0/mlp/experts/0", "model/layers/0/mlp/experts/0")
        mv_cp_rm.remove(workspace, ["net/layers/0/mlp/experts/1"], recursive=True)
        edits, directory = workspace.stage.copy_edits(), workspace.directory
    assert inventory.summarise(directory).entries == len(edits) == 2 * len(KEYS) - 3
    with editing(path) as workspace:
        assert workspace.stage.copy_edits() == edits
        commit(workspace)
    assert firsts(path) == {KEYS[0]: 0} | {key.replace("model", "net"): n for n, key in enumerate(KEYS) if n > 1}


def test_written_values_among_many_edits_keep_their_bytes_for_undo_and_snapshots(path):
    with editing(path) as workspace:
        edit = workspace.edit()
        edit.write("model/new", workspace.tensors[workspace.resolve(KEYS[7])])
        edit.apply()
        mv_cp_rm.move(workspace, "model", "net")
        workspace.stage.save_snapshot("moved")
        revert.restore(workspace.stage, {})
    with editing(path) as workspace:
        assert not workspace.has_edits()
    with editing(path) as workspace:
        revert.restore(workspace.stage, workspace.stage.load_snapshot("moved"))
        commit(workspace)
    assert firsts(path) == {"net.new": 7} | {key.replace("model", "net"): n for n, key in enumerate(KEYS)}


def test_a_large_move_is_refused_where_a_scratch_file_is_in_the_way(path):
    with editing(path) as workspace:
        files.write(workspace.stage, "net", EMPTY)
        with pytest.raises(NotADirectory):
            mv_cp_rm.move(workspace, "model", "net")


@pytest.mark.parametrize("changed", [None, KEYS[300]])
def test_rebase_compares_each_tensor_of_a_large_move(path, changed, capsys):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model", "net")
    save_file({key: array + (key == changed) for key, array in load_file(path).items()}, path + "2")
    os.replace(path + "2", path)
    assert run(["stages", "--rebase", path]) == (2 if changed else 0)
    assert ("experts/100/up_proj/weight: has changed" in capsys.readouterr().err) == bool(changed)


def test_a_large_cast_stages_less_than_a_hundred_bytes_a_tensor(path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 100)
    monkeypatch.setattr(computed, "_MOST_KEPT", 10)
    monkeypatch.setattr(computed, "_kept", deque())
    with editing(path) as workspace:
        cast(workspace, list(workspace.tensors), DTYPES["float16"], dry_run=False)
        tables = ("tensors", "history")
        sizes = [workspace.stage.journal.rows(f"SELECT sum(length(node)) FROM {name}")[0][0] for name in tables]
        assert sum(sizes) < 100 * len(KEYS) and not any(inventory.usage(workspace.stage).values())
    with editing(path) as workspace:
        commit(workspace)
    assert len(computed._kept) == 10
    assert firsts(path) == {key: number for number, key in enumerate(KEYS)}
    assert {array.dtype.name for array in load_file(path).values()} == {"float16"}


def test_the_kernel_forgets_what_a_large_move_took_away(path, mount):
    mnt, inner = mount(path), "layers/2/mlp/experts/7/up_proj/weight.npy"
    assert np.load(mnt / "model" / inner)[0, 0] == 407
    cli.ok("mv", mnt, "model", "net")
    assert not (mnt / "model" / inner).exists() and not (mnt / "model").exists()
    os.rename(mnt / "net", mnt / "lm")
    cli.ok("commit", mnt)
    assert np.load(mnt / "lm" / inner)[0, 0] == 407
    assert firsts(path) == {key.replace("model", "lm"): number for number, key in enumerate(KEYS)}


def test_a_damaged_large_step_is_reported(path):
    with editing(path) as workspace:
        mv_cp_rm.move(workspace, "model", "net")
        journal = workspace.stage.journal.path
    database = sqlite3.connect(journal, isolation_level=None)
    database.execute("UPDATE history SET node = x'7800'")
    database.close()
    with editing(path) as workspace, pytest.raises(DamagedStage):
        revert.undo(workspace.stage)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_commit_by_command_opens_the_result_only_for_a_stage_that_stays(path, monkeypatch, is_frozen):
    cli.ok("mv", path, "model/layers/0", "model/layers/9")
    if is_frozen:
        cli.ok("freeze", path, KEYS[-1])
    opened, open_checkpoint = [], formats.open_checkpoint
    monkeypatch.setattr(formats, "open_checkpoint", lambda *given: opened.append(given) or open_checkpoint(*given))
    cli.ok("commit", path)
    assert len(opened) == 1 + is_frozen
    assert firsts(path) == {key.replace("layers.0", "layers.9"): number for number, key in enumerate(KEYS)}
    assert cli.changes(path) == set()
    assert cli.run("rm", path, KEYS[-1]).status == 2 * is_frozen
