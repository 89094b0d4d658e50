"""What keeps a checkpoint from restoring into the model that a reference checkpoint was saved from."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from ckptfs.analysis.grouping import paired_groups
from ckptfs.analysis.matching import Matching
from ckptfs.tensors.paths import leaf
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Misfit:
    # From old path to new. They are neither missing nor left over.
    renames: dict[str, str]
    missing: list[str]
    leftover: list[str]
    # By the reference's path, the tensor that is there, or would be after the renames, in another shape or dtype.
    mismatched: dict[str, Tensor]
    # For some of the missing, the leftovers that they might be.
    candidates: dict[str, list[str]]


def misfit(have: Tensors, want: Tensors, variable_of: Mapping[str, str], stretchy: Collection[str]) -> Misfit:
    """`variable_of` has the slots of both sides. `stretchy` are those that restore whatever their length."""
    leftover = {path: have[path] for path in sorted(have, key=natural_order) if path not in want}
    missing = {path: want[path] for path in sorted(want, key=natural_order) if path not in have}
    matching = Matching(*({p: side[p] for p in side if p not in variable_of} for side in (leftover, missing)))
    renames = matching.renames | _slot_renames(leftover, missing, variable_of, matching.renames)
    renames = {path: renames[path] for path in leftover if path in renames}
    arrived = {renames.get(path, path): tensor for path, tensor in have.items()}
    mismatched = {
        path: arrived[path]
        for path in sorted(want.keys() & arrived.keys(), key=natural_order)
        if arrived[path].dtype is not want[path].dtype
        or (arrived[path].shape != want[path].shape and path not in stretchy)
    }
    return Misfit(
        renames,
        [path for path in missing if path not in arrived],
        [path for path in leftover if path not in renames],
        mismatched,
        matching.candidates(),
    )


def _slot_renames(
    leftover: Tensors, missing: Tensors, variable_of: Mapping[str, str], renames: Mapping[str, str]
) -> dict[str, str]:
    """A slot goes only to a slot of its own variable, though its optimizer may have another name."""
    tensors = {**leftover, **missing}
    found: dict[str, str] = {}

    def key(path: str, whole_name: bool) -> Hashable:
        variable = variable_of[path]
        own_name = path.replace(variable, "", 1) if whole_name else leaf(path)
        return renames.get(variable, variable), own_name, tensors[path].shape

    for whole_name in (True, False):
        taken = {*found, *found.values()}
        old, new = ([p for p in side if p in variable_of and p not in taken] for side in (leftover, missing))
        groups = paired_groups(old, new, partial(key, whole_name=whole_name))
        found |= {sources[0]: targets[0] for sources, targets in groups if len(sources) == len(targets) == 1}
    return found
