"""Renaming one module of a state dict, which only replaces the start of some keys.

`Edit` gives the same result. It finds a place for each tensor and then reads the result again, which for very many
tensors takes several times as long, and as much memory as the file's whole index.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch.drafts import Drafts
from ckptfs.formats.pytorch.nodes import Call, Dict, Document
from ckptfs.formats.pytorch.placement import Placer
from ckptfs.formats.pytorch.styles import metadata_of
from ckptfs.formats.pytorch.tree import Tree
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming


def with_scope_renamed(tree: Tree, moves: Sequence[Change]) -> Document | None:
    """None unless `moves` give a whole module a free name, within a dict that has only tensors."""
    if tree.has_equal_keys or tree.is_lone or max(tree.places.values(), default=1) > 1:
        return None
    leaves = [tree.leaves[move.origin or ""] for move in moves]
    branch, drafts = leaves[0].parent, Drafts(tree)
    draft, key = drafts.of(branch), tree.naming.key_of(moves[0].path)
    if Placer(drafts).state_dict_for(key) != (branch.prefix, draft) or len(branch.children) != len(draft.keys):
        return None
    # Another state dict may have the same table of versions, and must keep it as it is.
    table = metadata_of(branch)
    ways = (table, branch.parent.value.state) if branch.parent and table is not None else ()
    if any(id(way) in tree.document.shared for way in ways) or any(leaf.parent is not branch for leaf in leaves):
        return None
    versions = (table.pairs if type(table) is Call else table) or Dict()
    if set(map(type, chain(branch.value[::2], versions[::2]))) != {str}:
        return None
    moving = [leaf.label for leaf in leaves]
    names = renamed_module(tree.naming, branch.prefix, draft.keys, versions[::2], moving, moves, tree.names_length)
    return names and replace(tree.document, renamed={id(pairs): names for pairs in (branch.value, versions) if pairs})


def renamed_module(
    naming: Naming,
    prefix: str,
    labels: Sequence[str],
    modules: Iterable[str],
    moving: Sequence[str],
    moves: Sequence[Change],
    names_length: int,
) -> tuple[str, str] | None:
    """The old and new name of a module, if `moves` give all of it a name that is free.

    The state dict at `prefix` has tensors under `labels`, and `modules` in its `_metadata`. `moving` is the label that
    each move leaves. `names_length` is that of all the file's names together.
    """
    scopes = _scopes(moving[0], naming.key_of(moves[0].path)[len(prefix) :]) if naming.separator == "." else None
    if not scopes:
        return None
    old, new = scopes
    if names_length + len(moves) * (len(new) - len(old)) > limits.BLOCK_BYTES or old[:-1] in labels:
        return None
    # A module that is left with no tensors would have to go from `_metadata`.
    parent = old[: old.rfind(".", 0, -1) + 1]
    if not (new.startswith(parent) or any(label.startswith(parent) and not label.startswith(old) for label in labels)):
        return None
    if any(name.startswith(new) or name == new[:-1] for name in chain(labels, modules)):
        return None
    if (
        not len(moves)
        == sum(label.startswith(old) for label in labels)
        == sum(label.startswith(old) for label in moving)
    ):
        return None
    paths = naming.paths_of(prefix + new + label[len(old) :] for label in moving)
    try:
        is_same = all(path == move.path for path, move in zip(paths, moves, strict=True))
    except FormatError:  # a key is too long
        return None
    return (old[:-1], new[:-1]) if is_same else None


def _scopes(old: str, new: str) -> tuple[str, str] | None:
    """The start of each label, up to the dot after the last name in which they differ. Neither is within the other."""
    before, after = old.split("."), new.split(".")
    if "" in before + after or before[-1] != after[-1]:
        return None
    while before and after and before[-1] == after[-1]:
        del before[-1], after[-1]
    if before == after[: len(before)] or after == before[: len(after)]:
        return None
    return ".".join(before) + ".", ".".join(after) + "."
