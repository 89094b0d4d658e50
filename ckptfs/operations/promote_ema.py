"""Putting moving averages in place of the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckptfs.errors import NotFound, Refused
from ckptfs.messages import phrase
from ckptfs.operations.cast import count_losses, underflow_warnings
from ckptfs.tensors.convert import converted
from ckptfs.tensors.paths import ancestors, leaf
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.roles import Roles, owners


@dataclass(frozen=True)
class Promotion:
    # From each weight to its average.
    averages: dict[str, str]
    without_average: list[str]
    warnings: list[str]


def promote(workspace: Workspace, dry_run: bool) -> Promotion:
    """Give each weight the value of its average. The averages stay, so that the training program still restores."""
    roles, tensors = Roles(workspace), workspace.tensors
    paths = sorted(tensors, key=natural_order)
    averages, unused = _match(workspace, roles, [path for path in paths if roles.of(path) == "ema"])
    copies = {path: source for path, source in averages.items() if tensors[path].dtype is tensors[source].dtype}
    # A weight keeps its dtype: its average is often held more precisely.
    dtypes = {source: tensors[path].dtype for path, source in averages.items() if path not in copies}
    narrowed = {source: tensors[source] for source in dtypes}
    losses = count_losses(narrowed, dtypes, "Cast the weight to a wider dtype first")
    writes = {path: converted(tensors[source], dtypes[source]) for path, source in averages.items() if source in dtypes}
    without = [path for path in paths if path not in averages and roles.of(path) == "weight"]
    warnings = [f"no weight of their name and shape was found for these averages: {some(unused)}"] if unused else []
    warnings += underflow_warnings(workspace, losses)
    return Promotion(averages, without, warnings + Batch(workspace, copies=copies, writes=writes).stage(dry_run))


def _match(workspace: Workspace, roles: Roles, candidates: list[str]) -> tuple[dict[str, str], list[str]]:
    tensors, owner_of, name = workspace.tensors, owners(workspace), workspace.location.name
    averages: dict[str, str] = {}
    unused = []
    for average in candidates:
        weight = owner_of.get(average) or roles.weight_of(average)
        if weight is None or not _stands_for(tensors[average], tensors[weight]) or _is_debiasing(tensors, average):
            unused.append(average)
        elif averages.setdefault(weight, average) != average:
            raise Refused(weight, f"has two averages, {averages[weight]} and {average}", "Remove the one not wanted")
    if not candidates:
        raise NotFound(name, "has no moving averages", phrase("To see what each tensor is taken for: `tensors --json`"))
    if not averages:
        raise NotFound(some(unused), "no weight has the name and shape to go with these averages", phrase("Use: `cp`"))
    return averages, unused


def _stands_for(average: Tensor, weight: Tensor) -> bool:
    return average.shape == weight.shape and bool(average.dtype.itemsize and weight.dtype.itemsize)


def _is_debiasing(tensors: Mapping[str, Tensor], path: str) -> bool:
    """Whether this is one of the two extra variables that TensorFlow's `zero_debias` keeps under an average."""
    return leaf(path) in ("biased", "local_step") and any(scope in tensors for scope in ancestors(path))
