"""Modification times and the kernel's pages after an edit of very many names, which gets no entry for each."""

import numpy as np
import pytest

from ckptfs.commands.request import Request
from ckptfs.commands.table import find_verb
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import staging
from tests.support.kinds import KINDS


@pytest.mark.parametrize("most", [1, 10_000], ids=["large", "small"])
def test_just_the_files_that_an_edit_touches_get_a_new_time(tmp_path, monkeypatch, most):
    def times():
        names = (f"{scope}/{name}" for scope in filesystem.listing("") for name in filesystem.listing(scope))
        return {name: filesystem.attributes(name).mtime_ns for name in names}

    def advanced_by(edit, *arguments):
        before = times()
        edit(*arguments)
        after, latest = times(), max(before.values())
        assert all(time > latest or time == before[name] for name, time in after.items())
        return {name for name, time in after.items() if time > latest}

    monkeypatch.setattr("ckptfs.vfs.open_files._MOST_DIRECTORIES_DATED", most)
    path = KINDS["safetensors"].save(
        tmp_path, {f"{scope}/{name}": np.ones(2, "f4") for scope in "abc" for name in "xy"}
    )
    with staging.workspace(path) as workspace:
        filesystem = MountedCheckpoint(workspace)
        staging.write_file(filesystem, "a/notes", b"text")
        assert advanced_by(filesystem.rename, "a", "d") == {"d/x.npy", "d/y.npy", "d/notes"}
        assert advanced_by(filesystem.rename, "b", "e") == {"e/x.npy", "e/y.npy"}
        assert advanced_by(filesystem.rename, "e", "b") == {"b/x.npy", "b/y.npy"}
        assert advanced_by(filesystem.runner.run, Request(find_verb("commit"))) == {"d/x.npy", "d/y.npy"}
