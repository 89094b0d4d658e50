"""Computed and linked values in the stage."""

import gc
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ckptfs import formats
from ckptfs.errors import Stale
from ckptfs.recipes.blocks import calculated, read_values
from ckptfs.recipes.elements import Cast
from ckptfs.stage import computed as computed_values
from ckptfs.stage import links, revert
from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.workspace.computing import as_dtype, captured, computed, linked
from ckptfs.workspace.second_checkpoint import open_second
from tests.support import cli, servers, staging


@pytest.fixture
def target(tmp_path):
    save_file({"a": np.float32([1, 2]), "b": np.float32([3, 4])}, path := str(tmp_path / "m.safetensors"))
    return path


@pytest.fixture
def other(tmp_path, target):
    """The target's tensors are staged as this checkpoint's, cast."""
    np.savez(path := str(tmp_path / "other.npz"), a=np.float64([5, 6]), b=np.float64([7, 8]))
    with staging.workspace(target) as workspace, open_second(path) as (source, _):
        edit = workspace.edit()
        for name in "ab":
            edit.write(name, as_dtype(workspace, linked(source, name), DTYPES["float32"], "from other"))
        edit.apply()
    return path


def test_a_linked_input_is_opened_once_and_commits(target, other, monkeypatch):
    assert "from other" in cli.run("status", target).out
    opened, real = [], formats.open_checkpoint
    monkeypatch.setattr(formats, "open_checkpoint", lambda at, how: opened.append(at.name) or real(at, how))
    cli.ok("commit", target)
    assert opened.count(other) <= 1
    assert {name: value.tolist() for name, value in load_file(target).items()} == {"a": [5, 6], "b": [7, 8]}


def test_a_large_input_is_not_kept_open_by_status_and_still_commits(target, other, monkeypatch):
    monkeypatch.setattr(links, "_MOST_KEPT_UNREAD", 1)
    gc.collect()  # the link of the fixture is open
    with staging.workspace(target) as workspace:
        assert not workspace.plan().blockers
        assert other not in [file.path for file in links.linked_files()]
    cli.ok("commit", target)
    assert load_file(target)["b"].tolist() == [7, 8]


@pytest.mark.parametrize("harm", [os.remove, lambda path: np.savez(path, a=np.zeros(2), b=np.zeros(2))])
def test_an_input_that_changes_or_goes_is_refused_by_name(target, other, harm):
    harm(other)
    assert "other.npz" in cli.fails("commit", target)
    with staging.workspace(target) as workspace, pytest.raises(Stale, match=r"other\.npz"):
        to_array(workspace.tensors["a"])
    cli.ok("undo", target)
    assert cli.changes(target) == set()


def test_an_input_that_is_replaced_by_one_of_its_size_and_time_is_refused(target, tmp_path):
    def save(value):
        save_file({"a": np.float32([value, value])}, tmp_path / "tuned.safetensors")
        os.utime(tmp_path / "tuned.safetensors", (1, 1))

    save(5)
    cli.ok("merge", target, tmp_path / "tuned.safetensors")
    save(7)
    assert "tuned.safetensors: has changed" in cli.fails("commit", target)
    save(5)
    cli.ok("commit", target)
    assert load_file(target)["a"].tolist() == [3, 3.5]


@pytest.mark.parametrize("query", ["", "?sig=secret"])
@pytest.mark.parametrize(("words", "result"), [(["merge"], [3, 4]), (["graft", "--link", "--overwrite"], [5, 6])])
def test_an_input_may_be_a_url_and_a_signed_one_is_warned_of(target, tmp_path, words, result, query):
    save_file({"a": np.float32([5, 6])}, tmp_path / "tuned.safetensors")
    with servers.Server(servers.files_in(tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_address[1]}/tuned.safetensors{query}"
        assert ("signature" in str(cli.data(words[0], target, url, *words[1:])["warnings"])) == bool(query)
        cli.ok("commit", target)
    assert load_file(target)["a"].tolist() == result


def test_status_and_undo_work_nothing_out(target, other, monkeypatch):
    monkeypatch.setattr(computed_values._ComputedValues, "found", lambda *_: pytest.fail("a recipe was followed"))
    with staging.workspace(target) as workspace:
        assert workspace.has_edits()
        assert len(workspace.plan().changes) == 2
        assert revert.undo(workspace.stage) == ["a", "b"]


def test_a_recipe_keeps_its_written_input_and_one_too_deep_is_written(target):
    with staging.workspace(target) as workspace:
        edit = workspace.edit()
        edit.write("a", from_array(np.float32([8, 9])))
        edit.apply()
        is_written = []
        for _ in range(computed_values.MOST_DEPTH + 2):
            edit = workspace.edit()
            edit.write("a", computed(workspace, Cast("float32"), [captured(workspace, "a")]))
            edit.apply()
            is_written.append(workspace.stage.node("a.npy").value.file is not None)
        revert.forget_history(workspace.stage)
    assert is_written == [False] * computed_values.MOST_DEPTH + [True, False]
    assert staging.staged(target)["a"].tolist() == [8, 9]


def test_reading_in_order_calculates_each_block_once():
    given, asked = from_array(np.arange(100, dtype=np.float32)), []

    def doubled(start, stop):
        asked.append(start)
        return read_values(given, start, stop) * 2

    data = calculated(DTYPES["float16"], (100,), doubled, step=16).data
    read = b"".join(data.read(offset, 45) for offset in range(0, 200, 45))
    assert read == (np.arange(100, dtype=np.float16) * 2).tobytes()
    assert asked == list(range(0, 100, 16))
