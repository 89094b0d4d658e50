import pytest

from ckptfs import formats
from ckptfs.formats.discovery.side_files import side_files


def beside(directory, names, checkpoint="model.safetensors"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")
    return side_files(formats.for_output(checkpoint, None).target(str(directory / checkpoint)))


def test_all_but_other_weights_and_clutter_are_side_files(tmp_path):
    own = ["1_Pooling/config.json", "README.md", "config.json", "optimizer.pt", "spiece.model", "training_args.bin"]
    other = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors", "tf_model.h5", "train.log"]
    assert beside(tmp_path, [*own, *other, "onnx/config.json", "checkpoint-5/config.json", ".cache/x"]) == own


@pytest.mark.parametrize("checkpoint", ["epoch-3.safetensors", "model.pt", "optimizer.pt", "model-00001-of-00002.bin"])
def test_a_checkpoint_that_no_loader_looks_for_has_none(tmp_path, checkpoint):
    assert beside(tmp_path, ["config.json", "tokenizer.json"], checkpoint) == []


def test_without_a_configuration_there_are_none(tmp_path):
    assert beside(tmp_path, ["notes.txt", "tokenizer.json"]) == []


def test_in_a_general_folder_only_well_known_names_count(tmp_path):
    assert beside(tmp_path / "Downloads", ["config.json", "taxes.json", "vocab.txt"]) == ["config.json", "vocab.txt"]
