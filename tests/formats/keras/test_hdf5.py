import contextlib
import itertools
import random
import sys
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest

from ckptfs import formats
from ckptfs.commit.publish import publish
from ckptfs.errors import Damaged, FormatError, Refused, Stale, Unavailable
from ckptfs.formats.interface import Options
from ckptfs.tensors.arrays import to_array
from tests.support import keras_oracle as oracle
from tests.support.direct import arrays, commit, create, mutants, names_in, opened, review, survives
from tests.support.tf_oracle import bits

ONES = np.ones(4, np.float32)
GRID = np.arange(1_200_000, dtype=np.float32).reshape(1000, 1200)
DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
TENSORS = {
    **{f"all/{name}": np.arange(6).reshape(2, 3).astype(name) for name in DTYPES.split()},
    "all/bfloat16": np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
    "größe:0": np.array([b"a", b"b\0c"]),
}
both_kinds = pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.h5"


def attributes(item):
    return {name: (item.attrs.get_id(name).get_type().encode(), repr(value)) for name, value in item.attrs.items()}


@both_kinds
def test_every_dtype_is_read_moved_and_written(tmp_path, name):
    path = oracle.save(tmp_path / name, TENSORS)
    assert bits(arrays(path)) == bits(TENSORS)
    commit(path, move={key: f"old/{key}" for key in TENSORS}, put={f"new/{k}": v for k, v in TENSORS.items()})
    assert bits(oracle.load(path)) == bits({f"{age}/{k}": v for age in ("old", "new") for k, v in TENSORS.items()})
    assert names_in(tmp_path) == [name]


def test_a_contiguous_dataset_is_a_plain_range_and_a_new_value_changes_only_its_bytes(path):
    oracle.save(path, {"a": ONES * 3, "b": ONES})
    before = path.read_bytes()
    assert opened(path).tensors["a"].data.extent()[1] == before.index((ONES * 3).tobytes())
    commit(path, put={"a": ONES * 5})
    assert path.read_bytes() == before.replace((ONES * 3).tobytes(), (ONES * 5).tobytes())


@both_kinds
def test_a_deleted_tensor_leaves_no_bytes_and_no_empty_group(tmp_path, name):
    path = tmp_path / name
    oracle.save(path, {"optimizer/vars/0": GRID, "w": ONES})
    commit(path, delete=["optimizer/vars/0"])
    with oracle.open_weights(path) as file:
        assert list(file) == ["w"] and path.stat().st_size < 10_000


@pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
def test_chunked_datasets_are_read_at_any_offset_and_stay_chunked(path, compression):
    with h5py.File(path, "w") as file:
        for key in "ab":
            file.create_dataset(
                key, data=GRID, chunks=(300, 70), compression=compression, shuffle=True, fletcher32=True
            )
    assert opened(path).tensors["a"].data.read(4_194_300, 8) == GRID.tobytes()[4_194_300:4_194_308]
    commit(path, move={"a": "c"}, put={"b": -GRID[:200]})
    assert bits(oracle.load(path)) == bits({"c": GRID, "b": -GRID[:200]})
    with h5py.File(path) as file:
        assert all(found.compression == compression and found.shuffle and found.fletcher32 for found in file.values())


def test_other_layouts_byte_orders_and_strings_read_as_h5py_reads_them(path):
    with h5py.File(path, "w", userblock_size=512, libver="latest") as file:
        file["big"], file["plain"], file["scalar"] = ONES.astype(">f4"), ONES * 2, "é"
        file["words"] = np.array([["a", "é"], ["", "d"]], object)
        file.create_dataset("unwritten", (2,), "i4", fillvalue=7)
    with open(path, "r+b") as file:
        file.write(b"user block")
    expected = oracle.load(path) | {"big": ONES}
    assert bits(arrays(path)) == bits(expected)
    commit(path, put={"words": (words := np.array([[b"x", "ü".encode()]])), "scalar": b"y", "copy": "big"})
    with h5py.File(path) as file:
        assert file["big"].dtype == ">f4" and h5py.check_string_dtype(file["words"].dtype) == ("utf-8", None)
    assert bits(arrays(path)) == bits(expected | {"words": words, "scalar": b"y", "copy": ONES})
    assert oracle.load(path)["words"].tolist() == words.tolist() and path.read_bytes().startswith(b"user block")


@pytest.mark.parametrize("track_order", [False, True])
def test_attributes_are_kept_exactly_and_follow_a_moved_scope(path, track_order):
    with h5py.File(path, "w", track_order=track_order) as file:
        file["z/vars/0"], file["b/vars/0"] = ONES, ONES
        items = [file, file["z"], file["z/vars"], file["z/vars/0"], file.create_group("z/idle"), file["b/vars/0"]]
        for number, item in enumerate(items):
            item.attrs.update(text="é" * 50_000, raw=b"\xc3\xa9", fixed=np.array([b"a"]), none=h5py.Empty("f4"))
            item.attrs.update(number=np.array(number, ">i2"), flag=True, words=["a", "b"], nothing=[])
        before = [attributes(item) for item in items]
    commit(path, move={"z/vars/0": "y/x/vars/0"}, put={"b/vars/0": np.arange(3)})
    with h5py.File(path) as file:
        assert [
            attributes(file[key]) for key in ("/", "y/x", "y/x/vars", "y/x/vars/0", "y/x/idle", "b/vars/0")
        ] == before
        assert sorted(file) == ["b", "y"]


@pytest.mark.parametrize("seed", range(4))
def test_any_moves_among_colliding_names_give_those_tensors_or_a_refusal(path, seed):
    chance, model = random.Random(seed), {"a/a": ONES}
    names = ["/".join(parts) for depth in (1, 2, 3) for parts in itertools.product("abc", repeat=depth)]
    oracle.save(path, model)
    for step in range(60):
        with h5py.File(path, "r+") as file, contextlib.suppress(ValueError, TypeError):
            file.require_group(chance.choice(names))
        old = chance.sample(sorted(model), min(len(model), 3))
        added, *new = chance.sample([name for name in names if name not in model], 3)
        move, delete = dict(zip(old, new[: step % 3], strict=False)), old[2:]
        wanted = {move.get(key, key): value for key, value in model.items() if key not in delete} | {added: ONES * step}
        collides = any(other.startswith(key + "/") for key in wanted for other in wanted)
        with pytest.raises(Refused) if collides else contextlib.nullcontext():
            commit(path, put={added: ONES * step}, move=move, delete=delete)
            model = wanted
        assert bits(oracle.load(path)) == bits(model)


def test_a_changed_dtype_updates_the_mark_of_bfloat16(path):
    half = ONES.astype(ml_dtypes.bfloat16)
    commit(oracle.save(path, {"a": half, "b": ONES}), put={"a": ONES, "b": half})
    assert bits(oracle.load(path)) == bits({"a": ONES, "b": half})


def test_links_and_outside_data_are_kept_but_never_followed(path, tmp_path):
    other = oracle.save(tmp_path / "other.h5", {"secret": ONES})
    with h5py.File(path, "w") as file:
        file["g/w"], file["type"] = ONES, np.dtype("f4")
        file["external"], file["soft"], file["g/loop"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/g"), file["g"]
        file.create_dataset("outside", (4,), "u1", external=[(other, 0, 4)])
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource(other, "secret", (4,))
        file.create_virtual_dataset("virtual", layout)
    checkpoint = opened(path)
    assert list(checkpoint.tensors) == ["g/w", "outside", "virtual"]
    assert "external" in checkpoint.findings()[0]
    for key in ("outside", "virtual"):
        with pytest.raises(Damaged, match="its data is in other files"):
            to_array(checkpoint.tensors[key])
    assert "has a link of this name" in review(path, put={"external/x": ONES}).refusals[0]
    commit(path, put={"new": ONES}, move={"outside": "moved"})
    with h5py.File(path) as file:
        assert file.get("external", getlink=True).filename == other and file.get("soft", getlink=True).path == "/g"
        assert file["g/loop"] == file["g"] and file["virtual"].is_virtual and file["moved"].external
        assert file["type"].dtype == "f4"


def test_two_names_of_one_dataset_stay_so_until_one_is_edited(path):
    with h5py.File(path, "w") as file:
        file["a"] = ONES
        file["b"] = file["c"] = file["a"]
    commit(path, put={"a": ONES * 2})
    with h5py.File(path) as file:
        assert file["b"] == file["c"] and file["b"][0] == 1 and file["a"][0] == 2


def test_a_file_with_references_takes_new_values_but_no_new_layout(path):
    with h5py.File(path, "w") as file:
        file["w"] = ONES
        file.attrs["best"] = file["w"].ref
    commit(path, put={"w": ONES * 2})
    with pytest.raises(Refused, match="holds HDF5 references"):
        commit(path, put={"new": ONES})
    with h5py.File(path) as file:
        assert file[file.attrs["best"]][0] == 2 and names_in(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("put", "message"),
    [
        ({"a/w/slot": ONES}, "a/w: in HDF5 a name cannot be both"),
        ({"a": ONES}, "a: in HDF5 a name cannot be both"),
        ({"a/%/b": ONES}, "not empty or a dot"),
        ({"a%2Fb": ONES}, "has no / or NUL"),
        ({"q": ONES.astype(ml_dtypes.float8_e5m2)}, "q: HDF5 cannot hold float8_e5m2"),
    ],
)
def test_what_hdf5_cannot_hold_is_refused_by_name(path, put, message):
    assert message in review(oracle.save(path, {"a/w": ONES}), put=put).refusals[0]


def test_only_keras_makes_an_archive_but_its_weights_can_be_taken_out(path, tmp_path):
    with pytest.raises(Refused, match="only from another of its kind"):
        create(path, {"w": ONES})
    commit(oracle.save(tmp_path / "m.keras", {"w": ONES}), to=path)
    assert bits(oracle.load(path)) == bits({"w": ONES})
    with pytest.raises(Refused, match="only Keras can make"):
        commit(path, to=tmp_path / "new.keras")


def test_a_deflated_archive_stays_so_with_its_other_members(path, tmp_path):
    archive_path, others = tmp_path / "m.keras", {"config.json": b"{}", "assets/table.npy": b"kept"}
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in others.items():
            archive.writestr(name, data)
        archive.write(oracle.save(path, {"a": GRID[:200], "b": ONES}), oracle.WEIGHTS)
    commit(archive_path, move={"a": "c"})
    assert bits(oracle.load(archive_path)) == bits({"c": GRID[:200], "b": ONES})
    with zipfile.ZipFile(archive_path) as archive:
        assert {name: archive.read(name) for name in others} == others
        assert archive.getinfo(oracle.WEIGHTS).compress_type == zipfile.ZIP_DEFLATED


def test_a_damaged_archive_serves_no_data_and_gets_no_fresh_checksum(tmp_path):
    oracle.save(path := tmp_path / "m.keras", {"a": ONES * 3, "b": ONES})
    path.write_bytes(damaged := path.read_bytes().replace((ONES * 3).tobytes(), (ONES * 4).tobytes()))
    with pytest.raises(Damaged, match="fails its checksum"):
        to_array(opened(path).tensors["a"])
    with pytest.raises(Damaged, match="fails its checksum"):
        commit(path, put={"b": ONES * 2})
    unverified = formats.open_checkpoint(formats.locate(str(path)), Options(verify=False))
    assert to_array(unverified.tensors["a"])[0] == 4
    with pytest.raises(Damaged, match="fails its checksum"):
        publish(unverified.location, unverified.write([], None, compact=True))
    assert path.read_bytes() == damaged


def test_a_damaged_chunk_or_an_overwritten_file_is_an_error_of_ours(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ONES * 3, fletcher32=True)
    checkpoint = opened(path)
    path.write_bytes(path.read_bytes().replace((ONES * 3).tobytes(), (ONES * 4).tobytes()) + b"\0")
    with pytest.raises(Stale):
        to_array(checkpoint.tensors["w"])
    with pytest.raises(Damaged, match="w: cannot be read"):
        arrays(path)
    assert opened(path).fingerprint != checkpoint.fingerprint


def test_a_truncated_file_says_so(path):
    oracle.save(path, {"w": GRID[:1]})
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FormatError, match=f"truncated at {size - 1:,} of {size:,} bytes"):
        opened(path)


def test_an_impossible_shape_is_refused(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", (1 << 30, 1 << 30), "f4", chunks=(1, 1))
    with pytest.raises(FormatError, match="impossible shape"):
        opened(path)


def test_without_h5py_the_error_says_how_to_install_it(path, monkeypatch):
    oracle.save(path, {"w": ONES})
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(Unavailable, match=r"pip install '\.\[keras\]'"):
        opened(path)


def test_a_heap_on_which_the_library_spins_is_an_error_and_the_numbers_stay_readable(path):
    with h5py.File(path, "w") as file:
        file["w"], file.attrs["name"] = ONES, "text"
    data = bytearray(path.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = bytes(16)  # free space of no length
    path.write_bytes(data)
    with pytest.raises(Damaged, match="crashes or hangs"):
        commit(path, move={"w": "x"})
    assert bits(arrays(path)) == bits({"w": ONES}) and names_in(path.parent) == [path.name]


def test_a_string_that_claims_gigabytes_is_an_error(path):
    with h5py.File(path, "w") as file:
        file["text"] = "text"
        offset = file["text"].id.get_offset()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)
    with pytest.raises(Damaged, match="text: cannot be read"):
        arrays(path)


@both_kinds
def test_a_mutated_file_is_read_or_refused(tmp_path, name):
    oracle.save(path := tmp_path / name, {"a/vars/0": ONES, "b": np.eye(2, dtype=np.int8)})
    data, outcomes = path.read_bytes(), set()
    for mutant in mutants(data, 150, within=[offset for offset, byte in enumerate(data) if byte]):
        path.write_bytes(mutant)
        outcomes.add(survives(path))
    assert outcomes == {True, False}
