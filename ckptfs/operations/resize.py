"""Growing or cutting one axis of a variable, together with its slots."""

import re
from dataclasses import dataclass

from ckptfs.analysis import new_rows
from ckptfs.analysis.axes import axis_of
from ckptfs.analysis.scan import is_numeric
from ckptfs.analysis.statistics import statistics
from ckptfs.errors import Refused, UsageError
from ckptfs.messages import phrase
from ckptfs.operations.ties import is_transposed_name, transposed
from ckptfs.tensors import limits
from ckptfs.tensors.layout import Assembled, Piece, c_strides
from ckptfs.tensors.paths import leaf
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.roles import Roles, owners

_FILLS = ("zeros", "mean", "normal")
# Adagrad and Ftrl divide by this state, and so start it above zero.
_DIVISOR = re.compile(r"(Proximal)?Adagrad(_\d+)?|Ftrl(_\d*[02468])?|accumulator(:0)?")


@dataclass(frozen=True)
class Resizing:
    # As they were: the variable, and then its slots.
    tensors: dict[str, Tensor]
    shape: Shape
    # The other tensors with an axis of the old length.
    others: list[str]
    warnings: list[str]


def resize(workspace: Workspace, path: str, axis: int, size: int, fill: str, dry_run: bool) -> Resizing:
    tensors, roles, variable = workspace.tensors, Roles(workspace), workspace.tensors[path]
    if size < 0 or fill not in _FILLS:
        raise UsageError(path, f"the size must not be negative, and the fill one of {', '.join(_FILLS)}")
    if not is_numeric(variable):
        raise Refused(path, f"is {variable.describe()}, and only numbers can be resized", "Write a new value instead")
    axis = axis_of(path, variable, axis)
    length, shape = variable.shape[axis], _with_length(variable.shape, axis, size)
    limits.check_shape(path, shape, variable.dtype.itemsize)
    if size == length:
        return Resizing({}, shape, [], [])
    if size > length and fill != "zeros" and not (variable.dtype.kind == "float" and length):
        raise Refused(
            path,
            phrase("is {}, and `--fill {}` needs floats to go by", variable.describe(), fill),
            phrase("Use `--fill zeros`"),
        )
    old = {path: variable} | {name: tensors[name] for name in _slots(workspace, roles, path)}
    # Both names of a tie must get the same rows, so those are made as the first name sees the tensor.
    is_turned = (
        size > length and fill != "zeros" and is_transposed_name(workspace.checkpoint, workspace.origin_of(path))
    )
    make_rows = _transposed_rows if is_turned else _new_rows
    writes = {}
    for name, tensor in old.items():
        pieces = [Piece((0,) * len(shape), tensor.shape, tensor.data, c_strides(tensor.shape))]
        if size > length:
            # An average starts as its variable does.
            like = variable if name == path or roles.of(name) == "ema" else None
            pieces += make_rows(name, tensor, axis, size, fill, like)
        writes[name] = Tensor(tensor.dtype, shape, Assembled(shape, tensor.dtype.itemsize, pieces))
    others = sorted((name for name in tensors if name not in old and length in tensors[name].shape), key=natural_order)
    return Resizing(old, shape, others, Batch(workspace, writes=writes).stage(dry_run))


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _new_rows(path: str, tensor: Tensor, axis: int, size: int, fill: str, like: Tensor | None) -> list[Piece]:
    """The new rows' values, or no piece for zeros. `like` is the variable that this tensor is filled like, if any."""
    corner = _with_length((0,) * len(tensor.shape), axis, tensor.shape[axis])
    shape = _with_length(tensor.shape, axis, size - tensor.shape[axis])
    if like is None and _DIVISOR.fullmatch(leaf(path)) and (found := statistics(tensor)).finite:
        return [new_rows.constant(found.min, tensor.dtype, corner, shape)]
    if like is None or fill == "zeros" or tensor.dtype.kind != "float":
        return []
    return [
        new_rows.mean(tensor, axis, corner, shape) if fill == "mean" else new_rows.normal(like, tensor, corner, shape)
    ]


def _transposed_rows(path: str, tensor: Tensor, axis: int, size: int, fill: str, like: Tensor | None) -> list[Piece]:
    pieces = _new_rows(path, transposed(tensor), len(tensor.shape) - 1 - axis, size, fill, like and transposed(like))
    return [Piece(piece.corner[::-1], piece.shape[::-1], piece.source, piece.strides[::-1]) for piece in pieces]


def _slots(workspace: Workspace, roles: Roles, variable: str) -> list[str]:
    """The variable's slots that have its shape. Where an optimizer only numbers its state, the shape must decide."""
    tensors, owner_of = workspace.tensors, owners(workspace)
    alike = [path for path in tensors if path != variable and tensors[path].shape == tensors[variable].shape]
    alike = sorted((path for path in alike if is_numeric(tensors[path])), key=natural_order)
    if roles.of(variable) == "weight" and all(roles.of(path) in ("optimizer", "ema") for path in alike):
        claimed = {slot for path in tensors if path != variable for slot in roles.slots_of(path)}
        return [path for path in alike if path not in claimed and owner_of.get(path, variable) == variable]
    named = set(roles.slots_of(variable))
    return [
        path
        for path in alike
        if path in named
        or owner_of.get(path) == variable
        or (roles.of(path) == "ema" and roles.weight_of(path) == variable)
    ]
