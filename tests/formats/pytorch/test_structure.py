"""Edits of nested state dicts and of pickled modules and optimizers, judged by the model that loads afterwards."""

import argparse
import copy

import pytest

from tests.support import cli
from tests.support.torch_oracle import load_object


def assert_same_output(torch, first, second):
    x = torch.randn(5, 3)
    assert first.eval()(x).equal(second.eval()(x))


@pytest.fixture
def lightning(torch, saved, network):
    """A backbone, and the file of a larger model that it is part of."""
    backbone = network(body="enc")
    whole = torch.nn.ModuleDict({"backbone": backbone, "probe": torch.nn.Linear(2, 2)})
    return backbone, saved({"epoch": 3, "state_dict": whole.state_dict(), "args": argparse.Namespace(lr=1)})


@pytest.mark.parametrize("body", ["enc", "encoder"])
@pytest.mark.parametrize("way", ["commit", "convert"])
def test_keys_that_lose_a_prefix_stay_flat(torch, lightning, network, tmp_path, way, body):
    backbone, path = lightning
    cli.ok("rename", path, "^state_dict/backbone/", "")
    if body != "enc":
        cli.ok("mv", path, "enc", body)
    cli.ok("rm", path, "-r", "state_dict")
    if way == "commit":
        cli.ok("commit", path)
        state = load_object(path, weights_only=False)
        assert (state.pop("epoch"), state.pop("args").lr) == (3, 1)
    else:
        assert "epoch" in str(cli.data("convert", path, tmp_path / "out.bin")["warnings"])
        state = load_object(tmp_path / "out.bin")
    (model := network(body=body)).load_state_dict(state, strict=True)
    assert_same_output(torch, model, backbone)


def test_a_key_that_is_split_over_a_new_dict_is_warned_of(saved, network):
    path = saved({"run": {"state_dict": network(body="enc").state_dict(prefix="backbone.")}})
    cli.ok("rename", path, "^run/state_dict/backbone/enc", "out/enc")
    assert "in a new dict" in cli.data("status", path)["warnings"][0]
    cli.ok("commit", path)
    network(body="enc", head=None).load_state_dict(load_object(path)["out"], strict=True)


@pytest.mark.parametrize("legacy", [False, True])
def test_convert_gives_one_dict_of_plain_tensors(torch, saved, network, training, tmp_path, legacy):
    model = network()
    model.head.alias = model.head.weight
    path = saved({"net": model, "opt": training["opt"], "args": argparse.Namespace(lr=1)}, legacy=legacy)
    cli.ok("convert", path, tmp_path / "all.pt")
    flat = load_object(tmp_path / "all.pt")
    assert {type(value) for value in flat.values()} == {torch.Tensor} and "opt.state.0.exp_avg" in flat
    assert flat["net.head.alias"].data_ptr() == flat["net.head.weight"].data_ptr()
    again = network()
    again.head.alias = again.head.weight
    torch.nn.ModuleDict({"net": again}).load_state_dict({k: v for k, v in flat.items() if "opt" not in k}, strict=True)
    assert_same_output(torch, again, model)


@pytest.mark.filterwarnings("ignore")
def test_convert_keeps_what_a_state_dict_needs_besides_tensors(torch, saved, network, tmp_path):
    def make():
        class Counting(torch.nn.Sequential):
            def get_extra_state(self):
                return {"calls": 3}

            def set_extra_state(self, state):
                self.restored = state

        return Counting(Counting(torch.ao.quantization.quantize_dynamic(network())))

    model = make()
    path = saved({"epoch": 1, "model": model.state_dict()})
    cli.ok("rename", path, "^model/", "")
    assert "_extra_state" not in str(cli.data("convert", path, tmp_path / "out.pt")["warnings"])
    (again := make()).load_state_dict(load_object(tmp_path / "out.pt", weights_only=False), strict=True)
    assert again.restored == again[0].restored == {"calls": 3}
    assert_same_output(torch, again, model)


def test_a_removed_pickled_module_is_gone(torch, saved, network):
    model = network()
    path = saved({"model": model, "ema": copy.deepcopy(model), "args": argparse.Namespace(w=torch.ones(1), lr=1)})
    cli.ok("rm", path, "-r", "ema", "args")
    assert "ema: no tensor is left" in cli.ok("status", path)
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)
    assert list(loaded) == ["model", "args"] and loaded["args"].lr == 1
    assert_same_output(torch, loaded["model"], model)


def test_a_removed_submodule_leaves_no_shell(torch, saved, network):
    model, holder = network(), torch.nn.Module()
    holder.net, holder.ema = model, network()
    path = saved({"holder": holder})
    cli.ok("mv", path, "holder", "kept")
    cli.ok("rm", path, "-r", "kept/ema", "kept/net/head")
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)["kept"]
    assert loaded.ema is None
    assert_same_output(torch, loaded.net, model.body)


@pytest.mark.parametrize("is_pickled", [True, False])
def test_strip_keeps_what_is_in_param_groups(torch, saved, network, is_pickled):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.25))
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    path = saved({"opt": optimizer if is_pickled else optimizer.state_dict(), "model": model})
    cli.ok("strip", path)
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)
    assert_same_output(torch, loaded["model"], model)
    if not is_pickled:
        state, loaded["opt"] = loaded["opt"], torch.optim.Adam(loaded["model"].parameters())
        loaded["opt"].load_state_dict(state)
    assert not loaded["opt"].state and loaded["opt"].param_groups[0]["lr"] == 0.25
    loaded["model"](torch.randn(5, 3)).sum().backward()
    loaded["opt"].step()
    assert not loaded["model"].head.bias.equal(model.head.bias)


def test_a_removed_pickled_optimizer_is_gone(torch, saved, network):
    model = network()
    path = saved({"opt": torch.optim.SGD(model.parameters()), "model": model})
    cli.ok("rm", path, "-r", "opt")
    cli.ok("commit", path)
    assert list(load_object(path, weights_only=False)) == ["model"]


def test_a_pickled_optimizer_keeps_its_state_through_a_cast(torch, saved, network):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    path = saved({"model": model, "opt": optimizer})
    assert "stay in the file" not in cli.ok("cast", path, "/", "float64")
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)
    assert list(map(id, loaded["opt"].state)) == list(map(id, loaded["model"].parameters()))
    assert_same_output(torch, loaded["model"].float(), model)
