"""`commit --update-meta`, `fit --to X.meta` and `check`, judged by import_meta_graph, restore, run and save."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError
from ckptfs.formats.publication import BLOCKER
from ckptfs.formats.tensorflow.initial_values import initial_values
from ckptfs.formats.tensorflow.meta_graph import MetaGraph
from tests.support import cli
from tests.support.crashing import SimulatedDisk

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A trained model with both kinds of variable and a partitioned one, saved with and without shards."""
    root = tmp_path_factory.mktemp("graphs")
    for name in ("plain", "sharded"):
        (root / name).mkdir()
        with tf.Graph().as_default(), v1.Session() as session:
            with tf.device("/cpu:0"):
                kernel = v1.get_variable("dense/kernel", [2, 3])
                parts = v1.get_variable("table", [4, 2], partitioner=v1.fixed_size_partitioner(2))
            bias = v1.get_variable("dense/bias", [3], use_resource=False)
            with tf.device("/job:localhost/cpu:0"):
                v1.get_variable("spare", [5])
            output = tf.identity(tf.concat(list(parts), 0) @ kernel + bias, "y")
            train = v1.train.AdamOptimizer().minimize(tf.reduce_sum(output**2), name="train")
            session.run(v1.global_variables_initializer())
            session.run(train)
            v1.train.Saver(sharded=name == "sharded").save(session, str(root / name / "m"), write_state=False)
    return root


@pytest.fixture
def model(saved, tmp_path, request):
    return shutil.copytree(saved / getattr(request, "param", "plain"), tmp_path / "run") / "m"


def run(prefix, train=False, save=None):
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(f"{prefix}.meta")
        saver.restore(session, str(prefix))
        if save:
            saver.save(session, str(save), write_state=False)
        if train:
            session.run("train")
        return session.run("y:0").tolist()


def keys(prefix):
    return dict(tf.train.list_variables(str(prefix)))


@pytest.mark.parametrize("model", ["plain", "sharded"], indirect=True)
def test_a_renamed_model_restores_trains_and_saves_under_the_new_names(model):
    expected = run(model, train=True)
    cli.ok("mv", model, "dense", "body")
    cli.ok("rename", model, "^table", "embedding")
    assert any("--update-meta" in warning for warning in cli.data("status", model)["warnings"])
    assert not cli.data("commit", model, "--update-meta")["warnings"]
    assert run(model, train=True, save=model.with_name("again")) == expected
    assert keys(model.with_name("again")) == keys(model) and {"body/kernel", "embedding"} <= keys(model).keys()
    assert not cli.data("check", model)["findings"]


@pytest.mark.parametrize("model", ["plain", "sharded"], indirect=True)
def test_a_stripped_copy_restores_runs_and_saves(model):
    expected, new, before = run(model), model.with_name("new"), Path(f"{model}.meta").read_bytes()
    cli.ok("strip", model)
    cli.ok("rm", model, "spare")
    (warning,) = cli.data("commit", model, "--to", model.with_name("bare"))["warnings"]
    assert warning.startswith("not carried over: m.meta") and not model.with_name("bare.meta").exists()
    cli.ok("commit", model, "--to", new, "--update-meta")
    assert run(new, save=model.with_name("again")) == expected == run(model.with_name("again"))
    assert keys(model.with_name("again")) == keys(new) and len(keys(new)) == 3
    assert Path(f"{model}.meta").read_bytes() == before


def test_a_graph_that_an_earlier_deletion_left_stale_is_found_and_mended(model):
    expected = run(model)
    cli.ok("strip", model)
    cli.ok("commit", model)
    assert "m.meta: cannot restore" in cli.run("check", model).out
    assert "no value" in cli.fails("fit", model, "--to", f"{model}.meta", "--init")
    cli.ok("commit", model, "--update-meta")
    assert run(model) == expected


def test_fit_finds_the_names_that_the_graph_has(model):
    expected = run(model)
    cli.ok("mv", model, "dense", "dense_1")
    cli.ok("commit", model)
    assert "earlier commit" in cli.fails("commit", model, "--update-meta")
    assert cli.run("fit", model, "--to", f"{model}.meta").status == 1
    cli.ok("fit", model, "--to", f"{model}.meta", "--rename")
    assert not cli.data("commit", model)["warnings"]
    assert run(model) == expected


def test_what_a_graph_cannot_follow_is_refused(model):
    cli.ok("cast", model, "spare", "float16")
    assert "only renames and deletions" in cli.fails("commit", model, "--update-meta")
    cli.ok("undo", model)
    cli.ok("mv", model, "beta2_power", "beta3_power")
    cli.ok("mv", model, "beta1_power", "beta2_power")
    assert "unclear" in cli.fails("commit", model, "--update-meta")


def test_after_a_crash_the_graph_fits_its_tensors_or_cannot_be_parsed(model, state_dir):
    meta, old = Path(f"{model}.meta"), keys(model)
    before = meta.read_bytes()
    cli.ok("mv", model, "spare", "extra")

    def commit():
        cli.ok("commit", model, "--update-meta")

    def check():
        assert meta.read_bytes() == BLOCKER or (meta.read_bytes() == before) == (keys(model) == old)

    def recover():
        commit()
        assert "extra" in keys(model) and MetaGraph(str(meta)).wanted.keys() == keys(model).keys()

    with SimulatedDisk(model.parent, state_dir.parent) as disk:
        assert disk.crash_everywhere(commit, check, recover) > 4


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(0.6, 0.999), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mutated_graph_is_read_or_refused(saved, mutations):
    data = np.fromfile(saved / "sharded/m.meta", np.uint8)
    for place, byte in mutations:
        data[int(place * data.size)] = byte
    data.tofile(saved / "mutated.meta")
    assert all(isinstance(value, float) for value in initial_values(str(saved / "mutated")).values())
    try:
        assert MetaGraph(str(saved / "mutated.meta")).rewritten({"spare": None, "table": "other"})
    except CkptfsError as error:
        assert str(error)


def test_the_command_that_outdates_the_graph_says_so_once(model):
    assert "--update-meta" not in str(cli.run("zero", model, "spare"))
    assert "--update-meta" in str(cli.run("mv", model, "dense", "body"))
    assert "--update-meta" not in str(cli.run("mv", model, "spare", "unused"))
