"""Checkpoints written and read by TensorFlow itself."""

import os

import numpy as np


def tensorflow():
    import tensorflow as tf

    return tf


def save(prefix, tensors, shards=1):
    """Write a name-based bundle, dealing the tensors out to `shards` data files."""
    tf, prefix, names = tensorflow(), str(prefix), list(tensors)
    os.makedirs(os.path.dirname(os.path.abspath(prefix)), exist_ok=True)
    parts = [prefix] if shards == 1 else [f"{prefix}_part{shard}" for shard in range(shards)]
    for shard, part in enumerate(parts):
        own = names[shard::shards]
        values = [tf.constant(tensors[name]) for name in own]
        tf.raw_ops.SaveV2(prefix=part, tensor_names=own, shape_and_slices=[""] * len(own), tensors=values)
    if shards > 1:
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False)
    return prefix


def load(prefix):
    reader = tensorflow().train.load_checkpoint(str(prefix))
    return {key: as_array(reader.get_tensor(key)) for key in reader.get_variable_to_shape_map()}


def as_array(value):
    return np.array(value, object) if type(value) is bytes else np.asarray(value)


def bits(tensors):
    """A value that is equal for two mappings of arrays only if every name, dtype, shape and bit is."""

    def of(array):
        array = as_array(array)
        if array.dtype.kind in "SO":
            return "string", array.shape, array.tolist()
        return array.dtype.name, array.shape, array.tobytes()

    return {name: of(array) for name, array in tensors.items()}
