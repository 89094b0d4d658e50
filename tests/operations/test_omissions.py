"""A copy of a checkpoint's tensors says what it lacks, or is refused."""

import argparse
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy

import ckptfs
from tests.support import cli, keras_oracle, tf_objects, torch_oracle
from tests.support.reports import noise, npz


@pytest.fixture
def torch():
    return torch_oracle.pytorch()


@pytest.fixture
def quantized(torch, tmp_path):
    tensors = {
        "fc.weight": torch.quantize_per_tensor(torch.randn(4, 3), 0.1, 0, torch.qint8),
        "fc.zero_point": torch.tensor(3),
        "fc.bias": torch.ones(4),
        "graph.weight": torch.eye(3).to_sparse(),
        "step": torch.tensor(7),
    }
    torch.save(tensors, tmp_path / "q.pt")
    return tmp_path / "q.pt"


def warned(*words):
    return "\n".join(cli.data(*words)["warnings"])


def test_quantized_and_sparse_weights_are_weights(torch, quantized, tmp_path):
    assert [row["path"] for row in cli.data("tensors", quantized) if row["role"] != "weight"] == ["step"]
    assert "dequantize()" in cli.fails("convert", quantized, tmp_path / "q.safetensors", "--role", "weight")
    assert not (tmp_path / "q.safetensors").exists()
    cli.ok("convert", quantized, tmp_path / "w.pt", "--role", "weight")
    old, new = torch.load(quantized), torch.load(tmp_path / "w.pt")
    assert set(old) - set(new) == {"step"} and torch.equal(old["fc.weight"], new["fc.weight"])


def test_the_weights_of_a_missing_shard_are_not_passed_over(tmp_path):
    ckptfs.create(tmp_path / "m/model.safetensors", {"a": noise(100), "b": noise(100)}, max_shard_size=500)
    (tmp_path / "m/model-00002-of-00002.safetensors").unlink()
    assert "shard is missing" in cli.fails("convert", tmp_path / "m", tmp_path / "w.npz", "--role", "weight")


def test_tensors_that_are_not_selected_are_named(tmp_path):
    path = npz(tmp_path / "c.npz", {"a/w": noise(2), "a/w/Adam": noise(2), "a/mask": np.ones(2, bool), "b": noise(2)})
    assert cli.data("convert", path, tmp_path / "d.npz", "a", "--role", "weight")["notes"] == [
        "left out 1 tensor of the role optimizer: a/w/Adam",
        "left out 1 tensor of the role other: a/mask",
        "left out 1 tensor outside the pattern: b",
    ]


def test_other_values_and_ties_of_a_pickle_are_named(torch, tmp_path):
    weight = torch.ones(2)
    saved = {"epoch": 3, "args": argparse.Namespace(lr=1), "model": {"a": weight, "b": weight, "depth": 2}}
    torch.save(saved | {"net": torch.nn.Linear(1, 1)}, path := tmp_path / "c.pt")
    for words in (["convert", path, tmp_path / "a.npz"], ["commit", path, "--to", tmp_path / "b.npz"]):
        said = warned(*words)
        assert "(epoch, args, model.depth, the object net)" in said and "model/a = model/b" in said
    assert "tied" not in warned("convert", path, tmp_path / "c.npz", "model/a")
    assert warned("commit", path, "--to", tmp_path / "d.pt") == ""
    with ckptfs.open(path) as checkpoint, pytest.warns(UserWarning, match="epoch"):
        checkpoint.convert(tmp_path / "e.npz", "net")


def test_metadata_and_a_configuration_are_named(tmp_path):
    safetensors.numpy.save_file({"w": noise(2)}, path := tmp_path / "m.safetensors", {"format": "pt", "rank": "8"})
    (tmp_path / "config.json").write_text("{}")
    assert warned("convert", path, tmp_path / "m.npz") == "not carried over: the metadata (rank)"
    said = warned("convert", path, tmp_path / "out/m.safetensors", "--max-shard-size", "1MB")
    assert "(rank)" not in said and "config.json" in said


def test_graphs_attributes_and_other_members_are_named(tmp_path):
    objects = tf_objects.save(tmp_path / "c", {"w": noise(2)})
    assert "object graph" in warned("convert", objects, tmp_path / "a.npz")
    archive = keras_oracle.save(tmp_path / "m.keras", {"w": noise(2)})
    assert "config.json" in warned("commit", archive, "--to", tmp_path / "m.weights.h5")
    assert warned("commit", archive, "--to", tmp_path / "n.keras") == ""
    with h5py.File(tmp_path / "m.weights.h5", "a") as file:
        file.attrs["model_config"] = "{}"
    assert "model_config" in warned("convert", tmp_path / "m.weights.h5", tmp_path / "b.npz")
    with zipfile.ZipFile(tmp_path / "b.npz", "a") as file:
        file.writestr("vocabulary.txt", "a")
    assert "vocabulary.txt" in warned("convert", tmp_path / "b.npz", tmp_path / "b.pt")


def test_a_checkpoint_without_tensors_is_not_converted(torch, tmp_path):
    torch.save({"epoch": 3}, path := tmp_path / "c.pt")
    assert "has no tensors" in cli.fails("convert", path, tmp_path / "a.npz")
    assert "has no tensors" in cli.fails("commit", path, "--to", tmp_path / "a.npz")
    assert "has no tensors" in warned("commit", path, "--to", tmp_path / "a.pt")
    assert not (tmp_path / "a.npz").exists()
    assert "has no tensors" in cli.fails("save", path, "/", tmp_path / "a.npz")
    assert "has no tensors" in cli.fails("graft", npz(tmp_path / "b.npz", {"w": noise(2)}), path)
    assert "has no tensors" in cli.fails("average", path, tmp_path / "a.pt", "--to", tmp_path / "mean.pt")


def test_save_and_graft_say_what_they_do_not_take(torch, quantized, tmp_path):
    assert "fc/weight, graph/weight: opaque" in warned("save", quantized, "/", tmp_path / "q.npz")
    weight = torch.ones(2)
    torch.save({"epoch": 3, "a": weight, "b": weight, "step": torch.tensor(1)}, path := tmp_path / "c.pt")
    for words in (["save", path, "/", tmp_path / "c.npz"], ["graft", quantized, path]):
        said = cli.ok(*words, "--role", "weight")
        assert "(epoch)" in said and "a = b" in said and "role counter: step" in said
    assert "separate copies" not in cli.ok("graft", path, path, "--overwrite")
    assert "torch_quantized" in cli.fails("graft", path, quantized, "--role", "weight")


def test_an_average_names_the_weights_that_it_only_copies(torch, tmp_path):
    paths = [tmp_path / "1.pt", tmp_path / "2.pt"]
    for step, path in enumerate(paths):
        tensors = {"qweight": torch.full([2], step), "index": torch.arange(2), "step": torch.tensor(step)}
        torch.save({"epoch": step, "scale": torch.ones(2), **tensors}, path)
    said = warned("average", *paths, "--to", tmp_path / "mean.npz")
    assert said.startswith("qweight: these weights differ") and "(epoch)" in said


def test_listing_and_opening_say_that_a_file_holds_more(torch, tmp_path):
    with open(path := tmp_path / "c.pt", "wb") as file:
        for name in "ab":
            torch.save({name: torch.ones(3)}, file, _use_new_zipfile_serialization=False)
    assert "outside its first saved object" in cli.run("ls", path).err
    with pytest.warns(UserWarning, match="outside its first saved object"):
        ckptfs.open(path).close()
    path.rename(tmp_path / "__0_0.distcp")
    assert "without its .metadata" in cli.fails("ls", tmp_path)


def test_a_name_that_a_pickled_module_has_no_room_for_can_be_converted(torch, tmp_path):
    torch.save(model := torch.nn.Linear(2, 2), path := tmp_path / "c.pt")
    cli.ok("mv", path, "bias", "head/b")
    assert "pickled object" in cli.fails("commit", path)
    assert "pickled object" in cli.fails("commit", path, "--to", tmp_path / "d.pt")
    cli.ok("convert", path, tmp_path / "e.pt")
    cli.ok("convert", path, tmp_path / "e.npz")
    assert torch.equal(torch.load(tmp_path / "e.pt")["head.b"], model.bias)
    assert len(np.load(tmp_path / "e.npz")) == 2


def test_every_new_shard_keeps_the_metadata_and_the_keys(tmp_path):
    tensors, metadata = {"a/w": noise(100), "b/w": noise(100)}, {"format": "flax", "rank": "8"}
    safetensors.numpy.save_file(tensors, path := tmp_path / "m.safetensors", metadata)
    assert warned("convert", path, tmp_path / "out/m.safetensors", "--max-shard-size", "500") == ""
    for shard, key in zip(sorted(tmp_path.glob("out/*.safetensors")), tensors, strict=True):
        with safetensors.safe_open(shard, "np") as file:
            assert file.metadata() == metadata and np.array_equal(file.get_tensor(key), tensors[key])
