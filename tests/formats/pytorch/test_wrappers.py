"""DTensors and the Parameters of old PyTorch, and edits that were staged when these were shown as directories."""

import copyreg
import json
from pathlib import Path

import pytest

from ckptfs.stage import home
from tests.support import cli
from tests.support.crashing import load_journal
from tests.support.direct import opened
from tests.support.torch_oracle import load_object

STAGES = Path(__file__).with_name("first_listing_stages.json")


@pytest.fixture
def mesh(torch):
    """Of this process alone. The backend opens no socket."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def distributed(torch, mesh, outputs=2, dtype=None):
    from torch.distributed.tensor import distribute_module

    return distribute_module(torch.nn.ModuleDict({"fc": torch.nn.Linear(3, outputs, dtype=dtype)}), mesh)


def pickled_the_old_way(torch, monkeypatch):
    def reduce(self, protocol):
        return copyreg.__newobj__, (torch.nn.Parameter,), (self.data, self.grad, {}, self.requires_grad, False)

    monkeypatch.setattr(torch.nn.Parameter, "__reduce_ex__", reduce)


def test_a_dtensor_is_one_tensor_and_follows_a_cast_and_a_resize(torch, saved, mesh):
    model = distributed(torch, mesh)
    path = saved(model.state_dict())
    assert list(opened(path).tensors) == ["fc/weight", "fc/bias"]
    for name in ("fc/weight", "fc/bias"):
        cli.ok("resize", path, name, "--axis", "0", "--size", "4")
    cli.ok("cast", path, "/", "float64")
    assert not cli.data("status", path)["warnings"]
    cli.ok("commit", path)
    state, grown = load_object(path), distributed(torch, mesh, 4, torch.float64)
    assert state["fc.weight"].dtype == torch.float64 and state["fc.weight"]._spec == grown.fc.weight._spec
    grown.load_state_dict(state, strict=True)
    assert grown.fc.weight.full_tensor()[:2].equal(model.fc.weight.full_tensor().double())


def test_one_ranks_part_of_a_dtensor_is_cast_but_not_resized(torch, saved, mesh, tmp_path):
    from torch.distributed.tensor import DTensor, Shard

    path = saved({"w": DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)], shape=torch.Size([4, 3]), stride=(3, 1))})
    assert "a model split over ranks" in cli.run("ls", path).err
    for name in ("out.pt", "out.safetensors"):
        assert "only one rank's part (w)" in str(cli.data("convert", path, tmp_path / name)["warnings"])
    cli.ok("cast", path, "w", "bfloat16")
    cli.ok("commit", path)
    loaded = load_object(path)["w"]
    assert (loaded.shape, loaded.dtype, loaded.to_local().dtype) == ((4, 3), torch.bfloat16, torch.bfloat16)
    cli.run("resize", path, "w", "--axis", "0", "--size", "3")
    assert "one rank's part of a DTensor of shape [4,3]" in cli.fails("commit", path)


def test_a_part_of_another_wrapper_keeps_its_dtype(torch, saved):
    from torch.testing._internal.two_tensor import TwoTensor

    path = saved({"w": TwoTensor(torch.ones(2), torch.ones(2))})
    assert "part of a TwoTensor" in cli.fails("cast", path, "w", "float16")


def test_an_old_parameter_is_one_tensor_that_its_former_path_still_names(torch, saved, monkeypatch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    pickled_the_old_way(torch, monkeypatch)
    path = saved(model)
    assert list(opened(path).tensors) == ["0/weight", "0/bias"]
    cli.ok("cast", path, "0/weight/0", "float64")
    cli.ok("cast", path, "*/bias/0", "float64")
    cli.ok("rename", path, "/0$", "")
    cli.ok("commit", path)
    loaded, x = load_object(path, weights_only=False), torch.randn(4, 3).double()
    assert type(loaded[0].weight) is torch.nn.Parameter and loaded[0].weight.requires_grad
    assert loaded(x).equal(model.double()(x))
    cli.ok("convert", path, tmp_path / "flat.pt")
    model.load_state_dict(load_object(tmp_path / "flat.pt"), strict=True)


@pytest.fixture
def staged_earlier(tmp_path):
    """`staged_earlier(case)` is a checkpoint with the stage that release 3757321 wrote. Never regenerate those."""

    def unpack(case):
        stored, path = json.loads(STAGES.read_text()), tmp_path / "model.pt"
        path.write_bytes(bytes.fromhex(stored["checkpoint"]))
        stage = Path(home.stage_directory(str(path)))
        for name, digits in stored[case]["files"].items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_bytes(bytes.fromhex(digits))
        stage.mkdir(parents=True, exist_ok=True)
        load_journal(stage / "stage.db", stored[case]["journal"])
        return path

    return unpack


def test_edits_that_were_staged_under_former_paths_mean_the_same(torch, mesh, staged_earlier):
    path, local = staged_earlier("edits"), "fc/weight/3/1/_local_tensor"
    expected = {("modified", local), ("modified", "old/0/weight/0"), ("renamed", "run/w", "moved/w")}
    assert cli.changes(path) == expected
    assert "earlier ckptfs" in cli.ok("status", path)
    cli.ok("discard", path)
    cli.ok("undo", path)
    assert cli.changes(path) == expected
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)
    weight = loaded["fc.weight"]
    assert weight.dtype == weight._spec.tensor_meta.dtype == weight.to_local().dtype == torch.float16
    assert loaded["old"](torch.ones(2)).tolist() == [7]
    assert "run" not in loaded and loaded["moved"]["history"].tolist() == [1, 2]
    assert {"fc/weight", "old/0/weight", "moved/history"} <= {row["path"] for row in cli.data("tensors", path)}
    assert "frozen" in cli.fails("rm", path, "old/0/bias")


def test_a_tensor_that_was_staged_onto_an_unseen_array_does_not_replace_it(mesh, staged_earlier):
    path = staged_earlier("collision")
    assert cli.changes(path) == {("added", "run/history")}
    cli.ok("commit", path)
    loaded = load_object(path, weights_only=False)
    assert (loaded["run.history"].tolist(), loaded["run"]["history"].tolist()) == ([[3, 4]], [1, 2])
    assert opened(path).tensors["run/history"].shape == (1, 2)
