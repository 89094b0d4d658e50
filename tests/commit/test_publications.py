"""Small synthetic publications in the crash rig: directories, ordered renames, and side files (promise 12)."""

import errno
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.commit.export import export
from ckptfs.commit.publish import publish
from ckptfs.commit.record import has_switched, record_name
from ckptfs.commit.recover import recover
from ckptfs.errors import AlreadyExists, CkptfsError, FormatError, Refused, Stale
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import BLOCKER, Detour, Output, Publication
from ckptfs.storage import disk
from ckptfs.tensors.arrays import from_array
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk
from tests.support.kinds import KINDS


class Toy:
    """A format whose `index` names a file. With `:KEY` after the name, that file is JSON and has the value."""

    def owns(self, location, name):
        return "notes" not in name

    def occupants(self, target):
        return []


def load(root):
    name, _, key = (root / "index").read_text().partition(":")
    value = (root / name).read_text()
    return json.loads(value)[key] if key else value


def out(name, text):
    return Output.of(name, text.encode())


def store(**values):
    return out("d/store", json.dumps(values))


def tree(root):
    return {str(p.relative_to(root)): p.read_bytes() if p.is_file() else None for p in root.rglob("*")}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Location(Toy(), str(root), str(root), "index")


WITH_SIDE_FILES = {"index": "data", "data": "old", "config": "old", "sub/gone": "old"}
SIDE_FILES = Publication(
    "",
    [out("data", "new"), out("index", "data")],
    detour=Detour({"alias": "data"}, lambda sink: sink.write(b"alias")),
    side_files=[out("config", "new"), out("added", "new")],
    obsolete_side_files=["sub/gone"],
)
IN_A_STORE = {"index": "d/store:a", "d/store": '{"a": "old"}'}
# The old files, the publication, and the names that it leaves.
CASES = {
    "directories": (
        {"index": "a/b/data", "a/b/data": "old", "c/notes": "a neighbour", "c/chunk": ""},
        Publication("", [out("x/y/data", "new"), out("index", "x/y/data")], obsolete_directories=["a", "c"]),
        "c c/notes index x x/y x/y/data",
    ),
    "another commit point": (
        IN_A_STORE,
        Publication("", [store(a="new")], commit_point="d/store"),
        "d d/store index",
    ),
    "ordered renames": (
        IN_A_STORE,
        Publication(
            "",
            [out("index", "d/store:b")],
            before=[store(a="old", b="new")],
            after=[store(a="new", b="new"), out("index", "d/store:a"), store(a="new")],
        ),
        "d d/store index",
    ),
    "side files": (WITH_SIDE_FILES, SIDE_FILES, "added config data index sub"),
}


def attempt(action):
    try:
        action()
    except (OSError, CkptfsError, KeyboardInterrupt):
        return False
    return True


@pytest.mark.parametrize(("case", "hard_links"), [*((case, True) for case in CASES), ("ordered renames", False)])
def test_a_loader_never_gets_a_mix_and_recovery_leaves_all_old_or_all_new(tmp_path, case, hard_links):
    files, publication, names = CASES[case]
    location = lay_out(root := tmp_path / "model", files)
    old, marks = tree(root), []

    def commit():
        publish(location, publication, marks.extend)

    def check(has_succeeded=False):
        version, found = load(root), tree(root)
        expected = {"old": old, "new": new}[version]
        for name in ("config", "added", "sub/gone"):
            assert found.get(name) in (expected.get(name), BLOCKER)
        assert version == "new" or not has_succeeded
        recover(location)
        assert tree(root) == expected

    def check_marks(has_succeeded):
        assert has_switched(location, marks) == (load(root) == "new")
        marks.clear()
        check(has_succeeded)

    with SimulatedDisk(root, hard_links=hard_links) as simulated:
        commit()
        new = tree(root)
        assert (load(root), sorted(new)) == ("new", names.split())
        assert simulated.crash_everywhere(commit, check, lambda: recover(location), lambda: check(True)) > 4
        marks.clear()
        for code, lasting in ((errno.ENOSPC, False), (errno.EIO, True), (errno.EINTR, False)):
            simulated.fail_everywhere(lambda: attempt(commit), check_marks, code, lasting)


def test_a_new_directory_appears_whole_or_not_at_all(tmp_path):
    target = lay_out(root := tmp_path / "disk/models/new", {})
    publication = replace(CASES["ordered renames"][1], side_files=[out("config", "new")])
    whole = {"index": b"d/store:a", "d": None, "d/store": b'{"a": "new"}', "config": b"new"}

    def write():
        export(target, lambda: publication, whole_directory=True)

    def check(has_succeeded=False):
        if not (root.exists() or has_succeeded):
            write()
        assert tree(root) == whole
        assert os.listdir(root.parent) == ["new"]

    with SimulatedDisk(tmp_path / "disk") as simulated:
        assert simulated.crash_everywhere(write, check, lambda: root.exists() or write(), lambda: check(True))
        simulated.fail_everywhere(lambda: attempt(write), check, errno.EIO, lasting=True)


def test_a_directory_that_someone_else_makes_meanwhile_is_left_alone(tmp_path):
    target = lay_out(root := tmp_path / "models/new", {})
    racing = Output("index", 0, lambda _: lay_out(root, {"theirs": "x"}))
    with pytest.raises(AlreadyExists, match="made it meanwhile"):
        export(target, lambda: Publication("", [racing]), whole_directory=True)
    assert tree(root.parent) == {"new": None, "new/theirs": b"x"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"detour": None}, "data: cannot be replaced at one stroke"),
        ({"outputs": [*SIDE_FILES.outputs, out("config", "")], "side_files": []}, "config: cannot be replaced"),
        ({"obsolete": ["data"]}, "no single step"),
        ({"commit_point": "other"}, "no single step"),
        ({"side_files": [out("notes", "")]}, "not one of the checkpoint's files"),
        ({"after": [out("sub", "")]}, "is a directory"),
        ({"after": [out("config/x", "")]}, "is a file"),
        ({"obsolete_directories": ["../other"]}, "behind a link"),
    ],
)
def test_a_publication_that_is_not_safe_is_refused_before_anything_is_written(tmp_path, fields, cause):
    location = lay_out(tmp_path, WITH_SIDE_FILES)
    old = tree(tmp_path)
    with pytest.raises(Refused, match=cause):
        publish(location, replace(SIDE_FILES, **fields))
    assert tree(tmp_path) == old


def kill(location, monkeypatch, before_renaming_onto):
    """Stop SIDE_FILES with no clearing up."""
    rename = disk.rename

    def renamed(source, target):
        if Path(target).name == before_renaming_onto:
            raise SystemExit
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(disk, "rename", renamed)
        patch.setattr("ckptfs.commit.publish.recover_locked", lambda _: None)
        publish(location, SIDE_FILES)
    assert Path(location.path("config")).read_bytes() == BLOCKER


def test_rolling_back_puts_a_linked_side_file_back_as_a_link(tmp_path, monkeypatch):
    location = lay_out(tmp_path, WITH_SIDE_FILES)
    (tmp_path / "config").rename(tmp_path / "blob")
    (tmp_path / "config").symlink_to("blob")
    kill(location, monkeypatch, "index")
    assert recover(location) == "rolled back"
    assert (os.readlink(tmp_path / "config"), (tmp_path / "blob").read_text()) == ("blob", "old")


@pytest.mark.parametrize(("point", "outcome"), [("index", "rolled back"), ("data", "finished")])
def test_a_blocked_side_file_that_was_mended_by_hand_stays(tmp_path, monkeypatch, point, outcome):
    kill(location := lay_out(tmp_path, WITH_SIDE_FILES), monkeypatch, point)
    (tmp_path / "config").write_text("by hand")
    assert recover(location) == outcome
    assert tree(tmp_path)["config"] == b"by hand" and BLOCKER not in tree(tmp_path).values()


def test_no_side_file_stays_blocked_after_another_program_has_saved(tmp_path, monkeypatch):
    location = lay_out(tmp_path, WITH_SIDE_FILES)
    old = tree(tmp_path)
    kill(location, monkeypatch, "index")
    (tmp_path / "index").write_text("alias:theirs")
    assert recover(location).startswith("given up")
    assert tree(tmp_path) == old | {"index": b"alias:theirs", "alias": b"new"}


def test_a_side_file_that_changes_while_the_commit_writes_is_left_alone(tmp_path):
    location = lay_out(tmp_path, WITH_SIDE_FILES)
    old = tree(tmp_path)
    with pytest.raises(Stale):
        publish(location, SIDE_FILES, lambda _: (tmp_path / "config").write_text("theirs"))
    assert tree(tmp_path) == old | {"config": b"theirs"}


@pytest.mark.parametrize(
    "fields",
    [
        {"kept": [[".index.ckptfs-1", "notes"]]},
        {"after": [["notes", "index"]]},
        {"side_files": ["notes"]},
        {"commit_point": "../index"},
        {"created_directories": ["../empty"]},
        {"obsolete_directories": [""]},
    ],
)
def test_a_record_of_steps_can_name_only_the_checkpoints_own_files(tmp_path, fields):
    location = lay_out(tmp_path, {})
    (tmp_path / record_name(location)).write_text(json.dumps({"version": 2, "old": None, **fields}))
    with pytest.raises(FormatError, match="not a commit record"):
        recover(location)


def test_the_source_of_a_safetensors_output_is_what_gets_written(tmp_path):
    target = formats.for_output("m.safetensors", None).target(str(tmp_path / "m.safetensors"), 40)
    contents = {(name,): from_array(np.arange(8, dtype="f4") + i) for i, name in enumerate("ab")}
    outputs = export(target, lambda: target.format.create(target, contents, 40)).outputs
    assert len(outputs) == 3
    assert {output.name: output.source.read() for output in outputs} == tree(tmp_path)


def test_overwriting_a_bundle_never_leaves_its_meta_beside_other_tensors(tmp_path):
    kind, states = KINDS["tensorflow"], []
    source, target = (kind.save(tmp_path / name, staging.values(seed=n)) for n, name in enumerate(("new", "old")))
    versions = {b"new": kind.bits(source), b"old": kind.bits(target)}
    Path(f"{source}.meta").write_bytes(b"new")
    (meta := Path(f"{target}.meta")).write_bytes(b"old")
    rename = disk.rename

    def watched(*paths):
        rename(*paths)
        states.append(meta.read_bytes())
        assert states[-1] == BLOCKER or kind.bits(target) == versions[states[-1]]

    with mock.patch.object(disk, "rename", watched):
        cli.ok("commit", source, "--to", target, "--overwrite")
    assert list(dict.fromkeys(states)) == [b"old", BLOCKER, b"new"]
