"""Cast tensors to another dtype, rounding to nearest even."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ckptfs.analysis.scan import is_numeric, scan
from ckptfs.errors import Refused, UsageError
from ckptfs.operations.follow_config import follow_cast
from ckptfs.stage.values import kept_dtype, unrounded
from ckptfs.tensors.convert import Loss, loss
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import as_dtype, captured
from ckptfs.workspace.roles import Roles


@dataclass(frozen=True)
class Cast:
    # As they were.
    tensors: dict[str, Tensor]
    losses: dict[str, Loss]
    # Those whose kind of value the dtype is not for.
    skipped: list[str]
    notes: list[str]
    warnings: list[str]


def count_losses(tensors: Mapping[str, Tensor], dtypes: Mapping[str, DType], way_out: str) -> dict[str, Loss]:
    """What its new dtype would do to the values of each tensor. Raises if it cannot hold one."""
    losses = scan("Checking values", tensors, lambda path: loss(tensors[path], dtypes[path]))
    if unfit := [path for path, lost in losses.items() if lost.unfit]:
        path, others = unfit[0], f" (the same goes for {some(unfit[1:])})" if unfit[1:] else ""
        values, dtype = counted(losses[path].unfit, "value"), dtypes[path]
        reason = "would overflow or be lost in" if _is_inexact(dtype) else "cannot be held exactly by"
        raise Refused(path, f"{values} {reason} {dtype.name}{others}", way_out)
    return losses


def underflow_warnings(workspace: Workspace, losses: Mapping[str, Loss]) -> list[str]:
    """Of values that become zero. Adam divides by its `v`, so there even a few can wreck the next step."""
    role_of, warnings = Roles(workspace).of, []
    flushed = sorted((path for path in losses if losses[path].flushed), key=lambda path: -losses[path].flushed)

    def say(paths: list[str], consequence: str) -> None:
        if paths:
            total = sum(losses[path].flushed for path in paths)
            warnings.append(f"{some(paths)}: underflow turns {counted(total, 'value')} into zero{consequence}")

    state = dict.fromkeys(path for path in flushed if role_of(path) == "optimizer")
    say(
        list(state),
        ". An optimizer such as Adam divides by its state, so training that resumes from this may diverge. "
        "To keep it: undo, and leave the optimizer's state in a dtype with float32's range",
    )
    say([path for path in flushed if path not in state], "")
    return warnings


def cast(workspace: Workspace, paths: Iterable[str], dtype: DType, dry_run: bool) -> Cast:
    if not dtype.itemsize:
        raise UsageError(dtype.name, "only numbers can be cast", "Name a dtype such as float32 or int64")
    tensors, values, skipped = {}, {}, []
    for path in paths:
        node = workspace.stage.node(path + SUFFIX)
        wider = node and unrounded(workspace.stage, path + SUFFIX, node)
        tensor = wider or workspace.tensors[path]
        if not is_numeric(tensor) or (_is_inexact(dtype) and not _is_inexact(tensor.dtype)):
            skipped.append(path)
        elif {tensor.dtype, kept_dtype(workspace.stage, path)} != {dtype}:  # a write may be waiting for this consent
            tensors[path], values[path] = tensor, node.value if node and wider else captured(workspace, path)
    why_not, origin_of = workspace.checkpoint.why_not_dtype, workspace.origin_of
    unable = {path: why for path in tensors if (origin := origin_of(path)) and (why := why_not(origin, dtype))}
    if len(unable) < len(tensors):
        tensors = {path: tensor for path, tensor in tensors.items() if path not in unable}
    writes = {path: as_dtype(workspace, values[path], dtype, "cast") for path in tensors}
    config = follow_cast(workspace, writes, dtype)
    operation = Batch(workspace, writes=writes, retype=True, metadata=config.metadata)
    review = replace(operation.review(), changes=())  # they take much memory
    if review.refusals:
        raise Refused(review.refusals[0])
    losses = count_losses(tensors, dict.fromkeys(tensors, dtype), "Choose a wider dtype, or a narrower pattern")
    left = _slots_left_behind(workspace, tensors, dtype)
    warnings = [f"these slots keep their variable's old dtype, and may not restore: {some(left)}"] if left else []
    if unable:
        warnings.append(f"{some(unable)}: not cast: {next(iter(unable.values()))}")
    warnings += underflow_warnings(workspace, losses)
    return Cast(tensors, losses, skipped, config.notes, [*operation.stage(dry_run, review), *warnings])


def _is_inexact(dtype: DType) -> bool:
    return dtype.kind in ("float", "complex")


def _slots_left_behind(workspace: Workspace, tensors: Mapping[str, Tensor], dtype: DType) -> list[str]:
    slots_of = Roles(workspace).slots_of
    return [
        slot
        for path, tensor in tensors.items()
        for slot in slots_of(path)
        if slot not in tensors and workspace.tensors[slot].dtype is tensor.dtype is not dtype
    ]
