"""Edits whose checkpoint is gone are named, and no other step is written in its place unnoticed."""

import shutil

import numpy as np
import pytest

from tests.support import cli, staging

LAYOUTS = {"files": "step_{}.npz", "directories": "checkpoint-{}/model.npz"}


@pytest.fixture(params=[(layout, left) for layout in LAYOUTS for left in (1, 2)], ids=str)
def rotated(request, tmp_path):
    """A run, its step that was edited and then deleted, and its latest step."""
    layout, left = request.param
    steps = [tmp_path / "run" / LAYOUTS[layout].format(number) for number in range(1, 2 + left)]
    for step in steps:
        step.parent.mkdir(parents=True, exist_ok=True)
        np.savez(step, **staging.values(seed=steps.index(step)))
        if step is steps[0]:
            cli.ok("rm", tmp_path / "run", "big")
    shutil.rmtree(steps[0].parent) if layout == "directories" else steps[0].unlink()
    return tmp_path / "run", steps[0], steps[-1]


def test_the_run_is_not_written_without_the_edits(tmp_path, rotated):
    run, gone, _ = rotated
    out = tmp_path / "out.npz"
    for verb, *rest in [("commit",), ("commit", "--to", out), ("convert", out), ("save", "/", out)]:
        assert f"{gone}, which is gone" in cli.fails(verb, run, *rest)
    assert not out.exists()
    cli.ok("stages", "--drop", gone)
    assert "Nothing to commit" in cli.ok("commit", run)


def test_other_commands_name_them(rotated):
    run, gone, latest = rotated
    for words in [("status", run), ("ls", run), ("discard", run), ("status", latest), ("commit", latest)]:
        result = cli.run(*words)
        assert result.status == 0
        assert f"{gone}, which is gone" in (result.out if words[0] == "status" else result.err)
    assert "stages --rebase" in cli.fails("commit", gone)
    assert "which is gone" not in cli.run("ls", latest).err


def test_edits_that_were_made_again_commit(rotated):
    run, gone, latest = rotated
    cli.ok("rm", run, "big")
    assert str(gone) in cli.run("commit", run).err
    assert "big" not in np.load(latest)


def test_a_checkpoint_that_was_moved_is_told_of_its_edits(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    np.savez(tmp_path / "a/b/model.npz", **staging.values())
    cli.ok("rm", tmp_path / "a/b/model.npz", "big")
    moved = (tmp_path / "a/b/model.npz").rename(tmp_path / "final.npz")
    assert "stages --rebase" in cli.run("commit", moved).err
    assert "stages --rebase" in cli.fails("commit", tmp_path / "a/b")
