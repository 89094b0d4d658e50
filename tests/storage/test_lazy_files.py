"""A checkpoint of very many files does not hold a descriptor for each."""

import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs import storage
from ckptfs.errors import Stale, StorageError
from ckptfs.storage import disk
from ckptfs.storage.local import own_append

MANY = 3000


def chunks(directory, count, among=MANY):
    for number in range(count):
        (directory / str(number)).write_text(f"{number:04}")
    return [storage.open_file(str(directory / str(number)), among) for number in range(count)]


def test_thousands_of_files_are_read_by_several_threads_with_few_descriptors(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    files = chunks(tmp_path, MANY)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda file: int(file.read()), files)) == list(range(MANY))
    assert len(os.listdir("/proc/self/fd")) <= before + 64


def replace_with_the_same_time(path):
    (other := path.with_name("other")).write_text("else")
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    other.replace(path)


def overwrite(path):
    path.write_text("else")
    os.utime(path, ns=(0, 1))


@pytest.mark.parametrize("change", [os.unlink, replace_with_the_same_time, overwrite])
def test_a_lazy_file_that_changed_is_stale(tmp_path, change):
    first, second, *_ = chunks(tmp_path, 100)
    change(tmp_path / "0")
    assert not first.is_current()
    with pytest.raises(Stale):
        first.read()
    assert second.read() == b"0001"


def test_the_files_of_an_ordinary_checkpoint_outlive_their_deletion(tmp_path):
    files = chunks(tmp_path, 200, among=200)
    os.unlink(tmp_path / "0")
    assert files[0].read() == b"0000"


def test_a_lazy_file_stays_readable_through_our_own_append_until_it_is_closed(tmp_path):
    first, *_ = chunks(tmp_path, 100)
    with own_append(first.path), disk.append(first.path, 4) as sink:
        sink.write(b"more")
    assert first.is_current() and first.read() == b"0000"
    first.close()
    with pytest.raises(StorageError):
        first.read()


def test_more_shards_than_the_process_may_open_are_edited_backed_up_and_put_back(tmp_path):
    weight_map = {f"w{n}": f"model-{n + 1:05}-of-00100.safetensors" for n in range(100)}
    for number, (key, name) in enumerate(weight_map.items()):
        save_file({key: np.full(2, number, "f4")}, tmp_path / name)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    def run(*words):
        limit = lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))  # noqa: E731
        subprocess.run([sys.executable, "-m", "ckptfs", *map(str, words)], check=True, preexec_fn=limit)

    run("mv", index, "w3", "moved")
    run("commit", index, "--backup")
    assert load_file(tmp_path / weight_map["w3"])["moved"][0] == 3
    run("rollback", index)
    run("convert", index, tmp_path / "all.npz")
    assert {key: value[0] for key, value in np.load(tmp_path / "all.npz").items()} == {f"w{n}": n for n in range(100)}
