"""No way of committing keeps quiet about a model that transformers would load wrongly."""

import pytest
import torch

import ckptfs
from tests.support import cli
from tests.support import transformers_oracle as oracle


def test_a_conversion_warns_of_the_configuration(tmp_path):
    oracle.save("llama", path := tmp_path / "model")
    cli.ok("rm", "-r", path, "model/layers/3")
    assert "is 4, but model/layers has 3" in cli.ok("convert", path, f"{tmp_path}/new/", "--format", "pytorch")


def test_python_warns_at_a_commit_in_place(tmp_path):
    oracle.save("llama", tmp_path)
    with ckptfs.open(tmp_path) as ck:
        del ck["model.norm.weight"]
        with pytest.warns(UserWarning, match="model/norm/weight: is gone"):
            ck.commit()


def test_a_new_shape_with_the_old_configuration(tmp_path):
    model = oracle.save("llama", tmp_path)
    for axis, names in ((0, ("up", "gate")), (1, ("down",))):
        paths = [f"model/layers/{n}/mlp/{name}_proj/weight" for n in range(4) for name in names]
        cli.ok("resize", tmp_path, *paths, "--axis", axis, "--size", 16)
    assert "expects the old shape" in cli.ok("status", tmp_path)
    cli.ok("meta", tmp_path, "config.json/intermediate_size", 16)
    assert cli.data("commit", tmp_path)["warnings"] == []
    torch.testing.assert_close(oracle.logits(oracle.load(model, tmp_path)), oracle.logits(model))


def test_a_head_of_its_own_in_a_tied_model(tmp_path):
    oracle.save("tied", tmp_path)
    assert "warning" not in cli.ok("cp", tmp_path, "model/embed_tokens/weight", "lm_head/weight")
    cli.ok("discard", tmp_path)
    with ckptfs.open(tmp_path) as ck:
        ck["lm_head.weight"] = torch.ones(20, 8)
        with pytest.warns(UserWarning, match="may ignore the new lm_head"):
            ck.commit()


@pytest.mark.parametrize(
    ("edited", "warning"),
    [("pytorch_model.bin", "a loader takes it before"), ("model.safetensors", "new config.json may not fit")],
)
def test_the_same_model_in_another_file(tmp_path, edited, warning):
    torch.save(oracle.save("llama", tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    cli.ok("layers", tmp_path / edited, "--drop", 1)
    assert warning in cli.ok("status", tmp_path / edited)
    assert warning in cli.ok("commit", tmp_path / edited)


def test_a_part_of_a_model_gets_a_warning_and_no_training_state(tmp_path):
    oracle.save("llama", path := tmp_path / "model")
    torch.save({"state": {}, "param_groups": [{"lr": 0.1, "params": []}]}, path / "optimizer.pt")
    assert "but model/layers has 3" in cli.ok("convert", path, f"{tmp_path}/part/", "--exclude", "model/layers/3/**")
    assert "training state" in cli.ok("convert", path, f"{tmp_path}/weights/", "--role", "weight")
    cli.ok("convert", path, f"{tmp_path}/all/")
    assert {file.parent.name for file in tmp_path.glob("*/optimizer.pt")} == {"model", "all"}
    with ckptfs.open(path) as ck, pytest.raises(ckptfs.CkptfsError, match="a checkpoint of its own"):
        ck.meta["optimizer.pt/param_groups/0/lr"] = 0.5


def test_a_cut_vocabulary_and_its_tokenizer(tmp_path):
    oracle.save("tied", tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "tokenizer" not in cli.ok("resize", tmp_path, "model.embed_tokens.weight", "--axis", 0, "--size", 23)
    assert "past the end" in cli.ok("resize", tmp_path, "model.embed_tokens.weight", "--axis", 0, "--size", 9)
