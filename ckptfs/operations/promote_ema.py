"""Putting moving averages in place of the weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckptfs.errors import NotFound, Refused
from ckptfs.formats.optimizer_state import AVERAGE
from ckptfs.messages import phrase
from ckptfs.operations.cast import count_losses, underflow_warnings
from ckptfs.operations.reset_optimizer import optimizer_parts
from ckptfs.tensors.paths import ancestors, leaf
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import as_dtype, captured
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
    candidates = [path for path in paths if roles.of(path) == "ema"]
    averages, unused = _match(workspace, roles, candidates) if candidates else (_among_state(workspace), [])
    copies = {path: source for path, source in averages.items() if tensors[path].dtype is tensors[source].dtype}
    # A weight keeps its dtype: its average is often held more precisely.
    dtypes = {source: tensors[path].dtype for path, source in averages.items() if path not in copies}
    narrowed = {source: tensors[source] for source in dtypes}
    losses = count_losses(narrowed, dtypes, "Cast the weight to a wider dtype first")
    writes = {
        path: as_dtype(workspace, captured(workspace, source), dtypes[source], "promoted")
        for path, source in averages.items()
        if source in dtypes
    }
    without = [path for path in paths if path not in averages and roles.of(path) == "weight"]
    warnings = [f"no weight of their name and shape was found for these averages: {some(unused)}"] if unused else []
    warnings += underflow_warnings(workspace, losses)
    return Promotion(averages, without, warnings + Batch(workspace, copies=copies, writes=writes).stage(dry_run))


def _among_state(workspace: Workspace) -> dict[str, str]:
    """The averages in a Keras file, which have the role `optimizer` because Keras loads all of that state or none."""
    name, parts = workspace.location.name, optimizer_parts(workspace)
    if averages := {part.average_of: path for path, part in parts.items() if part.average_of}:
        return dict(sorted(averages.items(), key=lambda pair: natural_order(pair[0])))
    in_code = "In Keras, call model.optimizer.finalize_variable_values(model.trainable_variables), and save again"
    if any(part.name == AVERAGE for part in parts.values()):
        raise Refused(name, "has moving averages, but does not record which weight each belongs to", in_code)
    if any(part.is_presumed for part in parts.values()):
        raise NotFound(name, "has no moving averages that can be told from its optimizer's other state", in_code)
    raise NotFound(name, "has no moving averages", phrase("To see what each tensor is taken for: `tensors --json`"))


def _match(workspace: Workspace, roles: Roles, candidates: list[str]) -> tuple[dict[str, str], list[str]]:
    tensors, owner_of = workspace.tensors, owners(workspace)
    averages: dict[str, str] = {}
    unused = []
    for average in candidates:
        weight = owner_of.get(average) or roles.weight_of(average)
        if weight is None or not _stands_for(tensors[average], tensors[weight]) or _is_debiasing(tensors, average):
            unused.append(average)
        elif averages.setdefault(weight, average) != average:
            raise Refused(weight, f"has two averages, {averages[weight]} and {average}", "Remove the one not wanted")
    if not averages:
        raise NotFound(some(unused), "no weight has the name and shape to go with these averages", phrase("Use: `cp`"))
    return averages, unused


def _stands_for(average: Tensor, weight: Tensor) -> bool:
    return average.shape == weight.shape and bool(average.dtype.itemsize and weight.dtype.itemsize)


def _is_debiasing(tensors: Mapping[str, Tensor], path: str) -> bool:
    """Whether this is one of the two extra variables that TensorFlow's `zero_debias` keeps under an average."""
    return leaf(path) in ("biased", "local_step") and any(scope in tensors for scope in ancestors(path))
