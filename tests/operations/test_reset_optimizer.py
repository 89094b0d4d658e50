"""After `reset-optimizer`, training goes on as it would with a new optimizer. Also averages and `--trainable`."""

import copy
import importlib

import numpy as np
import pytest

import ckptfs
from tests.support import cli, tf_oracle

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
Y = X[:, :1] * 2


def edited(path, *words):
    cli.ok(words[0], path, *words[1:])
    cli.ok("commit", path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("Adagrad", {"initial_accumulator_value": 0.3}),
        *((name, {}) for name in ("Adam", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop", "ASGD", "Adafactor")),
    ],
)
def test_pytorch_goes_on_as_with_a_new_optimizer(tmp_path, name, settings):
    import torch

    def trained(model, state=None):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **settings)
        if state:
            optimizer.load_state_dict(state)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.from_numpy(X)).square().mean().backward()
            optimizer.step()
        return optimizer.state_dict()

    model, path = torch.nn.Linear(4, 2), tmp_path / "run.pt"
    torch.save({"opt": trained(model), "model": model.state_dict()}, path)
    edited(path, "reset-optimizer")
    trained(expected := copy.deepcopy(model))
    trained(model, torch.load(path)["opt"])
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("has_meta", [True, False])
@pytest.mark.parametrize("name", ["Adam", "RMSProp", "Adagrad", "Ftrl"])
def test_tf1_gets_the_values_of_its_initializer(tmp_path, name, has_meta):
    tf = tf_oracle.tensorflow().compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        w = tf.get_variable("w", [40, 40])
        settings = {"beta1": 0.5} if name == "Adam" and has_meta else {}
        step = getattr(tf.train, f"{name}Optimizer")(0.1, **settings).minimize(tf.reduce_sum(w * w))
        session.run(tf.global_variables_initializer())
        state = [variable for variable in tf.global_variables() if variable is not w]
        expected, saver = session.run(state), tf.train.Saver()
        session.run(step)
        path = saver.save(session, str(tmp_path / "model"), write_meta_graph=has_meta)
        flags = ["--initial", "accumulator=0.1"] if name in ("Adagrad", "Ftrl") and not has_meta else []
        if flags:
            assert "--initial accumulator=0.1" in cli.fails("reset-optimizer", path)
        edited(path, "reset-optimizer", *flags)
        saver.restore(session, path)
        np.testing.assert_equal(session.run(state), expected)


def keras_model(keras, optimizer, frozen=False):
    layers = keras.layers
    inner = [layers.Dense(4, trainable=not frozen), layers.BatchNormalization(), layers.Dense(4), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *inner])
    model.compile(optimizer(keras), "mse", run_eagerly=True)
    return model


def save(model, path):
    if path.endswith(".ckpt"):
        tf_oracle.tensorflow().train.Checkpoint(model=model).write(path)
    else:
        (model.save_weights if path.endswith(".weights.h5") else model.save)(path)


OPTIMIZERS = {
    "averaged": lambda keras: keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5),
    "nadam": lambda keras: keras.optimizers.Nadam(0.1),
    "old nadam": lambda keras: keras.optimizers.legacy.Nadam(0.1),
    "old sgd": lambda keras: keras.optimizers.legacy.SGD(0.1, momentum=0.9),
    "momentum": lambda keras: keras.optimizers.SGD(0.01, momentum=0.9),
    "ftrl": lambda keras: keras.optimizers.Ftrl(0.1, initial_accumulator_value=0.3),
    "scaled": lambda keras: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adagrad(0.1), initial_scale=8),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "name", "file"),
    [
        *(("keras", name, "m.keras") for name in ("averaged", "nadam", "ftrl", "scaled")),
        *(("tf_keras", name, "m.keras") for name in ("averaged", "ftrl", "scaled")),
        *(("keras", "nadam", file) for file in ("m.weights.h5", "m.ckpt")),
        *(("tf_keras", name, "m.ckpt") for name in ("averaged", "old nadam", "old sgd")),
        *(("tf_keras", name, "m.h5") for name in ("averaged", "old nadam", "ftrl")),
    ],
)
def test_keras_goes_on_as_with_a_new_optimizer(tmp_path, package, name, file):
    keras, path = importlib.import_module(package), str(tmp_path / file)
    model, expected = keras_model(keras, OPTIMIZERS[name]), keras_model(keras, OPTIMIZERS[name])
    model.train_on_batch(X, Y)
    save(model, path)
    expected.set_weights(model.get_weights())
    edited(path, "reset-optimizer")
    if file == "m.ckpt":
        tf_oracle.tensorflow().train.Checkpoint(model=model).read(path).assert_consumed()
    elif file == "m.h5" or package == "tf_keras":
        model = keras.models.load_model(path)
        model.run_eagerly = True
    else:
        model.load_weights(path)
    for each in (model, expected):
        each.train_on_batch(X, Y)
        if name == "averaged":
            each.optimizer.finalize_variable_values(each.trainable_variables)
    for got, wanted in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5", "m.h5"])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_keras_file_has_its_averages_promoted(tmp_path, package, file):
    keras, path = importlib.import_module(package), str(tmp_path / file)
    model = keras_model(keras, OPTIMIZERS["averaged"], frozen=file == "m.keras")
    for _ in range(2):
        model.train_on_batch(X, Y)
    save(model, path)
    model.optimizer.finalize_variable_values(model.trainable_variables)
    expected = model.get_weights()
    assert len(cli.data("tensors", path, "--trainable")) == len(model.trainable_weights)
    edited(path, "promote-ema")
    model.load_weights(path)
    np.testing.assert_equal(model.get_weights(), expected)


@pytest.mark.filterwarnings("ignore")
def test_momentum_is_not_taken_for_averages_and_zero_warns_of_the_learning_rate(tmp_path):
    model, path = keras_model(importlib.import_module("keras"), OPTIMIZERS["momentum"]), str(tmp_path / "m.weights.h5")
    model.train_on_batch(X, Y)
    save(model, path)
    assert "has no moving averages" in cli.fails("promote-ema", path)
    (warning,) = cli.data("zero", path, "--role", "optimizer")["warnings"]
    assert warning.startswith("optimizer/vars/1: ") and "reset-optimizer" in warning


def test_trainable_leaves_out_statistics_and_state(tmp_path):
    names = ["bn/gamma", "bn/moving_mean", "norm/running_var", "bn/gamma/Adam"]
    path = ckptfs.create(tmp_path / "m.ckpt", dict.fromkeys(names, X) | {"seed": np.uint32([1, 2])})
    assert cli.data("zero", path, "--trainable")["paths"] == ["bn/gamma"]
    assert "trained weight" in cli.fails("stats", path, "norm", "--trainable")
    assert "training does not change" in cli.ok("convert", path, tmp_path / "m.npz", "--trainable")
    with ckptfs.open(path) as ck:
        assert ck.select(trainable=True) == ck.freeze(trainable=True)["paths"] == ["bn/gamma"]


def test_a_step_count_that_is_no_tensor_starts_again_too(tmp_path):
    import torch

    state = {0: {"step": 7, "exp_avg": torch.ones(2)}}
    torch.save({"opt": {"state": state, "param_groups": [{"params": [0]}]}, "step": 7}, path := tmp_path / "old.pt")
    edited(path, "reset-optimizer")
    assert (torch.load(path)["opt"]["state"][0]["step"], torch.load(path)["step"]) == (0, 7)
