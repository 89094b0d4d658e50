"""Archives written and read by NumPy itself."""

import numpy as np


def save(path, tensors, compressed=False):
    with open(path, "wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **tensors)
    return str(path)


def load(path):
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
