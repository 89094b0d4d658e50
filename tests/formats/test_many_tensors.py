"""The shortcuts for files of many tensors give what each format's library gives, and do spare the work."""

import copy
import io
import pickle
import zipfile
from collections import OrderedDict

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.formats.dcp import index as dcp
from ckptfs.formats.discovery.locate import locate_directly, open_checkpoint
from ckptfs.formats.keras import datasets, rebuild
from ckptfs.formats.keras.plain_objects import PlainObjects
from ckptfs.formats.pytorch import pickle_reader
from ckptfs.formats.pytorch.edit import Edit
from ckptfs.formats.pytorch.pickle_writer import write_pickle
from ckptfs.formats.pytorch.scope_rename import with_scope_renamed
from ckptfs.formats.pytorch.sharing import Sharing
from ckptfs.formats.pytorch.storages import StorageTable, pickled
from ckptfs.tensors.changes import Change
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
    marks = count_calls(monkeypatch, pickle_reader.Reader, "pop_marked")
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


def test_headers_of_hdf5_that_repeat_are_taken_apart_once(tmp_path, monkeypatch):
    path = keras_oracle.save(tmp_path / "m.h5", values := experts("model", 100))
    parsed = count_calls(monkeypatch, PlainObjects, "_messages")
    ok("convert", path, tmp_path / "out.npz")
    assert 0 < len(parsed) < 20
    with np.load(tmp_path / "out.npz") as found:
        assert bits(dict(found)) == bits(values)


def dcp_index(keys_are_copies=False, **attributes):
    """The pickle of an index as PyTorch makes it, and the places in it."""
    torch = torch_oracle.pytorch()
    from torch.distributed.checkpoint import filesystem, metadata

    described, stored, places = {}, {}, {}
    for number in range(60):
        key, shape = f"model.é{number}", [(), (4,), (4, 300), (4, 1, 1, 70_000)][number % 4]
        corners = [(0,) * len(shape), (2, *shape[1:])][: 1 + bool(shape)]
        chunks = [metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(shape)) for corner in corners]
        described[key] = metadata.TensorStorageMetadata(metadata.TensorProperties(), torch.Size(shape), chunks)
        for rank, corner in enumerate(corners):
            places[key, corner] = place = ["a.distcp", "b.distcp"][rank], (1 << number) - 1, number * 1500
            which = metadata.MetadataIndex(key.encode().decode() if keys_are_copies else key, corner, rank)
            stored[which] = filesystem._StorageInfo(*place)
    index = metadata.Metadata(described, storage_data=stored)
    vars(index).update({name: pick(stored) for name, pick in attributes.items()})
    return pickle.dumps(index, 4), places


def read_dcp_index(directory, data):
    (directory / ".metadata").write_bytes(data)
    return dcp.read_index(storage.open_file(str(directory / ".metadata")))


def places_in(index):
    return {(key, c.corner): c.place and c.place[:3] for key, entry in index.entries.items() for c in entry.chunks}


@pytest.mark.parametrize("keys_are_copies", [False, True])
def test_rows_of_places_are_read_whole_from_pytorchs_index_and_from_ours(tmp_path, monkeypatch, keys_are_copies):
    data, places = dcp_index(keys_are_copies)
    as_nodes = count_calls(monkeypatch, dcp, "_located")
    for _ in range(2):
        index = read_dcp_index(tmp_path, data)
        assert places_in(index) == places
        data = dcp.write_index(index).read()
        found = pickle.loads(data).storage_data.items()
        assert {
            (which.fqn, tuple(which.offset)): (at.relative_path, at.offset, at.length) for which, at in found
        } == places
    assert len(as_nodes) < len(places)  # of twice as many: only the first rows, and offsets of 47 bits or more


@pytest.mark.parametrize(
    "pick",
    [
        lambda stored: stored,
        lambda stored: list(stored.values())[30],
        lambda stored: {copy.copy(which): copy.copy(at) for which, at in stored.items()},
    ],
    ids=["the table", "a row", "a like table"],
)
def test_places_that_an_index_also_has_elsewhere_are_kept_there(tmp_path, pick):
    data, places = dcp_index(extra=pick)
    index = read_dcp_index(tmp_path, data)
    assert places_in(index) == places
    assert pickle.loads(dcp.write_index(index).read()).extra == pickle.loads(data).extra


@pytest.mark.parametrize("table", ["descriptions", "places"])
def test_a_mutated_index_means_the_same_with_and_without_the_shortcut(tmp_path, table):
    whole, _ = dcp_index()
    middle = whole.index(b"storage_data")
    first, last = (middle, len(whole) - 1) if table == "places" else (whole.index("model.é9".encode()), middle)

    def outcome(data):
        try:
            index = read_dcp_index(tmp_path, data)
        except CkptfsError as error:
            return str(error)
        return places_in(index), index.unaccounted

    @settings(max_examples=120, deadline=None)
    @given(st.integers(first, last), st.integers(0, 255))
    def check(place, value):
        found = outcome(data := whole[:place] + bytes([value]) + whole[place + 1 :])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dcp, "_read_with_rows", lambda file: None)
            patch.setattr(pickle_reader.Reader, "like_objects", lambda *arguments: None)
            assert outcome(data) == found

    check()


def test_module_versions_are_read_with_their_keys_and_follow_two_renames(tmp_path, monkeypatch):
    torch = torch_oracle.pytorch()

    def model(name):
        return torch.nn.ModuleDict({name: torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(150)))})

    torch.save(model("model").state_dict(), path := tmp_path / "m.pt")
    for old, new in (("model", "trunk"), ("trunk", "body")):
        filled = count_calls(monkeypatch, pickle_reader.Reader, "set_items")
        ok("tensors", path)
        assert 0 < len(filled) < 10
        rename(path, old, new)
    found, expected = torch_oracle.load_object(path), model("body").state_dict()
    assert list(found) == list(expected) and dict(found._metadata) == dict(expected._metadata)
    assert len(set(map(id, found._metadata.values()))) == len(expected._metadata)


@pytest.mark.parametrize(
    "pick",
    [lambda state: state._metadata, lambda state: state._metadata["model.250"], vars, copy.copy],
    ids=["the table", "a version", "the attributes", "another state dict"],
)
def test_module_versions_that_a_file_also_has_elsewhere_are_kept_there(tmp_path, pick):
    torch = torch_oracle.pytorch()
    state = torch.nn.ModuleDict({"model": torch.nn.Sequential(*(torch.nn.PReLU() for _ in range(300)))}).state_dict()
    torch.save({"net": state, "other": pick(state)}, path := tmp_path / "m.pt")
    assert "Repeated" not in ok("meta", path)
    before = torch_oracle.load_object(path)["other"]
    rename(path, "net/model", "net/trunk")
    found = torch_oracle.load_object(path)
    assert list(found["net"]._metadata) == [name.replace("model", "trunk") for name in state._metadata]
    assert set(found["other"]) == set(before)
    assert getattr(found["other"], "_metadata", None) == getattr(before, "_metadata", None)


def test_what_only_looks_like_module_versions_is_edited_one_at_a_time(tmp_path):
    torch = torch_oracle.pytorch()
    table = OrderedDict((f"n{number}", {"version": 1}) for number in range(300))
    torch.save([torch.ones(1), OrderedDict(), {"_metadata": table}], path := tmp_path / "m.pt")
    ok("meta", path, "2/_metadata/n250/version", "7")
    ok("commit", path)
    assert torch_oracle.load_object(path)[2]["_metadata"] == table | {"n250": {"version": 7}}


def test_a_mutated_state_dict_means_the_same_with_and_without_the_shortcuts():
    torch = torch_oracle.pytorch()
    torch.save(torch.nn.Sequential(*(torch.nn.PReLU() for _ in range(50))).state_dict(), file := io.BytesIO())
    whole = zipfile.ZipFile(file).read("archive/data.pkl")

    def outcome(data):
        try:
            return pickled(pickle_reader.read_pickle(Memory(data), resolve=StorageTable("").resolve)[0])[0].read()
        except CkptfsError as error:
            return type(error)

    @settings(max_examples=100, deadline=None)
    @given(st.integers(whole.index(b"35.weight"), len(whole) - 1), st.integers(0, 255))
    def check(place, value):
        found = outcome(data := whole[:place] + bytes([value]) + whole[place + 1 :])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pickle_reader.Reader, "like_tensors", lambda *arguments, has_puts: None)
            patch.setattr(pickle_reader.Reader, "like_versions", lambda *arguments, has_puts: None)
            assert outcome(data) == found

    check()


def test_renaming_a_module_by_its_prefix_gives_what_placing_each_tensor_gives(tmp_path):
    torch = torch_oracle.pytorch()
    names = st.lists(st.sampled_from("abc"), min_size=1, max_size=4).map(".".join)
    new_names, taken = st.lists(st.sampled_from("abz"), min_size=1, max_size=2).map("/".join), []

    @settings(max_examples=150, deadline=None)
    @given(st.lists(names, min_size=1, max_size=6), st.lists(names, max_size=4), new_names, st.data())
    def check(keys, modules, name, data):
        state = OrderedDict((key + ".w", torch.zeros(1)) for key in keys)
        state._metadata = OrderedDict((module, {"version": n}) for n, module in enumerate(["", *modules, *keys]))
        around = [
            state,
            dict(state),
            {"m": state, "epoch": 1},
            {"m": state, "n": state},
            {"m": state, "m.a": torch.ones(1)},
        ]
        torch.save(data.draw(st.sampled_from(around)), path := tmp_path / "m.pt")
        contents = open_checkpoint(locate_directly(str(path)))._contents
        parts = next(iter(contents.tensors)).split("/")
        depth = data.draw(st.integers(1, len(parts) - 1))
        kept = max(depth - data.draw(st.sampled_from([1, 1, 1, 0, 2, 3])), 0)
        old, new = "/".join([*parts[:depth], ""]), "/".join([*parts[:kept], name, ""])
        moves = [
            Change("renamed", new + path[len(old) :], path, tensor)
            for path, tensor in contents.tensors.items()
            if path.startswith(old)
        ][: data.draw(st.sampled_from([None, None, 1]))]
        assume(not any(move.path in contents.tensors for move in moves))
        if document := with_scope_renamed(contents.tree, moves):
            edit = Edit(contents, moves, Sharing(contents, moves, compact=False, may_read=False))
            edit.check_paths()
            assert (edit.refusals, edit.warnings) == ([], [])
            assert pickled(document)[0].read() == pickled(edit.document)[0].read()
            taken.append(moves)

    check()
    assert len(taken) > 15
