import errno
import io
import os

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import StorageError
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import WorkingCopy
from ckptfs.storage import CHUNK, disk
from ckptfs.vfs.mounted import MountedCheckpoint
from ckptfs.workspace import Workspace, locate


@pytest.mark.parametrize("failing", range(1, 6))
def test_an_append_that_fails_is_reported_and_never_leaves_zeros(tmp_path, monkeypatch, failing):
    file, write_at = io.BytesIO(), disk.write_at
    np.save(file, np.ones(6 * CHUNK - 128, "uint8"))
    data = memoryview(file.getvalue())

    def flaky(descriptor, chunk, offset):
        if offset == failing * CHUNK:
            raise OSError(errno.EIO, "Input/output error")
        write_at(descriptor, chunk, offset)

    with Workspace(locate(ckptfs.create(tmp_path / "m", {"w": np.zeros(1, "uint8")})), "edit") as workspace:
        monkeypatch.setattr(disk, "write_at", flaky)
        handle = MountedCheckpoint(workspace).open("w.npy", os.O_WRONLY | os.O_TRUNC)
        with pytest.raises(StorageError):
            for offset in range(0, len(data), CHUNK):
                handle.write(offset, data[offset : offset + CHUNK])
            handle.flush()
        with pytest.raises(StorageError):
            handle.flush()
        with pytest.raises(StorageError):
            handle.write(len(data) - 1, data[-1:])
        handle.release()
        assert workspace.stage.loose_file("w.npy").read() == data[: failing * CHUNK]
        assert list(workspace.plan().net.drafts) == ["w"]


@pytest.mark.parametrize("can_allocate", [True, False])
def test_allocating_ahead_adds_no_bytes_and_need_not_work(tmp_path, monkeypatch, can_allocate):
    monkeypatch.setattr("ckptfs.stage.blobs.kind_of_filesystem", lambda _: "ext4")
    if not can_allocate:
        monkeypatch.setattr(disk, "_fallocate_in_libc", lambda: None)
    copy, data = WorkingCopy(BlobStore(str(tmp_path))), os.urandom(CHUNK + 5)
    copy.write(8 * CHUNK, data)
    copy.write(3, data)
    content = copy.seal()
    assert content.read() == bytes(3) + data + bytes(7 * CHUNK - 8) + data
    (status,) = (os.stat(blob.path) for blob in content.blobs)
    assert status.st_size == content.size
    assert status.st_blocks * 512 < 4 * CHUNK
