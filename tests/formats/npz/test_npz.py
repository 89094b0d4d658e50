import zipfile

import ml_dtypes
import numpy as np
import pytest

from ckptfs.errors import Damaged, FormatError, Refused
from ckptfs.tensors.arrays import to_array
from tests.support import npz_oracle as oracle
from tests.support.direct import arrays, commit, create, mutants, opened, review, survives
from tests.support.tf_oracle import bits

ONES = np.ones(4, np.float32)
TENSORS = {
    "enc/w": np.arange(300_000, dtype=np.float32).reshape(600, 500),
    "enc/w/m": np.arange(6).reshape(2, 3).T,
    "a.b": np.array(True),
    "empty": np.zeros((0, 2), np.complex128),
    "größe": np.array([b"a", b"bc"]),
}
both_ways = pytest.mark.parametrize("compressed", [False, True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.npz"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {entry.filename: (entry.compress_type, archive.read(entry)) for entry in archive.infolist()}


@both_ways
def test_it_reads_as_numpy_reads_it_whatever_the_file_is_called(tmp_path, compressed):
    path = oracle.save(tmp_path / "weights", TENSORS | {"big": ONES.astype(">f4"), "text": np.array(["é"])}, compressed)
    assert bits(arrays(path)) == bits(TENSORS | {"big": ONES, "text": np.array(["é".encode()])})
    assert opened(path).tensors["enc/w"].data.read(1_000_000, 4) == np.float32(250_000).tobytes()


@both_ways
def test_every_kind_of_edit_loads_and_keeps_the_compression_and_the_other_members(path, compressed):
    oracle.save(path, {"a": ONES, "b": ONES.astype(">f4"), "c": ONES, "d": np.eye(2, 3).T}, compressed)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "kept")
    before = members(path)
    commit(path, put={"a": np.arange(3), "new/x": ONES}, move={"b": "e/f"}, delete=["c"])
    after, loaded = members(path), oracle.load(path)
    assert list(loaded) == ["a", "e/f", "d", "new/x", "notes.txt"]
    assert loaded["a"].tolist() == [0, 1, 2] and loaded["new/x"].tolist() == [1] * 4
    assert [after[name] for name in ("e/f.npy", "d.npy", "notes.txt")] == [
        before[name] for name in ("b.npy", "d.npy", "notes.txt")
    ]
    assert after["a.npy"][0] == after["new/x.npy"][0] == before["a.npy"][0]


def test_edited_text_is_still_text(path):
    oracle.save(path, {"text": np.array(["a"]), "bytes": np.array([b"a"])})
    new = np.array([["éé".encode(), b""]])
    commit(path, put={"text": new, "bytes": new})
    assert bits(oracle.load(path)) == bits({"text": np.array([["éé", ""]]), "bytes": new})


def test_pickles_records_and_dates_are_never_interpreted_but_can_be_moved(path):
    odd = {"pickle": np.array({"a": 1}), "record": np.zeros(2, "i4,f4"), "date": np.array(["2020"], "M8[Y]")}
    before = members(oracle.save(path, odd))
    assert {tensor.dtype.kind for tensor in opened(path).tensors.values()} == {"opaque"}
    commit(path, move={key: f"old/{key}" for key in odd})
    assert members(path) == {f"old/{name}": member for name, member in before.items()}


def test_bfloat16_is_refused_unless_the_file_already_holds_it(path):
    value = np.array([1.5, 3], ml_dtypes.bfloat16)
    with pytest.raises(Refused, match=r"enc/w: \.npz cannot hold bfloat16 values\. Cast it to float32"):
        create(path, {"enc/w": value})
    assert review(oracle.save(path, {"w": ONES}), put={"w": value}).refusals
    oracle.save(path, {"w": value})
    commit(path, put={"w": value[::-1]})
    assert oracle.load(path)["w"].view(ml_dtypes.bfloat16).tolist() == [3, 1.5]


def test_creating_keeps_paths_and_bits(path):
    assert bits(oracle.load(create(path, TENSORS))) == bits(TENSORS)


def test_an_emptied_archive_is_still_one(path):
    commit(oracle.save(path, {"w": ONES}), delete=["w"])
    assert oracle.load(path) == {} == arrays(path)


def test_damage_is_found_before_data_is_served_and_never_gets_a_fresh_checksum(path):
    oracle.save(path, {"a": ONES * 3, "b": ONES})
    path.write_bytes(path.read_bytes().replace((ONES * 3).tobytes(), (ONES * 4).tobytes()))
    commit(path, move={"a": "moved"})
    with pytest.raises(Damaged, match="moved: fails its checksum"):
        opened(path).tensors["moved"].data.read(0, 1)
    assert to_array(opened(path).tensors["b"]).tolist() == [1] * 4
    commit(path, put={"moved": ONES})
    assert bits(oracle.load(path)) == bits({"moved": ONES, "b": ONES})


def test_a_truncated_archive_says_so(path):
    oracle.save(path, {"w": ONES})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(FormatError, match="truncated"):
        opened(path)


@both_ways
def test_a_mutated_archive_is_read_or_refused(path, compressed):
    oracle.save(path, {"a/b": ONES, "c": np.eye(2, 3).T, "d": np.array(["x"])}, compressed)
    outcomes = set()
    for mutant in mutants(path.read_bytes(), 250):
        path.write_bytes(mutant)
        outcomes.add(survives(path))
    assert outcomes == {True, False}
