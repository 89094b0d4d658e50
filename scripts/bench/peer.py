"""The scripts that people write today: python peer.py list PREFIX | rename PREFIX OUT | replace PREFIX OUT KEY"""

import sys

import tensorflow as tf

job, prefix, *rest = sys.argv[1:]
if job == "list":
    for name, _ in tf.train.list_variables(prefix):
        print(name)
else:
    reader = tf.train.load_checkpoint(prefix)
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    if job == "rename":
        tensors = {name.replace("bert/encoder/", "bert/backbone/"): value for name, value in tensors.items()}
    else:
        tensors[rest[1]] = -tensors[rest[1]]
    slices = [""] * len(tensors)
    tf.raw_ops.SaveV2(prefix=rest[0], tensor_names=list(tensors), shape_and_slices=slices, tensors=[*tensors.values()])
