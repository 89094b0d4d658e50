"""Promises 3 and 4: every kind of commit, stopped or failed at every durable call."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from ckptfs.errors import CkptfsError
from ckptfs.operations import commit as operation
from ckptfs.tensors.arrays import to_array
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS, ORBAX, SAVED_MODEL, Kind
from tests.support.tf_oracle import bits

# Each would give another result if it were applied twice.
RENAME = {"move": {"a": "z", "b": "a"}, "delete": ["s/d"]}
SWAP = {"move": {"a": "b", "b": "a"}}
VALUES = {"move": {"a": "b", "b": "a"}, "put": {"s/c": np.arange(6, dtype=np.float32)}}


@dataclass
class Scenario:
    kind: Kind
    edits: dict
    method: str | None = None
    flags: tuple = ()
    # For --to: whether a checkpoint is there already.
    to: str | None = None
    hard_links: bool = True
    old: dict = field(default_factory=staging.values)


TENSORFLOW, SHARDS = KINDS["tensorflow"], KINDS["tensorflow-shards"]
SCENARIOS = {
    **{name: Scenario(kind, RENAME | {"put": VALUES["put"]}) for name, kind in KINDS.items()},
    "index only": Scenario(TENSORFLOW, SWAP, "index only"),
    "append": Scenario(TENSORFLOW, VALUES, "appended"),
    "append to shards": Scenario(SHARDS, {"put": {"a": np.ones(4, "f4"), "b": np.ones(4, "f4")}}, "appended"),
    "no hard links": Scenario(TENSORFLOW, RENAME, "rewritten", hard_links=False),
    "backup": Scenario(TENSORFLOW, SWAP, "index only", ("--backup",)),
    "backup by copying": Scenario(KINDS["npz"], SWAP, flags=("--backup",), hard_links=False),
    "same index": Scenario(KINDS["safetensors-shards"], {"put": VALUES["put"]}, "rewritten"),
    "dcp compact": Scenario(KINDS["dcp"], VALUES, "rewritten", ("--compact",)),
    "SavedModel append": Scenario(SAVED_MODEL, VALUES, "appended"),
    "SavedModel rewrite": Scenario(SAVED_MODEL, VALUES, "rewritten", ("--compact",)),
    # Its other ways of committing have too many steps for this, and are in tests/formats/orbax/test_orbax_crashes.py.
    "orbax": Scenario(ORBAX, {"put": {"a": np.ones(2, "f4")}}, "appended", old={"a": np.float32([1, 2])}),
    "to": Scenario(TENSORFLOW, VALUES, to="new"),
    "to shards": Scenario(KINDS["safetensors-shards"], VALUES, to="new"),
    "to one file": Scenario(KINDS["npz"], VALUES, to="new"),
    "overwrite": Scenario(SHARDS, VALUES, flags=("--overwrite",), to="taken"),
    "overwrite shards": Scenario(KINDS["safetensors-shards"], VALUES, flags=("--overwrite",), to="taken"),
}


class Commit:
    """One scenario on disk, and what must hold after anything that happens to it."""

    def __init__(self, scenario, root):
        self.scenario, self.kind, self.root = scenario, scenario.kind, root
        self.loaded = {}
        self.source = self.target = self.kind.save(root / "source", scenario.old)
        self.old, self.new = bits(scenario.old), bits(staging.edited(scenario.old, **scenario.edits))
        self.words = ["commit", self.source, *scenario.flags]
        if scenario.to:
            self.target, self.old = str(root / "out" / self.kind.file_name), None
            self.words += ["--to", self.target]
        if scenario.to == "taken":
            self.old = self.kind.bits(self.kind.save(root / "out", staging.values(seed=1)))
        staging.stage(self.source, **scenario.edits)
        self.changes = cli.changes(self.source)

    def run_undisturbed(self):
        method = cli.data(*self.words)["method"]
        assert self.scenario.method in (None, method)
        self.names = self.names_on_disk()

    def names_on_disk(self):
        return [name for name in staging.names_under(self.root) if ".bak" not in name]

    def on_disk(self):
        anchors = (Path(self.target), Path(self.target + ".index"))
        return self.bits_of(Path(self.target)) if any(anchor.exists() for anchor in anchors) else None

    def bits_of(self, path):
        """The library is asked once about each content of the directory."""
        found = sorted(path.parent.rglob("*"))
        key = path, tuple((str(file), file.read_bytes() if file.is_file() else None) for file in found)
        if key not in self.loaded:
            self.loaded[key] = self.kind.bits(path)
        return self.loaded[key]

    def recover(self):
        if self.scenario.to:
            cli.run(*self.words)
        else:
            staging.workspace(self.source).close()

    def check(self, has_landed=None):
        found = self.on_disk()
        assert found in (self.old, self.new)
        assert has_landed in (None, found == self.new)
        is_spent = found == self.new and not self.scenario.to
        assert cli.changes(self.source) == (set() if is_spent else self.changes)
        result = cli.run(*self.words)
        assert result.status == 0 or (found == self.new and "already exists" in result.err), result
        assert self.on_disk() == self.new
        if self.scenario.to and Path(self.target + ".index").exists() and not (self.root / "out/checkpoint").exists():
            cli.ok("repair", self.root / "out", "--apply")  # that file is written after the checkpoint
        assert self.names_on_disk() == self.names
        self.check_backups()

    def check_backups(self):
        backups = list(self.root.glob("source/*.bak*"))
        assert bool(backups) == ("--backup" in self.words)
        for backup in backups:
            assert self.bits_of(backup / self.kind.file_name) == self.old

    def check_done(self):
        self.check(has_landed=True)

    def check_result(self, result):
        assert result.status in (0, 2) and "Traceback" not in result.err
        self.check(has_landed=result.status == 0 or " written, but " in result.err)


@pytest.fixture(params=SCENARIOS.values(), ids=SCENARIOS)
def rig(request, tmp_path, state_dir):
    commit = Commit(request.param, tmp_path)
    with SimulatedDisk(tmp_path, state_dir, hard_links=request.param.hard_links) as simulated:
        commit.run_undisturbed()
        yield simulated, commit


def test_a_crash_at_any_point_of_a_commit_or_its_recovery_leaves_all_old_or_all_new(rig):
    simulated, commit = rig
    states = simulated.crash_everywhere(lambda: cli.ok(*commit.words), commit.check, commit.recover, commit.check_done)
    assert states > 4


@pytest.mark.parametrize(("code", "lasting"), [(errno.ENOSPC, False), (errno.EIO, True)], ids=["once", "from then on"])
def test_a_disk_error_at_any_point_says_truly_whether_the_commit_happened(rig, code, lasting):
    simulated, commit = rig
    assert simulated.fail_everywhere(lambda: cli.run(*commit.words), commit.check_result, code, lasting) > 4


@pytest.mark.parametrize("rig", [SCENARIOS[name] for name in ("append", "tensorflow", "npz")], indirect=True)
@pytest.mark.parametrize(("code", "lasting"), [(errno.EINTR, False), (errno.EIO, True)], ids=["Ctrl-C", "EIO"])
def test_a_process_that_outlives_its_failed_commit_still_shows_the_edits_and_can_try_again(rig, code, lasting):
    (simulated, commit), workspaces = rig, []

    def attempt():
        workspaces.append(staging.workspace(commit.source))
        with suppress(CkptfsError, KeyboardInterrupt):
            operation.commit(workspaces[-1])

    def check(_):
        with workspaces.pop() as workspace:
            assert bits({path: to_array(tensor) for path, tensor in workspace.tensors.items()}) == commit.new
            operation.commit(workspace)
        commit.check_done()

    assert simulated.fail_everywhere(attempt, check, code, lasting) > 4
    workspaces.pop().close()


class Rollback:
    """A committed scenario that is to be rolled back, and what must hold after anything that happens to that."""

    def __init__(self, scenario, root):
        self.commit = commit = Commit(scenario, root)
        self.names = commit.names_on_disk()
        self.backup = cli.data(*commit.words, "--backup")["backup"]
        self.saved, self.words = self.in_backup(), ["rollback", commit.source]

    def in_backup(self):
        return {name: data for name, (data, *_) in staging.files_under(self.backup).items()}

    def check(self, has_landed=None):
        commit, found = self.commit, self.commit.on_disk()
        assert found in (commit.old, commit.new) and has_landed in (None, found == commit.old)
        cli.ok(*self.words)
        assert commit.on_disk() == commit.old and not cli.changes(commit.source)
        assert commit.names_on_disk() == self.names and self.in_backup() == self.saved
        replaced = "" if commit.kind is SAVED_MODEL else commit.kind.file_name
        assert commit.bits_of(Path(self.backup + "2", replaced)) == commit.new

    def check_result(self, result):
        assert result.status in (0, 2) and "Traceback" not in result.err
        self.check(has_landed=result.status == 0 or " written, but " in result.err)


# A rollback is published and recovered as a commit is, so the rest, and crashes of its recovery, are for longer runs.
IS_LONG_RUN = float(os.environ.get("CKPTFS_TEST_EFFORT", "1")) > 1
ROLLBACKS = ["tensorflow-shards", "same index"] + ["safetensors-shards", "npz", "SavedModel append"] * IS_LONG_RUN


@pytest.mark.parametrize("name", ROLLBACKS)
def test_a_rollback_that_crashes_or_fails_anywhere_leaves_one_version_and_both_backups(name, tmp_path, state_dir):
    rollback = Rollback(SCENARIOS[name], tmp_path)
    words, check_done = rollback.words, lambda: rollback.check(has_landed=True)
    recover = rollback.commit.recover if IS_LONG_RUN else None
    with SimulatedDisk(tmp_path, state_dir) as simulated:
        assert simulated.crash_everywhere(lambda: cli.ok(*words), rollback.check, recover, check_done) > 4
        assert simulated.fail_everywhere(lambda: cli.run(*words), rollback.check_result, errno.ENOSPC) > 4
