"""Promise 12 for `commit --patch`: stopped or failed at every durable call, and with harm that the rig cannot do."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ckptfs.commit import patch
from ckptfs.commit import record as records
from ckptfs.commit.patched_file import PatchedFile
from ckptfs.commit.recover import recover
from ckptfs.errors import CkptfsError
from ckptfs.operations import commit as operation
from ckptfs.stage import journal
from ckptfs.storage import disk
from ckptfs.tensors.arrays import to_array
from ckptfs.workspace import locate
from tests.conftest import skip_unless_ci
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk, dump_journal
from tests.support.kinds import KINDS
from tests.support.tf_oracle import bits

OLD = {path: np.random.default_rng(n).random(3000, np.float32) for n, path in enumerate("abcd")}
LONG = "a_name_that_is_longer_than_any_padding_that_a_header_has"
# Each would give another result if it were applied twice.
VALUES = {"move": {"a": "b", "b": "a"}, "put": {"d": OLD["d"] + 1}}
LONGER = {"move": {"a": LONG}, "put": {"b": OLD["b"] + 1}}
# The kind, the edits, whether room is inserted, and whether config.json changes too.
SCENARIOS = {
    "values": ("safetensors", VALUES, False, False),
    "inserted": ("safetensors", LONGER, True, False),
    "shards, index and config": ("safetensors-shards", LONGER, False, True),
    "gguf values": ("gguf", VALUES, False, False),
    "gguf inserted": ("gguf", LONGER, True, False),
    "gguf parts": ("gguf-split", VALUES, False, False),
}
IS_LONG_RUN = float(os.environ.get("CKPTFS_TEST_EFFORT", "1")) > 1


class Patching:
    """One scenario on disk, and what must hold after anything that happens to it."""

    def __init__(self, root, monkeypatch, kind, edits, inserts, has_config, directory="model"):
        if inserts:
            if not disk.can_insert(str(root), 4096):
                skip_unless_ci("needs ext4 or XFS")
            monkeypatch.setattr(patch, "_SMALL_FILE", 0)
        self.kind, self.root = KINDS[kind], root / directory
        self.path, self.config = self.kind.save(self.root, OLD), self.root / "config.json"
        self.config.write_text('{"eps": 1}')
        self.old, self.new = (bits(OLD), 1), (bits(staging.edited(OLD, **edits)), 2 if has_config else 1)
        self.words, self.files = ["commit", self.path, "--patch"], self.contents()
        staging.stage(self.path, **edits)
        if has_config:
            cli.ok("meta", self.path, "config.json/eps", "2")
        self.changes, self.seen = cli.changes(self.path), set()

    def contents(self, root=None):
        return {path.name: path.read_bytes() for path in (root or self.root).iterdir()}

    def loaded(self):
        """None if the format's own library refuses it."""
        with suppress(Exception):
            return self.kind.bits(self.path), json.loads(self.config.read_text())["eps"]
        return None

    def recover(self):
        staging.workspace(self.path).close()

    def check(self, has_landed=None):
        found = self.loaded()
        assert found in (self.old, self.new, None)
        changes = cli.changes(self.path)
        settled = self.loaded()
        assert settled in (self.old, self.new) and found in (None, settled)
        assert has_landed in (None, settled == self.new)
        assert changes == (set() if settled == self.new else self.changes)
        if settled == self.old:
            assert self.files.items() <= self.contents().items()
        if self.is_first("retry"):
            cli.ok(*self.words)
            assert self.loaded() == self.new and self.contents().keys() == self.files.keys()

    def is_first(self, *purpose):
        """Many failures leave the same files and the same stage, and each such state is put to a purpose once."""
        stage = {
            path: dump_journal(path) if path.name == journal.FILE_NAME else path.read_bytes()
            for path in sorted(Path(os.environ["CKPTFS_STATE_DIR"]).rglob("*"))
            if path.is_file()
        }
        # Only a stage goes by the files' times.
        has_journal = any(path.name == journal.FILE_NAME for path in stage)
        times = [(path, path.stat().st_mtime_ns) for path in self.root.glob("[!.]*") if has_journal]
        count = len(self.seen)
        self.seen.add((purpose, frozenset([*self.contents().items(), *times, *stage.items()])))
        return len(self.seen) > count

    def check_done(self):
        assert self.loaded() == self.new
        self.check(has_landed=True)

    def check_result(self, result):
        assert result.status in (0, 2) and "Traceback" not in result.err
        if "checkpoint is unchanged" in result.err:
            assert self.loaded() == self.old
        if self.is_first("check", has_landed := result.status == 0 or " written, but " in result.err):
            self.check(has_landed)

    def kill(self, step, instead=None):
        """Stop as kill -9 would, after a step of `PatchedFile`, or after something else in its stead."""
        real = instead or getattr(PatchedFile, step)

        def die(*arguments):
            real(*arguments)
            raise SystemExit

        unsettled = mock.patch.object(patch, "recover_locked", side_effect=SystemExit)
        with mock.patch.object(PatchedFile, step, die), unsettled, suppress(SystemExit):
            cli.run(*self.words)
        assert self.loaded() is None


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    return lambda name: Patching(tmp_path, monkeypatch, *SCENARIOS[name])


@pytest.mark.parametrize("name", SCENARIOS if IS_LONG_RUN else ["inserted", "shards, index and config", "gguf values"])
def test_a_crash_at_any_point_of_a_patch_or_its_recovery_leaves_all_old_all_new_or_an_error(scenario, name, state_dir):
    commit = scenario(name)
    with SimulatedDisk(commit.root, state_dir) as simulated:
        again = commit.recover if IS_LONG_RUN or name == "inserted" else None
        assert simulated.crash_everywhere(partial(cli.ok, *commit.words), commit.check, again, commit.check_done) > 10


FAILURES = [(name, *failure) for name in SCENARIOS for failure in [(errno.ENOSPC, False), (errno.EIO, True)]]


@pytest.mark.parametrize(
    ("name", "code", "lasting"),
    FAILURES if IS_LONG_RUN else [("values", errno.ENOSPC, False), ("inserted", errno.EIO, True)],
)
def test_a_disk_error_at_any_point_says_truly_what_became_of_the_patch(scenario, name, state_dir, code, lasting):
    commit = scenario(name)
    with SimulatedDisk(commit.root, state_dir) as simulated:
        assert simulated.fail_everywhere(partial(cli.run, *commit.words), commit.check_result, code, lasting) > 10


@pytest.mark.parametrize(
    ("name", "code", "lasting"), [("inserted", errno.EINTR, False), ("values", errno.EIO, True)], ids=["Ctrl-C", "EIO"]
)
def test_a_process_that_outlives_its_failed_patch_shows_the_edits_and_can_try_again(
    scenario, name, state_dir, code, lasting
):
    commit, workspaces, options = scenario(name), [], operation.CommitOptions(patch=True)

    def attempt():
        workspaces.append(staging.workspace(commit.path))
        with suppress(CkptfsError, KeyboardInterrupt):
            operation.commit(workspaces[-1], options)

    def check(_):
        with workspaces.pop() as workspace:
            assert bits({path: to_array(tensor) for path, tensor in workspace.tensors.items()}) == commit.new[0]
            operation.commit(workspace, options)
        if commit.is_first("done"):
            commit.check_done()

    with SimulatedDisk(commit.root, state_dir) as simulated:
        assert simulated.fail_everywhere(attempt, check, code, lasting) > 10
    workspaces.pop().close()


# Each step that writes is followed by the signal: that of the patch, and then that of rolling it back.
SIGNALLED = """
import signal, sys
from ckptfs.cli.main import main
from ckptfs.commit.patched_file import PatchedFile

number = int(sys.argv.pop())
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
for name in ("write", "put_back"):
    setattr(PatchedFile, name, lambda *a, real=getattr(PatchedFile, name): (real(*a), signal.raise_signal(number)))
main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_ends_a_patch_only_when_the_old_bytes_are_back_even_if_it_comes_twice(scenario, number):
    commit = scenario("values")
    result = subprocess.run([sys.executable, "-c", SIGNALLED, *commit.words, str(int(number))], timeout=60)
    assert result.returncode == (130 if number == signal.SIGINT else -number)
    assert commit.contents() == commit.files
    commit.check(has_landed=False)


@pytest.mark.parametrize("name", ["values", "gguf inserted"])
def test_sectors_that_were_being_written_may_hold_anything(scenario, name):
    def garble(file, _):
        with open(file.path, "r+b") as opened:
            for start, size in file.record.runs:
                end = min(start + size + -(start + size) % 512, os.path.getsize(file.path))
                opened.seek(first := max(start - start % 512, 32))
                opened.write(os.urandom(end - first))

    (commit := scenario(name)).kill("write", garble)
    commit.check(has_landed=False)


@pytest.mark.parametrize("name", ["values", "gguf inserted"])
@pytest.mark.parametrize("step", ["block", "unblock"])
def test_the_marker_may_be_torn(scenario, name, step):
    def tear(file, *_):
        with open(file.path, "r+b") as opened:
            opened.write(bytes.fromhex(file.record.marker if step == "block" else file.record.new_head)[:5])
        raise OSError(errno.EIO, "Input/output error")

    commit = scenario(name)
    if step == "block":
        commit.kill(step, tear)
    else:
        with mock.patch.object(PatchedFile, step, tear):
            assert "The edits are written, but" in cli.fails(*commit.words)
    commit.check(has_landed=step == "unblock")


@pytest.mark.parametrize("blocks", [1, 5, 11, None])
def test_room_that_a_crash_left_anywhere_on_its_way_to_the_header_is_taken_out(scenario, blocks):
    def grow_partly(file):
        with open(file.path, "r+b") as opened:
            if blocks:
                disk.fallocate(opened.fileno(), disk.INSERT_RANGE, blocks * 4096, file.record.growth)
            opened.truncate(file.record.size + file.record.growth)

    (commit := scenario("inserted")).kill("grow", grow_partly)
    commit.check(has_landed=False)


def test_a_copy_that_has_lost_the_hole_is_not_guessed_at(scenario, tmp_path):
    (commit := scenario("inserted")).kill("grow")
    subprocess.run(["cp", "-r", "--sparse=never", commit.root, copy := tmp_path / "copy"], check=True)
    before = commit.contents(copy)
    assert "run the same command on the original" in cli.fails("commit", copy)
    assert commit.contents(copy) == before


def test_a_copy_of_the_directory_recovers_without_the_stage_even_to_be_looked_at(scenario, tmp_path):
    (commit := scenario("inserted")).kill("write")
    copy = shutil.copytree(commit.root, tmp_path / "copy")
    assert "An interrupted commit was rolled back." in cli.run("tensors", copy).err
    assert commit.contents(copy) == commit.files


def test_what_another_program_saved_over_the_blocked_file_is_left_alone(scenario, tmp_path):
    (commit := scenario("values")).kill("write")
    theirs = Path(commit.kind.save(tmp_path / "theirs", OLD | {"d": OLD["d"] * 2})).read_bytes()
    Path(commit.path).write_bytes(theirs)
    result = cli.run(*commit.words)
    assert result.status == 2 and "another program changed the checkpoint" in result.err
    assert commit.contents() == commit.files | {"model.safetensors": theirs}


@pytest.mark.parametrize("harm", ["damaged", "lost", "record moved", "shard moved"])
def test_recovery_keeps_all_while_something_that_it_needs_is_missing(scenario, harm, tmp_path):
    (commit := scenario("shards, index and config")).kill("write")
    (file,) = commit.root.glob({"shard moved": "*00001-of*", "record moved": ".*-commit"}.get(harm, ".*-mixed"))
    file.rename(kept := tmp_path / "kept")
    if harm == "damaged":
        file.write_bytes(bytes(kept.stat().st_size))
    before = commit.contents()
    assert str(commit.root) in cli.fails("commit", commit.path)
    assert commit.contents() == before
    kept.rename(file)
    commit.check(has_landed=False)


@pytest.mark.parametrize(
    "fields", [{"name": "../outside"}, {"name": "notes.bin"}, {"runs": [[0, 1 << 40]]}, {"marker": "00"}, {"size": "1"}]
)
def test_a_record_cannot_lead_a_write_astray(scenario, fields):
    (commit := scenario("values")).kill("write")
    (path,) = commit.root.glob(".*-commit")
    record = json.loads(path.read_text())
    assert record["version"] > 1  # which the first release refuses untouched
    record["patches"][0] |= fields
    path.write_text(json.dumps(record))
    assert "not a commit record" in cli.fails("commit", commit.path)


def test_a_save_just_before_the_first_write_is_noticed_and_keeps_its_time(scenario, monkeypatch):
    commit, save = scenario("values"), records.save

    def overtake(*arguments):
        save(*arguments)
        os.utime(commit.path, (1, 1))

    monkeypatch.setattr(records, "save", overtake)
    assert "another program wrote it meanwhile" in cli.fails(*commit.words)
    assert commit.contents() == commit.files and os.path.getmtime(commit.path) == 1


def test_a_run_still_stands_for_its_latest_step_while_that_is_blocked(tmp_path, monkeypatch):
    commit = Patching(tmp_path / "run", monkeypatch, *SCENARIOS["values"], directory="checkpoint-2")
    commit.kind.save(tmp_path / "run/checkpoint-1", OLD)
    commit.kill("write")
    cli.ok("commit", tmp_path / "run", "--patch")
    assert commit.loaded() == commit.new


@pytest.mark.parametrize("unseen", ["ckptfs-", "-mixed", ".safetensors"])
def test_files_that_a_failing_disk_cannot_tell_of_do_not_count_as_gone(scenario, unseen, monkeypatch):
    def failing(call, path, **options):
        if unseen in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return call(path, **options)

    (commit := scenario("values")).kill("write")
    with monkeypatch.context() as failures, suppress(CkptfsError):
        location = locate(commit.path)
        for name in ("stat", "lstat"):
            failures.setattr(os, name, partial(failing, getattr(os, name)))
        recover(location)
    commit.check(has_landed=False)
