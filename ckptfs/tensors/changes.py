"""The net difference between a checkpoint and what it is to become, one change per tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ckptfs.tensors.tensor import Tensor

Op = Literal["added", "modified", "renamed", "deleted"]


# Never changed, but not frozen: one is made for every tensor, which would take three times as long.
@dataclass(slots=True, unsafe_hash=True)
class Change:
    """No two changes share a `path` or an `origin`. An added or renamed tensor's path is not in the checkpoint."""

    op: Op
    path: str
    # The path in the checkpoint of the tensor that this is about; None when added.
    origin: str | None
    # None when deleted. A value that is one of the checkpoint's own Tensor objects needs no new bytes:
    # a plain rename has its origin's, a copy or a swap another's.
    value: Tensor | None
    notes: tuple[str, ...] = ()
    # The path in the checkpoint that the tensor has left to come here, where `origin` does not say so, as in a swap.
    moved_from: str | None = None
    # With `moved_from`: whether it also differs from what it was there.
    has_new_value: bool = False
    # Where the tensor that was stored at `path` is now, if it has moved.
    moved_to: str | None = None


def apply(tensors: Mapping[str, Tensor], changes: Iterable[Change]) -> dict[str, Tensor]:
    """The tensors after `changes`. Each keeps its place in the order; added ones come last."""
    by_origin, added = {}, {}
    for change in changes:
        if change.origin is not None:
            by_origin[change.origin] = change
        elif change.value is not None:
            added[change.path] = change.value
    result = {}
    for path, tensor in tensors.items():
        changed = by_origin.get(path)
        if changed is None:
            result[path] = tensor
        elif changed.value is not None:
            result[changed.path] = changed.value
    return result | added
