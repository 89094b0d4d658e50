"""What `convert` makes of a PyTorch file: one dict of plain tensors under dotted keys.

Unlike a conversion from another format, it keeps ties, opaque tensors, and what `load_state_dict` needs besides
tensors: the modules' versions, their `_extra_state` and their packed quantized parameters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ckptfs.errors import Refused
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.modules import all_modules, follow_modules, versions_of
from ckptfs.formats.pytorch.nodes import Document
from ckptfs.formats.pytorch.placement import Spot
from ckptfs.formats.pytorch.sharing import Sharing
from ckptfs.formats.pytorch.styles import Style, metadata_of
from ckptfs.formats.pytorch.succession import Succession
from ckptfs.formats.pytorch.tree import Branch, Leaf, lineage
from ckptfs.tensors.changes import Change

_EXTRA_STATE = "_extra_state"
KEPT_WHOLE = (_EXTRA_STATE, "_packed_params")


def flat_document(contents: Contents, changes: Sequence[Change]) -> Document:
    tree, by_origin = contents.tree, {change.origin: change for change in changes}
    everything = [by_origin.get(path) or Change("modified", path, path, old) for path, old in contents.tensors.items()]
    everything += [change for change in changes if change.origin is None]
    sharing = Sharing(contents, everything, compact=True, may_read=True)
    drafts, flat = Drafts(tree), Draft(None, Style(None, "."))
    for leaf in tree.leaves.values():
        drafts.of(leaf.parent).values[leaf.index] = VACANT
    moves: dict[Leaf | Branch, Spot] = {}
    for change in everything:
        if change.value is None:
            continue
        key = ".".join(tree.naming.components(change.path))
        origin = None if change.origin is None else tree.leaves[change.origin]
        entry = origin and _entry_kept_whole(origin, key)
        value = sharing.call_for(change, plain=not entry)
        if origin and entry and entry.parent:
            drafts.of(origin.parent).values[origin.index] = value
            if entry in moves:
                continue
            key, value = key[: len(entry.prefix) - len(origin.key) - 1], drafts.of(entry)
            drafts.of(entry.parent).values[entry.index] = VACANT
        if not flat.is_free(key):
            raise Refused(change.path, f"two tensors would have the key {key}", "Rename one")
        flat.put(key, value)
        if (moved := entry or origin) and moved.parent and drafts.of(moved.parent).is_open_dict:
            moves[moved] = Spot(flat, key)
    _carry_outermost_extra_state(drafts, moves, flat)
    succession = Succession(contents, drafts, changes, lambda branch: Spot(flat, branch.prefix))
    follow_modules(drafts, moves.items())
    succession.finish()
    _carry_outer_versions(moves, flat)
    drafts.root = flat
    document = drafts.document([], may_be_lone=False)
    # Only protocol 2 loads with `weights_only=True`, but other objects may need their own.
    protocol = 2 if all(map(tree.is_tensor, flat.values)) else document.protocol
    return replace(document, protocol=protocol, effects=[])


def _entry_kept_whole(leaf: Leaf, key: str) -> Branch | None:
    """The value in a state dict that `leaf` is only a part of, and still is under its new `key`."""
    for branch in lineage(leaf):
        if (branch.label or "").endswith(KEPT_WHOLE) and branch.parent and metadata_of(branch.parent):
            return branch if key.endswith("." + leaf.key[len(branch.prefix) :]) else None
    return None


def _carry_outermost_extra_state(drafts: Drafts, moves: dict[Leaf | Branch, Spot], flat: Draft) -> None:
    """`follow_modules` leaves that of a state dict's own module where it is."""
    for origin, spot in moves.items():
        assert origin.parent is not None
        home, label = drafts.of(origin.parent), origin.label or ""
        index, child = home.by_label.get(_EXTRA_STATE), spot.label.removesuffix(label) + _EXTRA_STATE
        if index is None or home.values[index] is VACANT or not f".{spot.label}".endswith(f".{label}"):
            continue
        if flat.is_free(child):
            flat.put(child, home.values[index])
            home.values[index] = VACANT


def _carry_outer_versions(moves: dict[Leaf | Branch, Spot], flat: Draft) -> None:
    """`follow_modules` finds no place for a module that stays while all that is in it is renamed."""
    keys: dict[Branch, list[str]] = defaultdict(list)
    for origin, spot in moves.items():
        if origin.parent and spot.label.startswith(origin.parent.prefix):
            keys[origin.parent].append(spot.label[len(origin.parent.prefix) :])
    for branch, labels in keys.items():
        if versions := versions_of(branch):
            staying, flat.metadata = all_modules(labels), flat.metadata or {}
            for name in filter(staying.__contains__, versions):
                flat.metadata.setdefault((branch.prefix + name).removesuffix("."), versions[name])
