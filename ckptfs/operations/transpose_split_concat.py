"""Rearranging the elements of tensors. Each result is a recipe, and keeps its dtype and bits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ckptfs.analysis.axes import axis_of
from ckptfs.analysis.scan import is_numeric
from ckptfs.analysis.slicing import picks_of
from ckptfs.errors import AlreadyExists, Refused, UsageError
from ckptfs.messages import phrase
from ckptfs.recipes.rearranging import Concat, Slice, Transpose, with_length
from ckptfs.stage.value import Value
from ckptfs.stage.values import kept_dtype
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import captured, computed, tensor_of
from ckptfs.workspace.roles import Roles


@dataclass(frozen=True)
class Rearrangement:
    # As they now are.
    tensors: dict[str, Tensor]
    warnings: list[str]
    removed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def transpose(workspace: Workspace, paths: Sequence[str], axes: Sequence[int] | None, dry_run: bool) -> Rearrangement:
    """Without `axes`, their order is reversed. Slots that are named after a variable, and have its shape, go along."""
    tensors, slots_of = workspace.tensors, Roles(workspace).slots_of
    order = None if axes is None else tuple(axis + len(axes) if axis < 0 else axis for axis in axes)
    if order is not None and sorted(order) != list(range(len(order))):
        raise UsageError(phrase("`--axes` must name each axis once"), hint="Write it like 1,0 or 3,2,0,1")

    def fits(tensor: Tensor) -> bool:
        return is_numeric(tensor) and (len(tensor.shape) > 1 if order is None else len(tensor.shape) == len(order))

    chosen = dict.fromkeys(path for path in paths if fits(tensors[path]))
    if not chosen:
        wanted = "two or more axes" if order is None else counted(len(order), "axis", "axes")
        found = f"is {tensors[paths[0]].describe()}, and " if len(paths) == 1 else ""
        raise Refused(some(paths), f"{found}only numbers with {wanted} can be transposed this way")
    slots = [slot for path in chosen for slot in slots_of(path) if tensors[slot].shape == tensors[path].shape]
    writes = {}
    for path in (*chosen, *(slot for slot in slots if fits(tensors[slot]))):
        recipe = Transpose(order or tuple(reversed(range(len(tensors[path].shape)))))
        writes[path] = computed(workspace, recipe, [captured(workspace, path)], "transposed")
    results = {path: tensor_of(workspace, value) for path, value in writes.items()}
    warnings = Batch(workspace, writes=writes).stage(dry_run)
    return Rearrangement(results, warnings, skipped=[path for path in paths if path not in writes])


def split(
    workspace: Workspace,
    path: str,
    names: Sequence[str],
    axis: int,
    sizes: Sequence[int] | None,
    keep: bool,
    dry_run: bool,
) -> Rearrangement:
    """Without `sizes`, the parts are equal."""
    value, tensor = _source(workspace, path), workspace.tensors[path]
    axis = axis_of(path, tensor, axis)
    length = tensor.shape[axis]
    if len(set(names)) < max(len(names), 2):
        raise UsageError(path, "needs two or more names for its parts, all different")
    if sizes is None and length % len(names):
        raise Refused(path, f"an axis of {length:,} has no {len(names)} equal parts", phrase("Give `--sizes`"))
    sizes = [length // len(names)] * len(names) if sizes is None else sizes
    if len(sizes) != len(names) or sum(sizes) != length or min(sizes) < 0:
        raise UsageError(path, phrase("`--sizes` must have a length for each name, and add up to {}", length))
    writes = {
        name: computed(workspace, Slice.along(tensor.shape, axis, stop - size, stop), [value], f"split from {path}")
        for name, size, stop in zip(names, sizes, accumulate(sizes), strict=True)
    }
    return _replace(workspace, [path], writes, keep, dry_run)


def concat(workspace: Workspace, paths: Sequence[str], to: str, axis: int, keep: bool, dry_run: bool) -> Rearrangement:
    if len(paths) < 2:
        raise UsageError("concat needs two or more tensors")
    values, first = [_source(workspace, path) for path in paths], workspace.tensors[paths[0]]
    axis = axis_of(paths[0], first, axis)
    for path in paths:
        part = workspace.tensors[path]
        both = f"is {part.describe()}, and {paths[0]} is {first.describe()}"
        if part.dtype is not first.dtype:
            raise Refused(path, both, phrase("Give them one dtype with: `cast`"))
        if len(part.shape) != len(first.shape) or with_length(part.shape, axis, first.shape[axis]) != first.shape:
            raise Refused(path, both, f"Their shapes may differ only in axis {axis}")
    whole = computed(workspace, Concat(axis), values, f"joined from {some(paths)}")
    return _replace(workspace, paths, {to: whole}, keep, dry_run)


def sliced(workspace: Workspace, path: str, index: str) -> Value:
    """The part of a tensor that `index`, such as `[0, :5]`, picks."""
    value = _source(workspace, path)
    recipe = Slice.of(picks_of(path, index, workspace.tensors[path].shape))
    return computed(workspace, recipe, [value], f"copied from {path}{index}")


def _source(workspace: Workspace, path: str) -> Value:
    """The value of a tensor whose elements go to another."""
    tensor = workspace.tensors[path]
    if not is_numeric(tensor):
        raise Refused(path, f"is {tensor.describe()}, and only numbers can be cut up or joined")
    if workspace.stage.loose_file(path + SUFFIX) is not None:
        raise Refused(path, "is a draft", f"Save it in full, or: discard {path}")
    if tensor.dtype is not (kept := kept_dtype(workspace.stage, path)):
        raise Refused(path, f"was {kept.name} and is now {tensor.dtype.name}", phrase("Choose its dtype with: `cast`"))
    return captured(workspace, path)


def _replace(
    workspace: Workspace, sources: Collection[str], writes: Mapping[str, Value], keep: bool, dry_run: bool
) -> Rearrangement:
    for path in writes:
        if workspace.stage.is_file(path + SUFFIX) and (keep or path not in sources):
            raise AlreadyExists(path, "already exists", "Remove it first, or choose another name")
    replaced, slots_of = [] if keep else list(dict.fromkeys(sources)), Roles(workspace).slots_of
    slots = [slot for path in replaced for slot in slots_of(path)]
    warnings = [f"these slots stay as they are, so they no longer fit a variable: {some(slots)}"] if slots else []
    removed = [path for path in replaced if path not in writes]
    results = {path: tensor_of(workspace, value) for path, value in writes.items()}
    warnings += Batch(workspace, removed, writes=writes, retype=True).stage(dry_run)
    return Rearrangement(results, warnings, removed)
