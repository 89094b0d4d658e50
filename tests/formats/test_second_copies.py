"""Weights that a file holds twice, and a Keras configuration against its weights, judged by what the model computes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

from tests.support import cli


def served(directory, width=4):
    """The outputs by `tf.saved_model.load`, and by the session loader."""
    inputs = np.ones((1, width), "f")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(directory)).signature_def["serving_default"]
        (feed,), (fetch,) = signature.inputs.values(), signature.outputs.values()
        by_session = session.run(fetch.name, {feed.name: inputs})
    loaded = tf.saved_model.load(str(directory))
    return loaded.serve(inputs).numpy().tolist(), by_session.tolist()


@pytest.mark.parametrize("names", [("variables/2", "variables/3"), ("_all_variables/2", "_all_variables/1")])
def test_an_edit_of_either_copy_is_served_by_both_loaders(corpus, names):
    model = corpus("savedmodel-keras-duplicates")
    assert cli.data("parameters", model)["parameters"] == cli.data("info", model)["parameters"] == 30
    cli.ok("zero", model, names[0])
    cli.ok("set", model, names[1], "7")
    assert not cli.data("commit", model)["warnings"]
    assert served(model) == ([[7, 7]], [[7, 7]])


def test_copies_that_differ_are_found_and_never_made(corpus):
    model = corpus("savedmodel-keras-duplicates")
    cli.ok("set", model, "variables/3", "1")
    cli.ok("set", model, "_all_variables/1", "2")
    assert "different values" in cli.fails("commit", model)
    cli.ok("discard", model, "_all_variables/1")
    with pytest.MonkeyPatch.context() as patch:  # as another program would leave it
        patch.setattr("ckptfs.formats.tensorflow.saved_model.SavedModel.copies", lambda _: ())
        cli.ok("commit", model)
    assert "variables/3, _all_variables/1: are copies" in cli.run("check", model).out
    cli.ok("cp", model, "variables/3", "_all_variables/1", "--overwrite")
    cli.ok("commit", model)
    first, second = served(model)
    assert first == second and cli.ok("check", model)


def test_namesakes_are_paired_by_value_or_left_alone(tmp_path):
    values = [[1.0, 2.0], [3.0, 4.0], [0.0, 0.0], [0.0, 0.0]]
    lists = [[tf.Variable(value, name="bias") for value in order] for order in (values, values[::-1])]
    root = tf.train.Checkpoint(variables=lists[0], _all_variables=lists[1])
    root.write(prefix := str(tmp_path / "m"))
    cli.ok("set", prefix, "variables/0", "9")
    cli.ok("set", prefix, "variables/2", "8")
    assert "may be stored again" in cli.data("commit", prefix)["warnings"][0]
    root.read(prefix)
    assert [variable.numpy()[0] for variable in lists[1]] == [0, 0, 3, 9]


def test_a_value_that_is_baked_into_the_graph_is_warned_of(tmp_path):
    (norm := keras.layers.Normalization()).adapt(np.arange(8, dtype="f").reshape(2, 4))
    keras.Sequential([keras.Input((4,)), norm, keras.layers.Dense(2)]).export(model := tmp_path / "m", verbose=False)
    before = served(model)
    cli.ok("set", model, "variables/0", "50")
    assert "baked" in cli.data("commit", model)["warnings"][0] and served(model) == before
    cli.ok("set", model, "variables/4", "50")
    assert not cli.data("commit", model)["warnings"] and served(model) != before


class Head(keras.layers.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, inputs):
        return inputs @ keras.ops.transpose(self.table)


def language_model(is_tied=True):
    hidden = (embedding := keras.layers.Embedding(5, 3))(tokens := keras.Input((2,), dtype="int32"))
    table = embedding.embeddings if is_tied else keras.Variable(embedding.embeddings.numpy())
    return keras.Model(tokens, Head(table)(hidden))


def test_an_edit_of_a_trained_tied_embedding_is_what_loads(tmp_path):
    (model := language_model()).compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(np.int32([[0, 1]]), np.ones((1, 2, 5)))
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert cli.data("parameters", path)["parameters"] == 15
    cli.ok("set", path, "layers/embedding/vars/0", "2")
    cli.ok("commit", path)
    model.load_weights(path)
    assert (model(np.int32([[0, 1]])).numpy() == 12).all()


def test_an_edit_of_a_tied_embedding_without_an_optimizer_is_what_loads(tmp_path):
    (model := language_model()).save_weights(path := tmp_path / "m.weights.h5")
    assert cli.data("parameters", path)["parameters"] == 15
    cli.ok("set", path, "layers/embedding/vars/0", "2")
    cli.ok("commit", path)
    model.load_weights(path)
    assert (model(np.int32([[0, 1]])).numpy() == 12).all()


def test_the_state_of_a_tied_embedding_is_resized_with_it(tmp_path):
    (model := language_model()).compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(np.int32([[0, 1]]), np.ones((1, 2, 5)))
    model.save_weights(path := tmp_path / "m.weights.h5")
    cli.ok("resize", path, "layers/embedding/vars/0", "--axis", "0", "--size", "6")
    cli.ok("commit", path)
    assert [row["shape"] for row in cli.data("tensors", path) if row["shape"]] == [[6, 3]] * 4


def test_equal_values_before_the_first_step_only_bring_a_warning(tmp_path):
    (model := language_model(is_tied=False)).compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save_weights(path := tmp_path / "m.weights.h5")
    head = model.layers[-1].table.numpy()
    assert "may be stored again" in cli.ok("set", path, "layers/embedding/vars/0", "2")
    assert "cp layers/embedding/vars/0 layers/head/vars/0" in cli.data("commit", path)["warnings"][0]
    model.load_weights(path)
    assert (model.layers[-1].table.numpy() == head).all()


def test_tied_pytorch_weights_count_once_until_one_gets_a_value(tmp_path):
    table = torch.ones(5, 3)
    torch.save({"embedding.weight": table, "head.weight": table}, path := tmp_path / "m.pt")
    assert cli.data("parameters", path)["parameters"] == 15
    cli.ok("zero", path, "head/weight")
    assert cli.data("parameters", path)["parameters"] == 30


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_check_compares_weights_with_the_configuration(tmp_path, library, suffix):
    layers = library.layers
    inner = library.Sequential([layers.Dense(6), layers.BatchNormalization(center=False), layers.Dense(4)])
    shared, tokens = layers.Dense(4, use_bias=False), library.Input((5,), dtype="int32")
    hidden = layers.Conv1D(4, 2, groups=2)(layers.Embedding(9, 6)(tokens))
    hidden = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(shared(shared(inner(hidden))))
    hidden = layers.GRU(3)(layers.LSTM(2, return_sequences=True)(layers.LayerNormalization()(hidden)))
    library.Model(tokens, layers.Dense(7, name="head")(hidden)).save(path := str(tmp_path / f"m{suffix}"))
    assert cli.ok("check", path)
    bias = next(row["path"] for row in cli.data("tensors", path) if row["shape"] == [7])
    cli.ok("rm", path, bias)
    cli.ok("commit", path)
    assert "the layer head needs 2 weights" in cli.run("check", path).out
    with pytest.raises(ValueError):
        library.models.load_model(path)
