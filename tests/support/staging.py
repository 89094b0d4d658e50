"""Staging edits with no mount, and looking at what is on disk."""

import io
import os
from pathlib import Path

import numpy as np

from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.workspace import Workspace, locate


def values(seed=0):
    """Small enough for anything, and with enough in `big` that the others can be replaced by appending."""
    chance = np.random.default_rng(seed)
    sizes = {"a": 4, "b": 4, "big": 600, "big2": 600, "s/c": 6, "s/d": 6}
    return {path: chance.random(size, np.float32) for path, size in sizes.items()}


def workspace(target, mode="edit"):
    return Workspace(locate(str(target)), mode)


def stage(target, put=None, move=None, delete=()):
    """One edit, as a command makes it. `put` maps paths to arrays, and `move` old paths to new."""
    with workspace(target) as opened:
        edit = opened.edit()
        edit.move(move or {})
        for path in delete:
            edit.remove(path)
        for path, array in (put or {}).items():
            edit.write(path, from_array(array))
        edit.apply()


def edited(tensors, put=None, move=None, delete=()):
    """What `stage` with the same arguments should make of `tensors`."""
    moved = {(move or {}).get(path, path): array for path, array in tensors.items()}
    return {path: array for path, array in moved.items() if path not in delete} | (put or {})


def staged(target):
    """The arrays that commands see."""
    with workspace(target, "look") as opened:
        return {path: to_array(tensor) for path, tensor in opened.tensors.items()}


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_file(filesystem, name, data, sync=False):
    """As a program would, on a MountedCheckpoint."""
    handle = filesystem.create(name, os.O_WRONLY | os.O_TRUNC)
    try:
        handle.write(0, memoryview(data))
        handle.sync() if sync else handle.flush()
    finally:
        handle.release()


def read_file(filesystem, name):
    handle = filesystem.open(name, os.O_RDONLY)
    try:
        buffer = bytearray(handle.attributes().size)
        assert handle.read_into(0, memoryview(buffer)) == len(buffer)
        return bytes(buffer)
    finally:
        handle.release()


def names_under(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*"))


def files_under(directory):
    """Equal twice only if no file was added, removed, replaced or written in between."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path): (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}
