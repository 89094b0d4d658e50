"""float32 onto bfloat16 is rounded, unless commit is told to store new dtypes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfs
from tests.support import cli

FINE = np.float32([1.001, 2.002])


@pytest.fixture
def target(tmp_path):
    save_file({name: torch.ones(2, dtype=torch.bfloat16) for name in "wv"}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def assert_stored(target, is_new):
    stored, dtype = load_file(target), torch.float32 if is_new else torch.bfloat16
    assert (stored["w"].dtype, stored["v"].dtype) == (dtype, torch.bfloat16)
    assert torch.equal(stored["w"], torch.from_numpy(FINE).to(dtype))


@pytest.mark.parametrize("flags", [[], ["--keep-dtypes"], ["--new-dtypes"]], ids=str)
@pytest.mark.parametrize("verb", ["graft", "load"])
def test_a_command_stages_float32_onto_bfloat16(tmp_path, target, verb, flags):
    np.savez(tmp_path / "fine.npz", w=FINE)
    words = [tmp_path / "fine.npz", "--overwrite"] if verb == "graft" else ["/", tmp_path / "fine.npz"]
    cli.ok(verb, target, *words)
    cli.ok("commit", target, *flags)
    assert_stored(target, is_new=flags == ["--new-dtypes"])


@pytest.mark.parametrize("is_new", [False, True])
def test_an_assigned_array(target, is_new):
    with ckptfs.open(target) as checkpoint:
        checkpoint["w"], checkpoint["v"] = FINE, [3, 4]
        checkpoint.commit(new_dtypes=is_new)
    assert_stored(target, is_new)


def test_a_saved_bfloat16_tensor_that_is_loaded_again_is_not_a_new_dtype(tmp_path, target):
    cli.ok("save", target, "w", tmp_path / "w.npy")
    cli.ok("load", target, "v", tmp_path / "w.npy")
    cli.ok("commit", target, "--new-dtypes")
    assert load_file(target)["v"].dtype is torch.bfloat16


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_settles_the_dtype_and_starts_from_the_value_as_it_was_given(target, dtype):
    with ckptfs.open(target) as checkpoint:
        checkpoint["w"] = FINE
        checkpoint.cast("w", dtype)
        checkpoint.commit(new_dtypes=True)
    assert_stored(target, is_new=dtype == "float32")
