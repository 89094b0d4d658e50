"""`merge-lora` leaves the model that PEFT's `merge_and_unload` makes, or refuses."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckptfs
from ckptfs.errors import CkptfsError
from tests.support import cli

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def language_model(kind):
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **shared))
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, **shared, attention_bias=True, tie_word_embeddings=kind == "tied")
    return transformers.LlamaForCausalLM(config)


def merged_by_peft(model, adapter, **options):
    """Saves an adapter with random values, as if trained."""
    import peft

    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    wrapped.save_pretrained(adapter)
    return wrapped.merge_and_unload().eval()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "llama",
            {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 20, "proj": 1, "q_proj": 3}},
        ),
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "up_proj", "lm_head"], "use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        ("llama", {"lora_bias": True, "bias": "lora_only"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
        ("gpt2", {"modules_to_save": ["wte"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}),
        ("tied", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_transformers_loads_the_model_that_peft_makes(tmp_path, kind, options):
    model = language_model(kind)
    model.save_pretrained(tmp_path / "safe")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    expected = merged_by_peft(model, tmp_path / "lora", **options)
    for path in (tmp_path / "safe", tmp_path / "pickled"):
        cli.ok("merge-lora", path, tmp_path / "lora")
        cli.ok("commit", path)
        found = type(expected).from_pretrained(path)
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)
        assert found.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_and_weights_of_many_runs(tmp_path, use_dora, monkeypatch):
    monkeypatch.setattr("ckptfs.recipes.low_rank._PANEL", 1000)
    nn = torch.nn
    layers = [nn.Conv2d(3, 5, 3), nn.Conv2d(5, 5, 1), nn.Conv1d(5, 4, 2), nn.Linear(700, 600), nn.Embedding(900, 300)]
    save_file((model := nn.Sequential(*layers)).state_dict(), path := tmp_path / "m.safetensors")
    expected = merged_by_peft(model, tmp_path / "lora", target_modules=list("01234"), use_dora=use_dora)
    cli.ok("merge-lora", path, tmp_path / "lora")
    cli.ok("commit", path)
    torch.testing.assert_close(load_file(path), dict(expected.state_dict()))


def test_bfloat16_is_rounded_once_and_the_outer_scope_may_be_missing(tmp_path):
    model = language_model("gpt2").bfloat16()
    model.transformer.save_pretrained(tmp_path / "m")
    expected = merged_by_peft(model, tmp_path / "lora").transformer.state_dict()
    cli.ok("merge-lora", tmp_path / "m", tmp_path / "lora")
    assert "merged with LoRA lora" in cli.run("status", tmp_path / "m").out
    cli.ok("commit", tmp_path / "m")
    torch.testing.assert_close(load_file(tmp_path / "m/model.safetensors"), dict(expected), atol=0, rtol=0)


def test_a_scale_of_minus_one_takes_it_out(tmp_path):
    (model := language_model("tied")).save_pretrained(tmp_path / "base")
    merged_by_peft(model, tmp_path / "lora", target_modules=["embed_tokens", "q_proj"]).save_pretrained(tmp_path / "m")
    with ckptfs.open(tmp_path / "m") as ck:
        assert len(ck.merge_lora(tmp_path / "lora", scale=-1)["merged"]) == 3
        ck.commit()
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("m", "base")))


def test_kohya_names_are_matched_flattened(tmp_path):
    shapes = {"unet.up_blocks.0.to_q": (4, 4), "unet.proj_in": (5, 4, 1, 1), "text_encoder.text_model.fc_1": (6, 4)}
    base = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    adapter, expected = {}, {}
    for (name, shape), alpha in zip(shapes.items(), (1, None, 8), strict=True):
        flat = "lora_" + name.replace("text_encoder", "te").replace(".", "_")
        down, up = torch.randn(2, 4).half(), torch.randn(shape[0], 2).half()
        adapter |= {f"{flat}.lora_down.weight": down, f"{flat}.lora_up.weight": up}
        adapter |= {f"{flat}.alpha": torch.tensor(alpha)} if alpha else {}
        change = 0.5 * (alpha or 2) / 2 * up.double() @ down.double()
        expected[f"{name}.weight"] = (base[f"{name}.weight"] + change.reshape(shape)).float()
    save_file(base, path := tmp_path / "m.safetensors")
    save_file(adapter | {f"{flat}.dora_scale": torch.ones(4)}, tmp_path / "dora.safetensors")
    assert "dora_scale" in cli.fails("merge-lora", path, tmp_path / "dora.safetensors")
    save_file(adapter, tmp_path / "style.safetensors")
    cli.ok("merge-lora", path, tmp_path / "style.safetensors", "--scale", 0.5)
    cli.ok("commit", path)
    torch.testing.assert_close(load_file(path), expected)


def by_hand(directory, config=None, tensors=None):
    """A model of three layers, and an adapter of its first."""
    base = {"a.weight": torch.ones(3, 3), "b.weight": torch.ones(3, 5), "q.weight": torch.ones(3, 3, dtype=torch.int8)}
    save_file(base, path := directory / "m.safetensors")
    (lora := directory / "lora").mkdir(exist_ok=True)
    parts = {f"base_model.model.{key}": torch.ones(shape) for key, shape in (pair("a") | (tensors or {})).items()}
    save_file(parts, lora / "adapter_model.safetensors")
    (lora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2} | (config or {})))
    return path, lora


def pair(name, inputs=3, outputs=3):
    return {f"{name}.lora_A.weight": (2, inputs), f"{name}.lora_B.weight": (outputs, 2)}


@pytest.mark.parametrize(
    ("config", "tensors", "said"),
    [
        *(({"init_lora_weights": name}, {}, name) for name in ("pissa", "pissa_niter_4", "olora", "loftq")),
        *(
            ({name: [1]}, {}, name)
            for name in ("trainable_token_indices", "layer_replication", "target_parameters", "alora_invocation_tokens")
        ),
        ({"peft_type": "ADALORA"}, {}, "ADALORA"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, pair("c"), "c.weight: in the adapter, but not in"),
        ({}, {"score.weight": (2, 3)}, "score.weight: in the adapter, but not in"),
        ({}, {"a.lora_B.bias": (3,)}, "a.bias: in the adapter, but not in"),
        ({}, {"a.lora_E": (2, 1)}, "a.lora_E"),
        ({}, {"b.lora_A.weight": (2, 5)}, "only one"),
        ({}, {"b.weight": (4, 5)}, "resize"),
        ({}, pair("b"), "b.weight: has the shape [3,5]"),
        ({}, pair("b", 3, 5), "a.weight: is square"),
        ({}, pair("q"), "quantized"),
    ],
)
def test_what_the_formula_would_get_wrong_is_refused(tmp_path, config, tensors, said):
    path, lora = by_hand(tmp_path, config, tensors)
    assert said in cli.fails("merge-lora", path, lora)
    assert cli.changes(path) == set()


def test_what_was_replaced_cannot_be_taken_out_and_alpha_is_never_guessed(tmp_path):
    path, lora = by_hand(tmp_path, tensors={"b.weight": (3, 5)})
    assert "b.weight: cannot be taken out" in cli.fails("merge-lora", path, lora, "--scale", -1)
    assert "no LoRA adapter" in cli.fails("merge-lora", path, path)
    assert "alpha is unknown" in cli.fails(
        "merge-lora", path, shutil.copy(lora / "adapter_model.safetensors", tmp_path)
    )


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text("a(*", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a(*", max_size=3), inner, max_size=2),
    max_leaves=3,
)
SETTINGS = ["lora_alpha", "alpha_pattern", "modules_to_save", "init_lora_weights", "peft_type", "use_rslora"]
PARTS = [*pair("a"), "a.lora_magnitude_vector", "a.lora_embedding_A", "b.weight"]


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(st.sampled_from(SETTINGS), JSON, max_size=1),
    st.dictionaries(st.sampled_from(PARTS), st.lists(st.integers(0, 3), max_size=3).map(tuple), max_size=1),
)
def test_a_mutated_adapter_is_merged_or_refused(tmp_path, config, tensors):
    path, lora = by_hand(tmp_path, config, tensors)
    with ckptfs.open(path) as ck:
        with suppress(CkptfsError):
            ck.merge_lora(lora)
        assert np.shape(ck["a/weight"]) == (3, 3)
        ck.discard()
