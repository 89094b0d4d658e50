"""The tutorial's commands, on a small stand-in for its model. The page shows the real model's output."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import docs


def test_the_commands_drop_a_layer_and_a_head(tmp_path, mount):
    key = "transformer.h.{}.attn.c_proj.weight".format
    (tmp_path / "distilgpt2").mkdir()
    (tmp_path / "distilgpt2/config.json").write_text(json.dumps({"n_layer": 6}))
    layers = {key(layer): np.full((128, 2), layer + 1, np.float32) for layer in range(6)}
    save_file(layers, tmp_path / "distilgpt2/model.safetensors")
    mount.adopt(tmp_path / "mnt")

    docs.run_page("docs/tutorial.md", tmp_path, where=lambda block: block.kind == "console", compare=False)

    smaller = load_file(tmp_path / "smaller/model.safetensors")
    assert {name: value[-1, 0] for name, value in smaller.items()} == {key(i): v for i, v in enumerate([1, 2, 3, 5, 6])}
    assert smaller[key(0)][:, 0].tolist() == [0] * 64 + [1] * 64
    assert json.loads((tmp_path / "smaller/config.json").read_text()) == {"n_layer": 5}
