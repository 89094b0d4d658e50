"""Orbax and Flax, as the writers and readers of their own checkpoints. Flat dicts have keys that are joined by `/`."""

import hashlib
import os
from functools import cache, lru_cache
from pathlib import Path

import numpy as np


@cache
def orbax():
    import orbax.checkpoint

    return orbax.checkpoint


def nested(flat):
    root = {}
    for path, value in flat.items():
        *scopes, name = path.split("/")
        scope = root
        for key in scopes:
            scope = scope.setdefault(key, {})
        scope[name] = value
    return root


def flat(tree, prefix=""):
    """Its arrays and numbers."""
    if isinstance(tree, dict | list):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return {path: value for key, item in items for path, value in flat(item, f"{prefix}{key}/").items()}
    return {} if tree is None or isinstance(tree, str) else {prefix[:-1]: np.asarray(tree)}


def save_tree(path, tree, save_args=None, **options):
    handler = orbax().PyTreeCheckpointHandler(**options)
    orbax().Checkpointer(handler).save(os.path.abspath(path), args=orbax().args.PyTreeSave(tree, save_args))
    return str(path)


def restore(path):
    return orbax().PyTreeCheckpointer().restore(os.path.abspath(path))


def save_orbax(path, values, **options):
    save_tree(path, nested(values), **options)


def load_orbax(path):
    """A crash test meets the same files again and again, and a restore is slow."""
    files = (file for file in sorted(Path(path).rglob("*")) if file.is_file() and ".ckptfs-" not in file.name)
    contents = hashlib.sha256(repr([(file, file.read_bytes()) for file in files]).encode()).digest()
    return dict(_restored(str(path), contents))


@lru_cache(256)
def _restored(path, _contents):
    return flat(restore(path))


def save_flax(path, values):
    from flax import serialization

    Path(path).write_bytes(serialization.msgpack_serialize(nested(values)))


def load_flax(path):
    from flax import serialization

    return flat(serialization.msgpack_restore(Path(path).read_bytes()))
