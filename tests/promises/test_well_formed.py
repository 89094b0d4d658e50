"""Promise 7: what is committed restores into a program, and what cannot be held is refused."""

import numpy as np

from tests.support import cli, staging, tf_objects
from tests.support.kinds import KINDS, SAVED_MODEL, kinds

OLD = staging.values()
EDITS = {"move": {"s/c": "t/c", "a": "t/u/a"}, "delete": ["big"], "put": {"b": np.ones((2, 3), "f4"), "n": np.int64(3)}}


def test_an_edited_checkpoint_restores_into_a_program_with_the_new_names_and_shapes(tmp_path):
    target = KINDS["tensorflow-objects"].save(tmp_path, OLD)
    staging.stage(target, **EDITS)
    cli.ok("commit", target)
    tf_objects.assert_restores(target, staging.edited(OLD, **EDITS))


@kinds("safetensors", "safetensors-shards", "pytorch")
def test_a_dtype_that_the_format_lacks_is_refused_and_stays_staged(tmp_path, kind):
    target = kind.save(tmp_path, OLD)
    before = staging.files_under(tmp_path)
    staging.stage(target, put={"words": np.array([b"some", b"text"])})
    assert "words: " in cli.fails("commit", target)
    assert (staging.files_under(tmp_path), cli.changes(target)) == (before, {("added", "words")})


def test_a_saved_model_refuses_a_rename_and_its_way_out_works(tmp_path):
    target = SAVED_MODEL.save(tmp_path, OLD)
    staging.stage(target, move={"a": "z"})
    assert "commit --to PATH" in cli.fails("commit", target)
    cli.ok("commit", target, "--to", tmp_path / "plain")
    tf_objects.assert_restores(tmp_path / "plain", staging.edited(OLD, move={"a": "z"}))


def test_an_accidental_dtype_blocks_commit_until_the_user_chooses(tmp_path):
    kind = KINDS["tensorflow"]
    target = kind.save(tmp_path, OLD)
    staging.stage(target, put={"a": np.float64([1, 2, 3, 4])})
    assert "--keep-dtypes" in cli.fails("commit", target)
    cli.ok("commit", target, "--keep-dtypes")
    assert kind.load(target)["a"].tobytes() == np.float32([1, 2, 3, 4]).tobytes()


def test_status_warns_that_a_graph_will_go_stale(tmp_path):
    target = KINDS["tensorflow"].save(tmp_path, OLD)
    (tmp_path / "model.ckpt.meta").write_bytes(b"graph")
    staging.stage(target, move={"a": "z"})
    assert any(".meta" in warning for warning in cli.data("status", target)["warnings"])
