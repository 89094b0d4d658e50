"""Renaming one module of a state dict, which only replaces the start of some keys.

`Edit` gives the same result. It finds a place for each tensor and then reads the result again, which for very many
tensors takes several times as long, and as much memory as the file's whole index.
"""

from collections.abc import Sequence

from ckptfs.errors import FormatError
from ckptfs.formats.pytorch.drafts import Drafts
from ckptfs.formats.pytorch.modules import versions_of
from ckptfs.formats.pytorch.nodes import Document
from ckptfs.formats.pytorch.placement import Placer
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
    versions = versions_of(branch)
    if set(map(type, draft.keys)) != {str} or any(
        f"{name}.".startswith(new) for name in (*draft.keys, *(versions or ()))
    ):
        return None
    try:
        for move in moves:
            leaf = tree.leaves[move.origin or ""]
            if leaf.parent is not branch or not leaf.label.startswith(old):
                return None
            label = draft.keys[leaf.index] = new + leaf.label[len(old) :]
            if tree.naming.path_of(branch.prefix + label) != move.path:
                return None
    except FormatError:  # a key is too long
        return None
    if any(f"{label}.".startswith(old) for label in draft.keys):
        return None
    if versions is not None:
        draft.metadata = {
            new[:-1] + name[len(old) - 1 :] if f"{name}.".startswith(old) else name: version
            for name, version in versions.items()
        }
    return drafts.document([])


def _scopes(old: str, new: str) -> tuple[str, str] | None:
    """The start of each label, up to the dot after the one module's name in which they differ."""
    before, after = old.split("."), new.split(".")
    if len(before) != len(after) or "" in before + after:
        return None
    differing = [depth for depth, name in enumerate(before) if name != after[depth]]
    if len(differing) != 1 or (end := differing[0] + 1) == len(before):
        return None
    return ".".join(before[:end]) + ".", ".".join(after[:end]) + "."
