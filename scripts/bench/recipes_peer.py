"""The scripts that load everything: python recipes_peer.py numpy|torch|peft JOB MODEL OTHER OUT"""

import json
import sys
from pathlib import Path

library, job = sys.argv[1:3]
model, other, out = map(Path, sys.argv[3:])
if library == "peft":
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    PeftModel.from_pretrained(base, other).merge_and_unload().save_pretrained(out)
    sys.exit()
if library == "torch":
    from safetensors.torch import load_file, save_file
    from torch import Tensor, bfloat16, float16, float32

    cast = Tensor.to
else:
    from ml_dtypes import bfloat16
    from numpy import astype as cast
    from numpy import float16, float32
    from safetensors.numpy import load_file, save_file

tensors = load_file(model / "model.safetensors")
if job.startswith("cast"):
    tensors = {key: cast(value, float16 if job == "cast-float16" else bfloat16) for key, value in tensors.items()}
elif job == "merge":
    for key, value in load_file(other / "model.safetensors").items():
        tensors[key] = cast((cast(tensors[key], float32) + cast(value, float32)) / 2, bfloat16)
else:
    config, lora = (
        json.loads((other / "adapter_config.json").read_text()),
        load_file(other / "adapter_model.safetensors"),
    )
    for name in (name for name in lora if "lora_A" in name):
        key = name.removeprefix("base_model.model.").replace(".lora_A", "")
        change = lora[name.replace("lora_A", "lora_B")] @ lora[name] * (config["lora_alpha"] / config["r"])
        tensors[key] = cast(cast(tensors[key], float32) + change, bfloat16)
out.mkdir()
save_file(tensors, out / "model.safetensors")
