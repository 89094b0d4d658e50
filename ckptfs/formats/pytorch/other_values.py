"""Naming what a pickle holds besides tensors: an epoch, `param_groups`, objects of any class."""

from collections.abc import Iterator

from ckptfs.formats.pytorch.nodes import Call, Dict, Value
from ckptfs.formats.pytorch.styles import body
from ckptfs.formats.pytorch.tree import Branch, Leaf, entries, label_of


def other_values(root: Branch) -> Iterator[str]:
    """The key of each, outer ones first. An object that holds tensors is named once, for all of its fields."""
    pending = [root]
    for branch in pending:
        if type(branch.value) is Call and body(branch) is branch:
            yield f"the object {branch.prefix[:-1]}" if branch.prefix else "the pickled object itself"
            continue
        branch = body(branch)
        for index, (key, value) in enumerate(entries(branch.value)):
            child = branch.children.get(index)
            if isinstance(child, Branch) and child.count:
                pending.append(child)
            elif not isinstance(child, Leaf) and not _is_empty(value):
                yield branch.prefix + label_of(key, index)


def _is_empty(value: Value) -> bool:
    return value is None or (type(value) in (Dict, list, tuple) and not value)
