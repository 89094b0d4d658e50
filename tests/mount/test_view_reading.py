"""A view under the ways that loaders read: in several passes, and far ahead in many threads."""

import errno
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ckptfs.recipes import merging
from ckptfs.storage import cache
from ckptfs.tensors.dtypes import named
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.tensor import Tensor
from tests.support.kinds import KINDS
from tests.support.mounting import control, refused

once = pytest.mark.parametrize("mount", ["mfusepy"], indirect=True)
VALUES = {"a": np.ones(3, "f4"), "b": np.ones(4, "f4"), "big": np.arange(3_000_000, dtype="f4")}


@once
def test_a_second_pass_over_the_shards_never_mixes_versions(mount, tmp_path):
    kind = KINDS["safetensors-shards"]
    mnt = mount(kind.save(tmp_path / "in", VALUES))
    preview = mnt / ".ckptfs/preview"
    shards = sorted(preview.glob("*.safetensors"))
    for file in (preview / kind.file_name, *shards, shards[0]):
        file.open("rb").close()
    control(mnt, "zero .")
    with refused(errno.EBUSY):
        shards[1].read_bytes()
    for edit in ("undo", "zero ."):
        for file in (preview / kind.file_name, *shards, *shards, shards[-1]):
            file.open("rb").close()
        control(mnt, edit)
    shards[1].read_bytes()


@once
def test_the_workers_of_one_load_never_mix_versions(mount, tmp_path):
    kind = KINDS["safetensors-shards"]
    mnt = mount(kind.save(tmp_path / "in", VALUES))
    preview = mnt / ".ckptfs/preview"
    shards = sorted(preview.glob("*.safetensors"))

    def worker(*files):
        return subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=60).stderr

    (preview / kind.file_name).read_bytes()
    assert not worker(shards[0])
    control(mnt, "zero .")
    assert not worker(preview / kind.file_name, *shards)
    assert b"busy" in worker(shards[1])
    assert not worker(shards[1])


def test_threads_that_read_one_merged_tensor_share_its_first_pass(monkeypatch):
    passes, runs = [], merging._runs

    def slow_runs(tensor):
        passes.append(time.sleep(0.05))
        return runs(tensor)

    monkeypatch.setattr(merging, "_runs", slow_runs)
    big = VALUES["big"]
    inputs = [Tensor(named("float32"), big.shape, Memory(values.tobytes())) for values in (big, big[::-1])]
    data = merging.Slerp(0.3).tensor(inputs).data
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda at: data.read(at << 20, 1 << 20), range(4)))
    assert len(passes) == 1


def test_threads_that_want_one_block_make_it_once():
    made, key = [], object()

    def make():
        made.append(time.sleep(0.05))
        return b"block"

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: cache.cached(key, make), range(4))) == {b"block"}
    assert len(made) == 1
