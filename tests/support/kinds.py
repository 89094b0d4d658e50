"""Every kind of checkpoint that can be edited in place. A line here joins it to the crash, model and promise tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

from tests.support import (
    dcp_oracle,
    gguf_oracle,
    jax_oracle,
    keras_oracle,
    npz_oracle,
    safetensors_oracle,
    tf_objects,
    tf_oracle,
    torch_oracle,
)


@dataclass(frozen=True)
class Kind:
    """Written and read by the format's own library. Both take arrays by path."""

    file_name: str
    _save: Callable
    _load: Callable
    separator: str = "/"
    has_checksums: bool = False
    has_bool: bool = True

    def save(self, directory, tensors):
        """Returns the checkpoint's name."""
        directory.mkdir(parents=True, exist_ok=True)
        path = str(directory / self.file_name)
        self._save(path, {name.replace("/", self.separator): value for name, value in tensors.items()})
        return path

    def load(self, path):
        return {key.replace(self.separator, "/"): value for key, value in self._load(str(path)).items()}

    def bits(self, path):
        return tf_oracle.bits(self.load(path))


def _load_objects(prefix):
    """As a restore finds them: by the edges of the graph, whatever their keys are."""
    nodes, stored = tf_objects.read_graph(prefix).nodes, tf_oracle.load(prefix)
    found, waiting, seen = {}, [("", 0)], {0}
    for path, node in waiting:
        found |= {path[1:]: stored.pop(attribute.checkpoint_key) for attribute in nodes[node].attributes}
        children = [child for child in nodes[node].children if child.node_id not in seen]
        seen.update(child.node_id for child in children)
        waiting += [(f"{path}/{child.local_name}", child.node_id) for child in children]
    assert list(stored) == [tf_objects.GRAPH_KEY], "no edge leads to these"
    return found


def _save_model(directory, values):
    tf = tf_oracle.tensorflow()
    root = tf.Module()
    for path, value in values.items():
        tf_objects.attach(root, path, tf.Variable(value))
    tf.saved_model.save(root, directory)


KINDS = {
    "tensorflow": Kind("model.ckpt", tf_oracle.save, tf_oracle.load, has_checksums=True),
    "tensorflow-shards": Kind("model.ckpt", partial(tf_oracle.save, shards=2), tf_oracle.load, has_checksums=True),
    "tensorflow-objects": Kind("model.ckpt", tf_objects.save, _load_objects, has_checksums=True),
    "safetensors": Kind("model.safetensors", safetensors_oracle.save, safetensors_oracle.load, "."),
    "safetensors-shards": Kind("model.safetensors.index.json", safetensors_oracle.save, safetensors_oracle.load, "."),
    "pytorch": Kind("model.pt", torch_oracle.save, torch_oracle.load, ".", has_checksums=True),
    "pytorch-shards": Kind(
        "pytorch_model.bin.index.json", torch_oracle.save_set, torch_oracle.load_set, ".", has_checksums=True
    ),
    "dcp": Kind("model", dcp_oracle.save, dcp_oracle.load, ".", has_checksums=True),
    "gguf": Kind("model.gguf", gguf_oracle.save, gguf_oracle.load, ".", has_bool=False),
    "gguf-split": Kind("model-00001-of-00002.gguf", gguf_oracle.save, gguf_oracle.load, ".", has_bool=False),
    "npz": Kind("model.npz", npz_oracle.save, npz_oracle.load, has_checksums=True),
    "hdf5": Kind("model.weights.h5", keras_oracle.save, keras_oracle.load),
    "keras-shards": Kind("model.weights.json", keras_oracle.save_sharded, keras_oracle.load_sharded),
    "keras": Kind("model.keras", keras_oracle.save, keras_oracle.load),
    "flax": Kind("model.msgpack", jax_oracle.save_flax, jax_oracle.load_flax),
}
# Orbax holds no empty array and has subdirectories, so it joins only the crash and model tests.
ORBAX = Kind("model", jax_oracle.save_orbax, jax_oracle.load_orbax)
# It takes only new values, so it is not among the others.
SAVED_MODEL = Kind("model", _save_model, lambda path: _load_objects(f"{path}/variables/variables"), has_checksums=True)

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def kinds(*names):
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)
