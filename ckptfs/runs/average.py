"""Writing the average of several checkpoints."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from ckptfs import formats, storage, workspace
from ckptfs.analysis.role_names import role_by_name
from ckptfs.commit import wholeness
from ckptfs.commit.destination import changed_copy, destination, is_conversion, is_same_place
from ckptfs.commit.export import export
from ckptfs.commit.not_carried import not_carried
from ckptfs.errors import Damaged, NotFound, Refused, UsageError
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.numbering import Number, Numbering
from ckptfs.runs.discovery import find_run
from ckptfs.runs.mean import mean
from ckptfs.runs.use import may_have_edits
from ckptfs.tensors.changes import Change
from ckptfs.text import counted, some


def average(
    sources: Sequence[str],
    to: str,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    step_pattern: str | None = None,
    format_name: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """`sources` are checkpoints, or with `last`, one directory of steps."""
    sources = list(map(storage.name_of, sources))
    locations, warnings = _named(sources, weights) if last is None else _last_steps(sources, last, step_pattern)
    shares = _checked_weights(weights, locations)
    inputs = list(map(_open_whole, locations))
    newest = inputs[-1] if last else _newest(inputs, Numbering(step_pattern))
    for checkpoint in inputs:
        _require_match(checkpoint, newest)
    if not newest.tensors:
        raise Refused(f"{newest.location.name}: has no tensors, so there is nothing to average. See: info")
    target = destination(newest.location, to, format_name)
    if any(is_same_place(target, location) for location in locations):
        raise Refused(f"{target.name}: is one of the checkpoints to average. Name a new one")
    review = newest.review(list(_averaged(inputs, shares, newest)))
    if review.refusals:
        raise Refused(review.refusals[0])
    publication = export(target, lambda: changed_copy(newest, review.changes, target, also_read=inputs), overwrite)
    warnings += (
        f"{found.name}: its staged edits are not in the average" for found in locations if may_have_edits(found.name)
    )
    warnings += wholeness.notices(newest)
    warnings += _weights_not_averaged(inputs, newest)
    converts = is_conversion(newest.location, target)
    warnings += not_carried(newest, review.changes, target, converts)
    if converts:
        warnings.append("the format is another, so only tensors are carried over")
    return {
        "checkpoint": target.name,
        "bytes": publication.size,
        "inputs": [
            {"checkpoint": location.name, "weight": share / math.fsum(shares), "newest": location is newest.location}
            for location, share in zip(locations, shares, strict=True)
        ],
        "averaged": len(review.changes),
        "copied": len(newest.tensors) - len(review.changes),
        "warnings": warnings,
    }


def _named(sources: Sequence[str], weights: Sequence[float] | None) -> tuple[list[Location], list[str]]:
    """A shell's ckpt-* names each step by all its files, and that counts once."""
    located = {source: workspace.locate(source) for source in sources}
    spelling = {location: source for source, location in reversed(located.items())}
    is_one_each = weights is not None and len(weights) == len(sources)
    locations = [located[source] for source in sources if is_one_each or spelling[located[source]] == source]
    if len(locations) < 2:
        raise UsageError(f"{some(sources) or 'average'}: name two or more checkpoints, or one directory and --last N")
    return locations, [location.remark for location in spelling if location.remark]


def _last_steps(sources: Sequence[str], last: int, step_pattern: str | None) -> tuple[list[Location], list[str]]:
    if len(sources) != 1 or last < 1:
        raise UsageError("--last N takes one directory of steps, and an N of at least 1")
    run = find_run(sources[0], step_pattern)
    steps = run.main_series[-last:]
    if len(steps) < last:
        raise NotFound(
            f"{sources[0]}: has {counted(len(steps), 'whole step')} with a number, fewer than {last:,}. See: steps"
        )
    later = run.steps[run.steps.index(steps[0]) :]
    skipped = [step.name for step in later if step.problem and step.number is not None]
    return [step.checkpoint for step in steps], [f"{name}: is incomplete, and is left out" for name in skipped]


def _checked_weights(weights: Sequence[float] | None, locations: Sequence[Location]) -> list[float]:
    if weights is None:
        return [1.0] * len(locations)
    if len(weights) != len(locations):
        raise UsageError(
            f"{counted(len(weights), 'weight')} for {counted(len(locations), 'checkpoint')}. Give one for each"
        )
    if not (all(weight >= 0 for weight in weights) and 1e-300 < sum(weights) < 1e300):
        raise UsageError(f"{some(map(str, weights), most=8)}: weights must be finite, not negative, and not all 0")
    return list(map(float, weights))


def _open_whole(location: Location) -> Checkpoint:
    checkpoint = formats.open_checkpoint(location)
    if checkpoint.damage:
        raise Damaged(checkpoint.damage[0])
    if unaccounted := checkpoint.unaccounted():
        raise Refused(f"{unaccounted[0]}. The average would lack that")
    return checkpoint


def _newest(inputs: Sequence[Checkpoint], numbering: Numbering) -> Checkpoint:
    """By step number, if all have one of the same series; then by time; then the last named."""
    numbers = [_number_of(checkpoint.location, numbering) for checkpoint in inputs]
    are_comparable = all(numbers) and len({number.series for number in numbers if number}) == 1
    ranks = [
        (number.value if number and are_comparable else 0, checkpoint.files[0].mtime_ns, position)
        for position, (checkpoint, number) in enumerate(zip(inputs, numbers, strict=True))
    ]
    return inputs[max(ranks)[-1]]


def _number_of(location: Location, numbering: Numbering) -> Number | None:
    name, directory = posixpath.basename(location.name), posixpath.basename(location.directory)
    return numbering.of_file(name) or numbering.of_directory(directory)


def _require_match(checkpoint: Checkpoint, newest: Checkpoint) -> None:
    for has, lacks in ((newest, checkpoint), (checkpoint, newest)):
        if paths := [path for path in has.tensors if path not in lacks.tensors]:
            raise Refused(
                f"{some(paths)}: in {has.location.name} but not in {lacks.location.name}. "
                "Only checkpoints with the same tensors can be averaged"
            )
    for path, wanted in newest.tensors.items():
        found = checkpoint.tensors[path]
        if found.dtype.name != wanted.dtype.name or (found.shape != wanted.shape and wanted.dtype.kind != "opaque"):
            raise Refused(
                f"{path}: is {found.describe()} in {checkpoint.location.name} but {wanted.describe()} in "
                f"{newest.location.name}. Only tensors of one dtype and shape can be averaged"
            )


def _weights_not_averaged(inputs: Sequence[Checkpoint], newest: Checkpoint) -> list[str]:
    """Quantized and sparse weights are copied, while their scales and biases are averaged."""
    paths = [
        path
        for path, tensor in newest.tensors.items()
        if tensor.dtype.kind in ("int", "opaque") and (newest.role(path) or role_by_name(path, tensor)) == "weight"
        if not all(tensor.same_as(other.tensors[path]) for other in inputs if other is not newest)
    ]
    if not paths:
        return []
    return [
        f"{some(paths)}: these weights differ but are not plain floats, so they are the newest checkpoint's and not "
        "averaged. For a quantized or sparse model, average the float checkpoints instead"
    ]


def _averaged(inputs: Sequence[Checkpoint], weights: Sequence[float], newest: Checkpoint) -> Iterator[Change]:
    # Nothing times NaN is still NaN.
    counting = [checkpoint for checkpoint, weight in zip(inputs, weights, strict=True) if weight]
    shares = list(filter(None, weights))
    for path, tensor in newest.tensors.items():
        if tensor.dtype.kind in ("float", "complex"):
            yield Change("modified", path, path, mean([checkpoint.tensors[path] for checkpoint in counting], shares))
