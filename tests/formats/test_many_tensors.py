"""The shortcuts for files of many tensors give what each format's library gives, and do spare the work."""

import pickle
from collections import OrderedDict

import h5py
import numpy as np
import pytest

from ckptfs.formats.keras import datasets, rebuild
from ckptfs.formats.pytorch import pickle_reader
from ckptfs.formats.pytorch.pickle_writer import write_pickle
from ckptfs.tensors.ranges import Memory
from tests.support import keras_oracle, torch_oracle
from tests.support.cli import ok
from tests.support.kinds import kinds
from tests.support.tf_oracle import bits


def experts(scope, count=40):
    """Those of one size differ in shape or dtype, so that none can be taken for the one before it."""
    forms = {"up": ((2, 3), "float32"), "down": ((3, 2), "float32"), "gate": ((2, 3), "int32")}
    return {
        f"{scope}/experts/{number}/{name}/weight": np.arange(number, number + 6).astype(dtype).reshape(shape)
        for number in range(count)
        for name, (shape, dtype) in forms.items()
    }


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def rename(path, old, new):
    ok("mv", path, old, new)
    ok("commit", path)


@kinds("pytorch", "dcp", "hdf5", "keras", "npz", "flax", "gguf")
def test_repeated_descriptions_survive_two_renames_and_a_conversion(kind, tmp_path):
    path = kind.save(tmp_path, experts("model"))
    rename(path, "model", "trunk")
    rename(path, "trunk", "deep/backbone")
    assert kind.bits(path) == bits(experts("deep/backbone"))
    ok("convert", path, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as found:
        assert bits({key.replace(".", "/"): found[key] for key in found}) == bits(experts("deep/backbone"))


def test_ordinary_tensors_are_read_whole_from_pytorchs_pickle_and_from_ours(tmp_path, monkeypatch):
    path = torch_oracle.save(tmp_path / "m.pt", {key.replace("/", "."): v for key, v in experts("model").items()})
    marks = count_calls(monkeypatch, pickle_reader._Reader, "pop_marked")
    ok("tensors", path)
    assert 0 < len(marks) < 2 * 35  # two for each of the first tensors, whose places in the memo take one byte
    rename(path, "model", "trunk")
    marks.clear()
    ok("tensors", path)
    assert 0 < len(marks) < 10


def test_tensors_keep_offsets_strides_and_identity_when_written_whole(tmp_path):
    torch = torch_oracle.pytorch()
    base = torch.arange(70_000.0)
    state = OrderedDict((f"model.pad{number}", torch.zeros(1)) for number in range(40))
    state["model.far"], state["model.five"] = base[66_000::3], base[300:332].reshape(2, 2, 2, 2, 2).transpose(0, 4)
    state["model.learns"] = state["model.again"] = torch.ones(2, 2, requires_grad=True)
    torch.save(state, path := tmp_path / "m.pt")
    rename(path, "model", "trunk")
    rename(path, "trunk", "model")
    found = torch_oracle.load_object(path)
    assert list(found) == list(state)
    for key, value in state.items():
        assert found[key].equal(value) and found[key].requires_grad == value.requires_grad
        assert (found[key].stride(), found[key].storage_offset()) == (value.stride(), value.storage_offset())
    assert found["model.again"] is found["model.learns"]
    assert found["model.far"].untyped_storage().data_ptr() == found["model.five"].untyped_storage().data_ptr()


def test_a_tensor_that_is_renamed_in_one_of_a_dicts_two_places_stays_one_object(tmp_path):
    torch = torch_oracle.pytorch()
    state = {"w": torch.ones(2), "b": torch.zeros(2)}
    torch.save({"model": state, "ema": state}, path := tmp_path / "m.pt")
    rename(path, "model/w", "model/v")
    found = torch_oracle.load_object(path)
    assert found["model"]["v"] is found["ema"]["w"]


class Described:
    def __init__(self, number):
        self.shape = [number % 3, [1]]


@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_that_are_read_as_one_leave_the_memo_in_step(protocol):
    objects = [Described(number) for number in range(30)]
    last = ["after them"]
    data = pickle.dumps([objects, last, last, objects[20].shape], protocol)
    document, _ = pickle_reader.read_pickle(Memory(data), alike="Described")
    assert (len(set(document.root[0])) < 6) == (protocol == 4)
    found, first, second, shape = pickle.loads(write_pickle(document, None).read())
    assert [each.shape for each in found] == [each.shape for each in objects]
    assert first is second and first == last and shape == objects[20].shape


def test_the_library_opens_one_dataset_of_each_form_and_a_rename_lays_none_out(tmp_path, monkeypatch):
    path = keras_oracle.save(tmp_path / "m.h5", experts("model"))
    opened = count_calls(monkeypatch, datasets, "_tensor_of")
    ok("tensors", path)
    assert len(opened) == 3
    built = count_calls(monkeypatch, rebuild._Builder, "build")
    with h5py.File(path, "r+") as file:
        file["model/experts/3"].attrs["note"] = "kept"
    rename(path, "model/experts/3", "other/é")
    assert not built
    with h5py.File(path) as file:
        assert file["other/é"].attrs["note"] == "kept" and "3" not in file["model/experts"]
    expected = {key.replace("model/experts/3/", "other/é/"): value for key, value in experts("model").items()}
    assert bits(keras_oracle.load(path)) == bits(expected)
    ok("check", path)


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"userblock_size": 512}, {"track_order": True}])
def test_a_rename_suits_every_layout_of_hdf5(tmp_path, options):
    with h5py.File(path := tmp_path / "m.h5", "w", **options) as file:
        file.update(experts("model", 12))
    rename(path, "model", "trunk")
    assert bits(keras_oracle.load(path)) == bits(experts("trunk", 12))
    ok("check", path)
