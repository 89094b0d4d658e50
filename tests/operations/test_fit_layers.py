"""After `fit`, the new model computes what the trained layers did, though their numbers have changed."""

import numpy as np
import pytest

from tests.support import cli, safetensors_oracle
from tests.support.tf_oracle import tensorflow

CURE = ("--rename", "--init", "--prune")
X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


def build(keras, names, is_named=True):
    def layer(name):
        if name == "drop":
            return keras.layers.Dropout(0.5)
        units = {"head": 2}.get(name, 4)
        return keras.layers.Dense(units, "tanh", bias_initializer="normal", name=name if is_named else None)

    model = keras.Sequential([keras.Input((4,)), *map(layer, names)])
    model.compile(keras.optimizers.Adam(), keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_variables)
    return model


def save(model, path):
    if path.suffix == ".ckpt":
        tensorflow().train.Checkpoint(model=model).write(str(path))
    else:
        model.save_weights(str(path)) if path.name.endswith("weights.h5") else model.save(str(path))
    return path


def load(model, path):
    if path.suffix == ".ckpt":
        tensorflow().train.Checkpoint(model=model).read(str(path)).assert_existing_objects_matched()
    else:
        model.load_weights(str(path))
    return model


def fitted(tmp_path, library, suffix, before, after, is_named=True):
    keras = pytest.importorskip(library)
    old, new = build(keras, before, is_named), build(keras, after, is_named)
    path, reference = save(old, tmp_path / f"old{suffix}"), save(new, tmp_path / f"new{suffix}")
    assert cli.data("fit", path, "--to", reference, *CURE)["fits"]
    cli.ok("commit", path)
    expected = X
    for name in after:
        expected = old.layers[before.index(name)](expected)
    np.testing.assert_allclose(load(new, path)(X), expected, atol=1e-6)
    return path, reference


NAMED = [
    ("keras", ".weights.h5"),
    ("keras", ".keras"),
    ("keras", ".h5"),
    ("keras", ".ckpt"),
    ("tf_keras", ".keras"),
    ("tf_keras", ".ckpt"),
]


@pytest.mark.parametrize(("library", "suffix"), NAMED)
def test_the_layers_after_a_deleted_one_keep_their_weights_and_names(tmp_path, library, suffix):
    path, reference = fitted(tmp_path, library, suffix, ["a", "b", "c", "head"], ["a", "c", "head"])
    assert cli.data("fit", path, "--to", reference)["fits"]
    if (library, suffix) != ("tf_keras", ".keras"):  # only its configuration has names
        assert cli.data("shape", path, "head/kernel")["shape"] == [4, 2]
        assert "no such tensor" in cli.fails("shape", path, "b/kernel")


@pytest.mark.parametrize("is_named", [True, False])
def test_removing_a_dropout_keeps_every_weight(tmp_path, is_named):
    fitted(tmp_path, "keras", ".ckpt", ["a", "drop", "b", "c", "head"], ["a", "b", "c", "head"], is_named)


@pytest.mark.parametrize("suffix", [".weights.h5", ".ckpt"])
def test_layers_that_change_places_go_by_name(tmp_path, suffix):
    path, reference = fitted(tmp_path, "keras", suffix, ["a", "b", "head"], ["b", "a", "head"])
    assert cli.data("fit", path, "--to", reference)["fits"]


def test_a_legacy_file_of_unnamed_layers_goes_by_sequence(tmp_path):
    fitted(tmp_path, "keras", ".h5", ["a", "drop", "b", "head"], ["a", "b", "head"], is_named=False)


def test_unnamed_layers_of_one_shape_are_not_guessed(tmp_path):
    keras = pytest.importorskip("keras")
    path = save(build(keras, ["a", "b", "c", "head"], False), tmp_path / "old.weights.h5")
    reference = save(build(keras, ["a", "c", "head"], False), tmp_path / "new.weights.h5")
    assert "which layer is which" in cli.run("fit", path, "--to", reference).out
    assert "neither names nor shapes tell" in cli.fails("fit", path, "--to", reference, *CURE)
    assert not cli.changes(path)


def stack(path, shapes):
    values = {f"net.{number}.weight": np.full(shape, number, "float32") for number, shape in shapes.items()}
    safetensors_oracle.save(str(path), values)
    return path


def test_a_sequential_without_its_dropouts_goes_by_sequence_and_no_cure_overwrites_a_layer(tmp_path):
    path = stack(tmp_path / "old.safetensors", {0: (4, 4), 2: (4, 4), 4: (2, 4)})
    reference = stack(tmp_path / "new.safetensors", {0: (4, 4), 1: (4, 4), 2: (2, 4)})
    cli.ok("fit", path, "--to", reference, *CURE)
    cli.ok("commit", path)
    found = safetensors_oracle.load(str(path))
    assert [found[f"net.{number}.weight"][0, 0] for number in range(3)] == [0, 2, 4]


def test_a_move_onto_a_leftover_needs_prune(tmp_path):
    path = stack(tmp_path / "old.safetensors", {0: (4, 4), 1: (3, 4), 2: (2, 4)})
    reference = stack(tmp_path / "new.safetensors", {0: (4, 4), 1: (2, 4)})
    assert "--prune" in cli.fails("fit", path, "--to", reference, "--rename", "--init")
    assert not cli.changes(path)


@pytest.mark.parametrize("has_prefix", [True, False])
def test_keys_that_differ_by_a_prefix_and_an_infix_are_paired(tmp_path, has_prefix):
    inner = [f"model.layers.{n}.attn.{x}_proj.lora_{side}" for n in range(3) for x in "qkv" for side in "AB"]
    ours, theirs = ("base_model.model.", "") if has_prefix else ("", "base_model.model.")
    pairs = {f"{ours}{key}.weight": f"{theirs}{key}.default.weight" for key in inner}
    for name, keys in (("old", pairs), ("new", pairs.values())):
        safetensors_oracle.save(str(tmp_path / f"{name}.safetensors"), dict.fromkeys(keys, X))
    report = cli.data("fit", tmp_path / "old.safetensors", "--to", tmp_path / "new.safetensors", "--rename")
    assert {row["from"].replace("/", "."): row["path"].replace("/", ".") for row in report["renames"]} == pairs
