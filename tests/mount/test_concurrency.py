"""Readers and writers at once, during commits and undo: no hang, and no stale or mixed bytes."""

import ast
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from ckptfs.mount import launch
from tests.support import cli
from tests.support.mounting import control
from tests.support.tf_oracle import load, save

SIZE = 100_000
ROUNDS = 15


@pytest.fixture(autouse=True)
def parse_headers_in_turn(monkeypatch):
    """Python 3.11's parser, which np.load calls, can raise SystemError if two threads are in it."""
    lock, literal_eval = threading.RLock(), ast.literal_eval

    def in_turn(text):
        with lock:
            return literal_eval(text)

    monkeypatch.setattr(ast, "literal_eval", in_turn)


def filled(value):
    return np.full(SIZE, value, "int32")


def value_in(path):
    (value,) = np.unique(np.load(path))
    return int(value)


def run_together(workers, bystanders):
    """Each bystander repeats until all workers are done."""
    done = threading.Event()

    def repeat(step):
        while not done.is_set():
            step()

    with ThreadPoolExecutor(len(workers) + len(bystanders)) as pool:
        repeating = [pool.submit(repeat, step) for step in bystanders]
        try:
            for future in [pool.submit(worker) for worker in workers]:
                future.result(timeout=200)
        finally:
            done.set()
        for future in repeating:
            future.result(timeout=60)


def test_eight_readers_and_writers_during_commits(mount, tmp_path):
    prefix = save(tmp_path / "m", {f"w{number}": filled(0) for number in range(4)})
    mnt = mount(prefix)
    written, reads = [0] * 4, [0] * 4

    def write(number):
        for value in range(1, ROUNDS + 1):
            with open(mnt / f"tmp{number}", "wb") as file:
                np.save(file, filled(value))
            os.replace(mnt / f"tmp{number}", mnt / f"w{number}.npy")
            written[number] = value

    def read(number):
        oldest_allowed = written[number]
        # libfuse itself fails an open whose name is replaced after the kernel looked it up (docs/semantics.md).
        with suppress(FileNotFoundError):
            assert value_in(mnt / f"w{number}.npy") >= oldest_allowed
            reads[number] += 1

    def commit():
        oldest_allowed = list(written)
        control(mnt, "commit")
        stored = load(prefix)
        for number, oldest in enumerate(oldest_allowed):
            (value,) = np.unique(stored[f"w{number}"])
            assert value >= oldest

    readers = [lambda number=number: read(number) for number in range(4)]
    run_together([lambda number=number: write(number) for number in range(4)], [*readers, commit])
    commit()
    assert min(reads) > 0


def test_a_commit_never_takes_half_of_a_save(mount, tmp_path):
    prefix = save(tmp_path / "m", {f"w{number}": filled(0) for number in range(4)})
    mnt = mount(prefix)

    def write(number):
        for value in range(1, ROUNDS + 1):
            np.save(mnt / f"w{number}.npy", filled(value))
            assert value_in(mnt / f"w{number}.npy") == value

    def commit():
        try:
            control(mnt, "commit")
        except OSError:
            assert "is a draft" in (mnt / ".ckptfs/control").read_text()
        assert [len(np.unique(array)) for array in load(prefix).values()] == [1] * 4

    run_together([lambda number=number: write(number) for number in range(4)], [commit])
    control(mnt, "commit")
    assert {int(array[0]) for array in load(prefix).values()} == {ROUNDS}


def test_nothing_stale_is_served_after_undo_while_readers_race_it(mount, tmp_path):
    mnt = mount(save(tmp_path / "m", {"w": filled(0), "other": filled(1)}))

    def edit_and_undo():
        for value in range(1, ROUNDS + 1):
            np.save(mnt / "w.npy", filled(value))
            assert value_in(mnt / "w.npy") == value
            cli.ok("undo", mnt)
            assert value_in(mnt / "w.npy") == 0
            os.rename(mnt / "w.npy", mnt / "moved.npy")
            control(mnt, "undo")
            assert not (mnt / "moved.npy").exists()

    def race():
        for name in ("w.npy", "moved.npy"):
            with suppress(FileNotFoundError):
                (mnt / name).read_bytes()

    def read_other():
        assert value_in(mnt / "other.npy") == 1

    run_together([edit_and_undo], [race] * 5 + [read_other] * 2 + [(mnt / ".ckptfs/status").read_text])
    assert launch.stop(str(mnt))["staged"] == 0


def test_undo_in_the_middle_of_a_save_does_not_mix_the_two_values(mount, tmp_path):
    mnt = mount(save(tmp_path / "m", {"w": filled(0)}))
    np.save(mnt / "w.npy", filled(1))
    np.save(tmp_path / "two.npy", filled(2))
    data = (tmp_path / "two.npy").read_bytes()
    for command in ("undo", "discard"):
        with open(mnt / "w.npy", "wb", buffering=0) as file:
            file.write(data[:5000])
            control(mnt, command)
            file.write(data[5000:])
        assert value_in(mnt / "w.npy") == 2


def test_a_rename_onto_a_name_that_undo_took_from_an_open_file(mount, tmp_path):
    mnt = mount(save(tmp_path / "m", {"w": filled(3), "other": filled(1)}))
    os.rename(mnt / "w.npy", mnt / "moved.npy")
    with open(mnt / "moved.npy", "rb") as reader:
        size = len(reader.read())
        control(mnt, "undo")
        os.rename(mnt / "other.npy", mnt / "moved.npy")
        assert value_in(mnt / "moved.npy") == 1
        assert os.pread(reader.fileno(), size, 0).endswith(filled(3).tobytes())
    assert sorted(os.listdir(mnt)) == ["moved.npy", "w.npy"]
    assert value_in(mnt / "w.npy") == 3
