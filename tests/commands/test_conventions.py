"""What holds for every command."""

import shlex

import click
import numpy as np
import pytest

import ckptfs
from ckptfs.cli.main import program
from tests.support import cli, tf_oracle
from tests.support.tf_oracle import bits

ONE = np.float32([1, 2])
MODEL = {"enc/w": ONE, "enc/w/Adam": ONE * 2, "enc/w/Adam_1": ONE * 3, "head/b": ONE * 4}


@pytest.fixture
def path(tmp_path):
    return tf_oracle.save(tmp_path / "model", MODEL)


@pytest.mark.parametrize("name", program.list_commands(None))
def test_the_help_has_examples_that_the_command_accepts(name):
    text = cli.ok(name, "--help").partition("Example:\n")[2]
    examples = [shlex.split(line.partition(" < ")[0].partition(" > ")[0]) for line in text.splitlines()]
    assert ["ckptfs", name] in [words[:2] for words in examples]
    for _, verb, *words in examples:
        program.get_command(click.Context(program), verb).make_context(verb, words)


@pytest.mark.parametrize("line", ["rm -r ''", "zero ''", "cast '' float16", "freeze ''", "discard ''", "ls ''"])
def test_an_empty_pattern_never_means_everything(path, line):
    verb, *words = shlex.split(line)
    assert "is empty" in cli.fails(verb, path, *words)
    assert "is empty" in cli.fails("shell", path, "-c", f"cd enc; {line}")
    assert not cli.changes(path)


def test_nor_does_it_in_a_source_or_in_python(path):
    assert "is empty" in cli.fails("graft", path, path, "", "--prefix", "copy")
    with ckptfs.open(path) as ck:
        assert ck.select("") == []
        with pytest.raises(ckptfs.CkptfsError, match="is empty"):
            ck.cast("", "float16")
        with pytest.raises(ckptfs.CkptfsError, match="is empty"):
            ck.diff("")


def test_a_mistyped_command_gets_the_nearest_one(path):
    assert cli.fails("unmount", "mnt") == "ckptfs: unmount: no such command. Did you mean umount?"
    assert cli.fails("help").endswith("See: ckptfs --help")
    offered = cli.fails("shell", path, "-c", "frobnicate")
    assert "commit" in offered and "average" not in offered


def test_a_usage_error_is_in_whole_sentences(path):
    assert cli.fails("shape", path, "a", "b").endswith("(b). See: ckptfs shape --help")


def test_where_one_name_is_needed_the_advice_gives_one(path):
    assert "not a glob, such as enc/w" in cli.fails("mv", path, "enc/*", "x/")
    assert "Did you mean head/b?" in cli.fails("cat", path, "b")


@pytest.mark.parametrize(("name", "cause"), [("new/", "names a directory"), ("new.onnx", "does not write")])
def test_a_name_that_promises_something_else_is_not_written(path, tmp_path, name, cause):
    dest = f"{tmp_path}/{name}"
    if not name.endswith("/"):  # a copy in a directory keeps its name, but a new checkpoint has none
        assert cause in cli.fails("commit", path, "--to", dest)
        assert cause in cli.fails("convert", path, dest)
    with pytest.raises(ckptfs.CkptfsError, match=cause):
        ckptfs.create(dest, MODEL)
    assert not list(tmp_path.glob("new*"))


def test_what_a_conversion_leaves_out_is_a_note_and_not_a_warning(path, tmp_path):
    for data in (cli.data("convert", path, tmp_path / "a.npz"), cli.data("commit", path, "--to", tmp_path / "b.npz")):
        assert (len(data["notes"]), data["warnings"]) == (1, [])


def test_moves_are_listed_under_what_was_done(path):
    assert cli.data("mv", path, "head", "top") == {"moved": [{"from": "head/b", "path": "top/b"}]}
    assert cli.data("cp", path, "top", "x") == {"copied": [{"from": "top/b", "path": "x/b"}]}
    assert cli.data("rename", path, "^x", "y") == {"renamed": [{"from": "x/b", "path": "y/b"}], "dry_run": False}


def test_discard_takes_a_role_even_of_deleted_tensors(path):
    cli.ok("shell", path, "-c", "rm enc/w/Adam; zero enc/w/Adam_1; zero head/b")
    assert cli.data("discard", path, "--role", "optimizer")["paths"] == ["enc/w/Adam", "enc/w/Adam_1"]
    cli.ok("commit", path)
    assert bits(tf_oracle.load(path)) == bits(MODEL | {"head/b": ONE * 0})


def test_stats_in_the_shell_is_of_the_current_scope(path):
    shown = cli.ok("shell", path, "-c", "cd head; stats")
    assert "head/b" in shown and "enc" not in shown


def test_python_is_told_of_arguments_and_not_of_flags(path, tmp_path):
    with ckptfs.open(path) as ck:
        for call, way_out in [
            (lambda: ck.commit(format="npz"), "Add to=PATH"),
            (lambda: ck.commit(tmp_path / "new", backup=True), "backup=True"),
            (lambda: ck.graft(path), "prefix="),
            (lambda: ck.diff(atol=-1), "atol="),
            (lambda: ck.convert(tmp_path / "new.npz", max_shard_size=100), "max_shard_size="),
        ]:
            with pytest.raises(ckptfs.CkptfsError, match=way_out) as caught:
                call()
            assert " --" not in str(caught.value)


def test_python_is_told_which_checkpoint_a_mount_shows(path, mount):
    with pytest.raises(ckptfs.CkptfsError, match=f"is a mount.*{path}"):
        ckptfs.open(mount(path))
