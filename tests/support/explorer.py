"""A small checkpoint for the explorer's tests. It is an .npz, so that NumPy alone is the oracle."""

import numpy as np

from tests.support import cli, npz_oracle


def model():
    kernel = np.arange(12, dtype=np.float32).reshape(3, 4)
    return {
        "enc/layer_1/kernel": kernel,
        "enc/layer_1/kernel/Adam": kernel + 100,
        "enc/layer_1/bias": kernel[0] + 1,
        "enc/layer_2/kernel": kernel + 20,
        "enc/layer_10/kernel": kernel + 30,
        "head/bias": np.float32([0.5, -1]),
        "global_step": np.array(7, np.int32),
        "notes": np.array(b"first"),
    }


def saved(directory, tensors=None, name="model.npz"):
    npz_oracle.save(directory / name, model() if tensors is None else tensors)
    return directory / name


def committed(path):
    """What NumPy reads after a commit."""
    cli.ok("commit", path)
    return npz_oracle.load(path)


def paths(target, *arguments):
    return [row["path"] for row in cli.data("tensors", target, *arguments)]


def values(target, path):
    return cli.data("cat", target, path, "--all")["values"]
