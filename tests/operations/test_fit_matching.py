import numpy as np
import pytest

from ckptfs.operations.fit import Matching
from ckptfs.tensors.arrays import from_array

ANY = from_array(np.zeros(4, np.float32))


def matching(old, new):
    return Matching(dict.fromkeys(old, ANY), dict.fromkeys(new, ANY))


@pytest.mark.parametrize(
    "renames",
    [
        {"dense/bias": "dense/biases", "dense_1/bias": "dense_1/biases"},
        {"rnn/cell/weights": "rnn/cell/kernel", "rnn/cell/biases": "rnn/cell/bias"},
        {"LayerNorm/gamma:0": "layer_norm/weight", "LayerNorm/beta:0": "layer_norm/bias"},
        {"old/dense/kernel": "new/dense/kernel", "old/dense_1/kernel": "new/dense_1/kernel", "old/w": "new/w"},
        {"module/fc/weight": "fc/weight", "module/fc/bias": "fc/bias"},
        {"bias": "model/bias"},
        {"dense_1/kernel": "dense_2/kernel"},
        {f"layer_{n}/attention/query/kernel": f"block_{n}/attn/query/kernel" for n in range(12)},
        {f"layer_{n}/attention/kernel": f"layer_{n}/attn/kernel" for n in range(3)},
        {"logits/kernel": "head/kernel", "logits/bias": "head/bias"},
        {"enc/kernel": "backbone/kernel", "enc/bias": "backbone/biases"},
        {"fc/weights": "head/kernel", "fc/biases": "head/bias"},
        {"bert/word_embeddings": "text/word_embeddings"},
        {"a/vars/0": "b/vars/0", "a/vars/1": "b/vars/1"},
    ],
)
def test_alike_names_of_one_shape_are_paired(renames):
    assert matching(renames, reversed(renames.values())).renames == renames


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("alpha", "omega"),
        ("norm/gamma", "norm/beta"),
        ("norm/moving_mean", "norm/moving_variance"),
        ("cell/kernel", "cell/recurrent_kernel"),
        ("cell/weight_ih", "cell/weight_hh"),
        ("dense/kernel", "dense/weight"),
        ("model/pooler/bias", "model/head/bias"),
        ("vars/0", "vars/1"),
        ("beta1_power", "beta2_power"),
    ],
)
def test_equal_shape_alone_never_decides(old, new):
    assert matching([old], [new]).renames == {}


@pytest.mark.parametrize("new", [["head/kernel", "head/gamma"], ["head/weight", "head/bias"]])
def test_a_layer_is_paired_only_if_all_its_names_are_alike(new):
    assert matching(["fc/kernel", "fc/bias"], new).renames == {}


def test_alike_names_of_another_shape_are_not_paired():
    assert Matching({"dense/bias": ANY}, {"dense/biases": from_array(np.zeros(5, np.float32))}).renames == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["student/dense/bias", "teacher/dense/bias"], ["dense/bias"]),
        (["dense/bias"], ["left/dense/bias", "right/dense/bias"]),
        (["dense_1/bias", "dense_2/bias"], ["dense_3/bias", "dense_4/bias"]),
        (["a/kernel", "a/bias", "b/kernel", "b/bias"], ["head/kernel", "head/bias"]),
        (["tower_0/dense/bias", "tower_1/dense/bias"], ["model/dense/bias"]),
    ],
)
def test_an_ambiguous_match_is_only_reported(old, new):
    found = matching(old, new)
    assert found.renames == {}
    assert found.candidates()[new[-1]] == [path for path in old if path.endswith("bias")]


def test_thousands_of_look_alikes_are_not_scored_against_each_other(monkeypatch):
    renames = {f"old/layer_{n}/{name}": f"new/block_{n}/{name}" for n in range(2000) for name in ("kernel", "bias")}
    scored, score = [], Matching._score
    monkeypatch.setattr(Matching, "_score", lambda *pair: scored.append(1) or score(*pair))
    assert matching(renames, renames.values()).renames == renames
    assert len(scored) < 10 * len(renames)
