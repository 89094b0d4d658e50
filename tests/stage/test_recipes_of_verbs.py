"""What verbs stage as recipes behaves as any edit does, and takes no room."""

import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs.stage import home
from tests.support import cli, mounting, staging

W = np.random.default_rng(0).normal(size=(1024, 512)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    save_file({"w": W, "b": W[0].copy()}, path := str(tmp_path / "m.safetensors"))
    return path


def staged_bytes(path):
    """The journal and the blobs. The reserve holds nothing: it is room that is kept for a full disk."""
    files = Path(home.stage_directory(path)).rglob("*")
    return sum(file.stat().st_size for file in files if file.is_file() and file.name != "reserve")


@pytest.mark.parametrize(
    "line", ["cast w float64", "zero w", "set w 3", "transpose w", "resize w --axis 1 --size 600 --fill normal"]
)
def test_no_value_is_copied_into_the_stage(path, line):
    verb, *words = line.split()
    cli.ok(verb, path, *words)
    assert staged_bytes(path) < W.nbytes / 10
    assert cli.changes(path) == {("modified", "w")}


def test_a_recipe_takes_a_few_hundred_bytes(tmp_path):
    save_file({f"layers.{n}.weight": W[0, :2] for n in range(2000)}, path := str(tmp_path / "many.safetensors"))
    cli.ok("cast", path, "/", "float16")
    assert staged_bytes(path) < 2000 * 500


def test_an_edit_that_changes_nothing_is_no_change(path):
    cli.ok("resize", path, "w", "--axis", 1, "--size", 600)
    cli.ok("resize", path, "w", "--axis", 1, "--size", 512)
    cli.ok("cast", path, "b", "float64")
    cli.ok("cast", path, "b", "float32")
    assert cli.changes(path) == set()


def test_a_recipe_keeps_its_input_through_later_edits_and_snapshots(path):
    cli.ok("cp", path, "w[0]", "row")
    cli.ok("snapshot", path, "early")
    cli.ok("zero", path, "/")
    cli.ok("restore", path, "early")
    cli.ok("rm", path, "w")
    cli.ok("commit", path)
    assert load_file(path)["row"].tolist() == W[0].tolist()


def test_on_a_mount_it_survives_a_kill_a_partial_write_and_a_commit_while_open(path, mount):
    point, expected = mount(path), W.T.astype(np.float16, order="C")
    cli.ok("cast", point, "/", "float16")
    cli.ok("transpose", point, "w")
    mounting.kill_daemon(point)
    point = mount(path, at=point)
    np.testing.assert_array_equal(np.load(point / "w.npy"), expected, strict=True)
    with open(point / "b.npy", "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(np.float16(7).tobytes())
    with open(point / "w.npy", "rb", buffering=0) as file:
        start = file.read(1000)
        cli.ok("commit", point)
        assert (start + file.read()).endswith(expected.tobytes())
    assert load_file(path)["b"].tolist() == [*expected[:-1, 0].tolist(), 7]


def test_a_changed_checkpoint_is_never_computed_from(path, tmp_path):
    cli.ok("cast", path, "w", "float16")
    cli.ok("zero", path, "b")
    cli.ok("stages", "--export", path, "--to", tmp_path / "before")
    np.testing.assert_array_equal(np.load(tmp_path / "before/w.npy"), W.astype(np.float16), strict=True)
    save_file({"w": W + 1, "b": W[0].copy()}, path)
    assert "another program changed" in cli.fails("commit", path)
    assert "has changed" in cli.fails("stages", "--rebase", path)
    assert "computed w (cast)" in cli.ok("stages", "--export", path, "--to", tmp_path / "after")
    assert os.listdir(tmp_path / "after") == ["b.npy"]
    save_file({"w": W, "b": W[0].copy()}, path)
    cli.ok("stages", "--rebase", path)
    assert staging.staged(path)["w"].tolist() == W.astype(np.float16).tolist()


def test_graft_can_link_and_gc_then_spares_the_source(path, tmp_path):
    for step in (1, 2):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        save_file({"x": W * step}, tmp_path / f"run/checkpoint-{step}/model.safetensors")
    cli.ok("graft", path, tmp_path / "run/checkpoint-1", "--link")
    assert staged_bytes(path) < W.nbytes / 10
    assert "staged edits read from it" in cli.run("gc", tmp_path / "run", "--keep-last", 1).out
    cli.ok("commit", path)
    assert load_file(path)["x"].tobytes() == W.tobytes()
