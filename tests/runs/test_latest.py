"""TensorFlow resumes from a new checkpoint, by the `checkpoint` file that is written with it."""

import os

import pytest

from tests.support import cli, runs


@pytest.fixture
def run(tmp_path):
    runs.managed(tmp_path / "run", 1, 2)
    return tmp_path / "run"


def writing(verb, run, dest):
    return {
        "commit": ("commit", run / "ckpt-1", "--to", dest),
        "convert": ("convert", run / "ckpt-1", dest),
        "average": ("average", run / "ckpt-1", run / "ckpt-2", "--to", dest),
    }[verb]


@pytest.mark.parametrize("verb", ["commit", "convert", "average"])
def test_a_new_step_is_listed_where_there_is_no_list_or_on_request(run, tmp_path, verb):
    assert "resumes from ckpt-7" in cli.ok(*writing(verb, run, tmp_path / "new/ckpt-7"))
    assert runs.state_of(tmp_path / "new").model_checkpoint_path == str(tmp_path / "new/ckpt-7")
    assert "--latest" in cli.ok(*writing(verb, run, run / "ckpt-8"))
    assert runs.listed(run) == ["ckpt-1", "ckpt-2"]
    cli.ok(*writing(verb, run, run / "ckpt-9"), "--latest")
    assert runs.listed(run) == ["ckpt-1", "ckpt-2", "ckpt-9"]
    assert len(runs.state_of(run).all_model_checkpoint_timestamps) == 3
    assert "TensorFlow" in cli.fails(*writing(verb, run, tmp_path / "m.npz"), "--latest")
    assert not (tmp_path / "m.npz").exists()


def test_a_manager_resumes_from_the_new_step(run, tmp_path):
    cli.ok("commit", run / "ckpt-1", "--to", tmp_path / "new/ckpt-1")
    assert runs.resumed_step(tmp_path / "new") == 1


def test_another_programs_file_of_that_name_stays(run, tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"\x80\0other")
    assert "is not listed" in cli.ok("commit", run, "--to", tmp_path / "ckpt-3")
    assert (tmp_path / "checkpoint").read_bytes() == b"\x80\0other"


def test_repair_creates_a_missing_list(run):
    os.remove(run / "checkpoint")
    assert [fault["fix"] for fault in cli.data("repair", run)["faults"]] == ["create"]
    assert not (run / "checkpoint").exists()
    cli.ok("repair", run, "--apply")
    assert runs.resumed_step(run) == 2
