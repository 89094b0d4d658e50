"""Which reads pass the page cache by, and how far the kernel reads ahead."""

import mmap
import os
from pathlib import Path

import numpy as np
import pytest

from ckptfs.mount import mounts
from tests.support.mounting import control, daemon_pid, reads_directly, shell

pytestmark = pytest.mark.parametrize("mount", ["mfusepy"], indirect=True)


def bytes_read_for(mnt, action):
    def so_far():
        return int(Path(f"/proc/{daemon_pid(mnt)}/io").read_text().split()[1])

    before = so_far()
    action()
    return so_far() - before


def test_only_direct_reads_leave_no_copy_in_the_page_cache(mnt, tensors):
    big, file = tensors["head/big"], mnt / "head/big.npy"
    np.testing.assert_array_equal(np.load(file), big)
    again = bytes_read_for(mnt, lambda: np.testing.assert_array_equal(np.load(file), big))
    assert (again >= big.nbytes) == reads_directly()


def test_a_file_that_was_mapped_keeps_its_pages_and_still_follows_edits(mnt, tensors):
    big, file = tensors["head/big"], mnt / "head/big.npy"
    np.testing.assert_array_equal(np.load(file, mmap_mode="r"), big)
    again = bytes_read_for(mnt, lambda: np.testing.assert_array_equal(np.load(file, mmap_mode="r"), big))
    assert again < big.nbytes / 10
    control(mnt, "zero head/big")
    assert not np.load(file, mmap_mode="r").any()


@pytest.mark.parametrize("sharing", [mmap.MAP_SHARED, mmap.MAP_PRIVATE], ids=["shared", "private"])
def test_an_open_file_and_its_map_see_writes_and_undo(mnt, tensors, sharing):
    big, file = tensors["head/big"], mnt / "head/big.npy"
    with open(file, "rb", buffering=0) as reader, mmap.mmap(reader.fileno(), 0, sharing, mmap.PROT_READ) as mapped:

        def ends():
            return [os.pread(reader.fileno(), 4, len(mapped) - 4), mapped[-4:]]

        assert ends() == [big[-1, -1].tobytes()] * 2
        writer = np.load(file, mmap_mode="r+")
        writer[-1, -1] = 7
        assert ends() == [np.float32(7).tobytes()] * 2
        del writer
        control(mnt, "undo")
        assert ends() == [big[-1, -1].tobytes()] * 2


def test_the_kernel_reads_further_ahead_in_weights_than_in_a_tensor(mnt, tensors):
    setting = Path("/sys/class/bdi", mounts.device_at(str(mnt)), "read_ahead_kb")
    if not os.access(setting, os.W_OK):
        pytest.skip("only root may set how far the kernel reads ahead")
    usual = int(setting.read_text())
    assert tensors["head/big"].tobytes() in (mnt / ".ckptfs/as/safetensors/model.safetensors").read_bytes()
    for_weights = int(setting.read_text())
    np.load(mnt / "head/big.npy")
    assert usual < int(setting.read_text()) < for_weights


def test_asking_when_a_file_was_born_gets_an_answer(mnt):
    assert shell("timeout -s KILL 60 stat --format '%w %s' step.npy", mnt) == "- 136\n"
