"""docs/semantics.md, call by call."""

import ctypes
import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import cli
from tests.support.mounting import arrays_in, control, refused, shell, status
from tests.support.tf_oracle import bits, load, save, tensorflow


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_every_numpy_dtype_and_shape_reads_as_np_save_would_write_it(mount, tmp_path):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
    tensors = {name: np.arange(6).reshape(2, 3).astype(name) for name in names.split()}
    tensors |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3), "int32"), "text": np.array([b"a", b"", b"xyz"])}
    mnt = mount(save(tmp_path / "m", tensors, shards=3))
    assert {name: (mnt / f"{name}.npy").read_bytes() for name in tensors} == {
        name: saved(array) for name, array in tensors.items()
    }


def test_a_name_is_both_tensor_and_scope_and_the_control_directory_is_unlisted(mnt, tensors):
    assert sorted(os.listdir(mnt)) == ["enc", "head", "step.npy"]
    assert sorted(os.listdir(mnt / "enc")) == ["b.npy", "w", "w.npy"]
    assert sorted(os.listdir(mnt / ".ckptfs")) == [
        "as",
        "base",
        "control",
        "files",
        "meta",
        "names",
        "preview",
        "status",
        "status.json",
        "tensors",
    ]
    assert bits(arrays_in(mnt)) == bits(tensors)
    assert (mnt / ".ckptfs/tensors").read_text().splitlines()[0] == "enc/b\tfloat32\t[4]\t16"


def test_extended_attributes_describe_a_tensor(mnt):
    found = {name: os.getxattr(mnt / "enc/w.npy", name) for name in os.listxattr(mnt / "enc/w.npy")}
    assert found == {"user.ckptfs.key": b"enc/w", "user.ckptfs.dtype": b"float32", "user.ckptfs.shape": b"[3,4]"}
    with refused(errno.ENOTSUP):
        os.getxattr(mnt / "enc/w.npy", "user.other")


def test_edits_touch_nothing_until_commit_and_then_tensorflow_reads_them(mnt, prefix, tensors):
    os.rename(mnt / "enc", mnt / "body")
    np.save(mnt / "head/big.npy", tensors["head/big"] * 2)
    shutil.copy(mnt / "body/b.npy", mnt / "head/b.npy")
    os.unlink(mnt / "step.npy")
    assert bits(load(prefix)) == bits(tensors)
    assert (mnt / ".ckptfs/status").read_text().split("\n") == [
        "renamed   enc/ -> body/  3 tensors",
        "added     head/b         float32[4]",
        "modified  head/big       float32[300,1000]",
        "deleted   step",
        "",
    ]
    expected = arrays_in(mnt)
    (mnt / ".ckptfs/control").write_text("commit")
    assert sorted(expected) == ["body/b", "body/w", "body/w/Adam", "head/b", "head/big"]
    assert bits(load(prefix)) == bits(expected) == bits(arrays_in(mnt)) == bits(arrays_in(mnt / ".ckptfs/base"))
    assert cli.changes(mnt) == set()


def test_the_stage_is_the_net_difference(mnt, tensors):
    shell("mv enc/w.npy x.npy; mv x.npy enc/w.npy; mv enc dec; mv dec enc; cp step.npy y.npy; rm y.npy", mnt)
    np.save(mnt / "head/big.npy", tensors["head/big"])
    assert cli.changes(mnt) == set()
    os.rename(mnt / "enc/w.npy", mnt / "enc/w.npy~")
    np.save(mnt / "enc/w.npy", tensors["enc/w"] + 1)
    os.unlink(mnt / "enc/w.npy~")
    assert cli.changes(mnt) == {("modified", "enc/w")}


def test_a_tensor_under_a_scratch_name_blocks_commit_until_replaced(mnt, prefix, tensors):
    os.rename(mnt / "enc/b.npy", mnt / "b.old")
    assert "was moved to the scratch name b.old" in cli.fails("commit", mnt)
    np.save(mnt / "enc/b.npy", tensors["enc/b"] + 1)
    (mnt / ".hidden.npy").write_text("not an array")
    control(mnt, "commit --compact")
    assert bits(load(prefix)) == bits(tensors | {"enc/b": tensors["enc/b"] + 1})
    assert status(mnt)["scratch"] == [".hidden.npy", "b.old"]
    assert (mnt / "b.old").read_bytes() == saved(tensors["enc/b"])


def test_an_incomplete_file_is_a_draft_that_keeps_the_last_whole_value(mnt, tensors):
    (mnt / "enc/w.npy").write_bytes(saved(tensors["enc/w"])[:-1])
    assert "175 of the 176 bytes" in status(mnt)["drafts"][0]["reason"]
    assert "enc/w: is a draft" in cli.fails("commit", mnt)
    control(mnt, "discard enc/w")
    assert bits(arrays_in(mnt)) == bits(tensors)


def test_bytes_that_can_never_be_an_array_fail_the_write_and_the_close(mnt):
    descriptor = os.open(mnt / "x.npy", os.O_WRONLY | os.O_CREAT)
    with refused(errno.EINVAL):
        os.write(descriptor, b"hello")
    with refused(errno.EINVAL):
        os.close(descriptor)
    with refused(errno.EINVAL):
        np.save(mnt / "y.npy", np.array([{}]))
    assert "pickled" in status(mnt)["refused"]["reason"]
    assert [draft["path"] for draft in status(mnt)["drafts"]] == ["x", "y"]


def test_a_file_may_be_written_out_of_order(mnt):
    data = saved(np.arange(5000))
    descriptor = os.open(mnt / "x.npy", os.O_WRONLY | os.O_CREAT)
    os.pwrite(descriptor, data[4096:], 4096)
    os.close(os.dup(descriptor))
    os.pwrite(descriptor, data[:4096], 0)
    os.close(descriptor)
    assert (mnt / "x.npy").read_bytes() == data
    assert cli.changes(mnt) == {("added", "x")}


def test_any_valid_npy_file_reads_back_as_written_and_commits_as_its_values(mnt, prefix):
    grid = np.arange(24, dtype="int32").reshape(2, 3, 4)
    given = {"fortran": grid.T, "swapped": grid.astype(">i4"), "scalar": np.array(2.5), "none": np.zeros((0, 2))}
    for name, array in given.items():
        np.save(mnt / f"{name}.npy", array)
        assert (mnt / f"{name}.npy").read_bytes() == saved(array)
    for major in (2, 3):
        with open(mnt / f"v{major}.npy", "wb") as file:
            np.lib.format.write_array(file, grid, version=(major, 0))
    np.save(mnt / "words.npy", np.array(["é", "two"]))
    control(mnt, "commit")
    expected = given | {"swapped": grid, "v2": grid, "v3": grid, "words": np.array(["é".encode(), b"two"])}
    assert bits({name: load(prefix)[name] for name in expected}) == bits(expected)


@pytest.mark.parametrize(("flag", "dtype"), [("--keep-dtypes", "float32"), ("--new-dtypes", "float64")])
def test_a_changed_dtype_blocks_commit_until_the_user_chooses(mnt, prefix, flag, dtype):
    np.save(mnt / "enc/b.npy", np.full(4, 0.1))
    assert "was float32 and is now float64" in cli.fails("commit", mnt)
    control(mnt, f"commit {flag}")
    assert bits({"b": load(prefix)["enc/b"]}) == bits({"b": np.full(4, 0.1, dtype)})


def test_keeping_a_dtype_is_refused_if_a_value_would_not_survive(mnt):
    np.save(mnt / "step.npy", np.array(1.5))
    assert "step: 1 value cannot be held by int64" in cli.fails("commit", mnt, "--keep-dtypes")
    np.save(mnt / "enc/b.npy", np.full(4, 1e300))
    assert "enc/b: 4 values cannot be held by float32" in " ".join(
        [cli.ok("discard", mnt, "step"), cli.fails("commit", mnt, "--keep-dtypes")]
    )


def test_undo_goes_back_one_call_at_a_time_past_scratch_files_and_no_ops(mnt, tensors):
    os.rename(mnt / "enc", mnt / "body")
    shell("cat body/b.npy > body/w.npy; echo note > notes; cp step.npy ../step.npy; cp ../step.npy step.npy", mnt)
    before = os.stat(mnt / "body/w.npy").st_mtime_ns
    control(mnt, "undo")
    assert np.load(mnt / "body/w.npy").shape == (3, 4)
    assert os.stat(mnt / "body/w.npy").st_mtime_ns > before
    control(mnt, "undo")
    assert not (mnt / "body").exists()
    assert bits(arrays_in(mnt)) == bits(tensors)
    assert (mnt / "notes").read_text() == "note\n"
    assert "nothing to undo" in cli.fails("undo", mnt)


def test_base_shows_the_stored_tree_and_copying_from_it_reverts(mnt):
    np.save(mnt / "step.npy", np.array(0))
    assert np.load(mnt / ".ckptfs/base/step.npy") == 9000
    with refused(errno.EROFS):
        os.unlink(mnt / ".ckptfs/base/step.npy")
    shell("cp .ckptfs/base/step.npy step.npy", mnt)
    assert cli.changes(mnt) == set()


def test_directories_behave_as_on_disk_and_empty_ones_end_at_commit(mnt):
    os.makedirs(mnt / "a/b")
    os.unlink(mnt / "head/big.npy")
    assert os.listdir(mnt / "head") == []
    with refused(errno.ENOTEMPTY):
        os.rmdir(mnt / "enc")
    with refused(errno.ENOTEMPTY):
        os.rename(mnt / "head", mnt / "a")
    os.rename(mnt / "enc", mnt / "a/b")
    control(mnt, "commit")
    assert not (mnt / "head").exists()
    assert sorted(arrays_in(mnt)) == ["a/b/b", "a/b/w", "a/b/w/Adam", "step"]


def test_a_name_that_no_key_maps_to_is_refused_with_the_right_one(mnt):
    with refused(errno.EINVAL):
        os.rename(mnt / "step.npy", mnt / "50%.npy")
    assert "50%25" in status(mnt)["refused"]["reason"]
    with refused(errno.EINVAL):
        os.mkdir(mnt / "x.npy")
    with refused(errno.EPERM):
        os.link(mnt / "step.npy", mnt / "again.npy")
    with refused(errno.EPERM):
        os.symlink("step.npy", mnt / "again.npy")
    assert cli.changes(mnt) == set()


def test_commit_collects_writes_to_a_map_that_is_still_open(mnt, prefix):
    mapped = np.load(mnt / "head/big.npy", mmap_mode="r+")
    mapped[7, 7] = 77
    assert "open for writing" in status(mnt)["warnings"][0]
    mapped[299, 0] = 5
    control(mnt, "commit")
    assert load(prefix)["head/big"][[7, 299], [7, 0]].tolist() == [77, 5]
    mapped[0, 0] = 1
    control(mnt, "discard")
    assert mapped[0, 0] != 1


def test_an_open_file_follows_its_path_through_undo_and_rename(mnt):
    np.save(mnt / "step.npy", np.array(1))
    with open(mnt / "step.npy", "r+b", buffering=0) as file:
        assert file.read() == saved(np.array(1))
        control(mnt, "undo")
        assert os.pread(file.fileno(), 999, 0) == saved(np.array(9000))
        os.rename(mnt / "step.npy", mnt / "enc/step.npy")
        os.rename(mnt / "enc", mnt / "dec")
        os.pwrite(file.fileno(), saved(np.array(5)), 0)
    assert cli.ok("commit", mnt) and np.load(mnt / ".ckptfs/base/dec/step.npy") == 5


def test_replacing_an_open_file_is_one_edit_and_its_reader_keeps_the_old_bytes(mnt):
    os.rename(mnt / "step.npy", mnt / "n.npy")
    (mnt / "tmp").write_bytes(saved(np.array(1)))
    with open(mnt / "n.npy", "rb") as file:
        os.replace(mnt / "tmp", mnt / "n.npy")
        assert sorted(os.listdir(mnt)) == ["enc", "head", "n.npy"]
        assert cli.changes(mnt) == {("renamed", "step", "n")}
        assert (np.load(file), np.load(mnt / "n.npy")) == (9000, 1)
        control(mnt, "undo")
    assert np.load(mnt / "n.npy") == 9000


def test_a_widened_tensor_that_is_mapped_across_a_commit_keeps_its_layout(mount, tmp_path):
    bfloat16 = tensorflow().bfloat16.as_numpy_dtype
    prefix = save(tmp_path / "m", {"w": np.zeros(4096, bfloat16)})
    mnt = mount(prefix)
    np.save(mnt / "w.npy", np.ones(4096, "float32"))
    mapped = np.load(mnt / "w.npy", mmap_mode="r+")
    control(mnt, "commit")
    mapped[3] = 2
    control(mnt, "commit")
    assert bits(load(prefix)) == bits({"w": np.array([1, 1, 1, 2] + [1] * 4092, bfloat16)})


@pytest.mark.parametrize("is_open", [False, True])
def test_rename_exchange_swaps_or_is_refused_and_never_loses_a_file(mount, mnt, tensors, is_open):
    libc = ctypes.CDLL(None, use_errno=True)
    with open(mnt / ("enc/w/Adam.npy" if is_open else "step.npy"), "rb"):
        result = libc.renameat2(-100, bytes(mnt / "enc/w.npy"), -100, bytes(mnt / "enc/w/Adam.npy"), 2)
    if mount.is_libfuse_3:
        assert result == 0
        tensors["enc/w"], tensors["enc/w/Adam"] = tensors["enc/w/Adam"], tensors["enc/w"]
    else:
        assert (result, ctypes.get_errno()) == (-1, errno.EINVAL)
    assert bits(arrays_in(mnt)) == bits(tensors)
    control(mnt, "commit")
    assert bits(arrays_in(mnt / ".ckptfs/base")) == bits(tensors)


def test_a_read_only_mount_refuses_edits_but_can_write_a_new_checkpoint(mount, prefix, tmp_path, tensors):
    mnt = mount(prefix, "--read-only")
    for edit in (lambda: os.unlink(mnt / "step.npy"), lambda: np.save(mnt / "step.npy", 1), (mnt / "d").mkdir):
        with refused(errno.EROFS):
            edit()
    assert "read-only" in cli.fails("commit", mnt, "--compact")
    cli.ok("commit", mnt, "--to", tmp_path / "copy")
    assert bits(load(tmp_path / "copy")) == bits(tensors)


def test_no_verify_serves_a_damaged_tensor_that_is_otherwise_eio(mount, prefix, tensors):
    shard = Path(f"{prefix}.data-00000-of-00001")
    shard.write_bytes(shard.read_bytes().replace(tensors["enc/b"].tobytes(), bytes(16)))
    mnt = mount(prefix)
    with refused(errno.EIO):
        np.load(mnt / "enc/b.npy")
    assert "enc/b: fails its checksum" in status(mnt)["refused"]["reason"]
    cli.ok("umount", mnt)
    assert np.load(mount(prefix, "--no-verify", "--cache-size", "16MB") / "enc/b.npy").tolist() == [0] * 4


@pytest.mark.parametrize("scope", ["", "deep/er/"])
def test_a_name_that_a_command_took_away_is_free_at_once_for_anything(mnt, tensors, scope):
    shell(f"mkdir -p ./{scope}; touch ./{scope}keep", mnt)
    for reuse in (f"mv enc {scope}x; test -f {scope}x/b.npy; mv {scope}x enc", f"echo > {scope}x; rm {scope}x"):
        shell(f"mv enc {scope}x; ls -lR >/dev/null; echo undo > .ckptfs/control; {reuse}", mnt)
    shell(f"mv step.npy {scope}n.npy; echo undo > .ckptfs/control; cp step.npy {scope}n.npy", mnt)
    assert bits(arrays_in(mnt)) == bits(tensors | {f"{scope}n": tensors["step"]})
    assert (mnt / ".ckptfs/base/enc/b.npy").exists()
    control(mnt, "rm -r enc\ncommit")
    with refused(errno.ENOENT):
        os.open(mnt / ".ckptfs/base/enc", os.O_PATH)
