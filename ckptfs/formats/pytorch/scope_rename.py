"""Renaming one module of a state dict, which only replaces the start of some keys.

`Edit` gives the same result. It finds a place for each tensor and then reads the result again, which for very many
tensors takes several times as long, and as much memory as the file's whole index.
"""

from collections.abc import Sequence
from dataclasses import replace

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch.drafts import Drafts
from ckptfs.formats.pytorch.nodes import Call, Dict, Document
from ckptfs.formats.pytorch.placement import Placer
from ckptfs.formats.pytorch.styles import metadata_of
from ckptfs.formats.pytorch.tree import Tree
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change


def with_scope_renamed(tree: Tree, moves: Sequence[Change]) -> Document | None:
    """None unless `moves` give a whole module a free name beside its old one, in a dict that has only tensors."""
    if tree.separator != "." or tree.has_equal_keys or max(tree.places.values(), default=1) > 1:
        return None
    first, key = tree.leaves[moves[0].origin or ""], tree.naming.key_of(moves[0].path)
    branch, drafts = first.parent, Drafts(tree)
    if not (scopes := _scopes(first.label, key[len(branch.prefix) :])):
        return None
    (old, new), draft = scopes, drafts.of(branch)
    if Placer(drafts).state_dict_for(key) != (branch.prefix, draft) or len(branch.children) != len(draft.keys):
        return None
    if tree.names_length + len(moves) * (len(new) - len(old)) > limits.BLOCK_BYTES:
        return None
    # Another state dict may have the same table of versions, and must keep it as it is.
    table = metadata_of(branch)
    ways = (table, branch.parent.value.state) if branch.parent and table is not None else ()
    if tree.is_lone or any(id(way) in tree.document.shared for way in ways):
        return None
    versions = (table.pairs if type(table) is Call else table) or Dict()
    names = [*branch.value[::2], *versions[::2]]
    if set(map(type, names)) != {str} or new[:-1] in names or old[:-1] in draft.keys:
        return None
    if any(name.startswith(new) for name in names) or sum(name.startswith(old) for name in draft.keys) != len(moves):
        return None
    leaves = [tree.leaves[move.origin or ""] for move in moves]
    if not all(leaf.parent is branch and leaf.label.startswith(old) for leaf in leaves):
        return None
    paths = tree.naming.paths_of(branch.prefix + new + leaf.label[len(old) :] for leaf in leaves)
    try:
        if any(path != move.path for path, move in zip(paths, moves, strict=True)):
            return None
    except FormatError:  # a key is too long
        return None
    renamed = {id(pairs): (old[:-1], new[:-1]) for pairs in (branch.value, versions) if pairs}
    return replace(tree.document, renamed=renamed)


def _scopes(old: str, new: str) -> tuple[str, str] | None:
    """The start of each label, up to the dot after the one module's name in which they differ."""
    before, after = old.split("."), new.split(".")
    if len(before) != len(after) or "" in before + after:
        return None
    differing = [depth for depth, name in enumerate(before) if name != after[depth]]
    if len(differing) != 1 or (end := differing[0] + 1) == len(before):
        return None
    return ".".join(before[:end]) + ".", ".".join(after[:end]) + "."
