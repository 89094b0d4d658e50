"""strip, promote-ema and resize, on what real optimizers save."""

import importlib

import numpy as np
import pytest

from tests.support import cli, tf_objects, tf_oracle
from tests.support.reports import noise, npz

both_kerases = pytest.mark.parametrize("library", ["keras", "tf_keras"])


def model_of(library, classes=2, **optimizer):
    keras = importlib.import_module(library)
    layers = keras.layers
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dense(3), layers.Dense(classes)])
    if optimizer:
        model.compile(keras.optimizers.Adam(**optimizer), "mse")
        model.optimizer.build(model.trainable_variables)
    return model


def save_trained(library, prefix, use_ema):
    model = model_of(library, use_ema=use_ema)
    state = [variable for variable in model.optimizer.variables if len(variable.shape)]
    for seed, variable in enumerate([*model.weights, *state]):
        variable.assign(noise(*variable.shape, seed=seed))
    return model, checkpoint_of(model).write(str(prefix))


def checkpoint_of(model):
    return tf_oracle.tensorflow().train.Checkpoint(model=model)


def assert_equal(variables, wanted):
    for variable, value in zip(variables, wanted, strict=True):
        np.testing.assert_array_equal(variable.numpy(), np.asarray(value))


@both_kerases
def test_a_compiled_models_weights_survive_strip(tmp_path, library):
    model, path = save_trained(library, tmp_path / "c", use_ema=False)
    assert cli.data("strip", path)["bytes"] == 2 * 4 * model.count_params() + 8 + 4
    cli.ok("commit", path)
    plain = model_of(library)
    checkpoint_of(plain).read(path).assert_consumed()
    assert_equal(plain.weights, model.weights)
    assert len(tf_oracle.load(path)) == len(model.weights) + 1


@both_kerases
def test_averages_that_an_optimizer_holds_survive_strip_and_can_be_promoted(tmp_path, library):
    model, path = save_trained(library, tmp_path / "c", use_ema=True)
    averages = model.optimizer._model_variables_moving_average
    assert len(cli.data("strip", path)["removed"]) == 2 * len(model.weights)
    cli.ok("commit", path)
    assert cli.data("promote-ema", path)["without_average"] == []
    cli.ok("commit", path)
    restored = model_of(library, use_ema=True)
    checkpoint_of(restored).read(path).expect_partial()
    assert_equal(restored.weights, averages)
    assert_equal(restored.optimizer._model_variables_moving_average, averages)


@both_kerases
def test_resize_finds_state_that_is_only_numbered(tmp_path, library):
    model, path = save_trained(library, tmp_path / "c", use_ema=True)
    weights = [row["path"] for row in cli.data("tensors", path, "--role", "weight")]
    assert len(cli.data("resize", path, weights[0], "--axis", 0, "--size", 9, "--dry-run")["resized"]) == 4
    for name in weights[-2:]:
        cli.ok("resize", path, name, "--axis", -1, "--size", 5)
    cli.ok("commit", path)
    wider = model_of(library, classes=5, use_ema=True)
    checkpoint_of(wider).read(path).assert_consumed()
    for old, new in ((model.weights, wider.weights), (model.optimizer._momentums, wider.optimizer._momentums)):
        assert_equal(new[-2:], [np.pad(old[-2].numpy(), [(0, 0), (0, 3)]), np.pad(old[-1].numpy(), (0, 3))])


def test_weights_that_only_the_optimizer_leads_to_survive_strip(tmp_path):
    model, _ = save_trained("keras", tmp_path / "whole", use_ema=False)
    path = tf_oracle.tensorflow().train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "c"))
    cli.ok("strip", path)
    cli.ok("commit", path)
    stored = [value.tobytes() for key, value in tf_oracle.load(path).items() if key != tf_objects.GRAPH_KEY]
    assert sorted(stored) == sorted(weight.numpy().tobytes() for weight in model.weights)


def test_a_stripped_keras_archive_loads(tmp_path):
    import keras

    model, _ = save_trained("keras", tmp_path / "c", use_ema=False)
    model.save(tmp_path / "m.keras")
    cli.ok("strip", tmp_path / "m.keras")
    cli.ok("commit", tmp_path / "m.keras")
    assert_equal(keras.saving.load_model(tmp_path / "m.keras", compile=False).weights, model.weights)


def test_slots_go_and_averages_stay_in_an_object_graph(tmp_path):
    root, variables = tf_objects.program({"w": noise(2)})
    root.optimizer = tf_objects.slot_optimizer(variables.values(), ("m", "average"), start=1)
    path = root.write(str(tmp_path / "c"))
    assert cli.data("strip", path)["removed"] == ["w/.OPTIMIZER_SLOT/optimizer/m"]
    cli.ok("promote-ema", path)
    cli.ok("commit", path)
    root, variables = tf_objects.program({"w": noise(2)})
    root.optimizer = tf_objects.slot_optimizer(variables.values(), ("average",))
    root.read(path).assert_consumed()
    assert variables["w"].numpy().tolist() == [2, 2]


@pytest.fixture
def saved_by_a_saver(tmp_path):
    tf = tf_oracle.tensorflow()
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        w, b = v1.get_variable("Adamant/w", [4, 2]), v1.get_variable("Adamant/b", [2])
        step = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum(w * b), v1.train.get_or_create_global_step())
        average = v1.train.ExponentialMovingAverage(0.5).apply([w])
        session.run(v1.global_variables_initializer())
        session.run(step)
        session.run(average)
        return v1.train.Saver().save(session, str(tmp_path / "c"))


def test_strip_keeps_weights_averages_and_the_step(saved_by_a_saver):
    path, before = saved_by_a_saver, tf_oracle.load(saved_by_a_saver)
    kept = {
        name: before[name] for name in ("Adamant/w", "Adamant/b", "Adamant/w/ExponentialMovingAverage", "global_step")
    }
    assert "Would remove 6 tensors of optimizer state, which frees 88 B" in cli.ok("strip", path, "-n")
    assert cli.changes(path) == set()
    cli.ok("strip", path)
    cli.ok("commit", path)
    assert tf_oracle.bits(tf_oracle.load(path)) == tf_oracle.bits(kept)
    assert "no optimizer state" in cli.ok("strip", path)


def test_promotion_changes_only_the_weights_that_have_an_average(saved_by_a_saver):
    path, before = saved_by_a_saver, tf_oracle.load(saved_by_a_saver)
    assert cli.data("promote-ema", path)["without_average"] == ["Adamant/b"]
    cli.ok("commit", path)
    wanted = before | {"Adamant/w": before["Adamant/w/ExponentialMovingAverage"]}
    assert tf_oracle.bits(tf_oracle.load(path)) == tf_oracle.bits(wanted) != tf_oracle.bits(before)


def test_a_weight_keeps_its_dtype_when_its_averaged_model_has_another(tmp_path):
    path = npz(tmp_path / "c.npz", {"model/fc/weight": noise(3, dtype="f2"), "model_ema/fc/weight": noise(3, seed=1)})
    cli.ok("promote-ema", path)
    cli.ok("commit", path)
    assert np.load(path)["model/fc/weight"].tobytes() == noise(3, seed=1).astype("f2").tobytes()


def test_promotion_needs_exactly_one_average_to_choose(tmp_path):
    assert "has no moving averages" in cli.fails("promote-ema", npz(tmp_path / "none.npz", {"w": noise(2)}))
    names = ("w", "w/ExponentialMovingAverage", "w/ExponentialMovingAverage_1")
    assert "w: has two averages" in cli.fails("promote-ema", npz(tmp_path / "two.npz", dict.fromkeys(names, noise(2))))


def test_a_stripped_pytorch_checkpoint_loads_into_its_model(tmp_path):
    import torch

    model, path = torch.nn.Linear(3, 2), tmp_path / "c.pt"
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 3}, path)
    resized = cli.data("resize", path, "model/weight", "--axis", 0, "--size", 4, "-n")["resized"]
    assert resized == ["model/weight", "opt/state/0/exp_avg", "opt/state/0/exp_avg_sq"]
    assert len(cli.data("strip", path)["removed"]) == 6
    cli.ok("commit", path)
    loaded = torch.load(path)
    assert (loaded["epoch"], loaded["model"]["weight"].tolist()) == (3, model.weight.tolist())
