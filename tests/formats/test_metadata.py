"""Editing JSON text in place, and listing the values of any pickle."""

import json
import pickle
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError, Refused
from ckptfs.formats.json_text import with_value
from ckptfs.formats.metadata import REMOVED, keys_of, path_of
from ckptfs.formats.pytorch.metadata import PickleMetadata
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.tensors.ranges import Memory

keys = st.sampled_from(["a", "b", "c", 'é"}', ""])
values = st.recursive(
    st.none() | st.integers() | keys, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)


@given(st.dictionaries(keys, values), keys, values | st.just(REMOVED), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_an_edit_of_the_text_is_that_edit_of_the_value(inner, key, value, indent, is_ascii):
    text = json.dumps({"x": [0, inner], "y": 1}, indent=indent, ensure_ascii=is_ascii)
    expected = {name: item for name, item in (inner | {key: value}).items() if item is not REMOVED}
    assert json.loads(with_value(text, ["x", "1", key], value)) == {"x": [0, expected], "y": 1}


@pytest.mark.parametrize("indent", [None, 2, 4])
@pytest.mark.parametrize(("key", "value"), [("a", {"k": [1]}), ("c", 5), ("e", [1, 2]), ("z", {}), ("d", REMOVED)])
def test_a_file_stays_as_its_own_writer_would_have_left_it(indent, key, value):
    old = {"b": ["x"], "c": 1, "d": {"k": 2}, "f": None}
    new = {name: item for name, item in (old | {key: value}).items() if item is not REMOVED}
    written = [json.dumps(document, indent=indent, sort_keys=True) + "\n" for document in (old, new)]
    assert with_value(written[0], [key], value) == written[1]


def test_odd_spelling_is_kept_and_a_repeated_key_is_removed_whole():
    text = '\ufeff{"eps":1E-05 , "n": 1,\r\n "n": 2}'
    assert with_value(text, ["n"], 3) == text.replace("2", "3")
    assert with_value(text, ["n"], REMOVED) == '\ufeff{"eps":1E-05}'
    with pytest.raises(Refused, match="no item 5"):
        with_value("[1]", ["5"], 0)


@given(st.lists(st.text() | st.sampled_from([".", "..", "%", "%2F", "\udc80"]), max_size=4))
def test_every_key_has_one_path_of_file_names(names):
    assert keys_of(path := path_of(names)) == names
    assert "\0" not in path and not {".", ".."} & {*path.split("/")}


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_a_mutated_or_cyclic_pickle_is_listed_or_refused(mutations):
    loop = [1]
    loop.append({"loop": loop, 3: (b"x", {1}), "error": ValueError("x"), "lr": 0.1})
    data = bytearray(pickle.dumps({"a": loop, "b": loop}, 2))
    for at, byte in mutations:
        data[at % len(data)] = byte
    with suppress(*[CkptfsError] * bool(mutations)):
        found = PickleMetadata(read_pickle(Memory(bytes(data)))[0], lambda _: False).values
        assert mutations or found["a/1/lr"] == 0.1
