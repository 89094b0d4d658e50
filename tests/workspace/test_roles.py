import numpy as np
import pytest

from ckptfs.workspace.roles import Roles
from tests.support import cli, explorer, staging, tf_oracle, torch_oracle

VECTOR = np.ones(2, np.float32)


def roles_in(target):
    return {row["path"]: row["role"] for row in cli.data("tensors", target)}


def test_names_count_only_as_whole_components(tmp_path):
    slots = "Adam Adam_1 adam_m Momentum RMSProp_1 Adagrad Ftrl_1 adafactor_vr m part_0/RMSProp".split()  # noqa: SIM905
    weights = ["w", "Adamant/w", "bn/moving_mean", "attention/v", "schema/w", "block/ema/conv", "MyAdam", "steps"]
    expected = {
        **dict.fromkeys(weights, "weight"),
        **{f"w/{slot}": "optimizer" for slot in slots},
        **dict.fromkeys(["beta1_power", "training/Ftrl/w/linear", "w_slot_v", "state/0/exp_avg"], "optimizer"),
        **dict.fromkeys(["w/ExponentialMovingAverage", "model_ema/w"], "ema"),
    }
    others = {"global_step": np.int64(1), "bn/num_batches_tracked": np.int64(1), "vocabulary": np.array([b"a"])}
    path = explorer.saved(tmp_path, dict.fromkeys(expected, VECTOR) | others)
    assert roles_in(path) == expected | dict.fromkeys(others, "counter") | {"vocabulary": "other"}


def test_an_averaged_model_that_stands_alone_is_the_weights(tmp_path):
    assert roles_in(explorer.saved(tmp_path, {"params_ema/w": VECTOR})) == {"params_ema/w": "weight"}


def test_the_object_graph_outranks_names(tmp_path):
    tf = tf_oracle.tensorflow()
    import tf_keras

    weight, trainer = tf.Variable(VECTOR), tf_keras.optimizers.legacy.Adam()
    trainer.apply_gradients([(tf.constant(VECTOR), weight)])
    prefix = tf.train.Checkpoint(optimizer=tf.train.Checkpoint(Adam=weight), trainer=trainer).save(tmp_path / "c")
    roles = roles_in(prefix)
    assert roles.pop("optimizer/Adam") == "weight"
    assert roles.pop("save_counter") == "counter"
    assert set(roles.values()) == {"optimizer"}
    with staging.workspace(prefix) as workspace:
        assert Roles(workspace).slots_of("optimizer/Adam") == [path for path in roles if "SLOT" in path] != []


def test_a_pytorch_optimizer_is_known_under_any_name(tmp_path):
    torch = torch_oracle.pytorch()
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"net": layer.state_dict(), "trainer": optimizer.state_dict()}, tmp_path / "c.pt")
    assert explorer.paths(tmp_path / "c.pt", "--role", "weight") == ["net/bias", "net/weight"]
    assert len(explorer.paths(tmp_path / "c.pt", "--role", "optimizer")) == 6


@pytest.mark.parametrize(
    ("average", "weight"),
    [
        ("a/w/ExponentialMovingAverage", "a/w"),
        ("train/a/w/ExponentialMovingAverage", "a/w"),
        ("ema/module/a/w", "a/w"),
        ("model_ema/aw", "model/a/w"),
    ],
)
def test_an_average_leads_to_its_weight(tmp_path, average, weight):
    with staging.workspace(explorer.saved(tmp_path, dict.fromkeys([average, weight, "b/u"], VECTOR))) as workspace:
        assert Roles(workspace).weight_of(average) == weight


def test_a_role_that_nothing_has_is_an_error_that_lists_the_others(tmp_path):
    path = explorer.saved(tmp_path)
    assert "weight, optimizer" in cli.fails("tensors", path, "enc", "--role", "ema")
    assert explorer.paths(path, "--role", "counter", "--role", "other") == ["global_step", "notes"]


@pytest.mark.parametrize(
    ("case", "slots"), [("tf1-adam-rl/model", 28), ("tf1-double-slash-names/.", 20), ("tf2-keras-save-weights/.", 16)]
)
def test_every_slot_of_a_real_checkpoint_finds_a_variable_of_its_shape(corpus, case, slots):
    directory, name = case.split("/")
    with staging.workspace(corpus(directory) / name) as workspace:
        roles, tensors = Roles(workspace), workspace.tensors
        pairs = [(variable, slot) for variable in tensors for slot in roles.slots_of(variable)]
        assert len(pairs) == slots
        assert all(tensors[variable].shape == tensors[slot].shape for variable, slot in pairs)
