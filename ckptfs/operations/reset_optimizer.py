"""Giving the optimizers the state that new ones would have, and reading what their tensors are."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ckptfs.analysis.distance import Tolerance, distance
from ckptfs.errors import NotFound, Refused, UsageError
from ckptfs.formats.optimizer_state import ACCUMULATOR, AVERAGE, LOSS_SCALE, UNKNOWN, Part, part_named
from ckptfs.formats.tensorflow.initial_values import initial_values
from ckptfs.messages import Message, phrase
from ckptfs.operations.set_zero import constant
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import arrays
from ckptfs.tensors.paths import join, leaf, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import as_dtype, captured
from ckptfs.workspace.roles import Roles

# What the frameworks use unless the program says otherwise.
_USUAL = {ACCUMULATOR: 0.1, "beta1_power": 0.9, "beta2_power": 0.999, LOSS_SCALE: 2.0**15, UNKNOWN: 0.0}
_PLAIN_STEP = lazy_regex(r"(.*/)?state/[0-9]+/step")
# Of a weight's norm. Its average is nearer than this, its momentum about 1 away, and another layer's weight 1.4.
_FARTHEST_AVERAGE = 0.7


@dataclass(frozen=True)
class Reset:
    # The value that each tensor is filled with.
    filled: dict[str, float]
    # From each moving average to the weight that it starts as.
    averages: dict[str, str]
    removed: list[str]
    settings: list[str]
    warnings: list[str]


def reset(workspace: Workspace, initial: Mapping[str, float], dry_run: bool) -> Reset:
    parts, tensors = optimizer_parts(workspace), workspace.tensors
    settings = [path for path, part in parts.items() if part.is_setting]
    if len(settings) == len(parts):
        raise NotFound(workspace.location.name, "has no optimizer state", phrase("See the roles in: `info`"))
    kinds = {part.name for part in parts.values() if not part.is_setting}
    if unused := sorted(set(initial) - kinds):
        raise UsageError(unused[0], "is no kind of state here", f"The kinds are: {', '.join(sorted(kinds))}")
    averages = {path: part.average_of for path, part in parts.items() if part.average_of}
    removed = [path for path, part in parts.items() if part.is_absent]
    others = {*settings, *averages, *removed}
    starts = {path: initial.get(part.name, part.start) for path, part in parts.items() if path not in others}
    warnings = []
    if scales := [path for path, start in starts.items() if start is None and parts[path].name == LOSS_SCALE]:
        # The scale adjusts itself, and does not change the size of a step.
        starts |= dict.fromkeys(scales, _USUAL[LOSS_SCALE])
        warnings.append(f"{some(scales)}: the first loss scale is not recorded, so it is the usual 32768")
    if unknown := {path: parts[path].name for path, start in starts.items() if start is None}:
        raise _not_known(unknown)
    filled = {path: start for path, start in starts.items() if start is not None}
    writes = {path: constant(workspace, path, start, "reset") for path, start in filled.items()}
    copies = {path: weight for path, weight in averages.items() if tensors[path].dtype is tensors[weight].dtype}
    writes |= {
        path: as_dtype(workspace, captured(workspace, averages[path]), tensors[path].dtype, "reset")
        for path in averages.keys() - copies
    }
    steps = dict.fromkeys(_plain_steps(workspace), 0)
    warnings += Batch(workspace, removed, copies=copies, writes=writes, metadata=steps).stage(dry_run)
    return Reset({**filled, **steps}, averages, removed, settings, warnings)


def _plain_steps(workspace: Workspace) -> list[str]:
    """PyTorch before 1.12, and many optimizers from elsewhere, count steps in numbers that are not tensors."""
    values = workspace.sides().values()
    return [path for path, value in values.items() if _PLAIN_STEP.fullmatch(path) and type(value) in (int, float)]


def _not_known(kinds: Mapping[str, str]) -> Refused:
    names = list(dict.fromkeys(kinds.values()))[:4]
    flags = " ".join(phrase("`--initial` {}={}", name, _USUAL.get(name, "VALUE")) for name in names)
    usual = {name: _USUAL.get(name, ...) for name in names}
    way_out = phrase("Give the program's own value. Usually that is: {}", flags)
    way_out.python = f"Give the program's own value. Usually that is: initial={usual}"
    if UNKNOWN in names:
        way_out += " (which suits Adam, SGD and RMSprop, but not Adagrad or Ftrl)"
    return Refused(some(kinds), "the checkpoint does not record what a new optimizer starts this at", way_out)


def optimizer_parts(workspace: Workspace) -> dict[str, Part]:
    """What each staged tensor of an optimizer is, in natural order. `average_of` is a staged path here."""
    checkpoint, roles, tensors = workspace.checkpoint, Roles(workspace), workspace.tensors
    stored, prefix = checkpoint.structure.optimizer_state(), checkpoint.tensorflow_prefix()
    in_graph = initial_values(prefix) if prefix and not stored else {}
    now = {workspace.origin_of(path): path for path in tensors}
    parts = {}
    for path in sorted(tensors, key=natural_order):
        origin = workspace.origin_of(path)
        if origin is not None and origin in stored:
            part = stored[origin]
            weight = now.get(part.average_of) if part.average_of else None
            fits = weight is not None and tensors[weight].shape == tensors[path].shape
            parts[path] = part._replace(average_of=weight if fits else None)
        elif roles.of(path) == "optimizer":
            part = part_named(leaf(path))
            key = checkpoint.tensors[origin].key if origin else None
            if not tensors[path].dtype.itemsize or any(name.startswith("lr_scheduler") for name in path.split("/")):
                part = Part(part.name, is_setting=True)
            elif part.name == "RMSProp_2" and join(parent(path), "RMSProp_3") in tensors:
                part = Part(part.name)  # it may be the first slot of a second optimizer
            parts[path] = part._replace(start=in_graph.get(key or "", part.start))
    return _with_usual_betas(tensors, _without_false_averages(tensors, parts))


def _without_false_averages(tensors: Mapping[str, Tensor], parts: dict[str, Part]) -> dict[str, Part]:
    """Momentum or accumulated gradients may lie where averages would. Unlike those, averages resemble the weights."""
    presumed = {path: part.average_of for path, part in parts.items() if part.is_presumed and part.average_of}
    # A bias starts at zero, so its average may be far from it.
    matrices = [path for path in presumed if len(tensors[path].shape) > 1]
    distances = (distance(tensors[presumed[path]], tensors[path], Tolerance()) for path in matrices)
    if matrices and all(found and found.relative < _FARTHEST_AVERAGE for found in distances):
        return parts | {path: parts[path]._replace(name=AVERAGE) for path in presumed}
    return parts | {path: parts[path]._replace(average_of=None) for path in presumed}


def _with_usual_betas(tensors: Mapping[str, Tensor], parts: dict[str, Part]) -> dict[str, Part]:
    """TF1's Adam keeps each beta to the power of the step. The usual betas show by giving the same whole step."""
    for first, part in parts.items():
        second = join(parent(first), leaf(first).replace("beta1", "beta2"))
        if part.name.startswith("beta1_power") and part.start is None and second in parts:
            pair = [tensors[first], tensors[second]]
            if all(tensor.count == 1 and tensor.dtype.name in ("float32", "float64") for tensor in pair):
                one, two = (arrays.to_array(tensor).item() for tensor in pair)
                steps = round(math.log(one, 0.9)) if 1e-30 < one < 1 else 0
                if (
                    steps
                    and math.isclose(one, 0.9**steps, rel_tol=1e-4)
                    and math.isclose(two, 0.999**steps, rel_tol=1e-4)
                ):
                    parts[first], parts[second] = part._replace(start=0.9), parts[second]._replace(start=0.999)
    return parts


def warnings_of_zeroing(workspace: Workspace, paths: Collection[str]) -> list[str]:
    """For those of `paths` that a new optimizer does not have at zero."""
    role_of = Roles(workspace).of
    if not any(role_of(path) == "optimizer" for path in paths):
        return []
    parts = optimizer_parts(workspace)
    harmed = [
        path for path in paths if path in parts and parts[path].start != 0 and workspace.tensors[path].dtype.itemsize
    ]
    why = "a new optimizer may not have zero here, so training may stall or diverge"
    return [Message(some(harmed), why, phrase("To start afresh, use `undo` and `reset-optimizer`"))] if harmed else []
