"""A commit record may come from another version, or with a download."""

import hashlib
import json
import os

import pytest

from tests.support import cli, staging
from tests.support.kinds import KINDS

RECORD = ".model.ckpt.index.ckptfs-commit"


@pytest.fixture
def run(tmp_path):
    KINDS["tensorflow"].save(tmp_path / "run", staging.values())
    KINDS["tensorflow"].save(tmp_path / "outside", staging.values())
    (tmp_path / "run/notes.txt").write_text("a neighbour")
    (tmp_path / "run/.model.ckpt.index.ckptfs-1").write_text("temporary")
    os.symlink(tmp_path / "outside", tmp_path / "run/link")
    return tmp_path / "run"


def refusal(run, text):
    (run / RECORD).write_text(text)
    before = staging.files_under(run.parent)
    line = cli.fails("commit", run / "model.ckpt")
    assert staging.files_under(run.parent) == before
    cli.ok("cat", run / "model.ckpt", "a")
    return line


def test_a_newer_record_is_refused(run):
    assert "a newer ckptfs" in refusal(run, '{"version": 3, "anything": 1}')


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"version": "1"}', '{"version": 1, "old": 1, "created": 7}', "[" * 9999]
)
def test_what_is_not_a_record_is_refused(run, text):
    assert f"{RECORD}: not a commit record" in refusal(run, text)


@pytest.mark.parametrize("name", ["notes.txt", "../outside/model.ckpt.index", "link/model.ckpt.index", "ABSOLUTE"])
@pytest.mark.parametrize("use", ["created", "appended", "obsolete", "final", "temporary"])
def test_a_record_can_name_only_the_checkpoints_own_files(run, name, use):
    name = name.replace("ABSOLUTE", str(run.parent / "outside/model.ckpt.index"))
    digest = hashlib.sha256((run / "model.ckpt.index").read_bytes()).hexdigest()
    fields = {
        "created": {"old": digest, "created": [name]},
        "appended": {"old": digest, "appended": [[name, (run / name).stat().st_ino, 0]]},
        "obsolete": {"old": None, "new": [digest], "obsolete": [name]},
        "final": {"old": None, "new": [digest], "renames": [[".model.ckpt.index.ckptfs-1", name]]},
        "temporary": {"old": None, "new": [digest], "renames": [[name, "model.ckpt.index"]]},
    }[use]
    assert "not a commit record" in refusal(run, json.dumps({"version": 1, **fields}))


def test_a_temporary_name_that_is_a_link_is_removed_and_not_followed(run):
    os.symlink(run.parent / "outside", run / ".model.ckpt.index.ckptfs-backup")
    os.symlink(run.parent / "outside/model.ckpt.index", run / ".model.ckpt.index.ckptfs-2")
    before = staging.files_under(run.parent / "outside")
    cli.ok("commit", run / "model.ckpt", "--compact")
    assert staging.files_under(run.parent / "outside") == before
    assert not list(run.glob(".*"))
