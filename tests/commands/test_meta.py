"""`meta` and `ck.meta`, judged by what each format's own library then loads."""

import argparse
import json
import sys
import types

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import ckptfs
from tests.support import cli


def listing(*words):
    return {row["path"]: row["value"] for row in cli.data("meta", *words)}


def metadata_of(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def test_safetensors_metadata_is_added_kept_as_typed_and_deleted(tmp_path):
    save_file({"w": np.ones(2)}, path := tmp_path / "model.safetensors")
    assert listing(path) == {}
    for key, value in {"format": "pt", "version": "1.10", "a%2Fb": '"x"'}.items():
        cli.ok("meta", path, key, value)
    cli.ok("commit", path)
    assert metadata_of(path) == {"format": "pt", "version": "1.10", "a/b": "x"}
    assert (cli.ok("meta", path, "format"), cli.data("meta", path, "format")["value"]) == ('"pt"\n', "pt")
    assert "Did you mean version?" in cli.fails("meta", path, "versoin", "--delete")
    cli.ok("meta", path, "version", "--delete")
    cli.ok("commit", path)
    assert metadata_of(path) == {"format": "pt", "a/b": "x"}


def test_every_shard_gets_new_metadata(tmp_path):
    save_file({"a": np.ones(9), "b": np.ones(9)}, tmp_path / "one.safetensors")
    cli.ok("convert", tmp_path / "one.safetensors", tmp_path / "set/model.safetensors", "--max-shard-size", "80")
    cli.ok("meta", tmp_path / "set", "format", "mlx")
    cli.ok("commit", tmp_path / "set")
    assert [metadata_of(path)["format"] for path in tmp_path.glob("set/*.safetensors")] == ["mlx", "mlx"]


@pytest.fixture
def training(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"epoch": 3, "best": float("inf"), "args": argparse.Namespace(seed=1), "dtype": torch.float16}
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, tmp_path / "last.pt")
    return tmp_path / "last.pt"


def test_a_learning_rate_is_changed_along_with_tensors(training):
    before = torch.load(training, weights_only=False)
    found = listing(training)
    assert (found["optimizer/param_groups/0/betas"], found["best"], found["args/seed"]) == ([0.9, 0.999], "Infinity", 1)
    for words in [
        ("optimizer/param_groups/0/lr", "1"),
        ("optimizer/param_groups/0/betas/1", "0.5"),
        ("args/seed", "-2"),
    ]:
        cli.ok("meta", training, *words)
    cli.ok("shell", training, "-c", "meta epoch --delete; meta notes/by me; mv optimizer opt; cp model/bias model/b2")
    cli.ok("commit", training)
    after = torch.load(training, weights_only=False)
    optimizer = torch.optim.Adam(torch.nn.Linear(2, 2).parameters())
    optimizer.load_state_dict(after["opt"])
    assert repr([optimizer.param_groups[0][key] for key in ("lr", "betas")]) == "[1.0, (0.9, 0.5)]"
    assert (after["args"].seed, after["notes"], "epoch" in after) == (-2, {"by": "me"}, False)
    assert torch.equal(after["model"]["b2"], before["model"]["bias"])


def test_what_needs_code_is_listed_by_its_class_and_left_alone(training):
    assert listing(training)["dtype"] == "<torch.float16>"
    assert "without running code" in cli.fails("meta", training, "dtype", "1")
    assert "names a tensor" in cli.fails("meta", training, "model/bias", "1")
    assert "is now text" in cli.ok("meta", training, "epoch", "three")
    assert "unexpected key" in cli.ok("meta", training, "model/note", "x")


def test_a_class_that_has_moved_is_renamed_everywhere(tmp_path, monkeypatch):
    for name in ("old_home", "new_home"):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.Net = type("Net", (torch.nn.Linear,), {"__module__": name})
    model = torch.nn.Sequential(*(sys.modules["old_home"].Net(2, 2) for _ in range(2)))
    torch.save(model, path := tmp_path / "model.pt")
    monkeypatch.delitem(sys.modules, "old_home")
    assert listing(path)["0/in_features"] == 2
    assert "name of a class" in cli.fails("meta", path, "__classes__/old_home.Net", "Net")
    cli.ok("meta", path, "__classes__/old_home.Net", "new_home.Net")
    cli.ok("commit", path)
    loaded = torch.load(path, weights_only=False)
    assert [type(layer).__module__ for layer in loaded] == ["new_home", "new_home"]
    assert torch.equal(loaded(torch.ones(2)), model(torch.ones(2)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "root"), [("model.keras", "config.json"), ("model.h5", "model_config")])
def test_the_configuration_of_a_keras_model_is_edited(tmp_path, name, root):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation="relu")])
    model.save(path := tmp_path / name)
    cli.ok("meta", path, f"{root}/config/layers/1/config/activation", "tanh")
    cli.ok("commit", path)
    inputs, (kernel, bias) = np.float32([[1, -2]]), model.get_weights()
    np.testing.assert_allclose(keras.saving.load_model(path)(inputs), np.tanh(inputs @ kernel + bias), rtol=1e-5)


def test_python_has_a_mapping_and_info_lists_side_files(tmp_path):
    save_file({"w": np.ones(2)}, tmp_path / "model.safetensors", {"format": "pt"})
    (config := tmp_path / "config.json").write_text('{"num_hidden_layers": 4, "rope": {"theta": 1}}')
    with ckptfs.open(tmp_path) as ck:
        assert dict(ck.meta) == {"format": "pt", "config.json/num_hidden_layers": 4, "config.json/rope/theta": 1}
        ck.meta["config.json/num_hidden_layers"] = np.int64(2)
        del ck.meta["config.json/rope"]
        assert "config.json/rope/theta" not in ck.meta
        assert ck.info()["side_files"] == [{"path": "config.json", "bytes": 24}]
        ck.commit()
    assert json.loads(config.read_text()) == {"num_hidden_layers": 2}


def test_diff_tells_of_metadata_and_side_files_and_counts_them_only_when_asked(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        save_file({"w": np.ones(2)}, tmp_path / name / "model.safetensors", {"by": name})
        (tmp_path / name / "config.json").write_text(json.dumps({"name": name, "layers": 2}))
        (tmp_path / name / "merges.txt").write_text(name)
        (tmp_path / name / "vocab.txt").write_text("same")
    old, new = tmp_path / "old", tmp_path / "new"
    assert "side files differ: by, config.json/name" in cli.ok("diff", old, new)
    result = cli.run("diff", old, new, "--meta", "--json")
    data = json.loads(result.out)
    assert data["metadata"][1] == {"op": "modified", "path": "config.json/name", "old": "old", "new": "new"}
    assert (result.status, [row["path"] for row in data["side_files"]]) == (1, ["merges.txt"])
    assert cli.run("diff", old, "--meta").status == 0
    cli.ok("meta", old, "by", "me")
    assert (cli.run("diff", old).status, cli.run("diff", old, "--meta").status) == (0, 1)
