"""Keras itself saves, and loads again after an edit."""

import h5py
import numpy as np
import pytest

from tests.support import keras_oracle as oracle
from tests.support.direct import arrays, commit, opened, review
from tests.support.tf_oracle import bits

KINDS = ["m.keras", "m.weights.h5", "m.h5"]


def build(keras):
    layers = keras.layers
    return keras.Sequential(
        [keras.Input((3,)), layers.Dense(4, name="first"), layers.Dropout(0.1), layers.Dense(2, name="last")]
    )


def save(keras, path):
    model = build(keras)
    model.compile("adam", keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_variables)
    model.save_weights(str(path)) if path.name.endswith("weights.h5") else model.save(str(path))
    return model.get_weights()


def load(keras, path):
    if not path.name.endswith("weights.h5"):
        return keras.models.load_model(str(path)).get_weights()
    model = build(keras)
    model.load_weights(str(path))
    return model.get_weights()


def same(first, second):
    return bits(dict(enumerate(first))) == bits(dict(enumerate(second)))


def optimizer_of(path):
    checkpoint = opened(path)
    return [name for name in checkpoint.tensors if checkpoint.structure.role(name) == "optimizer"]


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return __import__(request.param)


@pytest.mark.parametrize("name", KINDS)
def test_a_model_loads_after_a_new_value_and_without_its_optimizer(keras, tmp_path, name):
    weights = save(keras, path := tmp_path / name)
    assert bits(arrays(path)) == bits(oracle.load(path))
    tensors, optimizer = opened(path).tensors, optimizer_of(path)
    assert len(optimizer) >= 9 and len(tensors) - len(optimizer) == 4
    (kernel,) = (name for name, tensor in tensors.items() if tensor.shape == (3, 4) and name not in optimizer)
    weights[0] = np.full((3, 4), 7, np.float32)
    commit(path, put={kernel: weights[0]})
    assert same(load(keras, path), weights)
    assert not review(path, delete=optimizer).warnings
    commit(path, delete=optimizer)
    assert same(load(keras, path), weights) and len(oracle.load(path)) == 4


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_removing_an_optimizer_that_holds_moving_averages_is_warned_of(keras, tmp_path, name):
    model = build(keras)
    model.compile(keras.optimizers.SGD(use_ema=True), keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_variables)
    model.save(str(path := tmp_path / name))
    (warning,) = review(path, delete=optimizer_of(path)).warnings
    assert "moving averages" in warning


def test_a_renamed_layer_of_an_h5_model_still_loads(keras, tmp_path):
    weights = save(keras, path := tmp_path / "m.h5")
    commit(path, move={name: name.replace("first", "stem") for name in opened(path).tensors if "/first/" in name})
    assert same(load(keras, path), weights)
    with h5py.File(path) as file:
        assert file["model_weights"].attrs["layer_names"][0] == b"stem" and "first" not in file["model_weights"]


def test_a_removed_layer_of_an_h5_model_is_skipped_when_loading_by_name(keras, tmp_path):
    weights = save(keras, path := tmp_path / "m.h5")
    commit(path, delete=[name for name in opened(path).tensors if name.startswith("model_weights/last/")])
    model = build(keras)
    fresh = model.get_weights()
    model.load_weights(str(path), by_name=True)
    assert same(model.get_weights(), weights[:2] + fresh[2:])


def test_a_long_list_of_weights_is_kept_up_in_parts(tmp_path):
    names = [f"{number:03}" + "w" * 200 for number in range(400)]
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.attrs["layer_names"] = [b"layer"]
        file.create_group("layer").update(dict.fromkeys(names, 1.0))
        file["layer"].attrs.update(weight_names0=np.array(names[:200], "S"), weight_names1=np.array(names[200:], "S"))
    commit(path, delete=[f"layer/{names[0]}"], put={"layer/new": np.ones(1)})
    with h5py.File(path) as file:
        parts = [file["layer"].attrs[f"weight_names{number}"] for number in range(2)]
    assert np.concatenate(parts).astype(str).tolist() == [*names[1:], "new"]


def test_moves_deletions_and_new_shapes_are_warned_of_only_in_keras_files(tmp_path):
    one = np.ones(1)
    path = oracle.save(tmp_path / "m.keras", {"layers/a/vars/0": one, "optimizer/vars/0": one, "optimizer/vars/1": one})
    for edit in ({"move": {"layers/a/vars/0": "b"}}, {"delete": ["layers/a/vars/0"]}, {"delete": ["optimizer/vars/0"]}):
        assert "by position" in review(path, **edit).warnings[0]
    assert "old shape of layers/a/vars/0" in review(path, put={"layers/a/vars/0": np.ones(2)}).warnings[0]
    assert not review(path, put={"layers/a/vars/0": one * 2}).warnings
    assert not review(oracle.save(tmp_path / "plain.h5", {"w": one}), delete=["w"]).warnings


def test_roles_come_from_the_structure(tmp_path):
    roles = {
        "optimizer/inner_optimizer/vars/0": "optimizer",
        "d_optimizer/vars/0": "optimizer",
        "layers/sequential/optimizer/vars/0": "optimizer",
        "layers/learned_optimizer/vars/0": None,
        "layers/dense/vars/0": None,
        "metrics/mean/vars/0": "other",
    }
    checkpoint = opened(oracle.save(tmp_path / "m.weights.h5", dict.fromkeys(roles, np.ones(1))))
    assert {path: checkpoint.structure.role(path) for path in roles} == roles


@pytest.mark.parametrize(
    ("case", "name", "kernel"),
    [
        ("keras-v3-archive", "big.keras", "layers/dense/vars/0"),
        ("keras-h5-full-model", "linear_model.h5", "model_weights/linear/linear/w:0"),
    ],
)
def test_real_files_read_as_h5py_reads_them_and_load_after_an_edit(corpus, case, name, kernel):
    import keras

    path = corpus(case) / name
    expected = oracle.load(path)
    assert bits(arrays(path.parent)) == bits(expected)
    commit(path, put={kernel: (new := expected[kernel] + 1)}, delete=optimizer_of(path), compact=True)
    kept = {key: value for key, value in expected.items() if not key.startswith("optimizer")}
    assert bits(oracle.load(path)) == bits(kept | {kernel: new})
    if name.endswith(".keras"):
        model = keras.models.load_model(path)
    else:  # its layer is of a class that the file does not define
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.load_weights(path)
    assert same(model.get_weights()[:1], [new])
