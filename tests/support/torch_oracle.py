"""Files written and read by PyTorch itself."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np


def pytorch():
    import torch

    return torch


def save(path, tensors):
    pytorch().save({key: as_tensor(value) for key, value in tensors.items()}, str(path))
    return str(path)


def load(path):
    """Every tensor in the file, under the keys and positions that lead to it, joined by dots."""
    return {key: as_array(tensor) for key, tensor in flatten(load_object(path)).items()}


def save_set(index, tensors):
    """Two shards and their index, laid out as transformers 4 does."""
    index, names, weight_map = Path(index), list(tensors), {}
    for number in range(count := min(2, len(names))):
        shard = index.with_name(f"pytorch_model-{number + 1:05}-of-{count:05}.bin")
        save(shard, {name: tensors[name] for name in names[number::count]})
        weight_map |= dict.fromkeys(names[number::count], shard.name)
    total_size = sum(np.asarray(value).nbytes for value in tensors.values())
    index.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2) + "\n")
    return str(index)


def load_set(index):
    weight_map = json.loads(Path(index).read_text())["weight_map"]
    shards = {name: load(Path(index).parent / name) for name in set(weight_map.values())}
    assert sorted((key, name) for name, shard in shards.items() for key in shard) == sorted(weight_map.items())
    return {key: shards[name][key] for key, name in weight_map.items()}


def load_object(path, **options):
    return pytorch().load(str(path), **{"map_location": "cpu", "weights_only": True} | options)


def flatten(value, prefix=""):
    if isinstance(value, pytorch().Tensor):
        return {prefix[:-1]: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {key: tensor for name, inner in entries for key, tensor in flatten(inner, f"{prefix}{name}.").items()}


def as_tensor(value):
    """By way of bytes: PyTorch and NumPy exchange neither bfloat16 nor float8."""
    torch, array = pytorch(), np.asarray(value)
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    stored = array.astype(array.dtype.newbyteorder("=")).tobytes()
    return torch.frombuffer(bytearray(stored), dtype=dtype).reshape(array.shape)


def as_array(tensor):
    torch, name = pytorch(), str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return packed.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
