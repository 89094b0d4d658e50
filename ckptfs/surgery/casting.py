"""Giving tensors another dtype."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ckptfs.analysis.roles import Roles
from ckptfs.analysis.scan import is_numeric, scan
from ckptfs.errors import Refused, UsageError
from ckptfs.stage.values import kept_dtype
from ckptfs.surgery.operation import Operation
from ckptfs.tensors.convert import converted, loss
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some
from ckptfs.workspace import Workspace


@dataclass(frozen=True)
class Cast:
    # As they were.
    tensors: dict[str, Tensor]
    rounded: dict[str, int]
    # Those whose kind of value the dtype is not for.
    skipped: list[str]
    warnings: list[str]


def count_rounded(tensors: Mapping[str, Tensor], dtypes: Mapping[str, DType], way_out: str) -> dict[str, int]:
    """How many values of each tensor its new dtype would round. Raises if it cannot hold one."""
    losses = scan("Checking values", tensors, lambda path: loss(tensors[path], dtypes[path]))
    if unfit := [path for path, lost in losses.items() if lost.unfit]:
        path, others = unfit[0], f" (the same goes for {some(unfit[1:])})" if unfit[1:] else ""
        values, dtype = counted(losses[path].unfit, "value"), dtypes[path]
        reason = "would overflow or be lost in" if _is_inexact(dtype) else "cannot be held exactly by"
        raise Refused(f"{path}: {values} {reason} {dtype.name}{others}. {way_out}")
    return {path: lost.rounded for path, lost in losses.items()}


def cast(workspace: Workspace, paths: Iterable[str], dtype: DType, dry_run: bool) -> Cast:
    if not dtype.itemsize:
        raise UsageError(f"{dtype.name}: only numbers can be cast. Name a dtype such as float32 or int64")
    tensors, skipped = {}, []
    for path in paths:
        tensor = workspace.tensors[path]
        if not is_numeric(tensor) or (_is_inexact(dtype) and not _is_inexact(tensor.dtype)):
            skipped.append(path)
        elif {tensor.dtype, kept_dtype(workspace.stage, path)} != {dtype}:  # a write may be waiting for this consent
            tensors[path] = tensor
    operation = Operation(workspace, writes={path: converted(tensors[path], dtype) for path in tensors}, retype=True)
    review = operation.review()
    if review.refusals:
        raise Refused(review.refusals[0])
    rounded = count_rounded(tensors, dict.fromkeys(tensors, dtype), "Choose a wider dtype, or a narrower pattern")
    left = _slots_left_behind(workspace, tensors, dtype)
    warnings = [f"these slots keep their variable's old dtype, and may not restore: {some(left)}"] if left else []
    return Cast(tensors, rounded, skipped, [*operation.stage(dry_run, review), *warnings])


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
