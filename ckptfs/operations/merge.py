"""Merging other models into the staged one. Each merged tensor is a recipe, so none is computed here."""

import math
import posixpath
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ckptfs.errors import Damaged, InvalidName, Refused, UsageError
from ckptfs.messages import phrase
from ckptfs.operations.graft import translated
from ckptfs.operations.ties import TIED, config_of, head_and_embedding, orientation, ties_head, untying, with_tied_names
from ckptfs.recipes import Recipe
from ckptfs.recipes.merging import Dare, Linear, Slerp, TaskSum, Ties
from ckptfs.stage.value import Value
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import captured, computed, linked
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import only_roles, select

METHODS = ("linear", "task", "slerp", "ties", "dare")
_DEFAULT_DENSITY = 0.5


@dataclass(frozen=True)
class Method:
    recipe: Recipe
    weights: tuple[float, ...]
    # As status names it, such as `slerp 0.5`.
    words: str


@dataclass(frozen=True)
class Merge:
    merged: list[str]
    # Not floats, or by default not weights.
    skipped: list[str]
    # Here, but not in every other input.
    missing: list[str]
    # In another model, but not here.
    extra: list[str]
    warnings: list[str]


def choose_method(
    name: str, models: int, has_base: bool, weights: Sequence[float] | None, density: float | None, seed: int | None
) -> Method:
    """Raises unless the arguments make sense together."""
    if name not in METHODS:
        raise UsageError(f"{name} is not a method", hint=f"Use one of: {', '.join(METHODS)}")
    if models < 2:
        raise UsageError("name one or more models to merge with")
    if name == "slerp" and models > 2:
        raise UsageError("slerp merges two models", hint="Merge one at a time, or use another method")
    if has_base and name in ("linear", "slerp"):
        raise UsageError(phrase("{} takes no `--base BASE`", name), hint="That is for task, ties and dare")
    if not has_base and name in ("task", "ties", "dare"):
        raise UsageError(phrase("{} needs `--base BASE`, the model that the others were tuned from", name))
    if density is not None and not (name in ("ties", "dare") and 0 < density <= 1):
        raise UsageError(phrase("`--density D` is for ties and dare, and is above 0 and at most 1"))
    if seed is not None and not (name == "dare" and seed >= 0):
        raise UsageError(phrase("`--seed N` is for dare, and is not negative"))
    shares = (1.0,) * models if weights is None else tuple(map(float, weights))
    if len(shares) != models:
        raise UsageError(
            f"{counted(len(shares), 'weight')} for {counted(models, 'model')}", hint="Give one for each, TARGET first"
        )
    listed = ",".join(f"{share:g}" for share in shares)
    if not all(share == 0 or 1e-30 < abs(share) < 1e30 for share in shares):
        raise UsageError(listed, "each weight must be 0, or of a size between 1e-30 and 1e30")
    if name not in ("task", "dare") and (min(shares) < 0 or not any(shares)):
        raise UsageError(listed, f"for {name}, weights must not be negative or all 0", "To subtract, use task")
    density, along = density or _DEFAULT_DENSITY, shares[1] / (math.fsum(shares) or 1)
    recipe, words = {
        "linear": (Linear(shares), listed),
        "task": (TaskSum(shares), listed),
        "slerp": (Slerp(along), f"{along:g}"),
        "ties": (Ties(shares, density), f"{listed} density {density:g}"),
        "dare": (Dare(shares, density, seed or 0), f"{listed} density {density:g} seed {seed or 0}"),
    }[name]
    return Method(recipe, shares, f"{name} {words}")


def merge(
    workspace: Workspace,
    others: Sequence[Workspace],
    base: Workspace | None,
    method: Method,
    only: str | None,
    roles: Collection[str],
    dry_run: bool,
) -> Merge:
    """Without `roles`, optimizer state and counters stay as they are."""
    tensors = workspace.tensors
    inputs = [(other, _paths_here(workspace, other)) for other in (*others, *filter(None, [base]))]
    chosen = sorted(select(workspace, only, roles), key=natural_order)
    wanted = chosen if only_roles(roles) else _weights_among(workspace, chosen)
    label = f"merged with {some(short_name(other, workspace) for other in others)}, {method.words}"
    tie = _tie_of_head(workspace, inputs)
    config = config_of(workspace)
    is_tied = ties_head(config) and _is_tied(workspace, tie)
    for other, paths in inputs:
        # A file may hold a tie under either name or both. One with no configuration is taken to be tied as TARGET is.
        stored = [paths[path] for path in tie if path in paths]
        if stored and (ties_head(config_of(other)) or (not config_of(other) and is_tied)):
            paths |= {path: stored[0] for path in tie if path not in paths}
    writes: dict[str, Value] = {}

    def write(path: str, ours: str) -> None:
        if all(path in paths for _, paths in inputs):
            theirs = [(other, other.tensors[paths[path]]) for other, paths in inputs]
            if _is_mergeable(path, tensors[ours], theirs):
                values = [captured(workspace, ours), *(linked(other, paths[path]) for other, paths in inputs)]
                writes[path] = computed(workspace, method.recipe, values, label)

    for path in wanted:
        write(path, path)
    if not writes:
        raise Refused(
            only or workspace.location.name,
            "has no float weight that every other input has too",
            phrase("Compare their names with `diff`, and match them with `rename`"),
        )

    def are_one(path: str, twin: str) -> bool:
        """Whether no input tells two names of a tie apart."""
        pairs = (
            (other.tensors[at[path]], other.tensors[at[twin]]) for other, at in inputs if {path, twin} <= at.keys()
        )
        return all(one is two or orientation(one, two) is not None for one, two in pairs)

    metadata, warnings = dict[str, bool](), list[str]()
    if is_tied and (first := next((path for path in tie if path in writes), None)):
        [twin] = set(tie) - {first}
        if are_one(first, twin):
            writes |= {twin: writes[first]} if twin in tensors else {}
        elif config.get("is_encoder_decoder"):
            raise Refused(some(tie), f"tied here but not in every input, and {TIED} governs more than that")
        else:
            if twin not in tensors:
                write(twin, first)
                writes.setdefault(twin, captured(workspace, first))
            metadata = untying(config)
            warnings.append(f"{some(tie)}: apart in an input, so no longer tied. config.json/{TIED} becomes false")
    writes = with_tied_names(workspace, writes, are_one)
    missing, extra = dict[str, None](), dict[str, None]()
    for other, paths in inputs:
        if lacking := [path for path in wanted if path not in paths and path not in writes]:
            missing |= dict.fromkeys(lacking)
            warnings.append(f"{some(lacking)}: not in {other.location.name}, so left unmerged")
        role_there = Roles(other).of
        absent = (path for path in paths if not (path in writes or path in tensors or (is_tied and path in tie)))
        more = [path for path in absent if role_there(paths[path]) == "weight"]
        if more and other is not base and only is None:
            extra |= dict.fromkeys(more)
            warnings.append(phrase("{}: only in {}, so not added. Use `graft`", some(more), other.location.name))
    skipped = [path for path in chosen if path not in writes and path not in missing]
    for _, paths in inputs:
        paths.clear()  # with very many tensors, staging needs the room
    warnings += Batch(workspace, writes=writes, metadata=metadata).stage(dry_run)
    return Merge(sorted(writes, key=natural_order), skipped, list(missing), list(extra), warnings)


def _weights_among(workspace: Workspace, paths: Sequence[str]) -> list[str]:
    role_of = Roles(workspace).of
    return [path for path in paths if role_of(path) in ("weight", "ema")]


def short_name(other: Workspace, workspace: Workspace) -> str:
    """What status calls another checkpoint: its file, or its directory where files of that name are everywhere."""
    directory, name = posixpath.split(other.location.name)
    is_usual = name.startswith(("model.safetensors", "pytorch_model.", "adapter_model.", "diffusion_pytorch_model."))
    return posixpath.basename(directory) if is_usual or name == posixpath.basename(workspace.location.name) else name


def is_plain_float(tensor: Tensor) -> bool:
    """Floats of one byte are quantized: they mean little without their scales."""
    return tensor.dtype.kind == "float" and tensor.dtype.itemsize > 1


def _tie_of_head(workspace: Workspace, inputs: Sequence[tuple[Workspace, Mapping[str, str]]]) -> list[str]:
    """The paths of the head and the embedding, which TARGET may lack one of. Empty unless those could be tied."""
    heads, tables = map(set, head_and_embedding(workspace))
    for other, paths in inputs:
        for ours, theirs in zip((heads, tables), head_and_embedding(other), strict=True):
            ours.update(path for path, there in paths.items() if there in theirs)
    if not len(heads) == len(tables) == 1:
        return []
    tie = [*heads, *tables]
    shapes = {workspace.tensors[path].shape for path in tie if path in workspace.tensors}
    shapes |= {other.tensors[paths[path]].shape for other, paths in inputs for path in tie if path in paths}
    return tie if len(shapes) == 1 else []


def _is_tied(workspace: Workspace, tie: Sequence[str]) -> bool:
    """Whether it stores one value for them, under one name or both."""
    stored = [workspace.tensors[path] for path in tie if path in workspace.tensors]
    return all(tensor.same_as(stored[0]) for tensor in stored[1:])


def _paths_here(workspace: Workspace, other: Workspace) -> dict[str, str]:
    """The paths of another checkpoint's tensors, by those that they would have in this one."""
    if other.checkpoint.damage:
        raise Damaged(other.checkpoint.damage[0])
    paths = {}
    for path in other.tensors:
        with suppress(InvalidName):
            here = translated(path, other.checkpoint.naming, workspace.checkpoint.naming)
            paths[path if here == path else here] = path  # one string for both
    paths.update((path, path) for path in other.tensors if path in workspace.tensors)
    return paths


def _is_mergeable(path: str, tensor: Tensor, theirs: Sequence[tuple[Workspace, Tensor]]) -> bool:
    """Raises where leaving it as it is would give a wrong model."""
    for other, found in theirs:
        is_one_quantized = is_plain_float(tensor) != is_plain_float(found)
        if is_one_quantized or (is_plain_float(tensor) and found.shape != tensor.shape):
            both = f"is {tensor.describe()} here but {found.describe()} in {other.location.name}"
            if is_one_quantized:
                raise Refused(path, both, "Merge the models from before they were quantized")
            raise Refused(path, both, phrase("Give them one shape with `resize`, or choose others with `--only GLOB`"))
        is_packed = not is_plain_float(tensor) and tensor.dtype.kind != "bool" and len(tensor.shape) > 1
        if is_packed and tensor.dtype.itemsize and tensor.dtype.name != "int64" and not tensor.same_as(found):
            raise Refused(
                path,
                f"differs in {other.location.name}, and {tensor.dtype.name} weights cannot be merged",
                phrase("Merge the models from before they were quantized, or choose others with `--only GLOB`"),
            )
    return is_plain_float(tensor)
