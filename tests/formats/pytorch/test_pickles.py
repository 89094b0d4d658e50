import collections
import fractions
import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import FormatError, Refused
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.formats.pytorch.pickle_writer import write_pickle
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Memory
from tests.support.direct import commit, opened, survives
from tests.support.torch_oracle import load_object, pytorch

ONES = np.ones(2, np.float32)
STORAGE = b"(U\7storagectorch\nFloatStorage\nU\x010U\3cpuK\2tQ"
TENSOR = b"ctorch._utils\n_rebuild_tensor\n(" + STORAGE + b"K\0K\2\x85K\1\x85tR"


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


class SetByFunction:
    def __reduce__(self):
        return SetByFunction, (), {"x": 1}, None, None, set_state


def set_state(target, state):
    target.state = state


def rewritten(data):
    document, end = read_pickle(Memory(data))
    assert end == len(data)
    return write_pickle(document, None).read()


def holding(path, data):
    """A file with this pickle and one storage of two floats."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {"data.pkl": data, "data/0": ONES.tobytes(), "version": b"3"}.items():
            archive.writestr(f"archive/{name}", content)
    return path


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.just(1 << 3000)
VALUES = st.recursive(
    SCALARS | st.fractions() | st.sets(st.integers(0, 7)) | st.frozensets(st.integers(0, 7)),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(collections.deque)
        | st.dictionaries(SCALARS, inner)
        | st.dictionaries(st.text(), inner).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@settings(max_examples=100)
@given(value=VALUES, protocol=st.integers(1, 5))
def test_a_rewritten_pickle_loads_as_the_same_value(value, protocol):
    assert repr(pickle.loads(rewritten(pickle.dumps(value, protocol)))) == repr(value)


@pytest.mark.parametrize("protocol", [2, 5])
def test_identity_cycles_and_effects_survive(protocol):
    inner = []
    ring = (inner, fractions.Fraction(1, 3))
    inner += [ring, inner]
    value = [ring, ring[1], SetByFunction(), bytearray(b"ab"), [str(n) for n in range(300)] * 2]
    ring, third, with_state, array, many = pickle.loads(rewritten(pickle.dumps(value, protocol)))
    assert ring[0][0] is ring and ring[0][1] is ring[0] and ring[1] is third
    assert (with_state.state, array, many) == ({"x": 1}, b"ab", value[4])


def test_a_call_in_the_pickle_is_carried_through_and_never_made(torch, saved, tmp_path):
    mark = tmp_path / "was-run"
    path = saved({"w": torch.zeros(2), "call": MakesDirectory(str(mark))})
    commit(path, put={"w": ONES}, compact=True)
    assert survives(path)
    assert not mark.exists()
    assert load_object(path, weights_only=False)["w"].tolist() == [1, 1]
    assert mark.is_dir()


def test_what_loaded_with_weights_only_still_does(torch, saved):
    others = [{1, 2}, b"\xff", 1 << 70, -1, 1j, "\udc80é", torch.Size([2]), torch.float16, collections.Counter("aab")]
    path = saved({"w": torch.zeros(2), "others": others})
    commit(path, put={"w": ONES})
    assert load_object(path)["others"] == others


def test_a_large_array_in_the_pickle_is_carried_through_without_being_held(torch, saved):
    array = np.arange(3_000_000)
    path = saved({"array": array, "w": torch.zeros(2)}, pickle_protocol=4)
    tracemalloc.start()
    commit(path, put={"w": ONES})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4
    assert np.array_equal(load_object(path, weights_only=False)["array"], array)


def test_a_state_dict_from_python_2_is_read_and_edited(tmp_path):
    data = b"\x80\2ccollections\nOrderedDict\nq\1](](U\3a.w" + TENSOR + b"e](U\1nU\2\xc3\xa9ee\x85R."
    path = holding(tmp_path / "old.pt", data)
    before = load_object(path)
    commit(path, move={"a/w": "b/w"})
    after = load_object(path)
    assert (list(after), after["n"], after["b.w"].tolist()) == (["b.w", "n"], before["n"], [1, 1])


def test_a_window_on_a_legacy_storage_is_read_as_torch_reads_it(tmp_path):
    head = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))
    tensor = TENSOR.replace(b"K\2tQ", b"K\4U\1vK\1K\2\x87tQ")
    data = struct.pack("<q4f", 4, 0, 1, 2, 3)
    (tmp_path / "old.pt").write_bytes(head + b"\x80\2" + tensor + b"." + pickle.dumps(["0"], 2) + data)
    commit(tmp_path / "old.pt", to=tmp_path / "new.pt")
    assert load_object(tmp_path / "new.pt").tolist() == load_object(tmp_path / "old.pt").tolist() == [1, 2]


def doubled(core, times):
    return core + b"2\x86" * times + b"."


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (TENSOR + b"\x85" * (limits.DEPTH + 9) + b".", "depth"),
        (b"Nr\xff\xff\xff\x7f.", "memo"),
        (b"Nq\2h\1.", "malformed"),
        (doubled(TENSOR, 60), "repeat"),
        (b"\x8e" + b"\xff" * 8 + b".", "truncated"),
        (b"]", "truncated"),
        (b"\x80\x09N.", "protocol"),
        (b"K\1Q.", "not a storage"),
        (STORAGE.replace(b"Float", b"Other") + b".", "unknown class"),
        (TENSOR.replace(b"K\0", b"J\xff\xff\xff\xff") + b".", "well-formed"),
        (TENSOR.replace(b"K\2\x85", b"\x8a\x08" + b"\x7f" * 8 + b"\x85") + b".", "impossible shape"),
        (b"ctorch._utils\n_rebuild_qtensor\n" + doubled(b"N", 60)[:-1] + b"R.", "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_past_a_limit_is_refused_by_name(tmp_path, data, reason):
    with pytest.raises(FormatError, match=f"bad.pt: .*{reason}"):
        opened(holding(tmp_path / "bad.pt", data))


def test_an_endless_pickle_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1000)
    with pytest.raises(FormatError, match="size of its pickle"):
        opened(holding(tmp_path / "bad.pt", b"N" * 600_000))


@pytest.mark.parametrize(
    "other", [doubled(b"N", 200)[:-1], b"]" + b"\x85" * 3000, b"]q\0h\0a"], ids=["doubled", "deep", "cycle"]
)
def test_tangles_that_hold_no_tensor_are_carried_through_at_their_own_size(tmp_path, other):
    path = holding(tmp_path / "a.pt", b"](" + TENSOR + other + b"e.")
    commit(path, put={"2": ONES})
    assert list(opened(path).tensors) == ["0", "2"]
    assert path.stat().st_size < 5000


def test_a_dict_that_holds_itself_still_does_after_an_edit(torch, saved):
    state = {"w": torch.zeros(2)}
    state["self"] = state
    path = saved(state)
    commit(path, move={"w": "v"})
    loaded = load_object(path)
    assert list(loaded) == ["v", "self"] and loaded["self"] is loaded


@pytest.fixture(scope="module")
def samples():
    """A zip file's pickle, and a legacy file."""
    torch = pytorch()
    base, files = torch.zeros(2), [io.BytesIO(), io.BytesIO()]
    state = torch.nn.Linear(1, 1).state_dict()
    state.update({"weight": torch.nn.Parameter(base), "bias": base[1:], "x.y": torch._neg_view(base)})
    for is_zip, file in enumerate(files):
        value = {"m": state, 1: [base, (2.5, {3})], "s": base.to_sparse(), "o": collections.deque([base])}
        torch.save(value, file, _use_new_zipfile_serialization=bool(is_zip))
    return {"legacy": files[0].getvalue(), "zip": zipfile.ZipFile(files[1]).read("archive/data.pkl")}


PATCHES = st.binary(max_size=2) | st.sampled_from([bytes([code]) for code in b"()]}02NRQabestu\x85\x86\x81\x8f"])


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@settings(max_examples=200)
@given(edits=st.lists(st.tuples(st.integers(0, 1 << 16), st.integers(0, 2), PATCHES), min_size=1, max_size=2))
def test_a_mutated_pickle_is_read_and_edited_or_gives_a_clear_error(tmp_path_factory, samples, kind, edits):
    data, path = bytearray(samples[kind]), tmp_path_factory.getbasetemp() / "mutant.pt"
    for place, length, patch in edits:
        place %= len(data)
        data[place : place + length] = patch
    path.write_bytes(data) if kind == "legacy" else holding(path, bytes(data))
    if survives(path) and (names := list(opened(path).tensors)):
        edited = path.with_name("edited.pt")
        try:
            commit(path, to=edited, overwrite=True, move={names[0]: "m/z/moved"}, delete=names[1:2])
        except Refused:
            return
        assert "m/z/moved" in opened(edited).tensors
