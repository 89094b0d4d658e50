"""A dtype is committed to a Keras file only if the Keras that saved it can load that."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.torch import load_file

from tests.formats.keras.test_keras_models import load, save
from tests.support import cli, keras_oracle


def saved(library, path):
    keras = __import__(library)
    return keras, save(keras, path)


def assert_loads_as(keras, path, weights, dtype):
    for found, old in zip(load(keras, path), weights, strict=True):
        np.testing.assert_array_equal(found, old.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("library", "name"), [("keras", "m.h5"), ("tf_keras", "m.h5"), ("tf_keras", "m.keras")])
def test_bfloat16_is_refused_where_it_would_not_load_and_the_ways_out_work(tmp_path, library, name):
    keras, weights = saved(library, path := tmp_path / name)
    before = path.read_bytes()
    assert "blocks commit" in cli.ok("cast", path, "**", "bfloat16", "--role", "weight")
    assert "bfloat16" in cli.fails("commit", path)
    assert "bfloat16" in cli.fails("commit", path, "--to", tmp_path / f"new{path.suffix}")
    assert path.read_bytes() == before and not list(tmp_path.glob("new*"))
    cli.ok("convert", path, tmp_path / "m.safetensors", "--role", "weight")
    assert {str(value.dtype) for value in load_file(tmp_path / "m.safetensors").values()} == {"torch.bfloat16"}
    cli.ok("undo", path)
    cli.ok("cast", path, "**", "float16", "--role", "weight")
    cli.ok("commit", path)
    assert_loads_as(keras, path, weights, np.float16)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_keras_3_loads_bfloat16_from_its_own_files(tmp_path, name):
    keras, weights = saved("keras", path := tmp_path / name)
    assert "tf_keras" not in cli.ok("cast", path, "**", "bfloat16", "--role", "weight")
    cli.ok("commit", path)
    assert_loads_as(keras, path, weights, ml_dtypes.bfloat16)


def test_weights_that_do_not_name_their_keras_get_a_warning(tmp_path):
    saved("tf_keras", path := tmp_path / "m.weights.h5")
    assert "Only Keras 3 will" in cli.ok("cast", path, "**", "bfloat16")


@pytest.mark.parametrize("value", [np.ones(2, ml_dtypes.bfloat16), np.array([b"a", b"b"])])
def test_a_dtype_that_came_by_graft_is_refused_too(tmp_path, value):
    saved("tf_keras", path := tmp_path / "m.h5")
    other = keras_oracle.save(tmp_path / "other.h5", {"model_weights/last/last/bias:0": value})
    cli.ok("graft", path, other, "--overwrite")
    assert "Keras" in cli.fails("commit", path, "--new-dtypes")
