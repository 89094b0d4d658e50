"""`layers` on PyTorch files, judged by the next training step against the same change made in code."""

import copy

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import ckptfs
from tests.support.cli import data, fails, ok


class Net(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.h = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(count))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(nn.Sequential(*self.h)(self.stem(x)))


OPTIMIZERS = {
    "adam": lambda net: torch.optim.Adam(net.parameters(), 0.05),
    "named": lambda net: torch.optim.Adam(net.named_parameters(), 0.05),
    "plain": lambda net: torch.optim.SGD(net.parameters(), 0.05),
    "groups": lambda net: torch.optim.AdamW(
        [{"params": [p for p in net.parameters() if p.ndim == ndim], "weight_decay": ndim - 1} for ndim in (2, 1)], 0.05
    ),
}


def step(net, optimizer):
    optimizer.zero_grad()
    net(torch.arange(20.0).reshape(5, 4).sin()).square().sum().backward()
    optimizer.step()


def trained(path, kind="adam"):
    torch.manual_seed(0)
    net = Net()
    optimizer = OPTIMIZERS[kind](net)
    step(net, optimizer)
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return net, optimizer


def assert_resumes(path, net, optimizer, order, kind="adam"):
    state = {name: optimizer.state[parameter] for name, parameter in net.named_parameters()}
    net.h = nn.ModuleList(copy.deepcopy(net.h[number]) for number in order)
    optimizer = OPTIMIZERS[kind](net)
    for name, parameter in net.named_parameters():
        first, number, *rest = name.split(".")
        old = ".".join([first, str(order[int(number)]), *rest]) if first == "h" else name
        optimizer.state[parameter] = copy.deepcopy(state[old])
    saved, loaded = torch.load(path), Net(len(order))
    resumed = OPTIMIZERS[kind](loaded)
    names = [group.get("param_names") for group in resumed.param_groups]
    loaded.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    assert [group.get("param_names") for group in resumed.param_groups] == names
    for _ in range(2):
        step(net, optimizer)
        step(loaded, resumed)
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("order", [[0, 2, 3], [2, 1, 0, 3], [0, 1, 1, 2, 3, 0]])
def test_training_resumes(tmp_path, kind, order):
    net, optimizer = trained(path := tmp_path / "a.pt", kind)
    ok("layers", path, "--keep", ",".join(map(str, order)))
    ok("commit", path)
    assert_resumes(path, net, optimizer, order, kind)


@pytest.mark.filterwarnings("error:.*does not follow")
@pytest.mark.parametrize("commits", [False, True])
def test_one_edit_builds_on_another(tmp_path, commits):
    net, optimizer = trained(path := tmp_path / "a.pt")
    with ckptfs.open(path) as ck:
        ck.layers(keep="0-3,1")
        if commits:
            ck.commit()
        ck.layers(drop=[0, 2])
        ck.commit()
    assert_resumes(path, net, optimizer, [1, 3, 1])


@pytest.mark.parametrize("then_drop", [False, True])
def test_moments_follow_layers_that_are_swapped_by_mv(tmp_path, then_drop):
    net, optimizer = trained(path := tmp_path / "a.pt")
    for source, dest in [("0", "t"), ("2", "0"), ("t", "2")]:
        ok("mv", path, f"model/h/{source}", f"model/h/{dest}")
    assert "model/h/2 -> 0" in ok("status", path)
    if then_drop:
        ok("layers", path, "--drop", "1")
    ok("commit", path)
    assert_resumes(path, net, optimizer, [2, 0, 3] if then_drop else [2, 1, 0, 3])


def test_moments_follow_layers_that_are_swapped_on_a_mount(tmp_path, mount):
    net, optimizer = trained(path := tmp_path / "a.pt")
    stack = mount(path) / "model/h"
    for source, dest in [("0", "t"), ("2", "0"), ("t", "2")]:
        (stack / source).rename(stack / dest)
    ok("commit", path)
    assert_resumes(path, net, optimizer, [2, 1, 0, 3])


def test_state_that_could_be_any_layers_is_not_guessed_at(tmp_path):
    net = Net()
    optimizer = torch.optim.Adam(net.h[1].parameters())
    step(net, optimizer)
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, path := tmp_path / "a.pt")
    assert "cannot tell which layers" in fails("layers", path, "--drop", "0")
    assert not data("status", path)["changes"]
    for source, dest in [("0", "t"), ("1", "0"), ("t", "1")]:
        ok("mv", path, f"model/h/{source}", f"model/h/{dest}")
    assert "cannot tell how their optimizer state" in fails("commit", path)


def numbered(path, *prefixes, count=30):
    names = [
        (f"{prefix}{n}.{name}", n) for prefix in prefixes for n in range(count) for name in ("w", "ln_1.b", "ln_2.b")
    ]
    save_file({name: np.full(2, n, "f4") for name, n in names}, path)
    return path


def test_status_shows_a_renumbering_as_moves_and_undo_takes_it_back(tmp_path):
    path = numbered(tmp_path / "a.safetensors", "model.layers.")
    ok("layers", path, "--drop", "20-23")
    rows = [" ".join(line.split()) for line in ok("status", path).splitlines()]
    assert rows[:2] == ["deleted model/layers/20-23 12 tensors", "moved model/layers/24 -> 20 3 tensors"]
    assert len(rows) == 7
    change = next(change for change in data("status", path)["changes"] if change["path"] == "model/layers/20/w")
    assert (change["op"], change["moved_from"], change["new_value"]) == ("modified", "model/layers/24/w", False)
    ok("undo", path)
    assert not data("status", path)["changes"]


def test_a_moved_tensor_with_a_new_value_keeps_its_row(tmp_path):
    path = numbered(tmp_path / "a.safetensors", "h.", count=3)
    ok("layers", path, "--drop", "0")
    ok("zero", path, "h/1/w")
    assert "modified h/1/w float32[2]" in " ".join(ok("status", path).split())


def test_it_asks_which_of_several_stacks(tmp_path):
    path = numbered(tmp_path / "a.safetensors", "encoder.layer_", "decoder.block.", count=3)
    assert [stack["scope"] for stack in data("layers", path)["stacks"]] == ["decoder/block", "encoder/layer"]
    assert "decoder/block" in fails("layers", path, "--drop", "0")
    ok("layers", path, "encoder", "--keep", "2-1")
    ok("commit", path)
    values = {name: value[0] for name, value in load_file(path).items() if name.endswith("w")}
    assert values == {"encoder.layer_0.w": 2, "encoder.layer_1.w": 1} | {f"decoder.block.{n}.w": n for n in range(3)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--drop", "3"], "numbered 0-2"),
        (["--keep", ""], "no such layer"),
        (["--drop", "0-2"], "no layer would be left"),
        (["--drop", "0", "--keep", "1"], "either"),
        (["nowhere"], "no numbered layers"),
    ],
)
def test_bad_input_is_named(tmp_path, words, message):
    assert message in fails("layers", numbered(tmp_path / "a.safetensors", "h.", count=3), *words)
