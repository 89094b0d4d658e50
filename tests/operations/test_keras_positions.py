"""Edits of files that Keras loads by position, judged by training on against the same change made in code."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.operations.test_layers_keras import NAMES, X, assert_resumes, both, build, moments, trained
from tests.support.cli import data, fails, ok

pytestmark = pytest.mark.filterwarnings("ignore")

WITHOUT_B = ["a", "act", "bn", "c", "head"]
REORDERED = ["c", "bn", "b", "act", "a", "head"]
CURE = ("--rename", "--init", "--prune")


def assert_legacy_loads(lib, path, old, names, has_state=True):
    loaded = lib.models.load_model(path, compile=lib is tf_keras)
    for layer, name in zip(loaded.layers, names, strict=True):
        np.testing.assert_equal(layer.get_weights(), old.get_layer(name).get_weights())
    if lib is tf_keras and has_state:  # Keras 3 cannot compile a legacy model that it saved itself
        assert_resumes(lib, loaded, old, names)


@both
def test_layers_of_a_legacy_model_are_swapped_by_mv(tmp_path, lib):
    (old := trained(lib)).save(path := str(tmp_path / "m.h5"))
    for source, dest in [("a", "t"), ("c", "a"), ("t", "c")]:
        ok("mv", path, f"model_weights/{source}", f"model_weights/{dest}")
    ok("commit", path)
    assert_legacy_loads(lib, path, old, ["c", "act", "b", "bn", "a", "head"])


@both
def test_layers_of_a_legacy_model_are_reordered_and_repeated(tmp_path, lib):
    (old := trained(lib)).save(path := str(tmp_path / "m.h5"))
    assert "warning" not in ok("layers", path, "--keep", ",".join(REORDERED)) + ok("commit", path)
    assert_legacy_loads(lib, path, old, REORDERED)
    assert "strip" in fails("layers", path, "--keep", "bn,a,bn,head")
    ok("strip", path)
    assert "warning" not in ok("layers", path, "--keep", "bn,a,bn,head") + ok("commit", path)
    assert_legacy_loads(lib, path, old, ["bn", "a", "bn", "head"], has_state=False)


@pytest.mark.parametrize("kind", ["m.weights.h5", "ckpt"])
def test_a_layer_dropped_by_mv_does_not_leave_its_numbered_state(tmp_path, kind):
    old, path = trained(tf_keras, names=["a", "b", "c", "head"]), str(tmp_path / kind)
    if kind == "ckpt":
        tf.train.Checkpoint(model=old, optimizer=old.optimizer).write(path)
    else:
        old.save_weights(path)
    _, b, c, head = (layer["path"] for layer in data("layers", path)["stacks"][0]["layers"])
    ok("rm", "-r", path, b)
    ok("mv", path, c, b)
    ok("mv", path, head, c)
    assert "still has their state" in fails("commit", path)
    ok("strip", path)
    ok("commit", path)


@both
@pytest.mark.parametrize("names", [WITHOUT_B, REORDERED])
def test_an_archive_that_is_fitted_loads_and_resumes(tmp_path, lib, names):
    (old := trained(lib)).save(path := str(tmp_path / "m.keras"))
    build(lib, names).save(reference := str(tmp_path / "new.keras"))
    assert "warning" not in ok("fit", path, "--to", reference, *CURE) + ok("commit", path)
    assert_resumes(lib, lib.models.load_model(path), old, names)


@both
@pytest.mark.parametrize("names", [WITHOUT_B, REORDERED])
def test_a_legacy_model_that_is_fitted_loads(tmp_path, lib, names):
    (old := trained(lib)).save(path := str(tmp_path / "m.h5"))
    build(lib, names).save(reference := str(tmp_path / "new.h5"))
    ok("fit", path, "--to", reference, *CURE)
    ok("commit", path)
    assert_legacy_loads(lib, path, old, names)


@pytest.mark.parametrize("kind", ["m.keras", "m.weights.h5"])
def test_fit_inserts_a_layer_and_keeps_the_state_of_the_others(tmp_path, kind):
    old, new = trained(keras), build(keras, ["a", "new", *NAMES[1:]])
    for model, path in ((old, tmp_path / kind), (new, tmp_path / f"new_{kind}")):
        (model.save if kind == "m.keras" else model.save_weights)(path)
    ok("fit", path := tmp_path / kind, "--to", tmp_path / f"new_{kind}", *CURE)
    ok("commit", path)
    if kind == "m.keras":
        new = keras.models.load_model(path)
    else:
        new.load_weights(path)
    assert not any(map(np.any, moments(new, "new")))
    for name in NAMES:
        np.testing.assert_equal(new.get_layer(name).get_weights(), old.get_layer(name).get_weights())
        np.testing.assert_equal(*([*map(np.array, moments(model, name))] for model in (new, old)))


def test_fit_warns_of_a_legacy_list_that_cannot_follow(tmp_path):
    trained(tf_keras).save_weights(path := str(tmp_path / "m.h5"))
    build(tf_keras, REORDERED).save_weights(reference := str(tmp_path / "new.h5"))
    assert "by_name=True" in ok("fit", path, "--to", reference)


def test_resize_changes_the_configuration_of_several_layers(tmp_path):
    (old := trained(keras, names=["a", "b", "head"])).save(path := tmp_path / "m.keras")
    ok("resize", path, "a/kernel", "a/bias", "b/kernel", "b/bias", "--axis", "-1", "--size", "6")
    ok("resize", path, "b/kernel", "head/kernel", "--axis", "0", "--size", "6")
    assert "warning" not in ok("commit", path)
    np.testing.assert_allclose(keras.models.load_model(path)(X), old(X), atol=1e-6)


def test_status_tells_of_state_that_is_stale_or_lost_and_not_of_state_that_follows(tmp_path):
    (model := build(keras)).compile(keras.optimizers.Adam(use_ema=True), "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(path := tmp_path / "m.keras")
    assert "warning" not in ok("layers", path, "--drop", "b")
    assert "moving averages" in ok("strip", path)
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert "training will not resume" in ok("rm", "-r", path, "layers/batch_normalization")


def test_after_a_swap_a_name_means_the_layer_that_keras_calls_so(tmp_path):
    trained(keras).save(path := tmp_path / "m.keras")
    for source, dest in [("dense", "t"), ("dense_2", "dense"), ("t", "dense_2")]:
        ok("mv", path, f"layers/{source}", f"layers/{dest}")
    ok("commit", path)
    ok("zero", path, "a/kernel")
    ok("commit", path)
    assert not np.any(keras.models.load_model(path).get_layer("a").kernel)
