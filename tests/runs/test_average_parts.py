"""Averaging some of the tensors, and files whose bookkeeping differs."""

import pytest
import torch

import ckptfs
from tests.support import cli

CALLBACK = "ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min'}"


def lightning(path, value, best, head=2):
    scores = {f"/runs/epoch={epoch}.ckpt": torch.tensor(value / 10) for epoch in best}
    state = {"state": {0: {"step": torch.tensor(value), "exp_avg": torch.full([2], value)}}}
    content = {
        "state_dict": {"body.weight": torch.full([2], value), "head.weight": torch.full([head], value)},
        "optimizer_states": [state | {"param_groups": [{"params": [0], "lr": 0.1}]}],
        "callbacks": {CALLBACK: {"best_k_models": scores, "best_model_score": torch.tensor(value / 10)}},
    }
    torch.save(content, path)
    return path


@pytest.fixture
def inputs(tmp_path):
    return [lightning(tmp_path / "epoch=1.ckpt", 1.0, [0, 1]), lightning(tmp_path / "epoch=2.ckpt", 3.0, [1, 2])]


def firsts(path):
    content = torch.load(path)
    tensors = [*content["state_dict"].values(), content["optimizer_states"][0]["state"][0]["exp_avg"]]
    return [tensor[0].item() for tensor in tensors]


def test_lightning_s_scores_are_the_newest_s(inputs, tmp_path):
    cli.ok("average", *inputs, "--to", tmp_path / "mean.ckpt")
    assert firsts(tmp_path / "mean.ckpt") == [2, 2, 2]
    assert torch.load(tmp_path / "mean.ckpt")["callbacks"] == torch.load(inputs[1])["callbacks"]
    with ckptfs.open(inputs[0]) as ck:
        assert ck.select(role="weight") == ["state_dict/body/weight", "state_dict/head/weight"]


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["--role", "weight"], [2, 2, 3]),
        (["--only", "state_dict.head"], [3, 2, 3]),
        (["--exclude", "**/head"], [2, 3, 2]),
    ],
)
def test_what_is_not_selected_is_the_newest_s(inputs, tmp_path, words, wanted):
    cli.ok("average", *inputs, "--to", tmp_path / "mean.ckpt", *words)
    assert firsts(tmp_path / "mean.ckpt") == wanted


def test_only_what_is_selected_has_to_match(inputs, tmp_path):
    inputs[1] = lightning(inputs[1], 3.0, [2], head=5)
    assert "one dtype and shape" in cli.fails("average", *inputs, "--to", tmp_path / "mean.ckpt", "--role", "weight")
    ckptfs.average(inputs, tmp_path / "mean.ckpt", role="weight", exclude="state_dict/head")
    assert firsts(tmp_path / "mean.ckpt") == [2, 3, 3]
