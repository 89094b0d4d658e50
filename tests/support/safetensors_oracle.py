"""Files written and read by the safetensors library itself. A path ending in .index.json is a sharded set."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

# The library's NumPy face cannot load the types that NumPy lacks, so `load` types the bytes itself.
_DTYPES = {
    "BOOL": bool,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "UIFC" for bits in (8, 16, 32, 64)},
}


def save(path, tensors, shards=2, metadata=None):
    """For a set, the tensors are dealt out to `shards` files, laid out as transformers does."""
    path, names = Path(path), list(tensors)
    if not path.name.endswith(".index.json"):
        safetensors.numpy.save_file({name: np.array(tensors[name], order="C") for name in names}, path, metadata)
        return str(path)
    stem, shards, weight_map = path.name.removesuffix(".safetensors.index.json"), min(shards, len(names)), {}
    for shard in range(shards):
        file = path.with_name(f"{stem}-{shard + 1:05}-of-{shards:05}.safetensors")
        save(file, {name: tensors[name] for name in names[shard::shards]}, metadata=metadata)
        weight_map |= dict.fromkeys(names[shard::shards], file.name)
    total_size = sum(np.asarray(value).nbytes for value in tensors.values())
    path.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2) + "\n")
    return str(path)


def load(path):
    path = Path(path)
    if not path.name.endswith(".json"):
        entries = safetensors.deserialize(path.read_bytes())
        return {key: np.frombuffer(e["data"], _DTYPES[e["dtype"]]).reshape(e["shape"]) for key, e in entries}
    weight_map = json.loads(path.read_text())["weight_map"]
    shards = {name: load(path.parent / name) for name in set(weight_map.values())}
    held = sorted((key, name) for name, shard in shards.items() for key in shard)
    assert held == sorted(weight_map.items()), "loaders take all that a shard holds, so the index must agree"
    return {key: shards[name][key] for key, name in weight_map.items()}
