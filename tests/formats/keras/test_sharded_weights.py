"""A .weights.json and its shards are one checkpoint, which Keras loads again after an edit."""

import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError
from tests.support import cli, keras_oracle
from tests.support.direct import opened


def build(keras, *names):
    return keras.Sequential(
        [keras.Input((4,)), *(keras.layers.Dense(4, bias_initializer="normal", name=n) for n in names)]
    )


@pytest.mark.parametrize("to", [None, "new.weights.json", "new.weights.h5"])
def test_keras_loads_sharded_weights_after_an_edit(tmp_path, to):
    keras, path = pytest.importorskip("keras"), tmp_path / "m.weights.json"
    old, new = build(keras, "a", "b", "head"), build(keras, "b", "head")
    old.save_weights(str(path), max_shard_size=70 / 2**30)
    new.save_weights(str(tmp_path / "fresh.weights.h5"))
    assert len(list(tmp_path.glob("m_*.weights.h5"))) > 3
    cli.ok("set", path, "head/bias", "3")
    cli.ok("fit", path, "--to", tmp_path / "fresh.weights.h5", "--rename", "--prune")
    cli.ok("commit", path, *(["--to", tmp_path / to] if to else []))
    new.load_weights(str(tmp_path / to if to else path))
    for found, expected in zip(new.get_weights(), [*old.get_weights()[2:5], np.full(4, 3)], strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_missing_shard_is_named(tmp_path):
    keras_oracle.save_sharded(path := tmp_path / "m.weights.json", {"a": np.ones(2), "b": np.ones(2)})
    assert len(cli.data("tensors", tmp_path)) == 2
    (tmp_path / "m_00001.weights.h5").unlink()
    assert "m_00001.weights.h5 is missing" in cli.fails("ls", path)


_TEXT = st.sampled_from(["m_00000.weights.h5", "../m.h5", "m.weights.json", "/", ""]) | st.text(max_size=4)
_JSON = st.recursive(st.none() | _TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=5)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_JSON)
def test_any_weight_map_opens_or_is_refused(tmp_path, weight_map):
    keras_oracle.save_sharded(path := tmp_path / "m.weights.json", {"a": np.ones(2), "b": np.ones(2)})
    path.write_text(json.dumps({"weight_map": weight_map}))
    try:
        found = set(opened(path).tensors)
    except CkptfsError as error:
        found = {"a"} if "m.weights.json" in str(error) else None
    assert found == {"a"}
