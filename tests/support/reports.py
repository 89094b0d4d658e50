"""Small checkpoints for the verbs that report, and those reports."""

import json

import numpy as np

from tests.support import cli


def npz(path, tensors):
    np.savez(path, **tensors)
    return path


def report(*words):
    """The exit status and the JSON, which must be strict, of a command that may have a finding."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    result = cli.run(*words, "--json")
    assert result.status in (0, 1), result
    assert cli.run(*words, *["--dry-run"] * (words[0] == "fit")).status in (0, 1)
    return result.status, json.loads(result.out, parse_constant=refuse)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
