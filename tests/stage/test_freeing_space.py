"""A user can see what a stage's space goes to, and free what only undo holds."""

import numpy as np
import pytest

from tests.support import cli, staging
from tests.support.kinds import KINDS

MEGABYTE = np.ones(250_000, np.float32)


@pytest.fixture
def target(tmp_path):
    return KINDS["npz"].save(tmp_path / "run", staging.values())


def megabytes():
    (stage,) = cli.data("stages")
    return {holder: round(size / 1e6) for holder, size in stage["held_by"].items()}


def test_discard_says_what_undo_still_holds_and_how_to_free_it(target, state_dir):
    staging.stage(target, put={"a": MEGABYTE})
    assert "1.0 MB for undo. To free that: undo --forget" in cli.ok("discard", target)
    assert f"ckptfs undo {target} --forget" in cli.ok("stages")
    assert cli.data("undo", target, "--forget")["freed"] >= MEGABYTE.nbytes
    assert not list(state_dir.iterdir())


def test_forgetting_on_a_mount_frees_only_what_undo_holds(target, mount, state_dir):
    point = mount(target)
    for number in range(4):
        np.save(point / "a.npy", MEGABYTE * number)
        if number == 0:
            cli.ok("snapshot", point, "first")
    (point / "notes").write_bytes(MEGABYTE.tobytes())
    assert megabytes() == {"edits": 1, "scratch": 1, "snapshots": 1, "undo": 2}
    cli.ok("undo", point, "--forget")
    assert megabytes() == {"edits": 1, "scratch": 1, "snapshots": 1, "undo": 0}
    assert len(list(state_dir.glob("*/blobs/*"))) == 3
    assert np.load(point / "a.npy")[0] == 3
