"""`layers`, swaps and `resize` on Keras models, judged by training on against the same change made in code."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.cli import data, fails, ok

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = np.sin(np.arange(20, dtype="f4")).reshape(5, 4), np.ones((5, 2), "f4")
NAMES = ["a", "act", "b", "bn", "c", "head"]
both = pytest.mark.parametrize("lib", [keras, tf_keras], ids=["keras3", "tf_keras"])


def build(lib, names=NAMES, functional=False, units=2):
    def layer(kind, name):
        if kind == "act":
            return lib.layers.Activation("tanh", name=name)
        if kind == "bn":
            return lib.layers.BatchNormalization(name=name)
        return lib.layers.Dense(units if kind == "head" else 4, "tanh", name=name)

    layers = [layer(name, name + "_1" * (name in names[:n])) for n, name in enumerate(names)]
    value = inputs = lib.Input((4,))
    for one in layers if functional else ():
        value = one(value)
    model = lib.Model(inputs, value) if functional else lib.Sequential([inputs, *layers])
    model.compile(lib.optimizers.Adam(0.05), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


def trained(lib, **how):
    model = build(lib, **how)
    model.train_on_batch(X, Y)
    return model


def moments(model, name):
    pairs = zip(model.trainable_variables, model.optimizer._momentums, model.optimizer._velocities, strict=True)
    own = model.get_layer(name).trainable_variables
    return [moment for weight, *two in pairs if any(weight is other for other in own) for moment in two]


def assert_resumes(lib, loaded, old, names):
    new = build(lib, names)
    new.optimizer.iterations.assign(1)
    for layer, name in zip(new.layers, names, strict=True):
        layer.set_weights(old.get_layer(name).get_weights())
        for target, source in zip(moments(new, layer.name), moments(old, name), strict=True):
            target.assign(source)
    loaded.run_eagerly = True
    for model in (new, loaded):
        model.train_on_batch(X, Y)
    np.testing.assert_array_equal(loaded(X), new(X))


ORDERS = [["a", "act", "bn", "c", "head"], ["c", "bn", "b", "b", "act", "a", "head"]]


@both
@pytest.mark.parametrize(("names", "functional"), [(ORDERS[0], False), (ORDERS[1], False), (ORDERS[1], True)])
def test_an_archive_loads_and_resumes(tmp_path, lib, names, functional):
    (old := trained(lib, functional=functional)).save(path := tmp_path / "m.keras")
    assert "warning" not in ok("layers", path, "--keep", ",".join(names)) + ok("status", path)
    ok("commit", path)
    assert [layer["name"].split("_")[0] for layer in data("layers", path)["stacks"][0]["layers"]] == names
    assert_resumes(lib, lib.models.load_model(path), old, names)


@both
def test_a_legacy_model_loses_a_layer(tmp_path, lib):
    (old := trained(lib)).save(path := str(tmp_path / "m.h5"))
    assert "warning" not in ok("layers", path, "--drop", "b")
    ok("commit", path)
    loaded = lib.models.load_model(path, compile=lib is tf_keras)
    for name in ORDERS[0]:
        np.testing.assert_equal(loaded.get_layer(name).get_weights(), old.get_layer(name).get_weights())
    if lib is tf_keras:
        assert_resumes(lib, loaded, old, ORDERS[0])


@both
def test_a_file_of_weights_loses_a_layer(tmp_path, lib):
    (old := trained(lib)).save_weights(path := str(tmp_path / "m.weights.h5"))
    assert "layers/dense" in ok("layers", path, "--drop", "1")
    ok("commit", path)
    (loaded := build(lib, ORDERS[0])).load_weights(path)
    assert_resumes(lib, loaded, old, ORDERS[0])


@both
@pytest.mark.parametrize("names", ORDERS)
def test_an_object_checkpoint_resumes(tmp_path, lib, names):
    old, path = trained(lib), str(tmp_path / "ckpt")
    tf.train.Checkpoint(model=old, optimizer=old.optimizer).write(path)
    # Keras 3 counts the input and all layers, and tf_keras those with weights.
    counted = ["input", *NAMES] if lib is keras else [name for name in NAMES if name != "act"]
    keep = [str(counted.index(name)) for name in ["input", *names] if name in counted]
    said = ok("layers", path, "--keep", ",".join(keep)) + ok("status", path)
    assert "remove it too" not in said
    assert "keep their numbers" not in said
    ok("commit", path)
    loaded = build(lib, names)
    tf.train.Checkpoint(model=loaded, optimizer=loaded.optimizer).read(path).expect_partial()
    assert_resumes(lib, loaded, old, names)


@both
@pytest.mark.parametrize("kind", ["m.keras", "ckpt"])
def test_moments_follow_a_swap_by_mv(tmp_path, lib, kind):
    old, path, loaded = trained(lib), str(tmp_path / kind), build(lib)
    if kind == "ckpt":
        tf.train.Checkpoint(model=old, optimizer=old.optimizer).write(path)
        a, c = (
            layer["path"]
            for layer in data("layers", path)["stacks"][0]["layers"]
            if layer["parameters"] == 20 and layer["number"] != (3 if lib is keras else 1)
        )
    else:
        old.save(path)
        a, c = "layers/dense", "layers/dense_2"
    for source, dest in [(a, "t"), (c, a), ("t", c)]:
        ok("mv", path, source, dest)
    ok("commit", path)
    if kind == "ckpt":
        tf.train.Checkpoint(model=loaded, optimizer=loaded.optimizer).read(path).expect_partial()
    else:
        loaded = lib.models.load_model(path)
    assert_resumes(lib, loaded, old, ["c", "act", "b", "bn", "a", "head"])


@both
@pytest.mark.parametrize("kind", ["m.keras", "m.h5"])
def test_resize_updates_the_configuration(tmp_path, lib, kind):
    (old := trained(lib)).save(path := str(tmp_path / kind))
    assert "will fail" in ok("resize", path, "c/kernel", "--axis", "1", "--size", "6")
    ok("resize", path, "c/bias", "--axis", "0", "--size", "6")
    ok("resize", path, "head/kernel", "--axis", "0", "--size", "6")
    assert not data("status", path)["warnings"]
    ok("commit", path)
    loaded = lib.models.load_model(path, compile=kind == "m.keras" or lib is tf_keras)
    assert loaded.get_layer("c").units == 6
    np.testing.assert_allclose(loaded(X), old(X), atol=1e-6)
    if kind == "m.keras":
        np.testing.assert_array_equal(moments(loaded, "c")[0].numpy()[:, :4], moments(old, "c")[0])


def test_a_correct_resize_of_an_object_checkpoint_draws_no_warning(tmp_path):
    old, path = trained(tf_keras), str(tmp_path / "ckpt")
    tf.train.Checkpoint(model=old, optimizer=old.optimizer).write(path)
    assert not data("resize", path, "model/layer_with_weights-4/kernel", "--axis", "1", "--size", "3")["warnings"]


def test_a_model_that_is_no_chain_is_said_not_to_load(tmp_path):
    inputs = keras.Input((4,))
    branches = [keras.layers.Dense(4, name=name)(inputs) for name in "ab"]
    keras.Model(inputs, keras.layers.Add()(branches)).save(path := tmp_path / "m.keras")
    assert "will not load" in ok("layers", path, "--drop", "a")


def test_state_of_some_of_several_equal_layers_is_not_guessed_at(tmp_path):
    model = build(keras, ["a", "b", "c", "head"])
    model.get_layer("b").trainable = False
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(X, Y)
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert "cannot tell which layers" in fails("layers", path, "--drop", "0")


def test_a_tf1_checkpoint_keeps_its_slots(tmp_path):
    def run(numbers, restore=None, save=None):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            value = tf.constant(X)
            for place, number in enumerate(numbers):
                start = np.eye(4, dtype="f4") * (number + 1)
                value = tf.tanh(value @ tf.compat.v1.get_variable(f"encoder/layer_{place}/w", initializer=start))
            train = tf.compat.v1.train.AdamOptimizer(0.05).minimize(tf.reduce_sum(value))
            saver = tf.compat.v1.train.Saver()
            saver.restore(session, restore) if restore else session.run(tf.compat.v1.global_variables_initializer())
            if save:
                session.run(train)
                saver.save(session, save, write_meta_graph=False)
            return {variable.op.name: session.run(variable) for variable in tf.compat.v1.global_variables()}

    old = run([0, 1, 2], save=(path := str(tmp_path / "model.ckpt")))
    ok("layers", path, "--keep", "2,0")
    ok("commit", path)
    for name, value in run([0, 0], restore=path).items():
        np.testing.assert_array_equal(value, old[name.replace("layer_0", "layer_2").replace("layer_1", "layer_0")])
