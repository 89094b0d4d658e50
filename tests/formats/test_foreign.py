"""What holds a model but is no checkpoint is named, with the way out."""

import zipfile

import numpy as np
import pytest

from tests.support import cli, torch_oracle

VALUES = {"w": np.ones(3, np.float32)}


@pytest.mark.parametrize(("name", "named"), [("m.onnx", "m.onnx"), ("download", "download"), ("m.onnx", "")])
def test_onnx(tmp_path, name, named):
    (tmp_path / name).write_bytes(b"\x08\x07\x12\x07pytorch\x1a\x032.0")
    assert "an ONNX model" in cli.fails("ls", tmp_path / named)


def test_an_export_beside_the_steps_of_a_run_does_not_hide_them(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    (tmp_path / "step-100").mkdir()
    torch_oracle.save(tmp_path / "step-100/model.pt", VALUES)
    assert "w" in cli.ok("ls", tmp_path)


@pytest.mark.parametrize("named", ["", "model", "model/data.pkl"])
def test_an_unzipped_pytorch_file(tmp_path, named):
    with zipfile.ZipFile(torch_oracle.save(tmp_path / "model.pt", VALUES)) as archive:
        archive.extractall(tmp_path / "out")
    assert "zip -0rD model.pt model" in cli.fails("ls", tmp_path / "out" / named)


@pytest.mark.parametrize("named", ["", "checkpoint_1000", "checkpoint_1000/checkpoint"])
def test_t5x(tmp_path, named):
    (tmp_path / "checkpoint_1000/target.token_embedder.embedding").mkdir(parents=True)
    (tmp_path / "checkpoint_1000/checkpoint").write_bytes(b"\x82\xa7version\x03\xa9optimizer\x80")
    assert "load_t5x_checkpoint" in cli.fails("ls", tmp_path / named)


def test_deepspeed_zero(tmp_path):
    for rank in (0, 1):
        torch_oracle.save(tmp_path / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", VALUES)
    assert "zero_to_fp32.py" in cli.fails("ls", tmp_path)
