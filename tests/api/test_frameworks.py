"""State dicts, other frameworks' tensors, slices, and renaming by a function."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfs

VALUES = np.arange(24).reshape(2, 3, 4).astype(ml_dtypes.bfloat16)


def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).bfloat16().eval()


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


@pytest.fixture
def ck(tmp_path):
    with ckptfs.open(ckptfs.create(tmp_path / "m.safetensors", {"a/0/w": VALUES, "b": np.float32(2)})) as opened:
        yield opened
        opened.discard()


@pytest.mark.parametrize("kind", ["safetensors", "flat", "nested"])
def test_a_model_loads_the_state_dict(tmp_path, kind):
    saved, loaded, path = model(), model(), tmp_path / ("m.safetensors" if kind == "safetensors" else "m.pt")
    state = {"state_dict": saved.state_dict(), "epoch": 3} if kind == "nested" else saved.state_dict()
    (save_file if kind == "safetensors" else torch.save)(state, path)
    with ckptfs.open(path) as ck:
        scope = ck.scope("state_dict") if kind == "nested" else ck
        loaded.load_state_dict(scope.state_dict(framework="torch"), assign=True)
        assert scope.state_dict("numpy")["0.weight"].dtype == ml_dtypes.bfloat16
    inputs = torch.randn(2, 3).bfloat16()
    assert torch.equal(loaded(inputs), saved(inputs))


def test_torch_is_imported_only_when_asked_for(ck):
    code = "import ckptfs, sys; ck = ckptfs.open(sys.argv[1]); ck.state_dict('numpy'); ck['b'] = ck['b']; ck.discard()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", ck.path], check=True)


def test_what_torch_cannot_hold_is_named(tmp_path):
    with ckptfs.open(ckptfs.create(tmp_path / "m", {"words": np.array([b"a", b"bc"], object)})) as ck:
        with pytest.raises(ckptfs.Refused, match="words: is string"):
            ck.state_dict()
        assert ck.read("words", np.s_[1:]).tolist() == [b"bc"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_any_torch_tensor_can_be_assigned(ck, tmp_path, dtype):
    value = torch.arange(6).reshape(2, 3).to(dtype)
    parameter = torch.nn.Parameter(value, requires_grad=dtype.is_floating_point)
    given = {"p": parameter, "t": value.T, "scalar": value[1, 1], "empty": value[:0]}
    ck.update(given)
    ck["dlpack"] = OnlyDLPack(value)
    for found in (load_file(ck.commit(to=tmp_path / "new.safetensors")), ck.state_dict()):
        for key, wanted in (given | {"dlpack": value}).items():
            assert found[key].dtype == dtype and torch.equal(found[key].float(), wanted.float())


def test_lazy_and_sparse_tensors_give_their_values(ck):
    ck["conj"], ck["sparse"] = torch.tensor([1j]).conj(), torch.eye(2).to_sparse()
    assert (ck["conj"].tolist(), ck["sparse"].tolist()) == ([-1j], [[1, 0], [0, 1]])
    with pytest.raises(ckptfs.CkptfsError, match="meta"):
        ck["b"] = torch.empty(2, device="meta")


@pytest.mark.parametrize("index", [0, np.int64(-1), np.s_[1, 2, 3], np.s_[..., ::-2], np.s_[:, 5:], np.s_[:9, 1], ...])
def test_a_slice_is_numpy_s(ck, index):
    found = ck.read("a.0.w", index)
    assert (found.dtype, found.shape, found.tobytes()) == (VALUES.dtype, VALUES[index].shape, VALUES[index].tobytes())


@pytest.mark.parametrize("index", [2, [0, 1], True, None, np.s_[::0], (0, 0, 0, 0)])
def test_a_bad_index_is_an_error(ck, index):
    with pytest.raises(ckptfs.CkptfsError, match="a/0/w"):
        ck.read("a/0/w", index)


def test_rename_by_a_function_of_paths_or_of_keys(ck):
    assert ck.rename(lambda path: "c" if path == "b" else None) == {"b": "c"}
    assert ck.rename(lambda key: key.replace("a.0.", "z.")) == {"a/0/w": "z/w"}
    for bad in ("same", "", 3):
        with pytest.raises(ckptfs.CkptfsError):
            ck.rename(lambda _, bad=bad: bad)
    assert list(ck) == ["c", "z/w"]
