"""Going back: undo, discard, and restoring a saved state. Each returns the paths that it changed."""

from collections.abc import Iterable

from ckptfs.stage.net import same_tensor
from ckptfs.stage.nodes import Nodes, is_side, side_path
from ckptfs.stage.stage import Stage
from ckptfs.stage.table import NodeTable
from ckptfs.stage.tree import is_marker
from ckptfs.tensors.paths import SUFFIX, is_tensor_file


def undo(stage: Stage) -> list[str]:
    """Take back the last step that made a net difference, and the later ones that made none."""
    stage.check_writable()
    earlier = NodeTable()
    step = stage.history.newest
    while before := stage.history.before(step):
        if earlier:
            earlier.add(before)
        else:
            earlier = before
        step -= 1
        if paths := _differing(stage, before):
            stage.apply(earlier, {}, rewind_to=step)
            return paths
    return []


def forget_history(stage: Stage) -> None:
    """Drop every undo step, and so the replaced values that only they hold. The edits stay."""
    with stage.lock:
        stage.check_writable()
        stage.history.write_rewind(0)
        stage.history.rewound(0)


def _as_stored(stage: Stage, edits: NodeTable) -> NodeTable:
    """What the checkpoint has at these names."""
    table = NodeTable({path: path if path in stage.base else None for path in edits.plain})
    table.update((name, stage.in_base(name)) for name in edits.others)
    return table


def way_back(stage: Stage, overlay: Nodes) -> NodeTable:
    """What to apply so that the tensors are what they were when `overlay` was copied from the stage."""
    table = _as_stored(stage, stage.copy_edits())
    table.add(NodeTable.of(overlay))
    return table


def restore(stage: Stage, overlay: Nodes) -> list[str]:
    """Make the tensors what they were when `overlay` was copied from the stage. Drafts go, scratch files stay."""
    loose = [name for name in stage.loose if is_tensor_file(name) or is_marker(name)]
    return _revert(stage, way_back(stage, overlay), loose)


def discard(stage: Stage, names: Iterable[str]) -> list[str]:
    """Put the checkpoint's tensors back at `names`. A move is taken back whole, whichever end is named."""
    chosen = set(names)
    homes = {node.origin + SUFFIX for name in chosen if (node := stage.overlay.get(name)) and node.origin}
    chosen |= {name for name in homes if stage.node(name) is None}
    for name, node in stage.overlay.items():
        home = node.origin + SUFFIX if node and node.origin else None
        if home in chosen and not stage.in_base(name) and stage.node(home or "") is None:
            chosen.add(name)
    edits = stage.copy_edits()
    return _revert(stage, NodeTable.of({name: stage.in_base(name) for name in chosen if name in edits}), chosen)


def _revert(stage: Stage, tensors: NodeTable, loose: Iterable[str]) -> list[str]:
    gone = [name for name in loose if name in stage.loose]
    paths = _differing(stage, tensors)
    stage.apply(tensors, dict.fromkeys(gone))
    return sorted({*paths, *(name.removesuffix(SUFFIX) for name in gone if not is_marker(name))})


def _differing(stage: Stage, tensors: NodeTable) -> list[str]:
    paths, sides = set(), []
    for path, source in tensors.plain.items():
        name = path + SUFFIX
        comes_or_goes = name not in stage.loose and (source is None) == stage.is_file(name)
        if comes_or_goes or not same_tensor(stage, name, stage.node(name), tensors[name]):
            paths.add(path)
    for name, node in tensors.others.items():
        current = stage.node(name)
        if is_side(name):
            if current != node:
                sides.append(side_path(name))
        elif is_tensor_file(name):
            if not same_tensor(stage, name, current, node):
                paths.add(name[: -len(SUFFIX)])
        elif (current is None) != (node is None):
            # Under a scratch name a tensor counts only while nothing has taken its place.
            home = next(parked.parked_from for parked in (current, node) if parked)
            if home and stage.node(home) is None:
                paths.add(home[: -len(SUFFIX)])
    return sorted([*paths, *sides])
