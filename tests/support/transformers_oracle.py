"""Tiny models that transformers makes and loads."""

import json

TEXT = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 4, "vocab_size": 20}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOWS = {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
HALVES = {"layers": 4, "attention_heads": 2, "ffn_dim": 12}
VISION = {key: TEXT[key] for key in TEXT if key != "vocab_size"} | {"image_size": 4, "patch_size": 2}

MODELS = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 8, "n_head": 2, "n_layer": 4, "vocab_size": 20, "n_positions": 16}),
    "opt": ("OPTForCausalLM", TEXT | {"ffn_dim": 12, "word_embed_proj_dim": 8}),
    "bert": ("BertForMaskedLM", TEXT),
    "classifier": ("BertForSequenceClassification", TEXT | {"id2label": {0: "no", 1: "maybe", 2: "yes"}}),
    "qwen": ("Qwen3ForCausalLM", LLAMA | WINDOWS | {"use_sliding_window": True}),
    "gemma": ("Gemma2ForCausalLM", LLAMA | WINDOWS),
    "moe": ("Qwen2MoeForCausalLM", LLAMA | EXPERTS | {"mlp_only_layers": [2]}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_heads": 2, "num_layers": 4, "vocab_size": 20},
    ),
    "bart": (
        "BartForConditionalGeneration",
        {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in HALVES.items()}
        | {"d_model": 8, "vocab_size": 20},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": LLAMA | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 19,
        },
    ),
}


def make(kind, **settings):
    import torch
    import transformers

    name, given = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**json.loads(json.dumps(given | settings))))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
    return model.eval()


def save(kind, directory, **settings):
    (model := make(kind, **settings)).save_pretrained(directory)
    return model


def load(like, directory):
    """The model in `directory`, all of whose keys must match."""
    model, report = type(like).from_pretrained(directory, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model):
    import torch

    inputs = {"input_ids": torch.tensor([[3, 1, 4, 1, 5, 9]])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if model.config.model_type == "llava":
        inputs = {"input_ids": torch.tensor([[3, 19, 19, 19, 19, 4]]), "pixel_values": torch.ones(1, 3, 4, 4)}
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits
