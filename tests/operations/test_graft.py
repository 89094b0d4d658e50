import os
import shutil

import numpy as np

import ckptfs
from tests.support import cli, tf_objects, tf_oracle
from tests.support.kinds import KINDS, every_kind
from tests.support.reports import noise, npz


@every_kind
def test_a_graft_from_any_format_outlives_its_source(tmp_path, kind):
    source = kind.save(tmp_path / "source", {"encoder/w": noise(3), "head/w": noise(4)})
    path = tf_objects.save(tmp_path / "c", {"w": noise(2)})
    cli.ok("graft", path, source, "encoder", "--prefix", "text/")
    shutil.rmtree(tmp_path / "source")
    cli.ok("commit", path)
    tf_objects.assert_restores(path, {"w": noise(2), "text/encoder/w": noise(3)})


def test_a_collision_needs_overwrite(tmp_path):
    path, source = npz(tmp_path / "c.npz", {"w": noise(2)}), npz(tmp_path / "s.npz", {"v": noise(1), "w": np.ones(3)})
    assert "w: already exists. Add --overwrite" in cli.fails("graft", path, source)
    said = cli.ok("graft", path, source, "--overwrite", "--dry-run")
    assert ("another shape: w" in said, "--new-dtypes: w" in said, cli.changes(path)) == (True, True, set())
    cli.ok("graft", path, source, "--overwrite")
    cli.ok("commit", path, "--new-dtypes")
    assert tf_oracle.bits(np.load(path)) == tf_oracle.bits(np.load(source))


def test_the_pattern_and_the_role_are_about_the_source(tmp_path):
    path, source = npz(tmp_path / "c.npz", {"x": 1}), npz(tmp_path / "s.npz", {"w": noise(2), "w/Adam": noise(2)})
    assert f"in {source}, x: matches no tensor" in cli.fails("graft", path, source, "x")
    cli.ok("graft", path, source, "--role", "weight")
    assert cli.changes(path) == {("added", "w")}


def test_a_checkpoint_can_be_its_own_source_while_an_earlier_step_is_staged_upon(tmp_path):
    first, second = (tf_oracle.save(tmp_path / f"c-{step}", {"w": np.float32(step)}) for step in (1, 2))
    cli.ok("zero", first, "w")
    assert "without the edits" in cli.ok("graft", first, first, "--prefix", "old")
    assert "latest step, c-2" in cli.ok("graft", first, tmp_path, "--prefix", "new")
    cli.ok("commit", first)
    assert (tf_oracle.load(first), tf_oracle.load(second)) == ({"w": 0, "old/w": 1, "new/w": 2}, {"w": 2})


def test_a_name_that_holds_the_targets_separator_keeps_its_spelling(tmp_path):
    kind = KINDS["safetensors"]
    path = kind.save(tmp_path, {"a/w": noise(2)})
    cli.ok("graft", path, tf_oracle.save(tmp_path / "s", {"v1.5/w": noise(3)}))
    cli.ok("commit", path)
    assert kind.bits(path) == tf_oracle.bits({"a/w": noise(2), "v1/5/w": noise(3)})


def test_a_damaged_source_stages_nothing(tmp_path):
    path, source = npz(tmp_path / "c.npz", {"x": 1}), tf_oracle.save(tmp_path / "s", {"a": noise(2), "b": noise(2)})
    os.truncate(f"{source}.data-00000-of-00001", 10)
    assert "truncated" in cli.fails("graft", path, source)
    assert cli.changes(path) == set()


def test_a_mount_shows_what_a_graft_and_a_cast_staged(tmp_path, mount):
    point = mount(npz(tmp_path / "c.npz", {"x": 1}))
    cli.ok("graft", point, npz(tmp_path / "s.npz", {"a": noise(400, 400), "b": noise(500, 500)}))
    cli.ok("cast", point, "**", "float16")
    cli.ok("check", point)
    np.testing.assert_array_equal(np.load(point / "b.npy"), noise(500, 500).astype("f2"), strict=True)


def test_the_api_stages_privately_and_returns_what_the_command_prints(tmp_path):
    path, source = (
        npz(tmp_path / "c.npz", {"w": noise(2), "w/Adam": noise(2)}),
        npz(tmp_path / "s.npz", {"v": noise(3)}),
    )
    with ckptfs.open(path) as checkpoint:
        assert checkpoint.stats(axis=0) == cli.data("stats", path, "--axis", 0)
        assert checkpoint.fit(path) == cli.data("fit", path, "--to", path)
        assert checkpoint.graft(source, prefix="p") == cli.data("graft", path, source, "--prefix", "p", "-n") | {
            "dry_run": False
        }
        checkpoint.strip()
        checkpoint.cast("w", np.float16)
        checkpoint.resize("p/v", axis=0, size=np.int64(1))
        assert [row["op"] for row in checkpoint.diff()["differences"]] == ["added", "retyped", "removed"]
        assert cli.changes(path) == set()
        checkpoint.commit()
    assert tf_oracle.bits(np.load(path)) == tf_oracle.bits({"w": noise(2, dtype="f2"), "p/v": noise(1)})
