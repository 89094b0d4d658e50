"""A layer's values that are not tensors do not follow a renumbering, so `layers` must not leave them behind."""

import numpy as np
import pytest

from tests.support import jax_oracle
from tests.support.cli import changes, fails, ok


def saved(kind, tmp_path, activations):
    layers = {f"layers_{n}": {"kernel": np.full(2, n, "f4"), "act": act} for n, act in enumerate(activations)}
    tree = {"params": layers, "name": "net"}
    if kind == "orbax":
        jax_oracle.save_tree(path := tmp_path / "step", tree)
        return path, lambda: jax_oracle.restore(path)
    serialization = pytest.importorskip("flax.serialization")
    (path := tmp_path / "model.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    return path, lambda: serialization.msgpack_restore(path.read_bytes())


@pytest.mark.parametrize("kind", ["flax", "orbax"])
@pytest.mark.parametrize("order", ["1,0,2", "1,2", "0,1,1,2"])
def test_layers_refuses_if_a_layer_would_get_anothers_values(kind, tmp_path, order):
    path, _ = saved(kind, tmp_path, ["gelu", "relu", "gelu"])
    assert "would have the wrong extra state" in fails("layers", path, "--keep", order)
    assert not changes(path)


@pytest.mark.parametrize("kind", ["flax", "orbax"])
def test_layers_with_equal_values_exchange_places(kind, tmp_path):
    path, load = saved(kind, tmp_path, ["gelu", "relu", "gelu"])
    ok("layers", path, "--keep", "2,1,0")
    ok("commit", path)
    found = [(layer["kernel"][0], layer["act"]) for _, layer in sorted(load()["params"].items())]
    assert found == [(2, "gelu"), (1, "relu"), (0, "gelu")]
