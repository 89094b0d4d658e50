"""config.json follows the edits, as judged by transformers, and `check` tells when it does not."""

import json
import re
import shlex
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.formats.transformers_config import Configuration
from tests.support import cli
from tests.support import transformers_oracle as oracle


def committed(model, directory):
    assert cli.data("status", directory)["warnings"] == []
    cli.ok("commit", directory, "--to", f"{directory}-out/")
    cli.ok("check", f"{directory}-out")
    return oracle.load(model, f"{directory}-out")


def mend(directory):
    """Run the commands that status gives."""
    [warning] = cli.data("status", directory)["warnings"]
    assert cli.run("check", directory).status == 1
    for command in warning.partition(" with: ")[2].split("; "):
        verb, *words = shlex.split(command)
        cli.ok(verb, directory, *words)


@pytest.mark.parametrize(
    ("kind", "scope", "module"),
    [
        *((kind, "model/layers", "model.layers") for kind in ("llama", "qwen", "gemma", "moe")),
        ("gpt2", "transformer/h", "transformer.h"),
        ("bert", "bert/encoder/layer", "bert.encoder.layer"),
        ("t5", "decoder/block", "decoder.block"),
        ("bart", "model/encoder/layers", "model.encoder.layers"),
        ("bart", "model/decoder/layers", "model.decoder.layers"),
        ("llava", "language_model", "model.language_model.layers"),
        ("llava", "vision_tower", "model.vision_tower.encoder.layers"),
    ],
)
def test_the_model_is_that_with_its_layers_rearranged_in_code(tmp_path, kind, scope, module):
    model = oracle.save(kind, path := tmp_path / "model")
    cli.ok("check", path)
    cli.ok("layers", path, scope, "--keep", "0,3,2")
    layers = model.get_submodule(module)
    model.set_submodule(module, torch.nn.ModuleList([layers[0], layers[3], layers[2]]))
    for number, layer in enumerate(model.get_submodule(module)):
        for part in (part for part in layer.modules() if hasattr(part, "layer_idx")):
            part.layer_idx = number
    if scope == "vision_tower":
        model.config.vision_config.num_hidden_layers = 3
    if kind in ("qwen", "gemma"):
        model.config.layer_types[:3] = ["sliding_attention", "full_attention", "sliding_attention"]
    assert torch.equal(oracle.logits(committed(model, path)), oracle.logits(model))
    cli.ok("undo", path)
    assert cli.ok("status", path) == "Nothing is staged.\n"


def test_t5_keeps_its_position_bias_and_gets_a_count_for_each_half(tmp_path):
    model = oracle.save("t5", path := tmp_path / "model")
    cli.ok("meta", path, "config.json/num_decoder_layers", "--delete")
    cli.ok("layers", path, "encoder/block", "--drop", "0")
    loaded = committed(model, path)
    assert (len(loaded.encoder.block), len(loaded.decoder.block)) == (3, 4)
    name = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    assert torch.equal(loaded.get_parameter(name), model.get_parameter(name))


def test_a_rule_of_position_is_warned_of_only_if_layers_shift(tmp_path):
    oracle.save("gpt2", tmp_path, scale_attn_by_inverse_layer_idx=True)
    assert cli.data("layers", tmp_path, "--drop", "3")["warnings"] == []
    assert "scale_attn_by_inverse_layer_idx: goes by" in cli.ok("layers", tmp_path, "--drop", "0")


@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2", "bert", "t5", "bart", "llava"])
def test_a_vocabulary_grows(tmp_path, kind):
    model = oracle.save(kind, path := tmp_path / "model")
    shapes = {row["path"]: row["shape"] for row in cli.data("tensors", path)}
    for name in (name for name in shapes if 20 in shapes[name]):
        cli.ok("resize", path, name, "--axis", shapes[name].index(20), "--size", 23)
    logits = oracle.logits(committed(model, path))
    assert logits.shape[-1] == 23
    torch.testing.assert_close(logits[..., :20], oracle.logits(model))


def test_a_warning_is_not_repeated_by_an_edit_that_has_no_part_in_it(tmp_path):
    oracle.save("llama", tmp_path)
    cli.ok("meta", tmp_path, "config.json/vocab_size", 23)
    cli.ok("zero", tmp_path, "model/norm/weight")
    for path in ("lm_head/weight", "model/embed_tokens/weight"):
        assert "vocab_size" not in cli.ok("cast", tmp_path, path, "float64")
        assert "but lm_head/weight, model/embed_tokens/weight has 20" in cli.ok("status", tmp_path)


def test_a_head_that_is_left_behind_is_reported_with_its_cure(tmp_path):
    model = oracle.save("llama", path := tmp_path / "model")
    assert "but lm_head/weight has 20" in cli.ok("resize", path, "model.embed_tokens.weight", "--axis", 0, "--size", 23)
    mend(path)
    assert committed(model, path).config.vocab_size == 23


def test_labels_follow_a_classifier(tmp_path):
    model = oracle.save("classifier", path := tmp_path / "model")
    cli.ok("resize", path, "classifier/weight", "classifier/bias", "--axis", 0, "--size", 4)
    loaded = committed(model, path)
    assert loaded.config.id2label == {0: "no", 1: "maybe", 2: "yes", 3: "LABEL_3"}
    torch.testing.assert_close(oracle.logits(loaded)[:, :3], oracle.logits(model))


def test_padding_past_a_cut_vocabulary_is_reported(tmp_path):
    oracle.save("tied", tmp_path, pad_token_id=19)
    assert "pad_token_id: is past" in cli.ok("resize", tmp_path, "model.embed_tokens.weight", "--axis", 0, "--size", 9)


@pytest.mark.parametrize("kind", ["llama", "llava"])
def test_the_dtype_follows_once_all_matrices_have_it(tmp_path, kind):
    model = oracle.save(kind, path := tmp_path / "model")
    cli.ok("cast", path, "**/q_proj/*", "bfloat16")
    assert cli.data("status", path)["metadata"] == []
    cli.ok("cast", path, "**", "bfloat16")
    loaded = committed(model, path).state_dict()
    for name, value in model.state_dict().items():
        torch.testing.assert_close(loaded[name], value.bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("removed", "moves", "left"), [(1, [], [0, 2, 3]), (3, [], [0, 1, 2]), (1, [(2, 1), (3, 2)], [0, 2, 3])]
)
def test_status_mends_what_file_tools_did(tmp_path, mount, removed, moves, left):
    model = oracle.save("gemma", path := tmp_path / "model")
    mount.adopt(point := tmp_path / "mnt")
    cli.ok("mount", path, point)
    shutil.rmtree(point / f"model/layers/{removed}")
    for old, new in moves:
        (point / f"model/layers/{old}").rename(point / f"model/layers/{new}")
    mend(path)
    assert committed(model, path).config.layer_types == [model.config.layer_types[number] for number in left]


def test_a_removed_tensor_is_reported(tmp_path):
    model = oracle.save("llama", path := tmp_path / "model")
    assert "up_proj/weight: a loader would fill" in cli.ok("rm", path, "model/layers/1/mlp/up_proj/weight")
    cli.ok("undo", path)
    cli.ok("rm", path, "lm_head/weight")
    mend(path)
    assert torch.equal(committed(model, path).lm_head.weight, model.model.embed_tokens.weight)


def test_a_stored_disagreement_is_found(tmp_path):
    oracle.save("llava", tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] = 6
    file.write_text(json.dumps(config))
    assert re.search(r"vision_config/num_hidden_layers: is 6, but vision\S+ has 4", cli.run("check", tmp_path).out)


KEYS = "num_hidden_layers vocab_size layer_types mlp_only_layers text_config model_type id2label label2id architectures"
KEYS += " first_k_dense_replace dtype pad_token_id hybrid_override_pattern num_nextn_predict_layers"
VALUES = st.recursive(
    st.none() | st.integers(-1, 4) | st.sampled_from(["float32", "XForClassification"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=8,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES))
def test_values_of_any_type_are_put_up_with(document):
    shapes = {"layers/0/w": (2, 2), "layers/1/w": (2, 2), "wte/weight": (3, 2), "score/weight": (2, 2)}
    config = Configuration("config.json", document, shapes)
    found = config.with_layers(config.stacks[0], [1]), config.with_shapes({"wte/weight": (4, 2), "score/weight": (3,)})
    config.wrong_sizes(), list(config.padding_past_end()), config.with_dtypes(dict.fromkeys(shapes, "float16"))
    assert all(path.startswith("config.json/") for changes in found for path in changes.values)
