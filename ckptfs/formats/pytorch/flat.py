"""What `convert` makes of a PyTorch file: one dict of plain tensors under dotted keys.

Unlike a conversion from another format, it keeps ties, opaque tensors, and what `load_state_dict` needs besides
tensors: the modules' versions, their `_extra_state` and their packed quantized parameters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ckptfs.errors import Refused
from ckptfs.formats.pytorch.bundles import EXTRA_STATE, is_extra_state
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.modules import all_modules, follow_modules, innermost, labels_with_tensors, versions_of
from ckptfs.formats.pytorch.nodes import Document, Value
from ckptfs.formats.pytorch.placement import Spot
from ckptfs.formats.pytorch.sharing import Sharing
from ckptfs.formats.pytorch.styles import Style, metadata_of
from ckptfs.formats.pytorch.succession import Succession
from ckptfs.formats.pytorch.tree import Branch, Leaf, holds_tensors, lineage
from ckptfs.tensors.changes import Change

KEPT_WHOLE = (EXTRA_STATE, "_packed_params")


def flat_document(contents: Contents, changes: Sequence[Change]) -> Document:
    tree, by_origin = contents.tree, {change.origin: change for change in changes}
    everything = [by_origin.get(path) or Change("modified", path, path, old) for path, old in contents.tensors.items()]
    everything += [change for change in changes if change.origin is None]
    sharing = Sharing(contents, everything, compact=True, may_read=True)
    drafts, flat = Drafts(tree), Draft(None, Style(None, "."))
    for leaf in tree.leaves.values():
        drafts.of(leaf.parent).values[leaf.index] = VACANT
    moves: dict[Leaf | Branch, Spot] = {}
    calls: dict[str, Value] = {}
    for change in everything:
        if change.value is None:
            continue
        key = ".".join(tree.naming.components(change.path))
        origin = None if change.origin is None else tree.leaves[change.origin]
        entry = origin and _entry_kept_whole(origin, key)
        value = calls[change.path] = sharing.call_for(change, plain=not entry)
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
    succession = Succession(contents, drafts, changes, lambda branch: Spot(flat, branch.prefix), calls.__getitem__)
    _carry_what_stays(drafts, moves, flat)
    follow_modules(drafts, succession.without_strays(moves.items()))
    succession.finish()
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


def _carry_what_stays(drafts: Drafts, moves: dict[Leaf | Branch, Spot], flat: Draft) -> None:
    """The versions and extra state of modules that keep their names. `follow_modules` carries only those that move."""
    by_dict: dict[Branch, dict[str, str]] = defaultdict(dict)
    for origin, spot in moves.items():
        assert origin.parent is not None
        by_dict[origin.parent][origin.label or ""] = spot.label
    for branch, keys in by_dict.items():
        home, versions = drafts.of(branch), versions_of(branch) or {}
        entries = [label for label in home.by_label if is_extra_state(label)]
        if not (versions or entries) or (prefix := _new_prefix(branch, keys)) is None:
            continue
        before = all_modules(labels_with_tensors(branch))
        after = all_modules(key[len(prefix) :] for key in keys.values() if key.startswith(prefix))
        for label in entries:
            value = home.values[index := home.by_label[label]]
            is_own = value is not VACANT and not (index in branch.children and holds_tensors(branch.children[index]))
            if is_own and innermost(before, label) in after and flat.is_free(prefix + label):
                flat.put(prefix + label, value)
                home.values[index] = VACANT
        if kept := [name for name in versions if innermost(before, name) in after]:
            flat.metadata = flat.metadata or {}
            flat.metadata.update(((prefix + name).removesuffix("."), versions[name]) for name in kept)


def _new_prefix(branch: Branch, keys: dict[str, str]) -> str | None:
    """What a dict's keys start with in the flat one. None if it was taken apart, as by `extract`."""
    for label, key in keys.items():
        if f".{key}".endswith(f".{label}"):
            return key.removesuffix(label)
    start = branch.prefix
    is_in_place = (key.startswith(start) and not label.endswith(f".{key[len(start) :]}") for label, key in keys.items())
    return start if all(is_in_place) else None
