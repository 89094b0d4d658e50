"""Real tools on a real mount."""

import os
import shutil

import numpy as np

from tests.support import cli
from tests.support.mounting import arrays_in, control, shell, status
from tests.support.tf_oracle import bits, load


def under(scope, tensors):
    return {f"{scope}{name[3:]}": value for name, value in tensors.items() if name.startswith("enc/")}


def test_cp_mv_and_tar_within_the_mount(mnt, prefix, tensors):
    shell("cp -r enc r; cp -a enc a; cp --sparse=always head/big.npy big.npy; mkdir t; tar c enc | tar x -C t", mnt)
    shell("mv a moved; mv -n step.npy enc/b.npy 2>/dev/null || true", mnt)
    control(mnt, "commit")
    copies = under("r", tensors) | under("moved", tensors) | under("t/enc", tensors) | {"big": tensors["head/big"]}
    assert bits(load(prefix)) == bits(tensors | copies)


def test_copies_out_are_whole_and_leave_the_control_directory(mnt, tmp_path, tensors):
    shell("cp -a mnt cp; rsync -aX mnt/ rsync; mkdir tar; tar -Sc -C mnt . | tar x -C tar; diff -r mnt cp", tmp_path)
    for copy in ("cp", "rsync", "tar"):
        assert bits(arrays_in(tmp_path / copy)) == bits(tensors)
    assert 1_200_000 < int(shell("du -s -B1 mnt", tmp_path).split()[0]) < 1_300_000
    assert len(shell("find mnt -type f", tmp_path).split()) == len(tensors)


def test_mv_out_and_back_is_nothing(mnt, tmp_path):
    shell("mv mnt/enc outside", tmp_path)
    assert {op for op, _ in cli.changes(mnt)} == {"deleted"}
    shell("mv outside mnt/enc", tmp_path)
    assert cli.changes(mnt) == set()


def test_rsync_stages_only_what_differs(mnt, prefix, tmp_path, tensors):
    shell("rsync -a mnt/ copy", tmp_path)
    for value, flags in ((1, "-aX"), (2, "-a --inplace --no-whole-file")):
        tensors["head/big"][150] = value
        np.save(tmp_path / "copy/head/big.npy", tensors["head/big"])
        shell(f"rsync -c {flags} --delete copy/ mnt", tmp_path)
        assert (cli.changes(mnt), status(mnt)["scratch"]) == ({("modified", "head/big")}, [])
        control(mnt, "commit")
        assert bits(load(prefix)) == bits(tensors)


def test_editors_that_save_by_rename_make_one_modification(mnt, prefix):
    np.save(mnt / "name.npy", np.array(b"alpha"))
    control(mnt, "commit")
    for copy, old, new in (("no", "alpha", "gamma"), ("yes", "gamma", "delta")):
        settings = f"set nocp binary writebackup backupskip= backupcopy={copy}"
        shell(f"vim -u NONE -i NONE -es --cmd '{settings}' -c '%s/{old}/{new}/' -c wq name.npy </dev/null", mnt)
        assert (cli.changes(mnt), status(mnt)["scratch"]) == ({("modified", "name")}, [])
    shell("LC_ALL=C sed -i s/delta/omega/ name.npy", mnt)
    control(mnt, "commit")
    assert load(prefix)["name"] == b"omega"


def test_rm_r_works_with_a_file_open_and_its_reader_reads_on(mnt, prefix, tensors):
    descriptor = os.open(mnt / "head/big.npy", os.O_RDONLY)
    try:
        shell("rm -r head", mnt)
        control(mnt, "commit")
        assert os.pread(descriptor, 4000, 128) == tensors["head/big"][0].tobytes()
    finally:
        os.close(descriptor)
    assert sorted(load(prefix)) == ["enc/b", "enc/w", "enc/w/Adam", "step"]


def test_numpy_maps_files_to_read_change_and_create_them(mnt, prefix, tensors):
    assert np.array_equal(np.load(mnt / "head/big.npy", mmap_mode="r"), tensors["head/big"])
    changed = np.load(mnt / "head/big.npy", mmap_mode="r+")
    changed[::2, 5] = tensors["head/big"][::2, 5] = 0
    created = np.lib.format.open_memmap(mnt / "new.npy", "w+", "int16", (1000, 100))
    created[500] = 7
    expected = tensors | {"new": np.array(created)}
    del changed, created
    control(mnt, "commit")
    assert bits(load(prefix)) == bits(expected)


def test_metadata_calls_succeed_and_stage_nothing(mnt):
    shell("chmod 600 step.npy; chown $(id -u) step.npy; touch step.npy; df . >/dev/null; sync step.npy .", mnt)
    os.setxattr(mnt / "step.npy", "user.note", b"x")
    assert cli.changes(mnt) == set()
    assert shutil.disk_usage(mnt).total > 0


def test_truncate_and_append_make_and_mend_a_draft(mnt):
    shell("tail -c 8 enc/b.npy > ../tail; truncate -s -8 enc/b.npy", mnt)
    assert [draft["path"] for draft in status(mnt)["drafts"]] == ["enc/b"]
    shell("cat ../tail >> enc/b.npy", mnt)
    assert (status(mnt)["drafts"], cli.changes(mnt)) == ([], set())
