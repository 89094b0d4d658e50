import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors

from ckptfs import formats
from ckptfs.errors import Damaged, FormatError, Refused
from ckptfs.formats.interface import Options
from ckptfs.tensors.arrays import to_array
from tests.support import safetensors_oracle as oracle
from tests.support.direct import arrays, commit, create, mutants, names_in, opened, review, survives
from tests.support.tf_oracle import bits

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64"
TENSORS = {
    **{f"all.{name}": np.arange(6).reshape(2, 3).astype(name) for name in DTYPES.split()},
    "all.bfloat16": np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16),
    "all.float8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
    'größe \n"': np.ones(3, np.int8),
    "": np.ones(1, np.int8),
}
ONES = np.ones(2, np.float32)


def by_hand(path, header, data=b"", padding=0):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()).ljust(padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, begin, end, **extra):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end], **extra}


def header_of(path):
    data = path.read_bytes()
    size = 8 + int.from_bytes(data[:8], "little")
    return size, json.loads(data[8:size])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


def test_every_dtype_reads_as_the_library_reads_it_whatever_the_file_is_called(tmp_path):
    path = oracle.save(tmp_path / "weights.bin", TENSORS)
    assert bits(arrays(path)) == bits(TENSORS)
    assert "all/float32" in opened(path).tensors


def test_raw_paths_are_the_literal_keys(path):
    location = formats.locate(oracle.save(path, {"a.b": ONES}))
    assert list(formats.open_checkpoint(location, Options(raw=True)).tensors) == ["a.b"]


def test_a_new_value_gives_the_very_file_that_the_library_would_write(path, tmp_path):
    oracle.save(path, TENSORS, metadata={"format": "pt"})
    new = np.full((2, 3), 7, np.float32)
    commit(path, put={"all/float32": new})
    oracle.save(tmp_path / "expected", TENSORS | {"all.float32": new}, metadata={"format": "pt"})
    assert path.read_bytes() == (tmp_path / "expected").read_bytes()


def test_every_kind_of_edit_loads_with_its_metadata_and_every_tensor_aligned(path):
    oracle.save(path, {"a.b": np.ones(3, np.int8), "c": ONES, "d": ONES}, metadata={"né": "1"})
    commit(path, put={"x/y": np.arange(3.0), "copy": "c"}, move={"a/b": "e/f"}, delete=["d"])
    expected = {"e.f": np.ones(3, np.int8), "c": ONES, "copy": ONES, "x.y": np.arange(3.0)}
    assert bits(oracle.load(path)) == bits(expected)
    size, header = header_of(path)
    assert header.pop("__metadata__") == {"né": "1"}
    assert all((size + found["data_offsets"][0]) % expected[key].itemsize == 0 for key, found in header.items())


def test_wider_padding_extra_fields_and_unknown_dtypes_are_kept(path):
    header = {"a": entry("U8", [1], 0, 1, note="kept"), "b": entry("F2", [4], 1, 2)}
    by_hand(path, header, b"\1\2", padding=4088)
    commit(path, move={"a": "x", "b": "y"})
    assert header_of(path) == (4096, {"x": header["a"], "y": header["b"]})
    assert path.read_bytes()[4096:] == b"\1\2"


@pytest.mark.parametrize(
    ("code", "dtype", "stored", "elements"),
    [
        ("F4", ml_dtypes.float4_e2m1fn, b"\x21\xf7", [1, 2, 7, 15]),
        ("F6_E2M3", ml_dtypes.float6_e2m3fn, (1 | 2 << 6 | 33 << 12 | 63 << 18).to_bytes(3, "little"), [1, 2, 33, 63]),
    ],
)
def test_narrow_floats_are_unpacked_and_packed_again(path, code, dtype, stored, elements):
    by_hand(path, {"w": entry(code, [4], 0, len(stored))}, stored)
    value = arrays(path)["w"]
    assert value.dtype == dtype and value.view(np.uint8).tolist() == elements
    assert opened(path).tensors["w"].data.read(1, 2) == bytes(elements[1:3])
    commit(path, put={"new": value})
    assert [bytes(found["data"]) for _, found in safetensors.deserialize(path.read_bytes())] == [stored, stored]
    assert "do not fill whole bytes" in review(path, put={"odd": value[:3]}).refusals[0]


def test_creating_keeps_paths_and_bits(path):
    create(path, {key.replace(".", "/"): value for key, value in TENSORS.items()})
    assert bits(oracle.load(path)) == bits(TENSORS)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"enc/vocab": np.array([b"a"])}, "enc/vocab: safetensors cannot hold string"),
        ({"z": np.ones(1, np.complex128)}, "z: safetensors cannot hold complex128"),
        ({"__metadata__": ONES}, "keeps this key for metadata"),
        ({"\udcff": ONES}, "must be UTF-8"),
        ({"a/b": ONES, "a.b": ONES}, "two tensors would have this key"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name(path, tensors, message):
    with pytest.raises(Refused, match=message):
        create(path, tensors)
    assert names_in(path.parent) == []


def test_a_name_that_would_change_how_keys_split_is_warned_of(path):
    oracle.save(path, {"a/b": ONES})
    assert list(opened(path).tensors) == ["a/b"]
    assert not review(path, put={"c/d": ONES}).warnings
    assert "paths will differ" in review(path, put={"c.d": ONES}).warnings[0]


def test_the_fingerprint_changes_when_only_values_do(path):
    oracle.save(path, {"w": ONES})
    os.utime(path, ns=(1, 1))
    before = opened(path).fingerprint
    assert opened(path).fingerprint == before
    oracle.save(path, {"w": ONES * 2})
    assert opened(path).fingerprint != before


def test_a_truncated_file_says_so_and_loses_only_what_is_cut_off(path):
    oracle.save(path, {"a": ONES, "b": ONES})
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    checkpoint = opened(path)
    assert f"truncated at {len(whole) - 1} of {len(whole)} bytes, so 1 tensor cannot" in checkpoint.damage[0]
    assert to_array(checkpoint.tensors["a"]).tolist() == [1, 1]
    with pytest.raises(Damaged, match=r"^b: "):
        to_array(checkpoint.tensors["b"])
    with pytest.raises(Refused, match="replace or remove its lost tensors"):
        commit(path, put={"a": ONES * 2})
    commit(path, delete=["b"])
    assert list(oracle.load(path)) == ["a"]
    path.write_bytes(whole[:20])
    with pytest.raises(FormatError, match="truncated at 20 bytes, inside its header"):
        opened(path)


def test_gaps_are_a_finding_and_compacting_closes_them(path):
    by_hand(path, {"a": entry("U8", [1], 1, 2)}, b"\0\7\0")
    assert opened(path).dead_bytes() == 2 and "will not load it" in opened(path).findings()[0]
    commit(path, compact=True)
    assert oracle.load(path)["a"].tolist() == [7] and not opened(path).findings()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry("F32", [2], 0, 4)}, r"a has 4 bytes, which F32\[2\] does not"),
        ({"a": entry("U8", [1 << 40, 1 << 40], 0, 0)}, "impossible shape"),
        ({"a": entry("U8", [1] * 65, 0, 1)}, "65 axes"),
        ({"a": entry("U8", [-1], 0, 1)}, "the entry of a"),
        ({"a": entry("U8", [True], 0, 1)}, "the entry of a"),
        ({"a": entry("U8", [0], 1, 0)}, "the entry of a"),
        ({"__metadata__": {"a": 1}}, "not a map of strings"),
        ({"." * 5000: entry("U8", [1], 0, 1)}, "depth"),
        pytest.param(b'{"a":' + b"[" * 100_000, "not valid JSON", id="deep"),
        (b'{"\xff":1}', "not valid JSON"),
    ],
)
def test_a_bad_header_is_named(path, header, message):
    with pytest.raises(FormatError, match=message):
        opened(by_hand(path, header, b"\0" * 4))


def test_a_header_that_claims_to_be_huge_is_not_read(path):
    path.write_bytes((1 << 40).to_bytes(8, "little") + b'{"a"')
    with pytest.raises(FormatError, match="over the limit of 100,000,000"):
        opened(path)


def test_a_git_lfs_pointer_is_named(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    for name in (path, path.parent):
        with pytest.raises(FormatError, match="git lfs pull"):
            formats.locate(str(name))


def test_a_mutated_file_is_read_or_refused(path):
    oracle.save(path, {"a.b": ONES, "c": np.ones((2, 2), np.int8)}, metadata={"k": "v"})
    outcomes = set()
    for mutant in mutants(path.read_bytes(), 400):
        path.write_bytes(mutant)
        outcomes.add(survives(path))
    assert outcomes == {True, False}


def test_the_real_file_reads_as_the_library_reads_it_and_loads_after_an_edit(corpus):
    directory = corpus("safetensors-mnist")
    expected = oracle.load(path := directory / "mnist.safetensors")
    assert bits(arrays(directory)) == bits(expected)
    commit(path, put={"conv1/bias": (zeros := expected["conv1.bias"] * 0)})
    assert bits(oracle.load(path)) == bits(expected | {"conv1.bias": zeros})
