import numpy as np
import pytest

from ckptfs.errors import CkptfsError
from ckptfs.tensors.arrays import to_array
from tests.support.direct import arrays, commit, opened
from tests.support.tf_objects import GRAPH_KEY, moving, read_graph
from tests.support.tf_oracle import bits, load, tensorflow

# Each with what TensorFlow must be given to read it.
CHECKPOINTS = {
    "tf1-adam-rl": "model",
    "tf1-windows-path-state": "model",
    "tf1-double-slash-names": "model.ckpt-40198",
    "tf1-estimator-three-steps": "model.ckpt-1000",
    "tf1-session-bundle-v2": "export",
    "tf2-keras-save-weights": "tf_model_weights.ckpt",
    "tfv1-srcnn": "SRCNN.model-2550000",
    "tfv1-sharded-name": "export-00000-of-00001",
    "savedmodel-tf1-snappy": "variables/variables",
    "savedmodel-tf1-two-versions": "00000124/variables/variables",
    "savedmodel-tf2-fingerprint-snappy": "variables/variables",
    "savedmodel-tf2-no-variables": "variables/variables",
    "savedmodel-tf2-lstm": "variables/variables",
    "savedmodel-tf2-decision-forest": "variables/variables",
}


def values(prefix):
    return {key: value for key, value in load(prefix).items() if key != GRAPH_KEY}


@pytest.mark.parametrize(("name", "prefix"), CHECKPOINTS.items())
def test_a_real_checkpoint_reads_as_in_tensorflow_and_survives_edits(corpus, tmp_path, name, prefix):
    directory = corpus(name)
    expected, checkpoint = values(directory / prefix), opened(directory)
    assert bits(arrays(directory)) == bits(expected) and checkpoint.findings() == []
    moves = {path: f"moved/{path}" for path in checkpoint.tensors}
    commit(directory, to=tmp_path / "out", move=moves, put={"new": np.int8(1)})
    assert set(opened(tmp_path / "out").tensors) >= {"new"} and opened(tmp_path / "out").findings() == []
    assert sorted(bits(values(tmp_path / "out")).values()) == sorted(bits(expected | {"": np.int8(1)}).values())
    if checkpoint.tensors and not name.startswith("tfv1"):
        path, tensor = next(iter(checkpoint.tensors.items()))
        expected[tensor.key] = np.ones_like(expected[tensor.key])
        commit(directory, put={path: expected[tensor.key]})
        assert bits(values(directory / prefix)) == bits(expected) and opened(directory).findings() == []


def test_a_real_keras_model_restores_after_a_layer_is_renamed_and_the_optimizer_stripped(corpus):
    tf, directory = tensorflow(), corpus("tf2-keras-save-weights")
    checkpoint, prefix = opened(directory), directory / "tf_model_weights.ckpt"
    kernel = to_array(checkpoint.tensors["layer_with_weights-3/kernel"])
    commit(directory, move=moving(directory, "layer_with_weights-3", "head"))
    checkpoint = opened(directory)
    commit(directory, delete=[path for path in checkpoint.tensors if checkpoint.structure.role(path) == "optimizer"])
    layers = {}
    for path, tensor in opened(directory).tensors.items():
        layer, name = path.split("/")
        setattr(layers.setdefault(layer, tf.Module()), name, tf.Variable(tf.zeros(tensor.shape)))
    tf.train.Checkpoint(**layers).read(str(prefix)).assert_consumed()
    assert np.array_equal(layers["head"].kernel, kernel) and len(layers) == 4
    assert not any(node.slot_variables for node in read_graph(prefix).nodes)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("broken-lfs-pointers", "git lfs pull"),
        ("broken-orbax-checkpoint-file", ".zarray is missing"),
        ("broken-missing-shard-bf16", "data-00001-of-00002: this shard is missing"),
    ],
)
def test_each_broken_download_gets_its_own_message(corpus, name, message):
    with pytest.raises(CkptfsError, match=message):
        arrays(corpus(name))
