import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptfs.errors import InvalidName
from ckptfs.formats.tensorflow.objects.names import Address, ObjectNaming
from ckptfs.tensors import limits
from ckptfs.tensors.paths import Naming, ancestors, decode, is_tensor_file, is_within

PIECES = ["/", ".", "%", "%2F", "%~", "a", "A", ".npy", ".ckptfs", "\0", "é", "é" * 130, ".S", ".ATTRIBUTES"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
KEYS = TEXT | st.binary(max_size=6).map(decode)
SEPARATORS = st.sampled_from("/.")


@given(SEPARATORS, st.sets(KEYS, max_size=8))
def test_paths_and_keys_map_one_to_one(separator, keys):
    naming = Naming(separator)
    paths = {naming.path_of(key): key for key in keys}
    assert {path: naming.key_of(path) for path in paths} == paths and len(paths) == len(keys)


@given(SEPARATORS, st.lists(KEYS | st.sampled_from(["a.b", "a/b", "a_0"]), max_size=4))
def test_many_keys_at_once_get_the_paths_that_each_gets(separator, keys):
    naming = Naming(separator)
    assert list(naming.paths_of(keys)) == [naming.path_of(key) for key in keys]


@given(SEPARATORS, KEYS)
def test_every_key_is_a_tensor_file_under_usable_directories(separator, key):
    naming = Naming(separator)
    path = naming.path_of(key)
    naming.check(path)
    *directories, file = f"{path}.npy".split("/")
    assert is_tensor_file(file) and "\0" not in path
    assert all(0 < len(name.encode()) <= 255 for name in (*directories, file))
    assert not any(name in (".", "..", ".ckptfs") or name.endswith(".npy") for name in directories)


@given(SEPARATORS, KEYS)
def test_a_new_name_is_accepted_only_if_its_key_leads_back_to_it(separator, path):
    naming = Naming(separator)
    try:
        naming.check(path)
    except InvalidName:
        assert naming.path_of(naming.key_of(path)) != path
    else:
        assert naming.path_of(naming.key_of(path)) == path


NAMES = TEXT | st.just(".OPTIMIZER_SLOT")
POSITIONS = st.lists(NAMES, max_size=3).map(tuple)


@given(
    st.builds(Address, POSITIONS, st.just("VARIABLE_VALUE") | NAMES, st.none(), st.just(""))
    | st.builds(Address, POSITIONS, st.just("VARIABLE_VALUE"), POSITIONS, NAMES)
)
def test_paths_and_places_in_an_object_graph_map_one_to_one(address):
    naming = ObjectNaming()
    path = naming.path_at(address)
    naming.check(path)
    assert naming.address(path) == address


@pytest.mark.parametrize(
    ("key", "path"),
    [("a//b", "a/%/b"), ("/a", "%/a"), ("a/", "a/%"), ("../w:0", "%2E./w:0"), ("5%", "5%25"), ("\udcff", "%FF")],
)
def test_odd_keys_have_these_paths(key, path):
    assert Naming().path_of(key) == path


@pytest.mark.parametrize("path", ["a.b/" * limits.DEPTH + "w", ("é" * 120 + "/") * 300 + "w"])
def test_a_name_past_the_limits_is_refused(path):
    with pytest.raises(InvalidName, match="too long or too deep"):
        Naming().check(path)


def test_dots_split_keys_unless_only_slashes_are_used():
    assert [Naming.for_dotted(keys).separator for keys in (["a.b", "c/d"], ["c/d"], ["w"])] == [".", "/", "."]


def test_scopes_match_whole_components():
    assert is_within("layer_1/w", "layer_1") and is_within("w", "") and not is_within("layer_10/w", "layer_1")
    assert list(ancestors("a/b/c")) == ["a/b", "a"]
