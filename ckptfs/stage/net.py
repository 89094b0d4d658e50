"""The net difference between the stage and the checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from ckptfs.errors import CkptfsError, InvalidArray
from ckptfs.messages import Message, phrase
from ckptfs.stage.nodes import Node, Stored, unedited
from ckptfs.stage.stage import Stage
from ckptfs.stage.tree import is_marker
from ckptfs.stage.value import shared
from ckptfs.stage.values import UNKNOWN, as_given, own_dtype, unrounded, value_of
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import STRING, UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX, is_tensor_file
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, format_shape

if TYPE_CHECKING:
    from ckptfs.tensors.convert import Loss

# What to do with a write that changes a tensor's dtype. None: the user has not said.
DtypeChoice = Literal["keep", "new"] | None


@dataclass
class Net:
    changes: list[Change] = field(default_factory=list)
    # For each tensor that has left its stored path, that path. It may be no change, in an equal tensor's place.
    moves: dict[str, str] = field(default_factory=dict)
    # By path, why each is not a whole array.
    drafts: dict[str, str] = field(default_factory=dict)
    scratch: list[str] = field(default_factory=list)
    # The paths of tensors that were moved to scratch names and not replaced.
    parked: list[str] = field(default_factory=list)
    # Other reasons why this cannot be committed.
    blockers: list[str] = field(default_factory=list)


def net_difference(stage: Stage, dtypes: DtypeChoice = None, count_losses: bool = True) -> Net:
    """Without `count_losses`, values are not read to see what rounding to their dtypes does to them."""
    net = Net()
    with stage.lock:
        overlay, loose = stage.overlay.copy(), dict(stage.loose)
    base, is_stale = stage.base, bool(stage.stale)
    vacated = {path for path, source in overlay.plain.items() if source is None}
    nodes = {name: node for name, node in overlay.others.items() if node}
    broken_links = list(_broken_links(nodes))  # first, as it takes much memory
    for path in sorted(overlay.arriving()):
        source = overlay.plain[path] or ""
        if source in vacated and source in base and path not in base and not is_stale:
            vacated.remove(source)
            net.changes.append(Change("renamed", path, source, base[source]))
            net.moves[path] = source
        else:
            nodes[path + SUFFIX] = unedited(source)
    tensors = sorted(filter(is_tensor_file, nodes))
    # Two can have one origin. The one that still has its value is the renamed tensor, whatever the order of edits.
    tensors.sort(key=lambda name: nodes[name].value.stored_path != (nodes[name].origin or ""))
    for name in tensors:
        path, node = name[: -len(SUFFIX)], nodes[name]
        path = node.origin if node.origin and node.origin == path else path  # one string for both
        origin = path if path in base else node.origin if node.origin in vacated else None
        vacated.discard(origin or "")
        _add_change(net, stage, path, node, origin, dtypes, count_losses)
    for name, node in nodes.items():
        if node.parked_from and not stage.is_file(node.parked_from):
            vacated.discard(node.origin or "")
            net.parked.append(node.parked_from[: -len(SUFFIX)])
            net.blockers.append(
                Message(
                    net.parked[-1], f"was moved to the scratch name {name}", "Move it back, replace it or remove it"
                )
            )
    net.blockers += broken_links
    net.changes += [Change("deleted", path, path, None) for path in vacated]
    vacated.clear()  # an emptied set keeps its size
    if len(net.moves) < len(net.changes) or tensors:
        net.moves |= {} if is_stale else _moves(stage, overlay, ((name, nodes[name]) for name in tensors))
        net.changes = list(_with_moves(stage, net.changes, net.moves))
    for name, content in loose.items():
        if is_tensor_file(name):
            net.drafts[name[: -len(SUFFIX)]] = content.flaw or "it is incomplete"
    files = {name for name in loose if not (is_marker(name) or is_tensor_file(name))}
    net.scratch = sorted(files.union(nodes.keys() - tensors) if len(tensors) < len(nodes) else files)
    return net


def _broken_links(nodes: Mapping[str, Node]) -> Iterator[str]:
    values = (node.value for node in nodes.values() if type(node.value) is not Stored)
    for link in dict.fromkeys(link for value in values for link in value.links):
        try:
            link.check()
        except CkptfsError as error:
            yield Message(error)


def source_of(stage: Stage, node: Node) -> str | None:
    """The path in the checkpoint of the tensor that a node holds, or held until it was given a new value."""
    source = node.value.stored_path or node.origin
    return source if source in stage.base else None


def _moves(stage: Stage, overlay: Mapping[str, Node | None], tensors: Iterable[tuple[str, Node]]) -> dict[str, str]:
    moves = {}
    for name, node in tensors:
        if (source := source_of(stage, node)) and source + SUFFIX in overlay:
            successor = overlay[source + SUFFIX]
            if successor is None or source_of(stage, successor) != source:
                moves[name[: -len(SUFFIX)]] = source
    return moves


def _with_moves(stage: Stage, changes: list[Change], moves: Mapping[str, str]) -> Iterator[Change]:
    destinations = {source: path for path, source in moves.items()}
    for change in changes:
        if (source := moves.get(change.path)) and source != change.origin:
            change = replace(change, moved_from=source, has_new_value=change.value is not stage.base[source])
        if change.path in destinations:
            change = replace(change, moved_to=destinations[change.path])
        yield change


def has_edits(stage: Stage) -> bool:
    """Whether anything would be lost with the stage, scratch files aside. It stops at the first find."""
    with stage.lock:
        return (
            bool(stage.sides)
            or any(map(is_tensor_file, stage.loose))
            or any(
                is_tensor_file(name) and not same_tensor(stage, name, node, stage.in_base(name))
                for name, node in stage.overlay.items()
            )
        )


def same_tensor(stage: Stage, name: str, first: Node | None, second: Node | None) -> bool:
    """Whether putting one in place of the other makes no net difference."""
    if first is None or second is None or first == second:
        return first == second
    if stage.stale or (not stage.in_base(name) and first.origin != second.origin):
        return False
    if own_dtype(stage, name, first) is not own_dtype(stage, name, second):
        return False
    if _brings_state(stage, first, second.value.stored_path):
        return False
    if not (first.value.is_compared and second.value.is_compared):
        return first.value == second.value
    memo, question = first.value.memo, ("same", own_dtype(stage, name, first), second.value.stored_path)
    if question not in memo or question[2] is None:
        memo[question] = same_values(value_of(stage, name, first), value_of(stage, name, second))
    return bool(memo[question])


def _brings_state(stage: Stage, node: Node, replaced: str | None) -> bool:
    """Whether it is another of the checkpoint's tensors than the one at `replaced`, and that matters even if equal."""
    return replaced is not None and node.value.stored_path not in (None, replaced) and stage.has_extra_state()


def same_values(first: Tensor, second: Tensor) -> bool:
    try:
        return first.same_as(second)
    except CkptfsError:
        return False  # a damaged tensor can be replaced


def _add_change(
    net: Net, stage: Stage, path: str, node: Node, origin: str | None, dtypes: DtypeChoice, count_losses: bool
) -> None:
    name, old = path + SUFFIX, None if origin is None else stage.base.get(origin)
    value, own, notes = value_of(stage, name, node), own_dtype(stage, name, node), [*node.value.labels]
    problems = list(_flaws(node, value))
    if dtypes == "new" and (wider := unrounded(stage, name, node)):
        value = wider
    elif own and value.dtype not in (own, UNKNOWN) and dtypes != "new":
        if dtypes == "keep" and own.itemsize and value.dtype.kind != "opaque" and value.dtype.itemsize:
            from ckptfs.tensors.convert import converted

            value = converted(as_given(stage, node), own)
        else:
            keep = phrase("`--keep-dtypes` (convert it back) or ") if dtypes is None else ""
            problems.append(
                Message(
                    f"was {own.name} and is now {value.dtype.name}", hint=phrase("Commit with {}`--new-dtypes`", keep)
                )
            )
    given = as_given(stage, node).dtype
    if count_losses and not problems and value.dtype not in (given, UNKNOWN) and given.kind != "opaque":
        lost = _loss(stage, node, value.dtype)
        if lost.rounded:
            notes.append(f"{counted(lost.rounded, 'value')} rounded to {value.dtype.name}")
        if lost.flushed:
            notes.append(f"{lost.flushed:,} of them to zero")
        if lost.unfit:
            problems.append(
                Message(
                    f"{counted(lost.unfit, 'value')} cannot be held by {value.dtype.name}",
                    hint=phrase("Write values that fit, or give the tensor another dtype with: `cast`"),
                )
            )
    net.blockers += [Message(path, problem) for problem in problems]
    if old is None:
        net.changes.append(Change("added", path, None, value, tuple(notes)))
        return
    if value.dtype is UNKNOWN and node.value.stored_path == origin != path:
        net.changes.append(Change("renamed", path, origin, value))
        return
    if value is not old and not problems and _is_unchanged(stage, node, value, origin or ""):
        value, notes = old, []
    if value.dtype is not UNKNOWN and (value.shape != old.shape or value.dtype is not old.dtype):
        notes.insert(0, f"was {old.dtype.name}{format_shape(old.shape)}")
    if origin != path:
        net.changes.append(
            Change("renamed", path, origin, value, tuple(notes) if value is old else ("new value", *notes))
        )
    elif value is not old:
        net.changes.append(Change("modified", path, origin, value, shared(tuple(notes))))


def _is_unchanged(stage: Stage, node: Node, value: Tensor, origin: str) -> bool:
    if not node.value.is_compared or _brings_state(stage, node, origin):
        return False
    memo = node.value.memo
    if (question := ("same", value.dtype, origin)) not in memo:
        memo[question] = not stage.stale and same_values(value, stage.base[origin])
    return bool(memo[question])


def _flaws(node: Node, value: Tensor) -> Iterator[str]:
    if not (contents := node.value.contents):
        return
    if flaws := [content.flaw for content in contents if content.flaw]:
        yield flaws[0]
    elif any(blob.is_suspect for content in contents for blob in content.blobs):
        yield "the machine went down before this value was synced, so it may be wrong. Write it again, or undo it"
    elif value.dtype is UNNAMED_BYTE:
        yield Message(
            "np.save does not record which one-byte type this is",
            hint=phrase("Save it as float32 or int8, then use: `cast`"),
        )
    elif value.dtype is STRING:
        try:
            _ = value.data.size
        except InvalidArray as error:
            yield str(error)


def _loss(stage: Stage, node: Node, dtype: DType) -> "Loss":
    from ckptfs.tensors.convert import loss

    memo = node.value.memo
    if (question := ("loss", dtype)) not in memo:
        memo[question] = loss(as_given(stage, node), dtype)
    found: Loss = memo[question]
    return found
