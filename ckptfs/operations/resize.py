"""Growing or cutting one axis of a variable, together with its slots."""

import errno
import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckptfs.analysis.axes import axis_of
from ckptfs.analysis.scan import is_numeric
from ckptfs.analysis.statistics import statistics
from ckptfs.commit.swaps import state_by_weight
from ckptfs.errors import Refused, StorageError, UsageError
from ckptfs.messages import phrase
from ckptfs.operations import follow_config, gguf_config, keras_config
from ckptfs.operations.layers_state import staged_model
from ckptfs.operations.ties import is_transposed_name
from ckptfs.recipes.elements import Constant
from ckptfs.recipes.new_rows import MeanRows, Normal
from ckptfs.recipes.quantize import Quantize, Unpack
from ckptfs.recipes.rearranging import Concat, Slice, Transpose, with_length
from ckptfs.regexes import lazy_regex
from ckptfs.stage.value import Value
from ckptfs.storage import disk, is_remote, progress
from ckptfs.tensors import limits
from ckptfs.tensors.convert import narrow
from ckptfs.tensors.paths import leaf
from ckptfs.tensors.quantized import BLOCK_TYPES
from ckptfs.tensors.tensor import Shape
from ckptfs.text import format_size, natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import captured, computed, tensor_of
from ckptfs.workspace.roles import Roles, owners

_FILLS = ("zeros", "mean", "normal")
# Adagrad and Ftrl divide by this state, and so start it above zero.
_DIVISOR = lazy_regex(r"(Proximal)?Adagrad(_\d+)?|Ftrl(_\d*[02468])?|accumulator(:0)?")


@dataclass(frozen=True)
class Resizing:
    # The new shapes: of each variable, and then its slots.
    shapes: dict[str, Shape]
    # The other tensors with an axis of the old length.
    others: list[str]
    notes: list[str]
    warnings: list[str]


def resize(workspace: Workspace, paths: Sequence[str], axis: int, size: int, fill: str, dry_run: bool) -> Resizing:
    tensors, roles = workspace.tensors, Roles(workspace)
    writes: dict[str, Value] = {}
    # A slot that is named beside its variable is filled as a slot.
    for path in sorted(paths, key=lambda path: roles.of(path) != "weight"):
        if path not in writes:
            writes |= _resized(workspace, roles, path, axis, size, fill)
    shapes = {path: tensor_of(workspace, value).shape for path, value in writes.items()}
    lengths = {tensors[path].shape[axis] for path in writes}
    others = [name for name in tensors if name not in writes and not lengths.isdisjoint(tensors[name].shape)]
    config = follow_config.follow_resize(workspace, shapes, axis)
    metadata = keras_config.follow_resize(workspace, shapes, axis) | gguf_config.follow_resize(workspace, shapes)
    warnings = [*config.warnings, *Batch(workspace, writes=writes, metadata=metadata | config.metadata).stage(dry_run)]
    return Resizing(shapes, sorted(others, key=natural_order), config.notes, warnings)


def _resized(workspace: Workspace, roles: Roles, path: str, axis: int, size: int, fill: str) -> dict[str, Value]:
    """The new values of one variable and its slots."""
    tensors, variable = workspace.tensors, workspace.tensors[path]
    if size < 0 or fill not in _FILLS:
        raise UsageError(path, f"the size must not be negative, and the fill one of {', '.join(_FILLS)}")
    if not is_numeric(variable):
        raise Refused(path, f"is {variable.describe()}, and only numbers can be resized", "Write a new value instead")
    axis = axis_of(path, variable, axis)
    length, shape = variable.shape[axis], with_length(variable.shape, axis, size)
    limits.check_shape(path, shape, variable.dtype.itemsize)
    if size == length:
        return {}
    if size > length and fill != "zeros" and not (variable.dtype.kind == "float" and length):
        raise Refused(
            path,
            phrase("is {}, and `--fill {}` needs floats to go by", variable.describe(), fill),
            phrase("Use `--fill zeros`"),
        )
    old = {path: variable} | {name: tensors[name] for name in _slots(workspace, roles, path)}
    if size > length:
        _require_room(workspace, path, sum(math.prod(shape) * t.dtype.itemsize - t.nbytes for t in old.values()))
    # Both names of a tie must get the same rows, so those are made as the first name sees the tensor.
    is_turned = (
        size > length and fill != "zeros" and is_transposed_name(workspace.checkpoint, workspace.origin_of(path))
    )
    make_rows = _transposed_rows if is_turned else _new_rows
    writes = {}
    for name, tensor in old.items():
        value = captured(workspace, name)
        if size < length:
            writes[name] = computed(workspace, Slice.along(tensor.shape, axis, 0, size), [value], "resized")
            continue
        # An average starts as its variable does.
        like = captured(workspace, path) if name == path or roles.of(name) == "ema" else None
        rows = make_rows(workspace, name, value, axis, size, fill, like)
        if tensor.quantization and axis == 0 and tensor.shape[1:]:
            rows = _in_blocks(workspace, rows, tensor.quantization, fill)
        writes[name] = computed(workspace, Concat(axis), [value, rows], "resized")
    return writes


def _in_blocks(workspace: Workspace, rows: Value, block_type: str, fill: str) -> Value:
    """New rows in the old ones' quantized type where that is possible, so that the old ones keep their bytes."""
    if fill == "zeros":  # in every type, zero bytes stand for zeros
        shape = tensor_of(workspace, rows).shape
        zeros = computed(workspace, Constant("uint8", (BLOCK_TYPES[block_type].bytes_for(math.prod(shape)),)))
        return computed(workspace, Unpack(block_type, shape), [zeros])
    return computed(workspace, Quantize(block_type), [rows]) if BLOCK_TYPES[block_type].can_be_made else rows


def _require_room(workspace: Workspace, path: str, growth: int) -> None:
    """A mistyped size must not wait for commit to fill the disk."""
    directory = workspace.location.directory
    places = [os.path.expanduser("~"), *([] if is_remote(directory) else [directory])]
    if growth > (free := max((disk.free_space(place) for place in places if os.path.isdir(place)), default=growth)):
        raise StorageError(
            path,
            f"growing by {format_size(growth)} is too large to commit, with {format_size(free)} free",
            "Check the size, or make room",
            errno=errno.ENOSPC,
        )


def _new_rows(
    workspace: Workspace, path: str, value: Value, axis: int, size: int, fill: str, like: Value | None
) -> Value:
    """`like` is the variable that this tensor is filled like, if any."""
    tensor = tensor_of(workspace, value)
    dtype, shape = tensor.dtype, with_length(tensor.shape, axis, size - tensor.shape[axis])
    if like is None and _DIVISOR.fullmatch(leaf(path)) and (found := statistics(tensor)).finite:
        least = narrow(np.array([found.min]), dtype).tobytes().hex()
        return computed(workspace, Constant(dtype.name, shape, least, (1,) * len(shape)))
    if like is None or fill == "zeros" or dtype.kind != "float":
        return computed(workspace, Constant(dtype.name, shape))
    if fill == "mean":
        return computed(workspace, MeanRows(axis, shape[axis]), [value])
    progress.start("Reading", tensor.nbytes * (1 if value == like else 2))
    found = statistics(tensor)
    own = found if value == like else statistics(tensor_of(workspace, like))
    # The seed comes from the variable's values and not its name, so the names of a tied weight get the same rows.
    corner = with_length((0,) * len(shape), axis, tensor.shape[axis])
    seed = int.from_bytes(hashlib.sha256(ascii((own.mean, own.std, corner)).encode()).digest()[:8], "little")
    return computed(workspace, Normal(dtype.name, shape, seed, float(found.mean), float(found.std)))


def _transposed_rows(
    workspace: Workspace, path: str, value: Value, axis: int, size: int, fill: str, like: Value | None
) -> Value:
    rank = len(tensor_of(workspace, value).shape)

    def turned(value: Value) -> Value:
        return computed(workspace, Transpose(tuple(reversed(range(rank)))), [value])

    return turned(_new_rows(workspace, path, turned(value), rank - 1 - axis, size, fill, like and turned(like)))


def _slots(workspace: Workspace, roles: Roles, variable: str) -> list[str]:
    """The variable's slots that have its shape. Numbered state is matched by order and shape."""
    tensors, owner_of = workspace.tensors, owners(workspace)
    alike = [path for path in tensors if path != variable and tensors[path].shape == tensors[variable].shape]
    alike = sorted((path for path in alike if is_numeric(tensors[path])), key=natural_order)
    if roles.of(variable) == "weight" and all(roles.of(path) in ("optimizer", "ema") for path in alike):
        claimed = {slot for path in tensors if path != variable for slot in roles.slots_of(path)}
        return [path for path in alike if path not in claimed and owner_of.get(path, variable) == variable]
    named = set(roles.slots_of(variable))
    if any(roles.of(path) == "optimizer" and path not in owner_of for path in alike):
        model = staged_model(workspace)
        # A weight that is stored twice has its state once.
        same = {path: path for tie in ([variable], *model.ties) if variable in tie for path in tie}
        named.update(*state_by_weight(model, same)[0].values())
    return [
        path
        for path in alike
        if path in named
        or owner_of.get(path) == variable
        or (roles.of(path) == "ema" and roles.weight_of(path) == variable)
    ]
