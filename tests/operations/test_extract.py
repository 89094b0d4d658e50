"""`extract` and `graft --as`, as judged by load_state_dict."""

import numpy as np
import pytest
import torch

import ckptfs
from tests.support import cli, tf_oracle


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))


def assert_loads(path, model):
    (fresh := network()).load_state_dict(torch.load(path))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def model():
    return network()


@pytest.mark.parametrize("scope", ["state_dict.model", "ema", "whole"])
@pytest.mark.parametrize("to", [None, "new.pt"])
def test_a_scope_becomes_a_flat_state_dict(tmp_path, model, scope, to):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    outer = torch.nn.ModuleDict({"model": model, "loss": torch.nn.Linear(1, 1)})
    saved = {"state_dict": outer.state_dict(), "ema": model.state_dict(), "whole": model, "epoch": 3}
    torch.save(saved | {"optimizers": [optimizer.state_dict()]}, path := tmp_path / "last.pt")
    assert "epoch" in cli.ok("extract", path, scope)
    cli.ok("commit", path, *(["--to", tmp_path / to] if to else []))
    assert_loads(tmp_path / to if to else path, model)


def test_it_is_one_step_and_converts(tmp_path, model):
    from safetensors.torch import load_file

    torch.save({"model": model.state_dict(), "epoch": 3}, path := tmp_path / "last.pt")
    assert "no such scope" in cli.fails("extract", path, "modle")
    cli.ok("extract", path, "model")
    assert "staged edits of" not in cli.ok("convert", path, tmp_path / "new.safetensors")
    network().load_state_dict(load_file(tmp_path / "new.safetensors"))
    cli.ok("undo", path)
    assert cli.ok("status", path) == "Nothing is staged.\n"


def test_a_scope_may_hold_its_own_name(tmp_path):
    values = {name: np.float32([number]) for number, name in enumerate(["a/a/w", "a/w", "w"])}
    with ckptfs.open(path := tf_oracle.save(tmp_path / "model", values)) as checkpoint:
        checkpoint.extract("a")
        checkpoint.commit()
    assert {name: value.tolist() for name, value in tf_oracle.load(path).items()} == {"a/w": [0], "w": [1]}


@pytest.mark.parametrize(
    ("pattern", "place", "paths"),
    [
        ("net.0", "2", {"2/weight", "2/bias"}),
        ("net/*/running_mean", "old", {"old/1/running_mean"}),
        ("net.0.bias", "2/bias", {"2/bias"}),
        ("net/2", "/", {"weight", "bias"}),
    ],
)
def test_graft_puts_a_scope_in_the_place_of_the_one_it_takes(tmp_path, model, pattern, place, paths):
    torch.save({"net": model.state_dict()}, source := tmp_path / "source.pt")
    torch.save(network().state_dict(), path := tmp_path / "model.pt")
    rows = cli.data("graft", path, source, pattern, "--as", place, "--overwrite")["grafted"]
    assert {row["path"] for row in rows} == paths
    cli.ok("commit", path)
    for row in rows:
        wanted = model.state_dict()[row["from"].removeprefix("net/").replace("/", ".")]
        assert torch.equal(torch.load(path)[row["path"].replace("/", ".")], wanted)
    assert "--prefix" in cli.fails("graft", path, source, "--as", "a", "--prefix", "b")
