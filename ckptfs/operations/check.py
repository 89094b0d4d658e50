"""Everything that is wrong with a checkpoint and can be seen without its program."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ckptfs import formats
from ckptfs.analysis.scan import index_of, is_numeric, numbers, scan
from ckptfs.commit.model_config import disagreements
from ckptfs.commit.recover import leftovers
from ckptfs.commit.stale import changed_message
from ckptfs.errors import Damaged, FormatError, InvalidArray, Stale
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.formats.interface import Checkpoint
from ckptfs.messages import Message, phrase
from ckptfs.storage import progress
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, format_shape, natural_order, some
from ckptfs.workspace import Workspace

Kind = Literal["damage", "unaccounted", "piece", "structure", "copies", "nan", "inf", "tensorflow"]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    paths: list[str] = field(default_factory=list)
    # For NaN and Inf.
    count: int | None = None
    first: list[int] | None = None


def examine(workspace: Workspace, with_tensorflow: bool = False) -> list[Finding]:
    """All findings, in the files as they are stored and in the values as they are staged."""
    checkpoint = _afresh(workspace)
    of_tensorflow = _ask_tensorflow(checkpoint) if with_tensorflow else []
    twins = {tensor: checkpoint.tensors[path] for path, tensor in workspace.checkpoint.tensors.items()}
    staged = ((path, workspace.tensors[path]) for path in sorted(workspace.tensors, key=natural_order))
    tensors = {path: twins.get(tensor, tensor) for path, tensor in staged}
    of_values = scan("Checking", tensors, lambda path: _examine_tensor(path, tensors[path]))
    found = _by_cause(checkpoint.damage, of_values)
    if (piece := piece_of(checkpoint)) and piece.is_fragment:
        found.append(Finding("piece", Message(piece.notice, hint=piece.way_out)))
    found += [Finding("unaccounted", message) for message in checkpoint.unaccounted()]
    found += [Finding("structure", message) for message in checkpoint.findings()]
    found += [Finding("structure", message) for message in disagreements(workspace.checkpoint, workspace.stage)]
    found += _differing_copies(workspace, checkpoint)
    if strays := leftovers(workspace.location):
        message = Message(
            some(strays), "from a commit that is running or was interrupted", phrase("To clear it up: `commit`")
        )
        found.append(Finding("structure", message))
    found += of_tensorflow
    # TensorFlow, and the search for stray files, go by names, which may lead to another version by now.
    if any(finding.kind in ("structure", "tensorflow") for finding in found) and not checkpoint.is_current():
        raise Stale(workspace.location.name, "another program changed it during the check", "Check it again")
    return found


def _differing_copies(workspace: Workspace, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Of those that no staged edit is going to bring together."""
    stored = checkpoint.tensors
    for paths, is_certain in checkpoint.copies():
        if is_certain and all(workspace.tensors.get(path) is workspace.checkpoint.tensors[path] for path in paths):
            with suppress(Damaged):  # which is a finding of its own
                if not all(stored[path].same_as(stored[paths[0]]) for path in paths[1:]):
                    problem = "are copies of one weight but differ, so loaders disagree about the model"
                    way_out = phrase("To keep the first: `cp {} {} --overwrite`", paths[0], paths[1])
                    yield Finding("copies", Message(some(paths), problem, way_out), list(paths))


def _ask_tensorflow(checkpoint: Checkpoint) -> list[Finding]:
    from ckptfs.operations.check_tensorflow import complaints

    paths = {tensor.key: path for path, tensor in checkpoint.tensors.items()}
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in complaints(checkpoint):
        keys_by_reason.setdefault(reason, []).append(checkpoint.location.name if key is None else key)
    return [
        Finding("tensorflow", f"{some(keys)}: {reason}", [paths[key] for key in keys if key in paths])
        for reason, keys in keys_by_reason.items()
    ]


def _afresh(workspace: Workspace) -> Checkpoint:
    """The checkpoint, set to verify every checksum anew: a mount may have done so long ago, or never."""
    if workspace.stage.stale:
        raise Stale(workspace.stage.stale)
    if workspace.mode == "look" and workspace.options.verify:
        return workspace.checkpoint
    checkpoint = formats.open_checkpoint(workspace.location, workspace.options._replace(verify=True))
    if checkpoint.fingerprint != workspace.checkpoint.fingerprint:
        raise Stale(changed_message(workspace.location.name))
    return checkpoint


def _by_cause(damage: Sequence[str], of_values: Mapping[str, list[Finding]]) -> list[Finding]:
    """A missing shard is one finding, however many tensors were in it."""
    victims: dict[str, list[str]] = {cause: [] for cause in damage}
    others = []
    for path, findings in of_values.items():
        for finding in findings:
            if cause := next((cause for cause in damage if finding.message.endswith(cause)), None):
                victims[cause].append(path)
            else:
                others.append(finding)
    return [*(Finding("damage", cause, paths) for cause, paths in victims.items()), *others]


def _examine_tensor(path: str, tensor: Tensor) -> list[Finding]:
    try:
        if tensor.dtype.kind in ("float", "complex"):
            return list(_not_finite(path, tensor))
        if is_numeric(tensor):
            for chunk in tensor.data.chunks():
                progress.advance(len(chunk))
        else:
            tensor.data.verify()
            progress.advance(tensor.nbytes)
    except (Damaged, FormatError, InvalidArray) as error:
        message = str(error)
        is_named = message.startswith((f"{path}:", f"{tensor.key}:"))
        return [Finding("damage", message if is_named else f"{path}: {message}", [path])]
    return []


def _not_finite(path: str, tensor: Tensor) -> Iterator[Finding]:
    counts: dict[Kind, int] = {"nan": 0, "inf": 0}
    firsts: dict[Kind, int] = {}
    start = 0
    for block in numbers(tensor):
        if not np.isfinite(block).all():
            for kind, marks in zip(counts, (np.isnan(block), np.isinf(block)), strict=True):
                if count := int(np.count_nonzero(marks)):
                    counts[kind] += count
                    firsts.setdefault(kind, start + int(marks.argmax()))
        start += block.size
    for kind in filter(counts.get, counts):
        first, name = index_of(firsts[kind], tensor), "NaN" if kind == "nan" else "Inf"
        place = f", the first at {format_shape(first)}" if first else ""
        message = f"{path}: {counts[kind]:,} {name} in {counted(tensor.count, 'value')}{place}"
        yield Finding(kind, message, [path], counts[kind], first)
