"""Writing the average of several checkpoints. Each mean is computed as it is read."""

import math
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptfs import formats, storage, workspace
from ckptfs.commit import wholeness
from ckptfs.commit.destination import changed_copy, destination, is_conversion, is_same_place
from ckptfs.commit.export import export
from ckptfs.commit.latest import list_new_step, require_state_file
from ckptfs.commit.wholeness import not_carried
from ckptfs.errors import Damaged, NotFound, Refused, UsageError
from ckptfs.formats.discovery.numbering import Number, Numbering
from ckptfs.formats.discovery.series import Dated, count_steps, timeline
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.role_names import is_callback_score, role_by_name
from ckptfs.formats.roles import Role
from ckptfs.messages import phrase
from ckptfs.runs.discovery import find_run
from ckptfs.runs.in_use import may_have_edits
from ckptfs.runs.run import Run
from ckptfs.storage import CHUNK
from ckptfs.storage.source import Bytes
from ckptfs.tensors.changes import Change
from ckptfs.tensors.convert import narrow, widen
from ckptfs.tensors.layout import Array, bytes_of
from ckptfs.tensors.ranges import Sized
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some
from ckptfs.workspace.second_checkpoint import select_in_either

# A pass over a tensor checks it on the way, but holds a chunk of it. More tensors than this are checked first instead.
_MOST_PASSES = 32
# Of the latest step's size. A smaller step is not as its trainer saved it.
_LEAST_SHARE = 0.9


def average(
    sources: Sequence[str],
    to: str,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    step_pattern: str | None = None,
    format_name: str | None = None,
    overwrite: bool = False,
    latest: bool = False,
    pattern: str | None = None,
    roles: Sequence[str] = (),
) -> dict[str, Any]:
    """`sources` are checkpoints, or with `last`, one directory of steps. What is not selected is the newest's."""
    sources = list(map(storage.name_of, sources))
    locations, warnings = _named(sources, weights) if last is None else _last_steps(sources, last, step_pattern)
    shares = _checked_weights(weights, locations)
    inputs = list(map(_open_whole, locations))
    newest = inputs[-1] if last else _newest(inputs, Numbering(step_pattern))
    paths = _selected(inputs, newest, pattern, roles)
    for checkpoint in inputs:
        paths = _matching(paths, checkpoint, newest)
    if not newest.tensors:
        raise Refused(newest.location.name, "has no tensors, so there is nothing to average", phrase("See: `info`"))
    storage.require_writable(to)
    target = destination(newest.location, to, format_name)
    if any(is_same_place(target, location) for location in locations):
        raise Refused(target.name, "is one of the checkpoints to average", "Name a new one")
    if latest:
        require_state_file(target)
    spoilt: dict[str, set[str]] = defaultdict(set)
    review = newest.review(list(_averaged(inputs, shares, paths, spoilt)))
    if review.refusals:
        raise Refused(review.refusals[0])
    publication = export(target, lambda: changed_copy(newest, review.changes, target, also_read=inputs), overwrite)
    warnings += (
        f"{name}: has NaN or infinite values in {some(sorted(paths))}, and so has the average. Average without it"
        for name, paths in sorted(spoilt.items())
    )
    warnings += (
        f"{found.name}: its staged edits are not in the average" for found in locations if may_have_edits(found.name)
    )
    warnings += wholeness.notices(newest)
    warnings += _weights_not_averaged(inputs, newest, paths)
    converts = is_conversion(newest.location, target)
    warnings += not_carried(newest, review.changes, target, converts)
    if converts:
        warnings.append("the format is another, so only tensors are carried over")
    notes, unlisted = list_new_step(target, latest)
    return {
        "checkpoint": target.name,
        "bytes": publication.size,
        "inputs": [
            {"checkpoint": location.name, "weight": share / math.fsum(shares), "newest": location is newest.location}
            for location, share in zip(locations, shares, strict=True)
        ],
        "averaged": len(review.changes),
        "copied": len(newest.tensors) - len(review.changes),
        "notes": notes,
        "warnings": warnings + unlisted,
    }


def _named(sources: Sequence[str], weights: Sequence[float] | None) -> tuple[list[Location], list[str]]:
    """The checkpoints to average, and remarks. A shell's ckpt-* names a step by each file, and that counts once."""
    located = {source: workspace.locate(source) for source in sources}
    spelling = {location: source for source, location in reversed(located.items())}
    is_one_each = weights is not None and len(weights) == len(sources)
    locations = [located[source] for source in sources if is_one_each or spelling[located[source]] == source]
    if len(locations) < 2:
        raise UsageError(
            some(sources) or "average", phrase("name two or more checkpoints, or one directory and `--last N`")
        )
    return locations, [location.remark for location in spelling if location.remark]


def _last_steps(sources: Sequence[str], last: int, step_pattern: str | None) -> tuple[list[Location], list[str]]:
    if len(sources) != 1 or last < 1:
        raise UsageError(phrase("`--last N` takes one directory of steps, and an N of at least 1"))
    run = find_run(sources[0], step_pattern)
    steps = run.main_series[-last:]
    if len(steps) < last:
        raise NotFound(
            sources[0],
            f"has {counted(len(steps), 'whole step')} with a number, fewer than {last:,}",
            phrase("See: `steps`"),
        )
    _refuse_possible_restart(run)
    later = run.steps[run.steps.index(steps[0]) :]
    skipped = [step.name for step in later if step.problem and step.number is not None]
    warnings = [f"{name}: is incomplete, and is left out" for name in skipped]
    series = steps[0].series
    if remark := run.timelines[series].remark:
        warnings.append(f"{run.directory}: {remark}")
    if len(run.series) > 1:
        warnings.append(f"{run.directory}: has several series, and only {series} is averaged: {some(run.series)}")
    is_listed = all(step.name in run.mentions for step in steps)
    if not (is_listed or count_steps([step.numbering for step in run.series[series] if step.numbering])):
        warnings.append(f"{some(step.name for step in steps)}: nothing shows that these are steps of one run")
    return [step.checkpoint for step in steps], warnings


def _refuse_possible_restart(run: Run) -> None:
    """Refuse where the latest steps are unclear: a young restart looks like early steps having been edited."""
    line = run.main_series
    highest = line[-1]
    again = [run.whole[name] for name in run.timelines[highest.series].late]
    if not again or run.recorded:
        return
    by_time = sorted(line, key=lambda step: step.written_ns)
    names = [step.name for step in by_time]
    was_copied = names == sorted(names)
    was_stripped = any(step.size < _LEAST_SHARE * highest.size for step in again)
    if by_time == line[len(again) :] + again and not (was_copied or was_stripped):
        anchor = highest.checkpoint.path(highest.checkpoint.anchor)
        raise Refused(
            run.directory,
            f"may have been restarted, as {again[-1].name} was written after {highest.name}",
            f"Name the steps to average. Or, if {highest.name} is the latest, run: touch {shlex.quote(anchor)}",
        )


def _checked_weights(weights: Sequence[float] | None, locations: Sequence[Location]) -> list[float]:
    if weights is None:
        return [1.0] * len(locations)
    if len(weights) != len(locations):
        raise UsageError(
            f"{counted(len(weights), 'weight')} for {counted(len(locations), 'checkpoint')}", hint="Give one for each"
        )
    if not (all(weight >= 0 for weight in weights) and 1e-300 < sum(weights) < 1e300):
        raise UsageError(some(map(str, weights), most=8), "weights must be finite, not negative, and not all 0")
    return list(map(float, weights))


def _open_whole(location: Location) -> Checkpoint:
    checkpoint = formats.open_checkpoint(location)
    if checkpoint.damage:
        raise Damaged(checkpoint.damage[0])
    if unaccounted := checkpoint.unaccounted():
        raise Refused(unaccounted[0], hint="The average would lack that")
    return checkpoint


def _newest(inputs: Sequence[Checkpoint], numbering: Numbering) -> Checkpoint:
    """The latest step, if all are of one series. Otherwise the last written, and of those the last named."""
    numbers = [_number_of(checkpoint.location, numbering) for checkpoint in inputs]
    are_comparable = all(numbers) and len({number.series for number in numbers if number}) == 1
    if not are_comparable:
        return max(reversed(inputs), key=lambda checkpoint: checkpoint.files[0].mtime_ns)
    named = {checkpoint.location.name: checkpoint for checkpoint in inputs}
    dated = (
        Dated(checkpoint.location.name, number, checkpoint.files[0].mtime_ns)
        for checkpoint, number in zip(inputs, numbers, strict=True)
        if number
    )
    return named[timeline(dated).current[-1]]


def _number_of(location: Location, numbering: Numbering) -> Number | None:
    name, directory = posixpath.basename(location.name), posixpath.basename(location.directory)
    return numbering.of_file(name) or numbering.of_directory(directory)


def _selected(inputs: Sequence[Checkpoint], newest: Checkpoint, pattern: str | None, roles: Sequence[str]) -> list[str]:
    """The paths that are selected in any input, so that one which the newest lacks is noticed."""
    paths = list(dict.fromkeys(path for checkpoint in (newest, *inputs) for path in checkpoint.tensors))
    if pattern is None and not roles:
        return paths
    wanted: set[str] = set()
    with workspace.Workspace(newest.location, "private") as first:
        for checkpoint in inputs:
            if checkpoint is not newest:
                with workspace.Workspace(checkpoint.location, "private") as second:
                    wanted |= select_in_either(first, second, pattern, roles)
        wanted = wanted or select_in_either(first, first, pattern, roles)
    return [path for path in paths if path in wanted]


def _role(checkpoint: Checkpoint, path: str) -> Role:
    return checkpoint.structure.role(path) or role_by_name(path, checkpoint.tensors[path])


def _matching(paths: Sequence[str], checkpoint: Checkpoint, newest: Checkpoint) -> list[str]:
    """`paths` without the bookkeeping that the two do not have alike. Any other mismatch is refused."""
    unlike = set()
    for has, lacks in ((newest, checkpoint), (checkpoint, newest)):
        lone = [path for path in paths if path in has.tensors and path not in lacks.tensors]
        unlike.update(lone)
        if needed := [path for path in lone if _role(has, path) != "other"]:
            raise Refused(
                some(needed),
                f"in {has.location.name} but not in {lacks.location.name}",
                phrase("Only checkpoints with the same tensors can be averaged. To pass over some, add `--exclude`"),
            )
    for path in (path for path in paths if path in newest.tensors and path not in unlike):
        found, wanted = checkpoint.tensors[path], newest.tensors[path]
        if found.dtype.name != wanted.dtype.name or (found.shape != wanted.shape and wanted.dtype.kind != "opaque"):
            if not _role(checkpoint, path) == _role(newest, path) == "other":
                raise Refused(
                    path,
                    f"is {found.describe()} in {checkpoint.location.name} but {wanted.describe()} in "
                    f"{newest.location.name}",
                    "Only tensors of one dtype and shape can be averaged",
                )
            unlike.add(path)
    return [path for path in paths if path not in unlike]


def _weights_not_averaged(inputs: Sequence[Checkpoint], newest: Checkpoint, selected: Sequence[str]) -> list[str]:
    """Warnings for quantized and sparse weights, which are copied while their scales and biases are averaged."""
    paths = [
        path
        for path in selected
        if (tensor := newest.tensors[path]).dtype.kind in ("int", "opaque") and _role(newest, path) == "weight"
        if not all(tensor.same_as(other.tensors[path]) for other in inputs if other is not newest)
    ]
    if not paths:
        return []
    return [
        f"{some(paths)}: these weights differ but are not plain floats, so they are the newest checkpoint's and not "
        "averaged. For a quantized or sparse model, average the float checkpoints instead"
    ]


def _averaged(
    inputs: Sequence[Checkpoint], weights: Sequence[float], paths: Sequence[str], spoilt: dict[str, set[str]]
) -> Iterator[Change]:
    """As the means are read, `spoilt` gets for each input the paths in which it spoils them."""

    def note(path: str, position: int) -> None:
        spoilt[counting[position].location.name].add(path)

    # Nothing times NaN is still NaN.
    counting = [checkpoint for checkpoint, weight in zip(inputs, weights, strict=True) if weight]
    shares = list(filter(None, weights))
    for path in paths:
        tensor = inputs[0].tensors[path]
        if tensor.dtype.kind in ("float", "complex") and not is_callback_score(path, tensor):
            tensors = [checkpoint.tensors[path] for checkpoint in counting]
            yield Change("modified", path, path, mean(tensors, shares, partial(note, path)))


def mean(tensors: Sequence[Tensor], weights: Sequence[float], on_spoilt: Callable[[int], None] | None = None) -> Tensor:
    """The tensors are floats of one dtype and shape, and the weights are positive.

    `on_spoilt` is given the position of one that has a NaN, or infinities that the others do not all have.
    """
    return Tensor(tensors[0].dtype, tensors[0].shape, _Mean(tensors, weights, on_spoilt))


class _Mean(Sized):
    def __init__(
        self, tensors: Sequence[Tensor], weights: Sequence[float], on_spoilt: Callable[[int], None] | None
    ) -> None:
        super().__init__(tensors[0].data.size)
        self._on_spoilt = on_spoilt
        self._tensors, self._weights, self._dtype = tensors, weights, tensors[0].dtype

    def verify(self) -> None:
        for tensor in self._tensors:
            tensor.data.verify()

    def chunks(self) -> Iterator[memoryview]:
        if len(self._tensors) > _MOST_PASSES:
            return super().chunks()
        return map(self._combine, zip(*(tensor.data.chunks() for tensor in self._tensors), strict=True))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        itemsize = self._dtype.itemsize
        while buffer:
            skipped = offset % itemsize
            size = min(CHUNK, math.ceil((skipped + len(buffer)) / itemsize) * itemsize)
            whole = self._combine(tensor.data.read(offset - skipped, size) for tensor in self._tensors)
            part = whole[skipped : skipped + len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def _combine(self, parts: Iterable[Bytes]) -> memoryview:
        blocks = self._watched(map(self._reals, parts))
        # Dividing by a power of two is exact, and keeps the sum from overflowing.
        scale = math.ldexp(1, -math.frexp(math.fsum(self._weights))[1])
        first = next(blocks)
        with np.errstate(all="ignore"):
            total = np.multiply(first, self._weights[0] * scale, dtype=np.float64)
            term = np.empty_like(total)
            # Only float64 is fine enough to show the sum's rounding, which must not move a frozen value.
            is_frozen = np.ones(first.shape, bool) if first.dtype == np.float64 else None
            for block, weight in zip(blocks, self._weights[1:], strict=True):
                total += np.multiply(block, weight * scale, out=term, dtype=np.float64)
                if is_frozen is not None:
                    is_frozen &= block == first
            total /= math.fsum(self._weights) * scale
        if is_frozen is not None:
            np.copyto(total, first, where=is_frozen)
        return bytes_of(narrow(total.view(np.complex128) if self._dtype.kind == "complex" else total, self._dtype))

    def _watched(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Pass the inputs' blocks on, noting those with NaN or Inf. An Inf that all have, as in a mask, is meant."""
        infinities: dict[int, int] = {}
        spoilt = set()
        for position, block in enumerate(blocks):
            if not np.isfinite(block).all():
                if np.isnan(block).any():
                    spoilt.add(position)
                else:
                    infinities[position] = hash(np.where(np.isinf(block), block, 0).tobytes())
            yield block
        if len(infinities) + len(spoilt) < len(self._tensors) or len(set(infinities.values())) > 1:
            spoilt.update(infinities)
        if self._on_spoilt:
            for position in spoilt:
                self._on_spoilt(position)

    def _reals(self, part: Bytes) -> Array:
        values = widen(np.frombuffer(part, np.uint8), self._dtype)
        return values.view(values.real.dtype)
