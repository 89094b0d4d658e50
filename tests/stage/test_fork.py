"""A fork of the stage, and the review of a batch on one."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from ckptfs.errors import ReadOnly
from ckptfs.stage.net import net_difference
from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.workspace.batch import Batch
from tests.support import staging


@pytest.fixture
def workspace(tmp_path):
    save_file({name: np.full(2, ord(name), "float32") for name in "abc"}, tmp_path / "m.safetensors")
    with staging.workspace(tmp_path / "m.safetensors") as opened:
        yield opened


def summary(changes):
    return sorted((change.op, change.path, change.origin) for change in changes)


def test_a_fork_neither_follows_nor_makes_edits(workspace):
    Batch(workspace, moves={"a": "x"}).stage(dry_run=False)
    fork = workspace.fork()
    Batch(workspace, ["x"], writes={"b": from_array(np.zeros(2, "float32"))}).stage(dry_run=False)
    assert {path: to_array(tensor)[0] for path, tensor in fork.tensors.items()} == {"x": 97, "b": 98, "c": 99}
    with pytest.raises(ReadOnly):
        Batch(fork, ["c"]).stage(dry_run=False)
    assert sorted(workspace.tensors) == ["b", "c"]


@pytest.mark.parametrize(
    "steps",
    [
        [{"moves": {"c": "d"}}, {"moves": {"b": "c"}}, {"removals": ["c"]}],
        [{"moves": {"a": "b", "b": "a"}}, {"moves": {"a": "x"}}, {"moves": {"b": "a"}}],
        [{"copies": {"x": "a"}}, {"removals": ["a"]}, {"writes": {"x": from_array(np.ones(5, "int8"))}}],
    ],
)
def test_a_batch_is_reviewed_as_what_it_then_stages(workspace, steps):
    for step in steps:
        batch, before = Batch(workspace, **step), workspace.stage.copy_edits()
        reviewed = batch.review().changes
        assert workspace.stage.copy_edits() == before
        batch.stage(dry_run=False)
        assert summary(reviewed) == summary(net_difference(workspace.stage).changes)
