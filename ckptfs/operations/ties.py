"""Tied weights: one tensor under several names, of which some may show it transposed."""

from ckptfs.formats.interface import Checkpoint
from ckptfs.tensors.layout import c_strides, strided
from ckptfs.tensors.tensor import Tensor


def transposed(tensor: Tensor) -> Tensor:
    """With its axes in reverse order."""
    shape, strides = tensor.shape[::-1], c_strides(tensor.shape)[::-1]
    return Tensor(tensor.dtype, shape, strided(tensor.data, shape, strides, tensor.dtype.itemsize))


def is_transposed(tensor: Tensor, other: Tensor) -> bool:
    """Of two names of a tie. Only the values of a square one tell."""
    return tensor.shape == other.shape[::-1] and not tensor.same_as(other) and transposed(other).same_as(tensor)


def is_transposed_name(checkpoint: Checkpoint, path: str | None) -> bool:
    """Whether `path` is in a tie, and shows it transposed against the tie's first name."""
    first = next((tie[0] for tie in checkpoint.structure.ties() if path in tie[1:]), None)
    return path is not None and first is not None and is_transposed(checkpoint.tensors[path], checkpoint.tensors[first])
