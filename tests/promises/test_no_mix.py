"""Promise 12: commits with side files and metadata, stopped or failed at every durable call."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from ckptfs.workspace.batch import Batch
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS

TENSORS = {"moves": {"a": "b", "b": "a"}}
CONFIG = {"metadata": {"config.json/layers": 1}}
FILES = {"side_files": {"vocab.json": b"[2]", "special_tokens_map.json": None, "added_tokens.json": b"[3]"}}
SIDE_FILES = {"config.json": '{"layers": 2}', "vocab.json": "[1]", "special_tokens_map.json": "{}"}
# The kind, the edit, and whether a loader may get an error. Where one rename can commit, it may not.
SCENARIOS = {
    "tensors and configuration": ("safetensors", TENSORS | CONFIG, True),
    "tensors beside side files": ("safetensors", TENSORS, False),
    "one side file": ("safetensors", CONFIG, False),
    "tensors and a pickle's value": ("pytorch", TENSORS | {"metadata": {"epoch": 4}}, False),
}
if float(os.environ.get("CKPTFS_TEST_EFFORT", "1")) > 1:
    SCENARIOS |= {
        "shards and files": ("safetensors-shards", TENSORS | FILES, True),
        "several side files": ("safetensors", CONFIG | FILES, True),
        "a removal": ("safetensors", {"side_files": {"vocab.json": None}}, True),
        "metadata of shards": ("safetensors-shards", {"metadata": {"license": "mit"}}, False),
    }


def metadata_of(path):
    if path.suffix == ".pt":
        return torch.load(path).get("epoch")
    names = sorted({*json.loads(path.read_text())["weight_map"].values()}) if path.suffix == ".json" else [path.name]
    return [safe_open(path.parent / name, "np").metadata() for name in names]


class Commit:
    def __init__(self, root, kind, edit, may_fail):
        self.kind, self.may_fail, self.directory = KINDS[kind], may_fail, root / "model"
        self.path = Path(self.kind.save(self.directory, staging.values()))
        for name, text in SIDE_FILES.items():
            (self.directory / name).write_text(text)
        self.old = self.load()
        with staging.workspace(str(self.path)) as workspace:
            Batch(workspace, **edit).stage(dry_run=False)
        self.staged = self.status()

    def load(self):
        """What a loader that reads all the model's files gets; None for an error."""
        paths = [self.directory / name for name in (*SIDE_FILES, "added_tokens.json")]
        try:
            files = {path.name: json.loads(path.read_bytes()) for path in paths if path.exists()}
        except ValueError:
            return None
        if self.path.suffix == ".pt":
            tensors = {key: np.asarray(value).tobytes() for key, value in torch.load(self.path).items()}
        else:
            tensors = self.kind.bits(self.path)
        return tensors, metadata_of(self.path), files

    def status(self):
        data = cli.data("status", self.path)
        return [row["path"] for kind in ("changes", "metadata", "side_files") for row in data[kind]], data["blockers"]

    @staticmethod
    def by_file(status):
        """While a side file is blocked, its old keys cannot be read."""
        return sorted(path.partition("/")[0] for path in status[0]), status[1]

    def run(self):
        return cli.run("commit", self.path)

    def recover(self):
        staging.workspace(str(self.path)).close()

    def check(self, has_landed=None):
        assert self.load() in (self.old, self.new, *[None] * self.may_fail)
        assert self.by_file(self.status()) in (self.by_file(self.staged), ([], []))
        self.recover()
        is_new = self.load() == self.new
        assert (is_new or self.load() == self.old) and has_landed in (None, is_new)
        assert self.status() == (([], []) if is_new else self.staged)
        assert self.run().status == 0
        assert (self.load(), staging.names_under(self.directory)) == (self.new, self.names)

    def check_result(self, result):
        assert result.status in (0, 2) and "Traceback" not in result.err
        self.check(has_landed=result.status == 0 or " written, but " in result.err)


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_a_loader_never_gets_a_mix_and_no_edit_is_lost(scenario, tmp_path, state_dir):
    commit = Commit(tmp_path, *scenario)
    with SimulatedDisk(tmp_path, state_dir) as simulated:
        assert commit.run().status == 0
        commit.new, commit.names = commit.load(), staging.names_under(commit.directory)
        assert commit.new not in (commit.old, None)
        assert simulated.crash_everywhere(commit.run, commit.check, None, lambda: commit.check(has_landed=True)) > 4
        assert simulated.fail_everywhere(commit.run, commit.check_result, errno.ENOSPC) > 4
