import argparse
import collections
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import Refused
from ckptfs.tensors.arrays import to_array
from tests.support.cli import ok
from tests.support.direct import commit, opened, review
from tests.support.tf_oracle import bits
from tests.support.torch_oracle import flatten, load, load_object

ONES = np.ones(2, np.float32)
Pair = collections.namedtuple("Pair", "first second")


def under(path, scope):
    return [name for name in opened(path).tensors if name.startswith(scope + "/")]


def moving(path, old, new):
    """What renaming a directory comes to."""
    return {name: (new + name[len(old) :]).lstrip("/") for name in under(path, old)}


def outline(value):
    """`value` with T for each tensor."""
    if isinstance(value, dict):
        return {key: outline(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(outline, value))
    return "T" if hasattr(value, "untyped_storage") else value


def is_one_storage(*tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1


def test_a_new_value_changes_nothing_else(saved, training):
    path = saved(training)
    expected = load(path) | {"model.head.bias": ONES}
    commit(path, put={"model/head/bias": ONES})
    loaded = load_object(path, mmap=True)
    assert bits(load(path)) == bits(expected)
    assert repr(outline(loaded)) == repr(outline(training))
    assert loaded["model"]._metadata == training["model"]._metadata
    assert all(tensor.data_ptr() % 64 == 0 for tensor in flatten(loaded).values())
    assert zipfile.ZipFile(path).testzip() is None


def test_a_file_loads_when_torch_is_told_to_compute_offsets(torch, saved, training):
    from torch.utils.serialization import config

    path = saved(training)
    commit(path, put={"model/head/bias": ONES})
    with config.patch("load.calculate_storage_offsets", True):
        assert load_object(path, mmap=True)["model"]["head.bias"].tolist() == [1, 1]


def test_a_renamed_module_loads_strictly_in_order_with_its_versions(saved, training, network):
    path, renamed = saved(training), network(body="backbone")
    commit(path, move=moving(path, "model/body", "model/backbone"))
    state = load_object(path)["model"]
    renamed.load_state_dict(state, strict=True)
    assert list(state) == list(renamed.state_dict())
    assert state._metadata == renamed.state_dict()._metadata


def test_a_prefix_is_added_to_and_taken_from_every_key(torch, saved, network):
    model = network()
    path, wrapped = saved(model.state_dict()), torch.nn.ModuleDict({"module": model})
    commit(path, move={name: f"module/{name}" for name in opened(path).tensors})
    wrapped.load_state_dict(load_object(path), strict=True)
    assert load_object(path)._metadata == wrapped.state_dict()._metadata
    commit(path, move=moving(path, "module", ""))
    assert list(load_object(path)) == list(model.state_dict())
    assert load_object(path)._metadata == model.state_dict()._metadata


@pytest.mark.parametrize("wrappers", [["module"], ["module", "_orig_mod"]])
def test_a_model_that_loses_its_wrappers_keeps_its_own_version(torch, saved, network, wrappers):
    """A model that is told of an older version may expect other keys, or rebuild itself."""
    wrapped = model = network()
    model._version = 7
    for name in reversed(wrappers):
        wrapped = torch.nn.ModuleDict({name: wrapped})
    path = saved(wrapped.state_dict())
    commit(path, move=moving(path, "/".join(wrappers), ""))
    assert list(load_object(path)._metadata.items()) == list(model.state_dict()._metadata.items())


def test_a_module_that_dissolves_beside_others_does_not_give_the_model_its_version(saved, network):
    model = network()
    model._version, model.body._version = 7, 3
    path = saved(model.state_dict())
    commit(path, move=moving(path, "body", ""))
    assert load_object(path)._metadata[""] == {"version": 7}


def test_convert_keeps_the_version_of_a_model_whose_modules_are_all_renamed(saved, network, tmp_path):
    model = network(head=None)
    model._version = 7
    ok("mv", path := saved(model.state_dict()), "body", "trunk")
    ok("convert", path, tmp_path / "flat.pt")
    assert load_object(tmp_path / "flat.pt")._metadata[""] == {"version": 7}


def test_a_removed_module_leaves_no_trace(saved, network):
    path, headless = saved(network().state_dict()), network(head=None)
    commit(path, delete=under(path, "head"))
    headless.load_state_dict(load_object(path), strict=True)
    assert b"head" not in path.read_bytes()


def test_a_copied_module_loads_strictly_and_is_not_tied(torch, saved, training, network):
    path, grown = saved(training), network()
    grown.body.append(torch.nn.BatchNorm1d(4))
    commit(path, put={new: old for old, new in moving(path, "model/body/1", "model/body/3").items()})
    state = load_object(path)["model"]
    grown.load_state_dict(state, strict=True)
    assert state._metadata["body.3"] == {"version": 2}
    assert not is_one_storage(state["body.1.weight"], state["body.3.weight"])


def test_extra_state_follows_its_module(torch, saved, network):
    state = network().state_dict()
    state["head._extra_state"] = {"calls": 3}
    path = saved(state)
    commit(path, move=moving(path, "head", "top"))
    assert load_object(path)["top._extra_state"] == {"calls": 3}
    assert "top._extra_state: not a tensor" in review(path, delete=under(path, "top")).warnings[0]
    commit(path, delete=under(path, "top"))
    network(head=None).load_state_dict(load_object(path), strict=True)


def test_a_renamed_dict_takes_along_what_is_not_a_tensor(saved, training):
    path = saved(training)
    commit(path, move=moving(path, "opt", "optimizer") | moving(path, "model", "nets/student"))
    loaded = load_object(path)
    assert list(loaded) == ["epoch", "nets", "optimizer", "losses"]
    assert outline(loaded["optimizer"]) == outline(training["opt"])
    assert loaded["nets"]["student"]._metadata == training["model"]._metadata


def test_a_state_dict_moved_to_the_top_keeps_its_keys(saved, training, network):
    path = saved({"model": training["model"], "opt": training["opt"]})
    commit(path, move=moving(path, "model", ""), delete=under(path, "opt"))
    assert list(load_object(path)) == ["opt", *training["model"]]


def test_a_module_moved_out_of_a_state_dict_is_one_itself(saved, training, network):
    path = saved(training)
    commit(path, move=moving(path, "model/body", "encoder"))
    network().body.load_state_dict(load_object(path)["encoder"], strict=True)
    assert load_object(path)["encoder"]._metadata == network().body.state_dict()._metadata


def test_a_copied_state_dict_is_flat_like_its_original(saved, training, network):
    path = saved(training)
    commit(path, put={new: old for old, new in moving(path, "model", "ema").items()})
    network().load_state_dict(load_object(path)["ema"], strict=True)


def filled(torch, value):
    if isinstance(value, dict):
        return {key: filled(torch, inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(filled(torch, inner) for inner in value)
    return torch.randn(2) if value == "T" else value


@pytest.mark.parametrize(
    ("before", "edits", "after"),
    [
        ({"w": "T"}, {"put": {"a/0/b": ONES}}, {"w": "T", "a.0.b": "T"}),
        ({"a/w": "T"}, {"put": {"b/w": ONES}}, {"a/w": "T", "b/w": "T"}),
        ({"a": {"b": {"w": "T"}}}, {"put": {"c/d/w": ONES}}, {"a": {"b": {"w": "T"}}, "c": {"d": {"w": "T"}}}),
        ({0: {"m": "T"}}, {"put": {"1/m": ONES}}, {0: {"m": "T"}, 1: {"m": "T"}}),
        ({0: {"m": "T", "n": 1}}, {"move": {"0/m": "5/m"}}, {5: {"m": "T", "n": 1}}),
        ({0: "T"}, {"put": {"07": ONES, "7": ONES}}, {0: "T", "07": "T", 7: "T"}),
        ({"0": "T"}, {"put": {"1": ONES}}, {"0": "T", "1": "T"}),
        ({"a": {"x": "T"}, "w": "T"}, {"put": {"w/m": ONES}}, {"a": {"x": "T"}, "w": "T", "w.m": "T"}),
        ({"a": {"x": "T"}, "n": 1}, {"move": {"a/x": "a"}}, {"a": "T", "n": 1}),
        ({"a": {"x": "T"}, "n": {}}, {"delete": ["a/x"]}, {"n": {}}),
        ({"a": {"x": "T", "n": 1}}, {"delete": ["a/x"]}, {"a": {"n": 1}}),
        ({"a": {"x": "T"}, "b": {"y.z": "T"}}, {"move": {"a/x": "b/a/x"}}, {"b": {"y.z": "T", "a.x": "T"}}),
        ({"a": None}, {"put": {"a": ONES}}, {"a": "T"}),
        ({"a": []}, {"put": {"a/0": ONES}}, {"a": ["T"]}),
        (["T", "T", "T"], {"delete": ["0", "2"]}, [None, "T"]),
        (("T", "T"), {"delete": ["1"]}, ("T", None)),
        (["T"], {"put": {"2": ONES}}, ["T", None, "T"]),
        ([{"w": "T"}], {"put": {"1/w": ONES}}, [{"w": "T"}, {"w": "T"}]),
        ({"a": ("T", 1)}, {"move": {"a/0": "b/0"}}, {"b": ("T", 1)}),
        ("T", {"put": {"tensor": ONES}}, "T"),
        ("T", {"move": {"tensor": "w"}}, {"w": "T"}),
    ],
)
def test_an_edit_lands_in_the_right_container_with_the_right_key(torch, saved, before, edits, after):
    path = saved(filled(torch, before))
    commit(path, **edits)
    assert repr(outline(load_object(path))) == repr(after)


@pytest.mark.parametrize(
    ("before", "name", "reason"),
    [
        ({"epoch": 1}, "epoch", "not a tensor"),
        ({"a": {"x": "T"}}, "a", "not a tensor"),
        (["T"], "name", "in a list"),
        (["T"], "9999999999", "in a list"),
        ({"a/b": "T"}, "c.d", "read as another path"),
        (5, "a", "pickled object"),
    ],
)
def test_a_tensor_with_no_place_is_refused(torch, saved, before, name, reason):
    with pytest.raises(Refused, match=f"^{name}: .*{reason}"):
        commit(saved(filled(torch, before)), put={name: ONES})


def test_a_dtype_that_torch_lacks_is_refused(torch, saved):
    assert "cannot hold string" in review(saved({}), put={"s": np.array([b"x"])}).refusals[0]


@pytest.mark.parametrize("step_is_a_number", [False, True])
def test_without_its_optimizer_tensors_a_checkpoint_still_trains(torch, saved, training, network, step_is_a_number):
    if step_is_a_number:
        for state in training["opt"]["state"].values():
            state["step"] = 1
    path = saved(training)
    checkpoint = opened(path)
    roles = {name: checkpoint.structure.role(name) for name in checkpoint.tensors}
    assert roles == dict.fromkeys(under(path, "model")) | dict.fromkeys(under(path, "opt"), "optimizer")
    commit(path, delete=under(path, "opt"))
    loaded, model = load_object(path), network()
    model.load_state_dict(loaded["model"], strict=True)
    assert loaded["opt"] == {"state": {}, "param_groups": training["opt"]["param_groups"]}
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(loaded["opt"])
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    commit(path, put={"opt/state/0/exp_avg": ONES})
    assert outline(load_object(path)["opt"]["state"]) == {0: {"exp_avg": "T"}}


def test_a_whole_pickled_optimizer_can_be_stripped(torch, saved, network):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    path = saved({"o": optimizer, "model": model})
    checkpoint = opened(path)
    commit(path, delete=[name for name in checkpoint.tensors if checkpoint.structure.role(name) == "optimizer"])
    loaded = load_object(path, weights_only=False)
    model.load_state_dict(loaded["model"].state_dict(), strict=True)
    assert not loaded["o"].state
    assert list(map(id, loaded["o"].param_groups[0]["params"])) == list(map(id, loaded["model"].parameters()))


@pytest.fixture
def tied(torch, saved):
    weight = torch.randn(2)
    return saved({"wte": weight, "other": torch.randn(2), "head": weight.detach()})


def test_tied_tensors_stay_tied_through_other_edits_and_moves(tied):
    edits = {"put": {"other": ONES}, "move": {"head": "lm/head"}}
    assert not review(tied, **edits).warnings
    commit(tied, **edits)
    loaded = load_object(tied)
    assert is_one_storage(loaded["wte"], loaded["lm.head"])


def test_changing_one_of_two_tied_tensors_unties_them_with_a_warning(tied):
    before = load(tied)
    assert review(tied, put={"wte": ONES}).warnings[0].startswith("wte: no longer tied to head")
    commit(tied, put={"wte": ONES})
    assert bits(load(tied)) == bits(before | {"wte": ONES})


def test_swapping_a_tied_tensor_for_another_is_warned_of_too(tied):
    before, edits = load(tied), {"put": {"wte": "other", "other": "wte"}}
    assert review(tied, **edits).warnings[0].startswith("wte: no longer tied to head")
    commit(tied, **edits)
    assert bits(load(tied)) == bits(before | {"wte": before["other"], "other": before["wte"]})


@pytest.mark.parametrize("second", [1, 2])
def test_tied_tensors_stay_tied_if_both_get_the_same_values(tied, second):
    commit(tied, put={"wte": ONES, "head": ONES * second})
    loaded = load_object(tied)
    assert loaded["head"].tolist() == [second] * 2
    assert is_one_storage(loaded["wte"], loaded["head"]) == (second == 1)


def test_one_dict_in_two_places_is_edited_in_only_one(torch, saved):
    state = {"w": torch.zeros(2), "b": torch.zeros(2)}
    path = saved({"last": state, "best": state})
    commit(path, put={"best/w": ONES}, delete=["last/b"])
    assert bits(load(path)) == bits({"last.w": ONES * 0, "best.w": ONES, "best.b": ONES * 0})


@pytest.mark.parametrize("edits", [{"delete": ["secret"]}, {"put": {"secret": ONES}}])
@pytest.mark.parametrize("layout", ["alone", "rows", "columns"])
def test_the_bytes_of_a_deleted_or_replaced_tensor_are_gone(torch, saved, edits, layout):
    base = torch.arange(64, dtype=torch.uint8).reshape(8, 8)
    grid = base.T if layout == "columns" else base
    grid[2:6] = ord("#")
    secret = grid[2:6].clone() if layout == "alone" else grid[2:6]
    first, last = (grid[:2].clone(), grid[6:].clone()) if layout == "alone" else (grid[:2], grid[6:])
    path = saved({"first": first, "secret": secret, "last": last, "again": last.detach()})
    assert b"####" in path.read_bytes()
    commit(path, **edits)
    loaded = load_object(path)
    assert b"####" not in path.read_bytes()
    assert loaded["first"].equal(first) and loaded["last"].equal(last)
    assert is_one_storage(loaded["last"], loaded["again"])


def test_bytes_that_something_else_holds_on_to_are_warned_of(torch, saved):
    weight = torch.ones(2)
    assert "stay in the file" in review(saved({"w": weight, "by_tensor": {weight: 1}}), delete=["w"]).warnings[0]


def test_bytes_that_a_sparse_tensor_shares_are_warned_of(torch, saved):
    sparse = torch.eye(2).to_sparse()
    assert "stay in the file" in review(saved({"s": sparse, "v": sparse.values()}), delete=["v"]).warnings[0]


def test_compacting_drops_what_no_view_uses(torch, saved):
    base = torch.arange(1000.0)
    path = saved({"a": base[10:20], "b": base[15:25]})
    before = load(path)
    assert opened(path).dead_bytes() == 985 * 4
    commit(path, compact=True)
    assert bits(load(path)) == bits(before)
    assert is_one_storage(*load_object(path).values())
    assert load_object(path)["a"].untyped_storage().nbytes() == 15 * 4


def test_a_new_value_keeps_its_class_and_attributes(torch, saved):
    noted = torch.zeros(2)
    noted.note = "kept"
    path = saved({"p": torch.nn.Parameter(torch.zeros(2)), "n": torch.nn.Parameter(torch.zeros(2)), "noted": noted})
    commit(path, put={"p": ONES, "n": np.arange(2), "noted": ONES})
    loaded = load_object(path)
    assert [(type(loaded[key]), loaded[key].requires_grad) for key in "pn"] == [
        (torch.nn.Parameter, True),
        (torch.nn.Parameter, False),
    ]
    assert (loaded["noted"].note, loaded["noted"].tolist()) == ("kept", [1, 1])


def test_a_new_value_keeps_its_device(torch, saved, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path, devices = saved({"a": torch.zeros(2)}), []
    commit(path, put={"a": ONES})
    load_object(path, map_location=lambda storage, device: devices.append(device) or storage)
    assert devices == ["cuda:3"]


def test_a_whole_pickled_module_is_edited_within_what_its_class_allows(torch, saved, network):
    model = network()
    model.head.__dict__["owner"] = model
    path = saved(model)
    assert "pickled object" in review(path, put={"tail/weight": ONES}).refusals[0]
    edits = {"move": moving(path, "body", "trunk"), "delete": ["head/bias"], "put": {"head/weight": ONES}}
    assert review(path, **edits).warnings == [
        "head/bias: None will take its place in the list, tuple or object that holds it"
    ]
    commit(path, **edits)
    loaded = load_object(path, weights_only=False)
    assert [name for name, _ in loaded.named_children()] == ["trunk", "head"]
    assert (loaded.head.bias, loaded.head.weight.tolist(), loaded.head.owner) == (None, [1, 1], loaded)


def test_tensors_in_other_objects_take_new_values(torch, saved):
    t = torch.zeros(2)
    path = saved([argparse.Namespace(w=t, d={"k": t}), Pair(t, 1), collections.deque([t]), slice(t, 2)])
    names = list(opened(path).tensors)
    assert names == ["0/w", "0/d/k", "1/0", "2/0", "3/0"]
    assert "whole directory" in review(path, move={"3/0": "0/d/x"}, put={"3/1": ONES}).refusals[-1]
    commit(path, put=dict.fromkeys([*names, "0/d/new"], ONES))
    space, pair, queue, part = load_object(path, weights_only=False)
    found = space.w, space.d["k"], space.d["new"], pair.first, queue[0], part.start
    assert [tensor.tolist() for tensor in found] == [[1, 1]] * 6


NAMES = st.sampled_from(["a", "b", "0", "1"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
OUTLINES = st.recursive(
    st.sampled_from(["T", "T", "T", 5]),
    lambda inner: (
        st.dictionaries(st.sampled_from(["a", "b", "a.b", "b.0", 0, 1]), inner, min_size=1, max_size=3)
        | st.lists(inner, max_size=2)
        | st.tuples(inner)
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(before=st.dictionaries(NAMES, OUTLINES, min_size=1), data=st.data())
def test_any_edit_is_refused_or_loads_as_exactly_that_edit(tmp_path_factory, before, data):
    import torch

    path = tmp_path_factory.getbasetemp() / "random.pt"
    torch.save(filled(torch, before), path)
    old = {name: to_array(tensor) for name, tensor in opened(path).tensors.items()}
    if any("~" in name for name in old):
        return
    move = moving(path, data.draw(PATHS), data.draw(PATHS))
    if old and data.draw(st.booleans()):
        move[data.draw(st.sampled_from(list(old)))] = data.draw(PATHS)
    move = {source: new for new, source in {new: source for source, new in move.items() if new not in old}.items()}
    delete = [name for name in old if name not in move and data.draw(st.integers(0, 3)) == 3]
    put = {
        name: ONES for name in data.draw(st.lists(PATHS, max_size=2)) if name not in [*move, *move.values(), *delete]
    }
    if refusals := review(path, put=put, move=move, delete=delete).refusals:
        assert all("in a list" in refusal or "not a tensor" in refusal for refusal in refusals)
        return
    commit(path, put=put, move=move, delete=delete)
    expected = {move.get(name, name): value for name, value in old.items() if name not in delete} | put
    assert bits(load(path)) == bits({name.replace("/", "."): value for name, value in expected.items()})
    assert repr(outline(load_object(path))).count("5") == repr(before).count("5")


@pytest.mark.parametrize("copies", [["b"], ["b", "c"]])
def test_a_copy_keeps_the_old_value_when_its_source_gets_a_new_one(torch, saved, copies):
    path = saved({"a": torch.ones(3)})
    commit(path, put={"a": np.zeros(3, np.float32)} | dict.fromkeys(copies, "a"))
    assert {key: value.tolist() for key, value in torch.load(path).items()} == {"a": [0] * 3} | {
        name: [1] * 3 for name in copies
    }
