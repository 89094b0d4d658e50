import os

import numpy as np

from scripts.bench.model import bert_large
from tests.support import docs, tf_oracle
from tests.support.mounting import shell


def test_the_walk_through_prints_what_the_readme_shows_and_tensorflow_reads_the_result(mount, tmp_path, monkeypatch):
    # BERT-large's names, with only the one tensor whose shape is shown at its real size.
    tensors = {
        key: np.ones(shape if key == "bert/pooler/dense/bias" else 2, "float32") for key, shape in bert_large().items()
    }
    tensors = {key.replace("pooler/dense", "pooler"): value for key, value in tensors.items()}
    prefix = tf_oracle.save(tmp_path / "runs/bert/model.ckpt-9000", tensors | {"global_step": np.array(9000)})
    (block,) = docs.blocks("README.md")
    monkeypatch.setattr(docs, "blocks", lambda page: [block._replace(text=block.text.replace("1.3 GB", "..."))])
    mount.adopt(tmp_path / "mnt")

    docs.run_page("README.md", tmp_path)

    expected = {key.replace("encoder", "backbone"): value for key, value in tensors.items()}
    expected["bert/pooler/bias"] *= 0
    assert tf_oracle.bits(tf_oracle.load(prefix)) == tf_oracle.bits(expected)


def test_the_demo_shows_before_and_after_and_leaves_nothing(mount, tmp_path):
    before, after = shell(f"TMPDIR={tmp_path} {docs.ROOT}/scripts/demo.sh 2>&1", tmp_path).split("After:")
    assert "bert/encoder/layer_0/bias" in before and "global_step" in before
    assert "bert/backbone/layer_0/bias" in after and "global_step" not in after
    assert "model.safetensors" in before and "[0. 0. 0. 0. 0. 0. 0. 0.]" in before
    assert os.listdir(tmp_path) == []
