"""Weights that a checkpoint stores more than once: a new value for one copy goes to all."""

from collections.abc import Sequence
from dataclasses import replace

from ckptfs.formats.interface import Checkpoint, Review
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.text import some


def with_copies(checkpoint: Checkpoint, changes: Sequence[Change]) -> Review:
    """`changes`, and the same new values for the other copies. Moves and deletions concern only the copy named."""
    stored = checkpoint.tensors
    values = {c.origin: c.value for c in changes if c.origin and c.value and c.value is not stored[c.origin]}
    if not values:
        return Review(changes)
    groups = checkpoint.copies()
    by_origin = {change.origin: change for change in changes if change.origin}
    warnings, refusals = [], []
    unused = set(checkpoint.unused_by_program())
    unused -= {path for paths, _ in groups if not unused.issuperset(paths) for path in paths}
    if baked := [path for path in values if path in unused]:
        warnings.append(
            Message(
                some(baked),
                "the SavedModel's functions never read these, so their output will not change. The old value may be "
                "baked into the graph as a constant, as a Normalization layer's is",
                "To change that, export the model again",
            )
        )
    for paths, is_certain in groups:
        if not (edited := [path for path in paths if path in values]):
            continue
        source, value = by_origin[edited[0]].path, values[edited[0]]
        others = [path for path in paths if path not in values and (path not in by_origin or by_origin[path].value)]
        if not is_certain:
            if others:
                problem = f"may be stored again as {some(others)}, which keeps its value, and a loader may use that"
                way_out = phrase("If they are one weight: `cp {} {} --overwrite`", source, others[0])
                warnings.append(Message(source, problem, way_out))
        elif not all(values[path].same_as(value) for path in edited[1:]):
            way_out = phrase("Keep one value, which then goes to all: `discard {}`", by_origin[edited[-1]].path)
            refusals.append(Message(some(edited), "are copies of one weight, and were given different values", way_out))
        else:
            for path in others:
                if value is not stored[path]:
                    change = by_origin.get(path) or Change("modified", path, path, None)
                    by_origin[path] = replace(change, value=value, notes=(*change.notes, f"a copy of {source}"))
    return Review([*by_origin.values(), *(change for change in changes if not change.origin)], warnings, refusals)
