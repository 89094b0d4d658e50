"""`cast` in a format that has quantized types: into one of them, or out of them to plain float32."""

from collections.abc import Iterable
from dataclasses import replace

from ckptfs.analysis.distance import Tolerance, distance
from ckptfs.analysis.scan import scan_sizes
from ckptfs.errors import Refused
from ckptfs.operations.cast import Cast, count_losses
from ckptfs.recipes.quantize import Quantize
from ckptfs.stage.values import kept_dtype
from ckptfs.tensors.convert import Loss, converted
from ckptfs.tensors.quantized import BLOCK_TYPES, FLOAT32
from ckptfs.tensors.tensor import UNQUANTIZED
from ckptfs.text import some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import as_dtype, captured, computed, tensor_of


def quantize(workspace: Workspace, paths: Iterable[str], name: str, dry_run: bool) -> Cast:
    """`name` is one of `BLOCK_TYPES`."""
    if not workspace.checkpoint.can_quantize:
        raise Refused(name, f"only GGUF stores this type, and this is {workspace.checkpoint.kind}")
    if name != UNQUANTIZED and not BLOCK_TYPES[name].can_be_made:
        made = ", ".join(other for other, kind in BLOCK_TYPES.items() if kind.can_be_made)
        raise Refused(name, "only llama.cpp can make this type", f"Use llama-quantize, or one of: {made}")
    chosen = {path: workspace.tensors[path] for path in paths}
    skipped = [path for path, tensor in chosen.items() if tensor.dtype.kind != "float"]
    tensors = {p: t for p, t in chosen.items() if t.dtype.kind == "float" and not _is_stored_as(workspace, p, name)}
    unable = {path: reason for path in tensors if (reason := _why_not(workspace, path, name))}
    reasons = dict.fromkeys(unable.values())
    warnings = [f"{some(path for path in unable if unable[path] == why)}: not cast: {why}" for why in reasons]
    if unable and len(unable) == len(chosen):
        raise Refused(warnings[0])
    tensors = {path: tensor for path, tensor in tensors.items() if path not in unable}
    losses = count_losses(tensors, dict.fromkeys(tensors, FLOAT32), "Choose a narrower pattern")
    writes = {
        path: computed(workspace, Quantize(name), [as_dtype(workspace, captured(workspace, path), FLOAT32)], "cast")
        for path in tensors
    }

    def rounding(path: str) -> Loss:
        try:
            apart = distance(converted(tensors[path], FLOAT32), tensor_of(workspace, writes[path]), Tolerance(0, 0))
        except Refused as error:
            raise Refused(path, error) from None
        return replace(losses[path], rounded=apart.values if apart else 0)

    if name != UNQUANTIZED:
        losses = dict(scan_sizes("Quantizing", {path: 8 * tensor.count for path, tensor in tensors.items()}, rounding))
    staged = Batch(workspace, writes=writes, retype=True).stage(dry_run)
    return Cast(tensors, losses, skipped, notes=[], warnings=[*staged, *warnings])


def _is_stored_as(workspace: Workspace, path: str, name: str) -> bool:
    tensor, stored = workspace.tensors[path], workspace.checkpoint.tensors
    if tensor.packing:
        return tensor.packing.name == name
    was_quantized = any(stored[old].quantization for old in (path, workspace.origin_of(path) or path) if old in stored)
    return name == UNQUANTIZED and not was_quantized and {tensor.dtype, kept_dtype(workspace.stage, path)} == {FLOAT32}


def _why_not(workspace: Workspace, path: str, name: str) -> str | None:
    origin, kind = workspace.origin_of(path), BLOCK_TYPES[name]
    if origin and name != UNQUANTIZED and (reason := workspace.checkpoint.why_not_dtype(origin, FLOAT32)):
        return reason
    return None if kind.fits(workspace.tensors[path].shape) else f"{name} needs rows of a multiple of {kind.values}"
