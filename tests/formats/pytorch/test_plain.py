"""The shortcut for a large, plain state dict gives what the general reader and PyTorch give."""

import io
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError
from ckptfs.formats.pytorch import format as torch_format
from ckptfs.formats.pytorch import plain
from tests.support.cli import ok
from tests.support.direct import commit, opened
from tests.support.torch_oracle import load_object, pytorch


@pytest.fixture(autouse=True)
def _small_files_take_the_shortcut(monkeypatch):
    monkeypatch.setattr(torch_format, "_MANY_MEMBERS", 1)


def network(name="model", count=12):
    """With several forms and versions, a tie, and a module whose name starts as another's does."""
    torch = pytorch()
    torch.manual_seed(0)
    layers = [
        layer
        for number in range(count)
        for layer in (torch.nn.Linear(2, 1 + number % 3), torch.nn.BatchNorm1d(2), torch.nn.ReLU())
    ]
    net = torch.nn.ModuleDict({name: torch.nn.Sequential(*layers), "modelé": torch.nn.Linear(2, 1).half()})
    net["modelé"].weight = layers[27].weight
    return net


def described(checkpoint):
    structure = checkpoint.structure
    tensors = [
        (path, tensor.key, tensor.describe(), tensor.data.read(), structure.is_in_model(path), structure.role(path))
        for path, tensor in checkpoint.tensors.items()
    ]
    rest = checkpoint.metadata(), checkpoint.unaccounted(), checkpoint.dead_bytes(), checkpoint.left_behind(None)
    return tensors, structure.ties(), checkpoint.fingerprint, *rest


def described_in_full(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "open_plain", lambda *arguments: None)
        return described(opened(path))


def is_plain(path):
    return isinstance(opened(path), plain._PlainCheckpoint)


def assert_same(found, expected):
    assert type(found) is type(expected) and list(found) == list(expected)
    assert all(found[key].equal(value) and found[key].dtype == value.dtype for key, value in expected.items())
    assert list(getattr(found, "_metadata", {}).items()) == list(getattr(expected, "_metadata", {}).items())


@pytest.mark.parametrize("spelling", ["PyTorch's", "ours"])
@pytest.mark.parametrize("kind", [lambda state: state, dict], ids=["as a module gives it", "a dict"])
def test_a_module_is_renamed_without_reading_the_pickle_in_full(torch, tmp_path, monkeypatch, spelling, kind):
    torch.save(kind(network(count=200).state_dict()), path := tmp_path / "m.pt")
    if spelling == "ours":
        commit(path, compact=True)
    assert described(opened(path)) == described_in_full(path)
    monkeypatch.setattr(plain, "read_zipped", lambda *arguments: pytest.fail("read in full"))
    for old, new in (("model", "a_longer_name"), ("a_longer_name", "é")):
        assert is_plain(path)
        ok("mv", path, old, new)
        ok("commit", path)
    assert_same(found := load_object(path), kind(network("é", 200).state_dict()))
    assert found["modelé.weight"].data_ptr() == found["é.27.weight"].data_ptr()
    assert_same(torch.load(path, mmap=True), found)


def test_a_module_goes_to_another_depth_without_reading_the_pickle_in_full(torch, tmp_path, monkeypatch):
    torch.save(network().state_dict(), path := tmp_path / "m.pt")
    monkeypatch.setattr(plain, "read_zipped", lambda *arguments: pytest.fail("read in full"))
    for old, new in (("model/30", "other/first"), ("other/first", "other/a/b"), ("model", "deep/trunk")):
        ok("mv", path, old, new)
        ok("commit", path)

    def renamed(name):
        for old, new in (("model.30", "other.a.b"), ("model", "deep.trunk")):
            if f"{name}.".startswith(f"{old}."):
                return new + name[len(old) :]
        return name

    state = network().state_dict()
    expected = OrderedDict((renamed(key), value) for key, value in state.items())
    expected._metadata = OrderedDict((renamed(name), version) for name, version in state._metadata.items())
    assert_same(load_object(path), expected)


@pytest.mark.parametrize(
    "edit",
    [
        {"move": {"model/30/bias": "model/30/offset"}},
        {"move": {"model/30/weight": "model/32/weight", "model/30/bias": "model/32/bias"}},
        {"move": {"model/30/weight": "model/new/weight", "model/30/bias": "model/new/bias"}},
        {"delete": ["model/30/weight", "model/30/bias"]},
        {"put": {"model/27/weight": np.ones((1, 2), np.float32), "added": np.ones(1, np.int32)}},
    ],
    ids=["a tensor", "onto an empty module", "an inner module", "a removal", "new values"],
)
def test_every_edit_gives_what_it_gives_without_the_shortcut(torch, tmp_path, monkeypatch, edit):
    torch.save(network().state_dict(), path := tmp_path / "m.pt")
    assert is_plain(path)
    commit(path, to=tmp_path / "quick.pt", **edit)
    monkeypatch.setattr(plain, "open_plain", lambda *arguments: None)
    commit(path, to=tmp_path / "full.pt", **edit)
    assert_same(load_object(tmp_path / "quick.pt"), load_object(tmp_path / "full.pt"))


def test_metadata_and_a_rename_are_committed_together(torch, tmp_path):
    torch.save(network().state_dict(), path := tmp_path / "m.pt")
    ok("mv", path, "model", "trunk")
    ok("meta", path, "epoch", "3")
    ok("commit", path)
    found = load_object(path)
    assert found.pop("epoch") == 3
    assert_same(found, network("trunk").state_dict())


@pytest.mark.parametrize(
    "extra",
    [
        lambda torch, state: state.update(epoch=3),
        lambda torch, state: state.update(view=torch.arange(6.0)[2:]),
        lambda torch, state: state.update(empty=torch.zeros(0)),
        lambda torch, state: state.update(learns=torch.nn.Parameter(torch.ones(1))),
        lambda torch, state: state.update(again=state["model.30.bias"]),
        lambda torch, state: state.update(inner=OrderedDict((f"w{n}", torch.ones(1)) for n in range(5))),
        lambda torch, state: state._metadata.update(odd={"version": torch.ones(1)}),
        lambda torch, state: state._metadata.update({next(iter(state)): {"version": 1}}),
    ],
    ids=["a number", "a view", "empty", "a Parameter", "one object twice", "nested", "hidden", "one key"],
)
def test_anything_else_in_the_state_dict_is_left_to_the_general_reader(torch, tmp_path, extra):
    extra(torch, state := network().state_dict())
    torch.save(state, path := tmp_path / "m.pt")
    assert not is_plain(path)


def test_a_damaged_tensor_is_renamed_and_stays_damaged(torch, tmp_path):
    state = network().state_dict()
    torch.save(state, path := tmp_path / "m.pt")
    path.write_bytes(path.read_bytes().replace(state["model.30.weight"].numpy().tobytes(), bytes(16)))
    ok("mv", path, "model", "trunk")
    ok("commit", path)
    assert is_plain(path)
    with pytest.raises(CkptfsError, match="trunk/30/weight: fails its checksum"):
        opened(path).tensors["trunk/30/weight"].data.read()


def test_a_mutated_pickle_means_the_same_with_and_without_the_shortcut(torch, tmp_path):
    torch.save(network(count=10).state_dict(), file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    whole, path, taken = members["archive/data.pkl"], tmp_path / "m.pt", []

    @settings(max_examples=120, deadline=None)
    @given(st.integers(0, len(whole) - 1), st.integers(0, 255) | st.sampled_from(b"\0\1\2a0"))
    def check(place, value):
        with zipfile.ZipFile(path, "w") as archive:
            mutant = whole[:place] + bytes([value]) + whole[place + 1 :]
            for name, data in (members | {"archive/data.pkl": mutant}).items():
                archive.writestr(name, data)
        try:
            checkpoint = opened(path)
        except CkptfsError:
            return
        if isinstance(checkpoint, plain._PlainCheckpoint):
            assert described(checkpoint) == described_in_full(path)
            taken.append(place)

    check()
    assert len(taken) > 5
