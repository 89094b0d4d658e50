import numpy as np
import pytest

from tests.support import cli, tf_oracle
from tests.support.tf_objects import GRAPH_KEY, VALUE, attach, program, slot_optimizer

SLOT = "model/w/.OPTIMIZER_SLOT/opt/average"


@pytest.fixture
def prefix(tmp_path):
    root, variables = program({"model/w": np.float32([1, 1])})
    attach(root, "opt", slot_optimizer(variables.values(), ["average"], start=5))
    return root.write(str(tmp_path / "ckpt"))


@pytest.mark.parametrize(
    ("choice", "expected"), [(["--role", "ema"], {SLOT: [5, 5]}), (["model"], {"model/w": [1, 1], SLOT: [5, 5]})]
)
def test_another_format_gets_a_slot_without_its_variable_or_optimizer(prefix, tmp_path, choice, expected):
    assert cli.data("convert", prefix, tmp_path / "out.npz", *choice)["tensors"] == len(expected)
    assert {key: value.tolist() for key, value in np.load(tmp_path / "out.npz").items()} == expected


def test_a_chosen_slot_is_converted_under_its_staged_name(prefix, tmp_path):
    cli.ok("mv", prefix, "model", "net")
    cli.ok("convert", prefix, tmp_path / "out.npz", "--role", "ema")
    assert list(np.load(tmp_path / "out.npz")) == [SLOT.replace("model", "net")]


def test_a_bundle_says_which_chosen_slots_it_cannot_hold(prefix, tmp_path):
    reply = cli.data("convert", prefix, tmp_path / "out", "model")
    assert set(tf_oracle.load(tmp_path / "out")) == {"model/w" + VALUE, GRAPH_KEY}
    assert reply["tensors"] == 1 and reply["warnings"][0].startswith(SLOT)
    assert SLOT in cli.fails("convert", prefix, tmp_path / "none", "--role", "ema")


def test_weights_that_only_a_keras_optimizer_leads_to_count_as_weights(tmp_path):
    import keras

    class Stack(keras.Model):
        def __init__(self):
            super().__init__()
            self.head, self.blocks = keras.layers.Dense(1), [keras.layers.Dense(size) for size in (2, 3)]

        def call(self, x):
            return self.head(self.blocks[1](self.blocks[0](x)))

    def built():
        model = Stack()
        model(np.ones((1, 4)))
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        return model, tf_oracle.tensorflow().train.Checkpoint(model=model)

    model, root = built()
    prefix, weights = root.write(str(tmp_path / "ckpt")), tf_oracle.bits(dict(enumerate(model.get_weights())))
    cli.ok("convert", prefix, tmp_path / "out.npz", "--role", "weight")
    assert sorted(v.shape for v in np.load(tmp_path / "out.npz").values()) == sorted(
        w.shape for w in model.get_weights()
    )
    cli.ok("convert", prefix, tmp_path / "weights", "--role", "weight")
    cli.ok("strip", prefix)
    cli.ok("commit", prefix)
    for source in (prefix, str(tmp_path / "weights")):
        fresh, root = built()
        root.read(source).expect_partial()
        assert tf_oracle.bits(dict(enumerate(fresh.get_weights()))) == weights
    cli.ok("rm", prefix, "-r", "model/head")
    assert "restore only by their place" in cli.data("status", prefix)["warnings"][0]
