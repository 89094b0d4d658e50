"""Driving a format with no stage or command in between."""

import random
from pathlib import Path

from ckptfs import formats
from ckptfs.commit.export import export
from ckptfs.commit.publish import publish
from ckptfs.errors import CkptfsError, Refused
from ckptfs.tensors.arrays import from_array, to_array
from ckptfs.tensors.changes import Change


def opened(path):
    return formats.open_checkpoint(formats.locate(str(path)))


def arrays(path):
    """By key, as the oracles give them."""
    return {tensor.key: to_array(tensor) for tensor in opened(path).tensors.values()}


def changes_for(checkpoint, put=None, move=None, delete=()):
    """`put` maps paths to arrays, or to the path of a tensor to copy. `move` maps old paths to new."""
    tensors = checkpoint.tensors
    values = {path: tensors[v] if isinstance(v, str) else from_array(v) for path, v in (put or {}).items()}
    return [
        *(Change("modified", path, path, value) for path, value in values.items() if path in tensors),
        *(Change("added", path, None, value) for path, value in values.items() if path not in tensors),
        *(Change("renamed", new, old, tensors[old]) for old, new in (move or {}).items()),
        *(Change("deleted", path, path, None) for path in delete),
    ]


def review(path, **edits):
    checkpoint = opened(path)
    return checkpoint.review(changes_for(checkpoint, **edits))


def commit(path, to=None, compact=False, overwrite=False, **edits):
    checkpoint = opened(path)
    found = checkpoint.review(changes_for(checkpoint, **edits))
    if refusals := [*found.refusals, *(() if to else found.refusals_in_place)]:
        raise Refused(refusals[0])
    if to:
        target = checkpoint.location.format.target(str(to))
        return export(target, lambda: checkpoint.write(found.changes, target, compact), overwrite)
    publication = checkpoint.write(found.changes, None, compact)
    publish(checkpoint.location, publication)
    return publication


def create(path, tensors, max_shard_size=None, overwrite=False, format_name=None):
    """`tensors` maps paths to arrays."""
    kind = formats.for_output(str(path), format_name)
    target = kind.target(str(path), max_shard_size)
    contents = {tuple(name.split("/")): from_array(value) for name, value in tensors.items()}
    export(target, lambda: kind.create(target, contents, max_shard_size), overwrite)
    return target.name


def names_in(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def mutants(data, count, within=None):
    """Copies of `data` that are cut short or have a few of the bytes at the offsets `within` changed."""
    chance, offsets = random.Random(0), within or range(len(data))
    for _ in range(count):
        mutant = bytearray(data)
        for offset in chance.sample(offsets, chance.randint(1, 3)):
            mutant[offset] = chance.choice([0, 255, chance.randrange(256), mutant[offset] ^ 1, *b'"[{-9'])
        yield bytes(mutant[: chance.choice(offsets)] if chance.random() < 0.1 else mutant)


def survives(path):
    """Read and rewrite whatever is there. Returns whether that worked; the only other outcome is our own error."""
    try:
        checkpoint = opened(path)
        checkpoint.findings()
        for tensor in checkpoint.tensors.values():
            tensor.data.verify()
            tensor.data.read(0, 1 << 16)
        if sum(tensor.nbytes for tensor in checkpoint.tensors.values()) < 1 << 24:
            commit(path, to=Path(path).with_name("copy" + Path(path).suffix), compact=True, overwrite=True)
    except CkptfsError as error:
        assert str(error)
        return False
    return True
