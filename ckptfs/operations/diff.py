"""`diff`: which two sets of tensors are compared, and how they differ."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from ckptfs.analysis.distance import Distance, Tolerance, distance
from ckptfs.analysis.grouping import paired_groups
from ckptfs.analysis.scan import scan, scan_sizes
from ckptfs.storage import progress
from ckptfs.tensors.ranges import same_bytes
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace, after_commit
from ckptfs.workspace.second_checkpoint import open_second, select_in_either
from ckptfs.workspace.selection import names_of

Tensors = Mapping[str, Tensor]
Kind = Literal["added", "removed", "reshaped", "retyped", "changed", "renamed"]
# Up to this size, setting up NumPy's comparison takes longer than reading twice.
_QUICKER_AS_BYTES = 1 << 14


class TensorSet(NamedTuple):
    """One side of a comparison, and what the report calls it."""

    name: str
    tensors: Tensors
    # The program's own names, by path.
    names: Mapping[str, str]

    def only(self, paths: Collection[str]) -> "TensorSet":
        return self._replace(tensors={path: tensor for path, tensor in self.tensors.items() if path in paths})


class ComparedSets(NamedTuple):
    old: TensorSet
    new: TensorSet
    # The old path of each new one that is known to have moved.
    moves: Mapping[str, str]
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Difference:
    kind: Kind
    path: str
    old: Tensor | None
    new: Tensor | None
    # The old path, if it is another.
    origin: str | None = None
    distance: Distance | None = None


def sets_to_compare(
    workspace: Workspace, other: str | None, pattern: str | None, roles: Collection[str]
) -> ComparedSets:
    """Choose the two sides: the checkpoint and its staged state, or else its staged state and `other`."""
    after, name = after_commit(workspace), workspace.location.name
    label = f"{name} (staged)" if other is None or workspace.has_edits() else name
    staged = TensorSet(label, after.tensors, names_of(workspace).by_path)
    found = ComparedSets(_as_stored(workspace), staged, after.origins, [])
    is_narrowed = pattern is not None or bool(roles)
    if other is None and not is_narrowed:
        return found
    with open_second(other or name, workspace.options.raw) as (stored, notes):
        if other is not None:
            found = ComparedSets(staged, _as_stored(stored), {}, notes)
        if not is_narrowed:
            return found
        wanted = select_in_either(workspace, stored, pattern, roles)
    wanted |= {path for move in after.origins.items() if not wanted.isdisjoint(move) for path in move}
    return found._replace(old=found.old.only(wanted), new=found.new.only(wanted))


def _as_stored(workspace: Workspace) -> TensorSet:
    return TensorSet(workspace.location.name, workspace.checkpoint.tensors, workspace.checkpoint.structure.names())


def compare(
    old: Tensors, new: Tensors, tolerance: Tolerance, moves: Mapping[str, str] | None = None
) -> list[Difference]:
    """The differences, by path. `moves` gives the old path of each known move; others are found by content."""
    origins = {path: path for path in new if path in old}
    origins |= {path: origin for path, origin in (moves or {}).items() if path in new and origin in old}
    taken = set(origins.values())
    removed = {path: tensor for path, tensor in old.items() if path not in taken}
    added = {path: tensor for path, tensor in new.items() if path not in origins}
    renames = _find_renames(removed, added)

    def judge(path: str) -> Difference | None:
        return _difference(path, origins[path], old[origins[path]], new[path], tolerance)

    sizes = {path: old[origin].nbytes + new[path].nbytes for path, origin in origins.items()}
    judged = scan_sizes("Comparing", sizes, judge)
    found = [difference for difference in judged.values() if difference]
    found += [Difference("renamed", to, removed.pop(path), added.pop(to), path) for path, to in renames.items()]
    found += [Difference("removed", path, tensor, None) for path, tensor in removed.items()]
    found += [Difference("added", path, None, tensor) for path, tensor in added.items()]
    return sorted(found, key=lambda difference: natural_order(difference.path))


def _difference(path: str, origin: str, old: Tensor, new: Tensor, tolerance: Tolerance) -> Difference | None:
    of_kind = partial(Difference, path=path, old=old, new=new, origin=None if origin == path else origin)
    is_alike = old.dtype is new.dtype and old.quantization == new.quantization
    is_same, apart = old is new or (is_alike and _has_same_bytes(old, new)), None
    if is_same or old.shape != new.shape:
        progress.advance(old.nbytes + new.nbytes)
    else:
        apart = distance(old, new, tolerance)
        is_same = is_alike and (not apart.values if apart else old.same_as(new))
    if is_same:
        return None if origin == path else of_kind("renamed")
    if old.shape != new.shape:
        return of_kind("reshaped")
    return of_kind("changed" if is_alike else "retyped", distance=apart)


def _has_same_bytes(old: Tensor, new: Tensor) -> bool:
    """False too where comparing the values is as quick."""
    if old.packing and new.packing:
        return old.shape == new.shape and same_bytes(old.packing.data, new.packing.data)
    return new.nbytes <= _QUICKER_AS_BYTES and old.same_as(new)


def _find_renames(removed: Tensors, added: Tensors) -> dict[str, str]:
    """From old path to new, for tensors that agree in every bit."""
    tensors = {**removed, **added}
    alike = paired_groups(removed, added, lambda path: tensors[path].describe())
    candidates = {path: tensors[path] for old, new in alike for path in (*old, *new)}
    digests = scan("Looking for renames", candidates, lambda path: _digest(tensors[path]))
    renames: dict[str, str] = {}
    old, new = ([path for path in side if path in digests] for side in (removed, added))
    for twins in paired_groups(old, new, digests.__getitem__):
        renames |= _pair_by_name(*twins)
    return renames


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(tensor.describe().encode())
    for chunk in tensor.data.chunks():
        digest.update(chunk)
        progress.advance(len(chunk))
    return digest.digest()


def _pair_by_name(old: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Many tensors can be equal, as fresh biases are. Those whose paths end alike go together, in order."""
    pairs: dict[str, str] = {}
    old, new = sorted(old, key=natural_order), sorted(new, key=natural_order)
    for length in range(max(path.count("/") + 1 for path in old), -1, -1):
        for sources, targets in paired_groups(old, new, _ending(length)):
            pairs.update(zip(sources, targets, strict=False))
        taken = set(pairs.values())
        old, new = [path for path in old if path not in pairs], [path for path in new if path not in taken]
    return pairs


def _ending(length: int) -> Callable[[str], Hashable]:
    return lambda path: tuple(path.split("/")[::-1][:length])
