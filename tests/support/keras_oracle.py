"""HDF5 files written and read by h5py, as Keras uses it. A path ending in .keras is an archive around one."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np

WEIGHTS = "model.weights.h5"


def save(path, tensors):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for key, value in tensors.items():
            file[key] = value
            if np.asarray(value).dtype == ml_dtypes.bfloat16:
                file[key].attrs["dtype"] = "bfloat16"
    if str(path).endswith(".keras"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
            archive.writestr("config.json", "{}")
            archive.writestr(WEIGHTS, buffer.getvalue())
    else:
        with open(path, "wb") as file:
            file.write(buffer.getvalue())
    return str(path)


def save_sharded(path, tensors):
    """Two shards and a .weights.json, laid out as Keras does."""
    keys, groups = list(tensors), {}
    for number, own in enumerate((keys[: len(keys) // 2], keys[len(keys) // 2 :])):
        shard = save(str(path).replace(".weights.json", f"_{number:05}.weights.h5"), {key: tensors[key] for key in own})
        for group in {"/" + key.rpartition("/")[0] for key in own}:
            groups.setdefault(group, []).append(Path(shard).name)
    Path(path).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": groups}))


def load_sharded(path):
    """As Keras finds them: it opens the first shard by name, and then goes by the map."""
    h5py.File(str(path).replace(".weights.json", "_00000.weights.h5"), "r").close()
    return {
        key: value
        for group, shards in json.loads(Path(path).read_text())["weight_map"].items()
        for shard in shards
        for key, value in load(Path(path).with_name(shard)).items()
        if "/" + key.rpartition("/")[0] == group
    }


def open_weights(path):
    if not str(path).endswith(".keras"):
        return h5py.File(path, "r")
    with zipfile.ZipFile(path) as archive:
        return h5py.File(io.BytesIO(archive.read(WEIGHTS)), "r")


def load(path):
    tensors = {}
    with open_weights(path) as file:

        def visit(key, link):
            if isinstance(link, h5py.HardLink) and isinstance(dataset := file[key], h5py.Dataset):
                value = np.asarray(dataset[...])
                tensors[key] = value.view(ml_dtypes.bfloat16) if dataset.attrs.get("dtype") == "bfloat16" else value

        file.visititems_links(visit)
    return tensors
