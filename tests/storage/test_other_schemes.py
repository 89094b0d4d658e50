"""The calls that every fsspec filesystem has, tried on its filesystem in memory."""

import fsspec
import numpy as np
import pytest

import ckptfs
from ckptfs import storage
from ckptfs.errors import Stale, StorageError
from tests.support import cli, tf_oracle
from tests.support.kinds import KINDS, kinds

TENSORS = {"a/w": np.arange(50_000, dtype=np.float32), "b/w": np.ones(3, np.float32)}


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    filesystem.mkdir("/place")
    yield filesystem
    filesystem.rm("/place", recursive=True)


@kinds("tensorflow", "safetensors-shards", "npz")
def test_a_checkpoint_is_written_and_read(kind, memory, tmp_path):
    cli.ok("convert", kind.save(tmp_path / "old", TENSORS), f"memory://place/run/{kind.file_name}")
    memory.get("/place/run", str(tmp_path / "got"), recursive=True)
    assert kind.bits(tmp_path / "got" / kind.file_name) == tf_oracle.bits(TENSORS)
    with ckptfs.open("memory://place/run") as checkpoint:
        assert tf_oracle.bits(dict(checkpoint)) == tf_oracle.bits(TENSORS)


def test_a_file_that_changes_is_stale(memory):
    memory.pipe("/place/file", bytes(100))
    file = storage.open_file(storage.absolute("memory://place/file"))
    memory.pipe("/place/file", b"x" * 100)
    with pytest.raises(Stale):
        file.read()


def test_a_library_s_faults_are_retried_and_its_words_lose_their_secrets(memory, monkeypatch):
    memory.pipe("/place/file", b"data")
    file, tries = storage.open_file(storage.absolute("memory://place/file")), []

    def fail(*_):
        tries.append(1)
        raise ConnectionError("lost https://me:hunter2@127.0.0.1/file?token=hunter2\nfor good")

    monkeypatch.setattr(type(memory), "cat_file", fail)
    with pytest.raises(StorageError, match=r"lost https://127.0.0.1/file for good \(6 tries\)"):
        file.read()
    assert len(tries) == 6


def test_a_failed_upload_leaves_nothing(memory, tmp_path):
    source = KINDS["npz"].save(tmp_path, {"w": np.zeros(1_500_000, np.float32)})
    with open(source, "r+b") as file:
        file.seek(5_900_000)
        file.write(b"damage")
    assert "fails its checksum" in cli.fails("convert", source, "memory://place/model.safetensors")
    assert memory.find("/place") == []
