"""Writing a whole model into a directory: its weights under the names that loaders look for, and its side files."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptfs import formats, storage
from ckptfs.commit.destination import changed_copy, is_conversion, target_in
from ckptfs.commit.sides import Sides
from ckptfs.errors import AlreadyExists, Refused
from ckptfs.formats.diffusers.checkpoint import PipelineCheckpoint
from ckptfs.formats.discovery.side_files import PIPELINE_INDEX, is_model_directory, is_weights, model_name, side_files
from ckptfs.formats.interface import Checkpoint, Format, Location
from ckptfs.formats.joined import JoinedCheckpoint
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import phrase
from ckptfs.storage import Source
from ckptfs.tensors.changes import Change, apply
from ckptfs.text import some

# The formats that Hugging Face's loaders read, with the suffix of a file and the stem of a transformers model.
_FILES = {"safetensors": (".safetensors", "model"), "pytorch": (".bin", "pytorch_model")}
# Output layers that transformers ties to the embedding. It expects safetensors to hold the embedding alone.
_HEADS = ("lm_head/weight", "embed_out/weight", "proj_out/weight", "predictions/decoder/weight")


def target_in_directory(
    checkpoint: Checkpoint, directory: str, format_name: str | None, max_shard_size: int | None, size: int
) -> tuple[Location, int | None]:
    """Where `size` bytes of weights go for `--to DIR/`, and the size of their shards if they are split afresh."""
    source = checkpoint.location
    chosen = formats.for_output(directory, format_name, source)
    if source.anchor == PIPELINE_INDEX and (chosen is source.format or chosen.name in _FILES):
        return source.format.target(storage.absolute(directory)), max_shard_size
    if chosen.is_directory or (max_shard_size is not None and not chosen.can_shard):
        return target_in(chosen, directory.rstrip("/"), max_shard_size), max_shard_size
    directory = storage.absolute(directory)
    if directory == source.directory:
        raise Refused(directory, "is the checkpoint's own directory", "Name a new directory, or a file in this one")
    converts = chosen is not source.format.successor
    is_sharded = source.anchor.endswith(".json") and not converts
    if max_shard_size is None and converts and chosen.can_shard and isinstance(checkpoint, JoinedCheckpoint):
        sizes = (sum(tensor.nbytes for tensor in shard.tensors.values()) for shard in checkpoint.parts.values())
        max_shard_size, is_sharded = max(sizes, default=1), True
    elif max_shard_size is not None:
        is_sharded = size > max_shard_size
    if (name := model_name(source.anchor)) is None or chosen.name not in _FILES:
        path = posixpath.join(directory, _plain_name(source, chosen))
        return chosen.target(path, max_shard_size), max_shard_size
    suffix, stem = _FILES[chosen.name]
    stem = name.stem if name.stem.startswith(("adapter", "diffusion")) else stem
    variant = f".{name.variant}" if name.variant else ""
    file = f"{stem}{suffix}.index{variant}.json" if is_sharded else f"{stem}{variant}{suffix}"
    return chosen.target(posixpath.join(directory, file)), max_shard_size if is_sharded else None


def _plain_name(source: Location, chosen: Format) -> str:
    """For weights that no loader finds by their name."""
    if chosen is source.format.successor:
        return posixpath.basename(source.name)
    return "model" + (chosen.extensions or (".ckpt",))[0]


def takes_side_files(source: Location, target: Location) -> bool:
    return is_model_directory(source) and (target.anchor == PIPELINE_INDEX or model_name(target.anchor) is not None)


def without_tied_heads(checkpoint: Checkpoint, changes: Sequence[Change], target: Location) -> list[Change]:
    """`changes`, and the deletion of each output layer that is still the embedding, if `target` cannot tie them."""
    ties = checkpoint.structure.ties() if is_conversion(checkpoint.location, target) else []
    if not ties:
        return list(changes)
    tensors, dropped = apply(checkpoint.tensors, changes), set()
    for tie in ties:
        heads = [path for path in tie if path.endswith(_HEADS) and path in tensors]
        embeddings = [tensors[path] for path in tie if path not in heads and path in tensors]
        dropped |= {path for path in heads if embeddings and tensors[path].same_as(embeddings[0])}
    kept = (change for change in changes if change.path not in dropped)
    return [*kept, *(Change("deleted", path, path, None) for path in sorted(dropped))]


def side_files_after(checkpoint: Checkpoint, edited: Mapping[str, Source | None]) -> dict[str, Source]:
    """The bytes of each side file, once the `edited` ones are written or, for None, removed."""
    stored = Sides(checkpoint)
    files = {name: stored.file(name) for name in stored.names() if name not in edited} | dict(edited)
    return {name: data for name, data in files.items() if data is not None}


def describe_model(
    checkpoint: Checkpoint,
    changes: Sequence[Change],
    files: Mapping[str, Source],
    target: Location,
    max_shard_size: int | None = None,
    format_name: str | None = None,
) -> Publication:
    """The whole directory of the changed model, with the side `files`. Its `final_outputs` are all that it holds.

    `format_name` is for the components of a pipeline. Any other model gets the format of `target`.
    """
    if isinstance(checkpoint, PipelineCheckpoint):
        format_name = format_name if format_name in _FILES else None
        weights = _pipeline_weights(checkpoint, changes, target, max_shard_size, format_name)
    else:
        weights = changed_copy(checkpoint, changes, target, max_shard_size)
    # A loader prefers a lone file to an index, so one that is replaced by shards must stop loading with the rest.
    preferred = [name for name in weights.obsolete if model_name(name)]
    return replace(
        weights,
        side_files=[*weights.side_files, *(Output.of(name, data) for name, data in files.items())],
        obsolete=[name for name in weights.obsolete if name not in preferred],
        obsolete_side_files=[*weights.obsolete_side_files, *preferred],
    )


def _pipeline_weights(
    pipeline: PipelineCheckpoint,
    changes: Sequence[Change],
    target: Location,
    max_shard_size: int | None,
    format_name: str | None,
) -> Publication:
    copies = {}
    for name, own in pipeline.by_part(changes).items():
        part = pipeline.parts[name]
        size = sum(tensor.nbytes for tensor in apply(part.tensors, own).values())
        place, shard_size = target_in_directory(part, target.path(name), format_name, max_shard_size, size)
        copies[name] = place, changed_copy(part, without_tied_heads(part, own, place), place, shard_size)
    return pipeline.of_copies(copies)


def require_room(target: Location, publication: Publication, overwrite: bool) -> None:
    """Refuse a directory where the model would replace files unasked, or be loaded together with another's."""
    own = set(publication.touched_names())
    names = storage.list_directory(target.directory)
    if not names:
        return
    if not overwrite and (taken := sorted(name for name in own if storage.stat(target.path(name)))):
        raise AlreadyExists(
            target.directory, f"already has {some(taken)}", phrase("Choose another name, or add `--overwrite`")
        )
    for directory in sorted({posixpath.dirname(name) for name in own if is_weights(name)}):
        variants = {found.variant for name in own if (found := model_name(posixpath.basename(name)))}
        for name in storage.list_directory(target.path(directory)):
            path, found = posixpath.join(directory, name), model_name(name)
            if found and found.variant in variants and path not in own and {"safetensors", "bin"} & {*name.split(".")}:
                raise Refused(
                    target.path(path), "holds other weights, which a loader may take instead", "Move it away first"
                )


def omissions(checkpoint: Checkpoint, target: Location, files: Mapping[str, Source]) -> list[str]:
    """Warnings of other weights beside the source, and of side files at the target that are not the new model's."""
    source, own, warnings = checkpoint.location, {file.path for file in checkpoint.files}, []
    names = sorted(name for name in storage.list_directory(source.directory) if is_weights(name) and name[0] != ".")
    if stale := [name for name in names if source.path(name) not in own]:
        warnings.append(f"not carried over: the other weights beside it ({some(stale)})")
    if left := [name for name in side_files(target) if name not in files]:
        warnings.append(f"{target.directory}: still has {some(left)}, which this model does not have")
    return warnings
