"""The `_extra_state` entries of a file, in a form that can be compared."""

from ckptfs.formats.pytorch.bundles import branches_with_tensors, is_extra_state
from ckptfs.formats.pytorch.nodes import Call, Value, parts
from ckptfs.formats.pytorch.tree import Tree, entries, label_of


def extra_state(tree: Tree) -> dict[str, object]:
    """By path, the outline of each entry that is not simply a tensor."""
    found: dict[str, object] = {}
    for branch in branches_with_tensors(tree.root) if tree.separator == "." else ():
        for index, (key, value) in enumerate(entries(branch.value)):
            if is_extra_state(label := label_of(key, index)) and not tree.is_tensor(value):
                found[tree.naming.path_of(branch.prefix + label)] = _outline(tree, value)
    return found


def _outline(tree: Tree, root: Value) -> list[object]:
    """All that is in it, in a row. Tensors count as equal, since they are moved like any other."""
    outline: list[object] = []
    seen: dict[int, int] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if tree.is_tensor(value):
            outline.append(("tensor",))
        elif not isinstance(value, Call | list | tuple):
            outline.append((type(value), value))
        elif id(value) in seen:
            outline.append(("again", seen[id(value)]))
        else:
            seen[id(value)] = len(seen)
            pending += (inner := list(parts(value)))
            outline.append((type(value), len(inner)))
    return outline
