"""Write a tiny checkpoint with BERT's kind of names: python demo_checkpoint.py PREFIX"""

import sys

import numpy as np

import ckptfs

random = np.random.default_rng(0)
scopes = ["bert/encoder/layer_0", "bert/encoder/layer_1", "bert/pooler"]
shapes = {"kernel": (8, 8), "bias": (8,)}
tensors = {f"{scope}/{name}": random.random(shape, "float32") for scope in scopes for name, shape in shapes.items()}
ckptfs.create(sys.argv[1], {**tensors, "global_step": np.array(9000)})
