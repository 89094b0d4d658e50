"""Where a changed copy of a checkpoint goes, and what is written there."""

import os
from collections.abc import Sequence

from ckptfs import formats, storage
from ckptfs.errors import Refused, UsageError
from ckptfs.formats.interface import Checkpoint, Format, Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.tensors.changes import Change, apply


def destination(source: Location, path: str, format_name: str | None, max_shard_size: int | None = None) -> Location:
    """Where `--to path` writes: in the source's format, unless `format_name` or the extension says otherwise."""
    path = storage.name_of(path)
    return target_in(formats.for_output(path, format_name, source), path, max_shard_size)


def target_in(chosen: Format, path: str, max_shard_size: int | None) -> Location:
    if path.endswith("/") and not chosen.is_directory:
        raise UsageError(path, "names a directory", f"Name the checkpoint in it, such as {path}model.ckpt")
    if max_shard_size is not None and not chosen.can_shard:
        others = " or ".join(found.name for found in formats.every_format() if found.can_shard)
        raise UsageError(
            path, f"{chosen.name} data goes in one file", phrase("Leave out `--max-shard-size`, or use {}", others)
        )
    return chosen.target(storage.absolute(path), max_shard_size)


def is_same_place(first: Location, second: Location) -> bool:
    return first.name == second.name or first.path(first.anchor) == second.path(second.anchor)


def is_conversion(source: Location, target: Location) -> bool:
    return target.format is not source.format.successor


def changed_copy(
    checkpoint: Checkpoint,
    changes: Sequence[Change],
    target: Location,
    max_shard_size: int | None = None,
    also_read: Sequence[Checkpoint] = (),
) -> Publication:
    """Describe the checkpoint with `changes` at `target`. Another format gets nothing but the tensors."""
    if is_conversion(checkpoint.location, target):
        tensors = apply(checkpoint.tensors, changes)
        contents = {tuple(checkpoint.naming.components(path)): tensor for path, tensor in tensors.items()}
        publication = target.format.create(target, contents, max_shard_size)
    elif max_shard_size is not None:
        publication = checkpoint.write_sharded(changes, target, max_shard_size)
    else:
        publication = checkpoint.write(changes, target, True)
    for source in (checkpoint, *also_read):
        _spare(source, [target.path(name) for name in publication.touched_names()])
    return publication


def _spare(checkpoint: Checkpoint, touched: Sequence[str]) -> None:
    """Refuse to touch a file of the source checkpoint: a new name can mean one of its shards, or a link's target."""
    paths = [*(file.path for file in checkpoint.files), *map(checkpoint.location.path, checkpoint.companions())]
    own = {*paths, *map(os.path.realpath, paths)}
    if clash := next((path for path in touched if path in own), None):
        raise Refused(clash, "belongs to the checkpoint that is being read, and would be lost", "Choose another name")
