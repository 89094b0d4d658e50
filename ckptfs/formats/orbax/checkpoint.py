"""An Orbax directory as a checkpoint: one tree, or a step whose items are trees and JSON files."""

import copy
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

from ckptfs import storage
from ckptfs.errors import CkptfsError, Damaged, FormatError, NotFound, Refused, Stale
from ckptfs.formats import accounting, metadata
from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.optax import OptaxStructure
from ckptfs.formats.flax.pytree import Edited, Keys, PyTree, Reviewed, edited, settled
from ckptfs.formats.interface import Checkpoint, Contents, Location, Review
from ckptfs.formats.keyed import by_key
from ckptfs.formats.metadata import REMOVED
from ckptfs.formats.orbax.draft import draft, empty_tree, json_file, leaf_for
from ckptfs.formats.orbax.folder import Folder, is_plain_name
from ckptfs.formats.orbax.layout import AGGREGATE, MANIFEST, METADATA, STEP_METADATA, SUCCESS, UNFINISHED, items_of
from ckptfs.formats.orbax.switch import State, outputs_of, switch
from ckptfs.formats.orbax.tree import OrbaxLeaf, Tree, name_of
from ckptfs.formats.publication import Publication
from ckptfs.messages import Message, phrase
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import NAME_MAX, Naming, encode, join, leaf, parent
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

# What Orbax's JSON handlers call an item's one file.
_JSON_FILES = ("metadata", "metrics", "data.json")
_CUSTOM = "custom_metadata"


class OrbaxCheckpoint(Checkpoint):
    structure: OptaxStructure

    def __init__(self, location: Location) -> None:
        self.location, self.naming, folder = location, Naming(None), Folder(location.directory)
        folder[location.anchor]
        if not (anchors := items_of(location.directory)):
            raise NotFound(location.name, "has no tree of arrays any more")
        self._state = state = State.read(folder, anchors)
        trees = state.trees.values()
        # With several trees, each is a scope.
        self._scopes: dict[str, Keys] = {item: (item,) if len(anchors) > 1 else () for item in anchors}
        self._tree = PyTree[OrbaxLeaf]() if len(anchors) > 1 else next(iter(trees)).pytree
        for item, tree in state.trees.items() if len(anchors) > 1 else ():
            self._tree.leaves |= {(item, *keys): found for keys, found in tree.pytree.leaves.items()}
            self._tree.containers |= {(item, *keys): kind for keys, kind in tree.pytree.containers.items()}
        self.tensors = self._tree.tensors(self.naming)
        self.structure = OptaxStructure(self.tensors)
        self.kind = "Orbax, " + " and ".join(sorted({_kind_of(tree) for tree in trees}))
        self.damage = [damage for tree in trees for damage in tree.damage]
        if UNFINISHED in leaf(location.directory):
            self.damage.append(Message(location.name, "a save that Orbax has not finished", "Use another step"))
        indexes = [folder.get(join(item, name)) for item in anchors for name in (METADATA, MANIFEST)]
        versions = [file.version for file in folder.opened.values() if not all(tree.store for tree in trees)]
        versions += [file.version for path, file in folder.opened.items() if leaf(path) == AGGREGATE]
        digest = hashlib.sha256(ascii(versions).encode())
        for index in filter(None, indexes):
            for chunk in index.chunks():
                digest.update(chunk)
        self.fingerprint = digest.hexdigest()
        self._documents = self._json_files()
        if not storage.is_remote(location.directory):
            state.own_files()  # opens those that nothing refers to, which a commit deletes and a backup keeps
            if not all(folder.opened[folder.path(join(*pair))].is_current() for pair in anchors.items()):
                raise Stale(location.name, "changed while it was being opened")
        self.files = list(folder.opened.values())
        # Edited metadata that is no leaf, by path.
        self._edits: dict[str, Any] = {}

    def _json_files(self) -> dict[str, str]:
        """The files that are shown as metadata, by its path."""
        folder, found = self._state.folder, {STEP_METADATA: STEP_METADATA}
        if "" not in self._scopes:
            items = (name for name in sorted(storage.list_directory(folder.directory)) if name not in self._scopes)
            files = ((item, f"{item}/{name}") for item in items for name in _JSON_FILES if not item.startswith("_"))
            found |= {metadata.path_of([item]): name for item, name in files if folder.get(name)}
        files_found = ((path, name, folder.get(name)) for path, name in found.items())
        return {path: name for path, name, file in files_found if file and file.size <= limits.JSON_SIDE_FILE_BYTES}

    @cached_property
    def _custom_paths(self) -> dict[str, str]:
        """The item of each tree that has a place for the user's own JSON, by its path in the metadata."""
        items = (item for item, tree in self._state.trees.items() if tree.anchor == METADATA)
        return {metadata.path_of((*self._scopes[item], METADATA, _CUSTOM)): item for item in items}

    def metadata(self) -> Mapping[str, Any]:
        values = self._tree.values()
        for path, item in self._custom_paths.items():
            if (custom := self._state.trees[item].fields.get(_CUSTOM)) is not None:
                values[path] = custom
        for path, name in self._documents.items():
            with suppress(FormatError):
                values.setdefault(path, self._state.folder.json(name))
        return values

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        changed, places = copy.copy(self), {*self._documents, *self._custom_paths} - self._tree.values().keys()
        changed._edits = self._edits | {path: value for path, value in changes.items() if path in places}
        if gone := next((path for path in self._documents if changed._edits.get(path) is REMOVED), None):
            raise Refused(gone, "is a whole file of the checkpoint", "Remove the values in it instead")
        changed._tree = self._tree.with_values({p: v for p, v in changes.items() if p not in places}, self._plain_leaf)
        return changed

    def _plain_leaf(self, keys: Keys, value: Any) -> OrbaxLeaf:
        old = self._tree.leaves.get(keys)
        if old and old.packed:
            return replace(old, value=value, packed=msgpack.value_bytes(keys, value))
        if value is None:
            return leaf_for(None, None)
        if isinstance(value, str) and all(tree.anchor != MANIFEST for tree in self._state.trees.values()):
            return OrbaxLeaf(None, value, entry={"value_type": "string", "skip_deserialize": False})
        places = some(
            [*self._custom_paths, *(f"{path}/{_CUSTOM}" for path in self._documents if path == STEP_METADATA)]
        )
        way_out = "Make it a tensor" + (f", or put it under: {places}" if places else "")
        raise Refused(metadata.path_of(keys), "in an Orbax tree, only text and null are not tensors", way_out)

    def _edited(self, changes: Sequence[Change]) -> Edited[OrbaxLeaf]:
        return edited(self._tree, self.naming, self.tensors, changes, leaf_for)

    def _of_item(self, tree: PyTree[OrbaxLeaf], item: str) -> PyTree[OrbaxLeaf]:
        if not (scope := self._scopes[item]):
            return tree
        count = len(scope)
        return PyTree(
            {keys[count:]: found for keys, found in tree.leaves.items() if keys[:count] == scope and keys[count:]},
            {keys[count:]: kind for keys, kind in tree.containers.items() if keys[:count] == scope},
        )

    def review(self, changes: Sequence[Change]) -> Review:
        beside = self._state_beside(changes)
        changes, warnings = self.structure.with_followers(changes)
        result = self._edited(changes)
        refusals, in_place = list(result.refusals), []
        for keys in result.tree.leaves if len(self._scopes) > 1 else ():
            if len(keys) < 2 or keys[0] not in self._scopes:
                way_out = f"Move it into one of: {some(self._scopes, 8)}"
                refusals.append(Message(self.naming.path(keys), "is in none of the step's items", way_out))
        for item, tree in self._state.trees.items():
            new, scope = self._of_item(result.tree, item), self._scopes[item]
            if tree.pytree.leaves and not new.leaves:
                way_out = "Keep a tensor in it, or name another item alone and copy that"
                refusals.append(Message(item or self.location.name, "Orbax cannot restore an empty tree", way_out))
            refusals += (Message(self.naming.path(scope + keys), why) for keys, why in _unstorable(tree, new))
            for keys, found in new.leaves.items() if tree.version == 3 and not tree.store else ():
                old = tree.arrays.get(name_of(keys))
                if old and found.tensor and bool(old.form.shape) != bool(found.tensor.shape):
                    cause = "Zarr 3 keeps a scalar in a file where an array has a directory"
                    way_out = phrase("Remove it and commit before adding it, or use: `commit --to PATH`")
                    in_place.append(Message(self.naming.path(scope + keys), cause, way_out))
        return Review(Reviewed(changes, self._tree, result), [*warnings, *beside, *result.warnings], refusals, in_place)

    def _state_beside(self, changes: Sequence[Change]) -> list[str]:
        """For one item of a step, a warning of edits that optimizer state in another item does not follow."""
        if "" not in self._scopes or not self.structure.unfollowed(changes, self.tensors):
            return []
        state = self._state_in_other_items
        if not (paths := self.structure.unfollowed(changes, state) if state else []):
            return []
        items = some(sorted({path.partition("/")[0] for path in state.values()}))
        return [
            Message(
                some(paths),
                f"the optimizer state is in another item of the step ({items}), and does not follow",
                f"If training is to resume, make this edit on {parent(self.location.directory)} instead",
            )
        ]

    @cached_property
    def _state_in_other_items(self) -> dict[str, str]:
        step, item = parent(self.location.directory), leaf(self.location.directory)
        with suppress(CkptfsError):  # an item that cannot be read must not hinder edits of this one
            if item in (items := items_of(step)) and len(items) > 1:
                whole = OrbaxCheckpoint(Location(self.location.format, step, step, join(item, items[item])))
                return whole.structure.state_outside(self.naming.path([item]))
        return {}

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        folder, tree = self._state.folder, self._edited(changes).tree
        files: dict[str, Source] = {}
        drafts = {}
        for item, old in self._state.trees.items():
            path, settings = metadata.path_of((*self._scopes[item], METADATA, _CUSTOM)), {}
            if path in self._edits:
                settings[_CUSTOM] = None if self._edits[path] is REMOVED else self._edits[path]
            drafts[item] = draft(old, self._of_item(tree, item), settings, compact)
            files |= {join(item, name): data for name, data in drafts[item].files.items()}
        files |= {name: json_file(self._edits[path]) for path, name in self._documents.items() if path in self._edits}
        anchors = {item: tree.anchor for item, tree in self._state.trees.items()}
        if target:
            own = self._state.own_files()
            others = {name: folder[name] for name in (*self._documents.values(), *folder.names) if name not in own}
            return at_target(target, others | files, anchors)
        written = {name: data for name, data in files.items() if data is not folder.get(name)}
        is_moving_data = compact or not all(tree.store for tree in self._state.trees.values())
        method = "rewritten" if is_moving_data else "appended" if self._has_new_values(changes) else "index only"
        new = Folder(folder.directory, files)
        trees = {item: drafts[item].tree or Tree(new.subfolder(item), anchor) for item, anchor in anchors.items()}
        return switch(folder, self._state, State(new, trees), written, method)

    def _has_new_values(self, changes: Sequence[Change]) -> bool:
        own = set(self.tensors.values())
        return any(change.value and change.value not in own for change in changes)

    def restoring(self, location: Location, differing: Sequence[str]) -> Publication:
        """Put it, as a backup, in the place of the checkpoint at `location`."""
        folder, written = Folder(location.directory), {name: self._state.folder[name] for name in differing}
        return switch(folder, _state_in(folder, self._state), self._state, written, "rewritten")

    def key_for(self, path: str) -> str:
        return name_of(tuple(self.naming.components(path))[len(self._scopes) > 1 :])

    def companions(self) -> list[str]:
        folder, opened = self._state.folder, {file.path for file in self.files}
        return [name for name in folder.names if folder.path(name) not in opened]

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        return (self._edited(changes).tree if changes else self._tree).plain_values(self.naming)

    def left_behind(self, target: Location | None) -> list[str]:
        if target:
            return []
        paths = [
            metadata.path_of(keys) for keys, found in self._tree.leaves.items() if not (found.tensor or found.is_empty)
        ]
        paths += [path for path in self._documents if path != STEP_METADATA]
        parts = {"the values that are not tensors": paths, "the arrays that the tree does not list": self._unlisted()}
        return [f"{what} ({some(names)})" for what, names in parts.items() if names]

    def _unlisted(self) -> list[str]:
        trees = self._state.trees.items()
        return [join(item, name) for item, tree in trees for name in tree.unclaimed_names() if name not in tree.by_name]

    def dead_bytes(self) -> int:
        dead = 0
        for tree in self._state.trees.values():
            used = tree.store.used_bytes() if tree.store else {}
            data = (name for name in tree.own_files() if used and "/d/" in f"/{name}")
            dead += sum(max(tree.folder[name].size - used.get(name, 0), 0) for name in data)
        return dead

    def unaccounted(self) -> list[str]:
        return [
            what
            for tree in self._state.trees.values()
            if tree.aggregate
            for what in accounting.unexplained(
                tree.folder.path(AGGREGATE), tree.folder[AGGREGATE], [(0, tree.aggregate_end)], "its tree"
            )
        ]

    def findings(self) -> list[str]:
        found: list[str] = []
        if unlisted := self._unlisted():
            found.append(Message(some(unlisted), "stored, but not listed in the tree, so Orbax does not restore it"))
        for path, name in self._documents.items():
            if path not in self.metadata():
                found.append(Message(self.location.path(name), "is not valid JSON"))
        for item, tree in self._state.trees.items():
            if sparse := [
                join(item, name) for name, array in tree.arrays.items() if array.absent_chunks() and not array.loss()
            ]:
                found.append(Message(some(sparse), "has no chunk for some of its values, which restore as zeros"))
            found += (Message(join(item, "/".join(keys)), _SAME_NAME) for keys in _clashes(tree.pytree))
        return found


_SAME_NAME = "Orbax joins keys with dots, so it has the same stored name as another value"


def _kind_of(tree: Tree) -> str:
    return f"{'OCDBT with ' if tree.store else ''}Zarr {tree.version}{', old layout' if tree.aggregate else ''}"


def _clashes(tree: PyTree[OrbaxLeaf]) -> list[Keys]:
    if not any("." in key for key in set(chain.from_iterable(tree.leaves))):
        return []
    first: dict[str, Keys] = {}
    stored = (keys for keys, found in tree.leaves.items() if not (found.packed or found.is_empty))
    return [keys for keys in stored if first.setdefault(name_of(keys), keys) != keys]


def _why_not_value(value: Tensor) -> str | None:
    return msgpack.unstorable(value) or (
        None if value.count else Message("Orbax cannot hold an empty array", hint="Remove it")
    )


def _unstorable(tree: Tree, new: PyTree[OrbaxLeaf]) -> Iterator[tuple[Keys, str]]:
    yield from ((keys, Message(_SAME_NAME, hint="Rename one")) for keys in _clashes(new))
    for keys, found in new.leaves.items():
        name = name_of(keys)
        if (found.home is tree.folder and found.name == name) or found.is_empty:
            continue
        if found.packed and not tree.aggregate:
            yield keys, Message("is kept in another item's msgpack file", hint="Save it, and load it here")
        elif found.home and not (found.array or found.packed or found.is_string):
            yield (
                keys,
                Message("ckptfs cannot read it, and so cannot move it", hint="Leave it where it was, or remove it"),
            )
        elif found.tensor and not found.packed and (why := _why_not_value(found.tensor)):
            yield keys, why
        elif not is_plain_name(name) or not (tree.store or _suits_a_directory(name)):
            yield keys, Message("Orbax makes a path of this name, which it cannot be", hint="Rename it")
        elif tree.anchor == MANIFEST and "." in "".join(keys):
            yield keys, Message(f"with no {METADATA}, a dot in a name starts a scope", hint="Rename it")


def _suits_a_directory(name: str) -> bool:
    parts = name.split("/")
    is_taken = parts[0] in (METADATA, AGGREGATE, MANIFEST, STEP_METADATA, SUCCESS, "_sharding", "_strings.json")
    return not is_taken and all(len(encode(part)) <= NAME_MAX for part in parts)


def _state_in(folder: Folder, like: State) -> State | None:
    """What is there now, if it can be read as the same items."""
    with suppress(Damaged, FormatError, NotFound):
        if (anchors := items_of(folder.directory)).keys() == like.trees.keys():
            return State.read(folder, anchors)
    return None


def at_target(target: Location, files: Mapping[str, Source], anchors: Mapping[str, str]) -> Publication:
    """A new checkpoint of these files, perhaps in the place of another."""
    files = dict(files)
    if target.anchor not in files:  # an old layout, which lacks the file that marks a new directory as finished
        files[target.anchor] = json_file({"commit_timestamp_nsecs": time.time_ns()})
    if storage.is_remote(target.directory):  # where a directory cannot be renamed, Orbax goes by this
        files.setdefault(SUCCESS, Memory(b"Checkpoint commit was successful"))
    obsolete: list[str] = []
    if names := storage.list_directory(target.directory):
        if taken := items_of(target.directory):
            if taken != anchors:
                raise Refused(
                    target.name, "has other items or another layout", "Choose another name, or delete it first"
                )
            folder, new = Folder(target.directory), State.read(Folder(target.directory, files), anchors)
            old = _state_in(folder, new)
            if not storage.is_remote(target.directory):
                return switch(folder, old, new, files, "written")
            # An old chunk would pass for one that a new array leaves out.
            obsolete = sorted(old.own_files().difference(files)) if old else []
        elif any(not name.startswith(".") and name not in {path.partition("/")[0] for path in files} for name in names):
            raise Refused(target.name, "is a directory with other files in it", "Name a new or empty directory")
    lists = {join(*pair) for pair in anchors.items()}
    outputs = outputs_of({name: files[name] for name in sorted(files, key=lists.__contains__)})
    return Publication("written", outputs, obsolete=obsolete)


def create(target: Location, contents: Contents) -> Publication:
    by_key(contents, ".", lambda _, value: _why_not_value(value))
    naming, tree = Naming(None), empty_tree(target.directory)
    result = settled(
        [(keys, leaf_for(value, None)) for keys, value in contents.items()], {}, naming, leaf_for(None, None)
    )
    problems = [*result.refusals, *(Message(naming.path(keys), why) for keys, why in _unstorable(tree, result.tree))]
    if problems or not contents:
        raise Refused(problems[0]) if problems else Refused(target.name, "Orbax cannot restore an empty tree")
    return at_target(target, draft(tree, result.tree, {}, True).files, {"": METADATA})
