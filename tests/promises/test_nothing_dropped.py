"""Promise 11: a rewrite accounts for every byte of the old file, or is refused."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings

import ckptfs
from ckptfs.formats.keras import accounting
from ckptfs.tensors.ranges import Memory
from tests.support import cli
from tests.support.kinds import KINDS, every_kind, kinds
from tests.support.mutations import MUTATIONS, mutated
from tests.support.tf_oracle import bits

VALUES = {f"w{number}": np.full(6, number + 1, np.float32) for number in range(6)}
ZIPS = ("pytorch", "npz", "keras")


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def findings(target, kind="unaccounted"):
    found = json.loads(cli.run("check", target, "--json").out)["findings"]
    return [finding["message"] for finding in found if finding["kind"] == kind]


def assert_is_never_rewritten(target, words):
    """Every report says `words`, and every way of writing refuses and leaves the files as they were."""
    directory = Path(target).parent
    before, path = contents(directory), cli.data("ls", target, "-R")[-1]["path"]
    assert words in " ".join(findings(target)) and cli.run("check", target).status == 1
    assert words in cli.ok("info", target) and words in cli.ok("status", target)
    cli.fails("commit", target, "--compact")
    assert "--allow-partial" in cli.fails("convert", target, directory / "out.safetensors")
    assert "--allow-partial" in cli.fails("commit", target, "--to", directory / f"out-{Path(target).name}")
    cli.ok("zero", target, path)
    assert cli.data("status", target)["blockers"]
    cli.fails("commit", target)
    assert contents(directory) == before


def data_file(target):
    """The file that says where the tensors are."""
    path = Path(target)
    if path.is_dir():
        return path / ".metadata"
    if path.suffix == ".json":
        return next(path.parent.glob("*[-_]00001[-.]*"))
    return path if path.exists() else Path(f"{target}.index")


@every_kind
def test_a_file_as_its_library_wrote_it_and_as_ckptfs_rewrote_it_is_accounted_for(tmp_path, kind):
    target = kind.save(tmp_path, VALUES)
    for edit in (["zero", "w0"], ["mv", "w1", "moved"], ["rm", "w2"]):
        assert cli.data("info", target)["unaccounted"] == []
        cli.ok(edit[0], target, *edit[1:])
        cli.ok("commit", target)
    assert cli.data("check", target)["part_of"] is None


@every_kind
def test_two_files_end_to_end_are_not_taken_for_one(tmp_path, kind):
    file = data_file(target := kind.save(tmp_path, VALUES))
    file.write_bytes(file.read_bytes() * 2)
    assert_is_never_rewritten(target, "bytes outside")


@kinds(*ZIPS, "hdf5", "safetensors")
def test_bytes_after_the_end_are_not_dropped(tmp_path, kind):
    with open(target := kind.save(tmp_path, VALUES), "ab") as file:
        file.write(b"signed by the trainer")
    assert_is_never_rewritten(target, "21 bytes outside")


def test_a_second_legacy_stream_is_not_dropped(tmp_path):
    import torch

    with open(path := tmp_path / "two.pt", "wb") as file:
        for name in "ab":
            torch.save({name: torch.ones(3)}, file, _use_new_zipfile_serialization=False)
    assert_is_never_rewritten(path, "torch.save may have been called on it more than once")


def hide_members(path):
    """The second directory entry gets a long comment, which swallows the entries after it."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(b"PK\1\2", data.index(b"PK\1\2") + 1) + 33] ^= 0x40
    Path(path).write_bytes(data)


def test_members_that_a_flipped_byte_hides_are_not_dropped(tmp_path):
    hide_members(target := KINDS["npz"].save(tmp_path, VALUES))
    assert list(np.load(target)) == ["w0", "w1"]
    assert_is_never_rewritten(target, "lists 2 of 6 members")


def test_what_is_shown_can_be_written_to_a_new_file_on_request(tmp_path):
    hide_members(target := KINDS["npz"].save(tmp_path, VALUES))
    assert "The copy lacks that" in cli.ok("convert", target, tmp_path / "a.pt", "--allow-partial")
    assert "never replaces" in cli.fails("commit", target, "--allow-partial")
    with pytest.warns(UserWarning, match="damaged|outside"):
        checkpoint = ckptfs.open(target)
    with checkpoint, pytest.warns(UserWarning, match="The copy lacks that"):
        checkpoint.commit(tmp_path / "b.npz", allow_partial=True)
    assert list(KINDS["pytorch"].load(tmp_path / "a.pt")) == list(np.load(tmp_path / "b.npz")) == ["w0", "w1"]
    assert "2 of 6" in cli.fails("average", tmp_path / "b.npz", target, "--to", tmp_path / "mean.npz")


@kinds("npz", "safetensors")
def test_a_tensor_that_a_flipped_name_hides_is_not_dropped(tmp_path, kind):
    path = Path(kind.save(tmp_path, VALUES | {"w0": np.zeros(6, np.float32)}))
    path.write_bytes(path.read_bytes().replace(b"w0", b"w1"))
    assert_is_never_rewritten(path, "hidden by a later one of the same name")


def test_a_second_value_in_another_shard_is_not_dropped(tmp_path):
    from safetensors.numpy import load_file, save_file

    index = Path(KINDS["safetensors-shards"].save(tmp_path, VALUES))
    homes = json.loads(index.read_text())["weight_map"]
    shard = tmp_path / next(name for name in homes.values() if name != homes["w0"])
    save_file(load_file(shard) | {"w0": VALUES["w0"]}, shard)
    assert not findings(index)
    save_file(load_file(shard) | {"w0": -VALUES["w0"]}, shard)
    assert_is_never_rewritten(index, "another value than the one in another shard for w0")


@pytest.mark.parametrize("name", ["notes.txt", "model/data/99"])
def test_a_member_that_pytorch_would_not_carry_is_not_dropped(tmp_path, name):
    with zipfile.ZipFile(target := KINDS["pytorch"].save(tmp_path, VALUES), "a") as archive:
        archive.writestr(name.replace("model", archive.namelist()[0].partition("/")[0]), "lr 3e-4")
    assert_is_never_rewritten(target, "does not refer to")


def test_a_second_array_in_a_member_is_not_dropped(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "m.npz", "w") as archive, archive.open("w.npy", "w") as member:
        np.save(member, VALUES["w0"])
        np.save(member, VALUES["w1"])
    assert_is_never_rewritten(path, "more bytes after the array in w.npy")


class Pipe(io.BytesIO):
    """`zipfile` writes data descriptors where it cannot seek."""

    def seek(self, *_):
        raise OSError


@kinds(*ZIPS)
@pytest.mark.parametrize("is_zip64", [False, True])
def test_descriptors_and_padding_are_ordinary_and_comments_are_kept(tmp_path, kind, is_zip64):
    path = Path(kind.save(tmp_path, VALUES))
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(pipe := Pipe(), "w") as new:
        new.comment = b"run 7"
        for name in old.namelist():
            entry = zipfile.ZipInfo(name)
            entry.comment = b"kept"
            with new.open(entry, "w", force_zip64=is_zip64) as member:
                member.write(old.read(name))
    path.write_bytes(pipe.getvalue() + bytes(512))
    cli.ok("check", path)
    cli.ok("mv", path, "w0", "moved")
    cli.ok("commit", path)
    with zipfile.ZipFile(path) as archive:
        assert archive.comment == b"run 7" and b"kept" in {entry.comment for entry in archive.infolist()}
    assert kind.bits(path) == bits({name.replace("w0", "moved"): value for name, value in VALUES.items()})


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("user_block", ["none", "reserved", "put in front"])
def test_free_space_and_a_user_block_in_hdf5_are_ordinary(tmp_path, libver, user_block):
    with h5py.File(
        path := tmp_path / "m.h5", "w", libver=libver, userblock_size=512 * (user_block == "reserved")
    ) as file:
        file.update({"gone": np.ones(5000), **VALUES})
        del file["gone"]
    path.write_bytes(b"#" * 1024 * (user_block == "put in front") + path.read_bytes())
    cli.ok("check", path)
    path.write_bytes(path.read_bytes() + b"!")
    assert "has 1 byte outside" in findings(path)[0]


@pytest.mark.parametrize(("node", "count"), [(b"SNOD", 6), (b"TREE", 30)])
def test_datasets_that_a_damaged_count_hides_are_not_dropped(tmp_path, node, count):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.update({f"w{number}": np.ones(2) for number in range(count)})
    data = bytearray(path.read_bytes())
    data[data.index(node) + 6] -= 2
    path.write_bytes(data)
    with h5py.File(path) as file:
        assert len(file) < count
    assert_is_never_rewritten(path, "more members than it lists in /")


def test_groups_that_h5py_has_grown_and_thinned_are_ordinary(tmp_path):
    random = np.random.default_rng(0)
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.update({f"g{number % 3}/{number}": np.ones(1) for number in range(900)})
        file["g0"].attrs.update({f"a{number}": np.ones(40) for number in range(20)})
    for numbers in np.array_split(random.permutation(900), 4):
        assert cli.data("info", path)["unaccounted"] == []
        with h5py.File(path, "a") as file:
            for number in numbers:
                del file[f"g{number % 3}/{number}"]


def test_values_that_a_damaged_shape_hides_are_not_dropped(tmp_path):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["w"] = np.ones(77)
    path.write_bytes(path.read_bytes().replace((77).to_bytes(8, "little"), (13).to_bytes(8, "little"), 1))
    assert_is_never_rewritten(path, "more bytes than the shape uses in w")


def test_mutated_hdf5_structure_is_never_a_crash(tmp_path):
    whole = Path(KINDS["hdf5"].save(tmp_path, VALUES)).read_bytes()
    with h5py.File(io.BytesIO(whole)) as file:
        groups = {"": h5py.h5o.get_info(file["/"].id).addr}

    @given(MUTATIONS)
    def check(mutations):
        found = accounting.unaccounted("m.h5", Memory(mutated(whole[:1500], mutations) + whole[1500:]), groups)
        assert all(message.startswith("m.h5: ") for message in found)

    check()


@kinds("pytorch", "npz", "safetensors")
def test_no_mutation_makes_a_commit_drop_a_value(tmp_path, kind):
    """However the file's structure is damaged, the values that were still in it are in it afterwards."""
    path = Path(kind.save(tmp_path, VALUES))
    whole = path.read_bytes()

    @given(MUTATIONS)
    @settings(max_examples=60)
    def check(mutations):
        path.write_bytes(damaged := mutated(whole, mutations))
        result = cli.run("commit", path, "--compact")
        assert result.status in (0, 2) and "Traceback" not in result.err
        after = path.read_bytes()
        assert result.status == 0 or after == damaged
        assert all(value.tobytes() in after for value in VALUES.values() if value.tobytes() in damaged)

    check()


def test_no_flipped_byte_in_a_zip_directory_loses_a_member_unnoticed(tmp_path):
    path = Path(KINDS["npz"].save(tmp_path, dict(list(VALUES.items())[:3])))
    whole, opened = path.read_bytes(), 0
    for place in range(whole.index(b"PK\1\2"), len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        result = cli.run("check", path, "--json")
        if result.status == 0:
            opened += 1
            assert json.loads(result.out)["tensors"] == 3, place
    assert opened
