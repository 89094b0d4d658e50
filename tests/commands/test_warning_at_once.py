"""A command that stages says at once what its edit makes status warn of or refuse."""

import numpy as np
import pytest

from ckptfs.workspace import batch
from tests.support import cli


@pytest.fixture
def tied(tmp_path, monkeypatch):
    import torch

    weight = torch.ones(2, 2)
    torch.save({"embed": weight, "head": weight, "bias": torch.ones(2)}, tmp_path / "m.pt")
    np.save(tmp_path / "new.npy", np.full((2, 2), 5, "float32"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "m.pt"


@pytest.mark.parametrize("words", ["zero head", "set head 3", "load head new.npy"])
def test_a_new_value_draws_the_warning_of_status_once(tied, words):
    verb, *rest = words.split()
    said = cli.data(verb, tied, *rest)["warnings"]
    assert said and said == cli.data("status", tied)["warnings"]
    assert "warnings" not in cli.data("zero", tied, "bias")


def test_a_large_stage_leaves_the_review_to_status(tied, monkeypatch):
    monkeypatch.setattr(batch, "_MOST_REVIEWED", 0)
    assert "warnings" not in cli.data("zero", tied, "head")
    assert cli.data("status", tied)["warnings"]


@pytest.mark.parametrize("words", ["mv {} other", "rename {} other", "rename {} other --dry-run", "rm {}"])
def test_a_change_of_names_says_that_it_blocks_commit(corpus, words):
    target = corpus("savedmodel-tf2-lstm")
    verb, *rest = words.format("keras_api/metrics/0/count").split()
    assert "warning: blocks commit: keras_api/metrics/0/count: a SavedModel" in cli.ok(verb, target, *rest)
    assert bool(cli.data("status", target)["blockers"]) == ("--dry-run" not in rest)
