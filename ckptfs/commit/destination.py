"""Where a changed copy of a checkpoint goes, and what is written there."""

import posixpath
from collections.abc import Sequence

from ckptfs import formats, storage
from ckptfs.formats.interface import Checkpoint, Location, Publication
from ckptfs.tensors.changes import Change, apply


def destination(source: Location, path: str, format_name: str | None, max_shard_size: int | None = None) -> Location:
    """It is in the source's format, unless `format_name` or the extension of `path` says otherwise."""
    successor = source.format.successor
    # An extension can mean two formats: .ckpt is also what Lightning calls its PyTorch files.
    extension = posixpath.splitext(source.anchor)[1]
    is_alike = format_name is None and extension and path.endswith(extension)
    chosen = successor if is_alike else formats.for_output(path, format_name, successor)
    return chosen.target(storage.absolute(path), max_shard_size)


def is_same_place(first: Location, second: Location) -> bool:
    return first.name == second.name or first.path(first.anchor) == second.path(second.anchor)


def is_conversion(source: Location, target: Location) -> bool:
    return target.format is not source.format.successor


def changed_copy(
    checkpoint: Checkpoint, changes: Sequence[Change], target: Location, max_shard_size: int | None = None
) -> Publication:
    """Another format, or another sharding, gets nothing but the tensors."""
    if not is_conversion(checkpoint.location, target) and max_shard_size is None:
        return checkpoint.write(changes, target, True)
    tensors = apply(checkpoint.tensors, changes)
    contents = {tuple(checkpoint.naming.components(path)): tensor for path, tensor in tensors.items()}
    return target.format.create(target, contents, max_shard_size)
