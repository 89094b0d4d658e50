"""Promise 9, by the kernel's count of bytes and peak memory, on a tensor that is larger than the memory allowed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import mounting, processes, staging
from tests.support.kinds import KINDS, kinds

SIZE, MEMORY, LITTLE = 120_000_000, 100_000_000, 500_000


@pytest.fixture
def huge(tmp_path):
    yield np.ones(SIZE // 4, np.float32)
    shutil.rmtree(tmp_path / "run")


@kinds("tensorflow", "tensorflow-objects")
def test_a_rename_or_a_small_value_costs_little_however_large_the_bundle(tmp_path, kind, huge):
    target = kind.save(tmp_path / "run", staging.values() | {"huge": huge})
    for verb, *words in [("mv", "huge", "moved"), ("commit",), ("zero", "a"), ("commit",)]:
        cost = processes.cost(verb, target, *words)
        assert cost["written"] < LITTLE and cost["read"] < SIZE // 4, verb


def test_only_the_shard_that_changed_is_written(tmp_path, huge):
    target = KINDS["safetensors-shards"].save(tmp_path / "run", {"huge": huge, "a": np.ones(4, np.float32)})
    staging.stage(target, put={"a": np.zeros(4, np.float32)})
    assert processes.cost("commit", target)["written"] < LITTLE


@kinds("tensorflow", "safetensors", "pytorch", "npz", "keras")
def test_memory_does_not_follow_the_size_of_a_tensor(tmp_path, kind, huge):
    target = kind.save(tmp_path / "run", staging.values() | {"huge": huge})
    for verb, *words in [("cast", "huge", "int32"), ("commit",)]:
        cost = processes.cost(verb, target, *words)
        assert cost["written"] >= SIZE if verb == "commit" else cost["written"] < LITTLE
        assert cost["memory"] < MEMORY, verb


def test_a_mount_reads_writes_and_commits_in_bounded_memory(tmp_path, mount, huge):
    kind = KINDS["safetensors"]
    point = mount(target := kind.save(tmp_path / "run", {"huge": huge}))
    np.save(point / "huge.npy", np.load(point / "huge.npy") * 2)
    mounting.control(point, "commit")
    status = Path(f"/proc/{mounting.daemon_pid(point)}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < MEMORY
    assert (kind.load(target)["huge"] == 2).all()
