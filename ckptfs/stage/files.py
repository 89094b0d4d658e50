"""Edits as a filesystem makes them: each changes only the names that it is given."""

from ckptfs.errors import CkptfsError, Refused
from ckptfs.stage.content import EMPTY, Content, store
from ckptfs.stage.nodes import Node, Stored, Written
from ckptfs.stage.stage import Stage
from ckptfs.stage.table import NodeTable
from ckptfs.stage.tree import is_marker
from ckptfs.stage.value import Value
from ckptfs.stage.values import file_of, origin_on_leaving, own_dtype, plain_moves, value_of
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, parent


def write(stage: Stage, name: str, content: Content) -> None:
    if not is_tensor_file(name) or content.flaw:
        stage.apply({}, {name: content})
        return
    previous = stage.node(name)
    node = Node(Written(content), previous and previous.origin, _dtype_left_by(stage, name, previous, Written(content)))
    stage.apply({name: node}, {name: None})


def remove(stage: Stage, name: str) -> None:
    """Remove a file or a marker."""
    stage.apply({} if is_marker(name) else {name: None}, {name: None, **_keeping_parent(name.rstrip("/"))})


def make_directory(stage: Stage, name: str) -> None:
    stage.apply({}, {name + "/": EMPTY})


def rename(stage: Stage, old: str, new: str, exchange: bool = False) -> None:
    """Move a file or directory onto `new`, which is absent, a file or an empty directory; or swap the two."""
    paths, moves = _moves(stage, old, new)
    if exchange:
        paths_back, moves_back = _moves(stage, new, old)
        paths, moves = paths | paths_back, moves | moves_back
    landed = plain_moves(stage, paths)
    tensors = NodeTable(dict.fromkeys(paths))
    if len(landed) < len(paths):
        moves |= {source + SUFFIX: target + SUFFIX for source, target in paths.items() if target not in landed}
    del paths  # it may be large
    tensors.update(dict.fromkeys(moves))
    loose: dict[str, Content | None] = {name: None for name in (*moves, new + "/") if name in stage.loose}
    for source, target in moves.items():
        if is_marker(source):
            # Only an empty directory needs its marker. Any other would keep the directory after an undo.
            loose[target] = EMPTY if stage.tree.is_empty(source[:-1]) else None
            continue
        previous = None if target in tensors else stage.node(target)
        tensors[target], loose[target] = _landing(stage, source, target, previous, (old, new))
    tensors.plain |= landed
    del landed
    tensors.share_paths(stage.base)
    stage.apply(tensors, loose | (_keeping_parent(old) if parent(old) != parent(new) else {}))


def _moves(stage: Stage, old: str, new: str) -> tuple[dict[str, str], dict[str, str]]:
    """Those from one tensor's name to another, by path, and the rest by file name."""
    if not stage.tree.is_directory(old):
        is_tensor = is_tensor_file(old) and is_tensor_file(new)
        return ({old[: -len(SUFFIX)]: new[: -len(SUFFIX)]}, {}) if is_tensor else ({}, {old: new})
    paths, names, start, end = {}, {}, len(old), -len(SUFFIX)
    for name in stage.tree.files_under(old):
        if is_tensor_file(name):
            paths[name[:end]] = new + name[start:end]
        else:
            names[name] = new + name[start:]
    return paths, names


def _keeping_parent(name: str) -> dict[str, Content | None]:
    return {parent(name) + "/": EMPTY} if parent(name) else {}


def _landing(
    stage: Stage, source: str, target: str, previous: Node | None, renamed: tuple[str, str]
) -> tuple[Node | None, Content | None]:
    """The tensor and the loose file that are at `target` once the file `source` has been moved there."""
    node, content = stage.node(source), stage.loose.get(source)
    node = node and node._replace(origin=origin_on_leaving(stage, source, node))
    if not is_tensor_file(target):
        return node and node._replace(parked_from=_parked_from(node, source, *renamed)), content
    if content is not None and not content.flaw:
        node, content = Node(Written(content), node and node.origin, node and node.dtype), None
    if node is None:
        return previous, content
    origin, dtype = node.origin or (previous and previous.origin), node.dtype
    if previous or (dtype and stage.in_base(target) and stage.in_base(target) != Node(Stored(origin or ""), origin)):
        dtype = _dtype_left_by(stage, target, previous, node.value) or (None if stage.in_base(target) else dtype)
    return Node(node.value, origin, dtype, node.as_written), content


def _parked_from(node: Node, source: str, old: str, new: str) -> str:
    if node.parked_from is None:
        return source
    moved_along = node.parked_from.startswith(old + "/")
    return new + node.parked_from[len(old) :] if moved_along else node.parked_from


def _dtype_left_by(stage: Stage, name: str, previous: Node | None, value: Value) -> str | None:
    """The dtype that `value` inherits from the tensor that it replaces, where the checkpoint does not tell it.

    That is one that the tensor was cast to or, for a tensor that is new, one that .npy lacks, such as bfloat16.
    """
    if previous is None:
        return None
    if own_dtype(stage, name, previous):
        return previous.dtype
    dtype = value_of(stage, name, previous).dtype
    is_widened_form = value.file is not None and dtype.is_widened and value.file.header.dtype is dtype.shown
    return dtype.name if is_widened_form else None


def keep_parked_files(stage: Stage) -> None:
    """Copy into the stage each tensor that was moved to a scratch name, before a commit drops its bytes."""
    for name in [name for name, node in stage.overlay.others.items() if node and not is_tensor_file(name)]:
        if name not in stage.loose and (file := file_of(stage, name)):
            try:
                stage.apply({}, {name: store(stage.blobs, file)})
            except CkptfsError as error:
                raise Refused(name, "this scratch file cannot be kept", f"Remove it ({error})") from None
            stage.sync()
