"""Flax writes, ckptfs reads and edits, and Flax restores."""

from contextlib import suppress

import ml_dtypes
import numpy as np
from hypothesis import given, settings

import ckptfs
from ckptfs.formats.flax import msgpack
from tests.support import cli, staging
from tests.support.jax_oracle import load_flax, save_flax
from tests.support.mutations import MUTATIONS, mutated
from tests.support.tf_oracle import bits

TREE = {
    "params": {"w": np.ones((2, 3), ml_dtypes.bfloat16), "list": [np.arange(3), np.arange(2.0)]},
    "loss": np.float32(0.5),
    "step": 3,
    "other": {"complex": 1j, "empty": {}, "bytes": b"\xff"},
}


def test_values_that_are_not_tensors_are_metadata_and_keep_their_types(tmp_path):
    from flax import serialization

    (path := tmp_path / "checkpoint_3").write_bytes(serialization.msgpack_serialize(TREE))
    with ckptfs.open(tmp_path) as checkpoint:
        assert checkpoint.meta["step"] == 3
        checkpoint.meta["step"], checkpoint.meta["new"] = -300, {"rates": [0.1, None, "é"]}
        checkpoint["loss"] = np.float32(2)
        checkpoint.move("params", "p")
        checkpoint.commit()
    tree = serialization.msgpack_restore(path.read_bytes())
    assert (tree["step"], tree["new"], tree["other"]) == (-300, {"rates": [0.1, None, "é"]}, TREE["other"])
    assert type(tree["loss"]) is np.float32 and tree["loss"] == 2
    assert isinstance(tree["p"]["list"], list) and tree["p"]["w"].dtype == ml_dtypes.bfloat16


def test_an_array_in_pieces_is_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("flax.serialization.MAX_CHUNK_SIZE", 64)
    monkeypatch.setattr(msgpack, "LARGEST_PIECE", 32)
    save_flax(path := tmp_path / "m.msgpack", {"w": (value := np.arange(50.0).reshape(5, 10))})
    with ckptfs.open(path) as checkpoint:
        checkpoint["v"] = -checkpoint["w"]
        checkpoint.commit()
    assert bits(load_flax(path)) == bits({"w": value, "v": -value})


def test_a_real_model_goes_through_safetensors_and_back(corpus, tmp_path):
    cli.ok("convert", path := corpus("flax-msgpack-dncnn") / "dncnn6L.mpk", tmp_path / "m.safetensors")
    cli.ok("convert", tmp_path / "m.safetensors", tmp_path / "m.msgpack")
    assert bits(load_flax(tmp_path / "m.msgpack")) == bits(load_flax(path))


def test_a_model_directory_with_flax_weights_too_still_means_the_other_weights(tmp_path):
    save_flax(tmp_path / "flax_model.msgpack", staging.values())
    (tmp_path / "config.json").write_text("{}")
    cli.ok("convert", tmp_path / "flax_model.msgpack", tmp_path / "pytorch_model.bin", "--format", "pytorch")
    assert ckptfs.formats.locate(str(tmp_path)).anchor == "pytorch_model.bin"


def test_mutated_files_are_read_or_refused(tmp_path):
    from flax import serialization

    path, sound = tmp_path / "m.msgpack", serialization.msgpack_serialize(TREE)

    @settings(max_examples=200, deadline=None, derandomize=True)
    @given(MUTATIONS)
    def check(mutations):
        path.write_bytes(mutated(sound, mutations))
        with suppress(ckptfs.CkptfsError):
            checkpoint = ckptfs.formats.open_checkpoint(ckptfs.formats.locate(str(path)))
            assert all(len(tensor.data.read()) == tensor.nbytes for tensor in checkpoint.tensors.values())
            checkpoint.write(checkpoint.review([]).changes, None, True)

    check()
