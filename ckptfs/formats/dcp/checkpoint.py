"""A distributed checkpoint as a Checkpoint. A commit never changes a data file: it adds some, and a new index."""

import copy
import hashlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptfs import storage
from ckptfs.errors import Damaged, FormatError, Refused, Unavailable, Unreachable
from ckptfs.formats import keyed
from ckptfs.formats.dcp.data import DataFiles, places_by_file
from ckptfs.formats.dcp.filenames import (
    COMPANIONS,
    INDEX,
    MODEL_DIRECTORIES,
    OPTIMIZER_DIRECTORIES,
    index_of_rank,
    is_data,
    rank_indexes,
    unused_names,
)
from ckptfs.formats.dcp.following import Optimizers, is_extra_state, renested
from ckptfs.formats.dcp.index import Entry, Index, item_at, read_index, write_index
from ckptfs.formats.dcp.items import Item, key_of_item, path_of_item
from ckptfs.formats.dcp.places import Place
from ckptfs.formats.dcp.writer import NewFile, write_new
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.interface import Checkpoint, Location, Options, Review
from ckptfs.formats.metadata import REMOVED, Unshown
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.pytorch.dtypes import unstorable
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming, ancestors
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some


class DistributedCheckpoint(Checkpoint):
    structure: Optimizers
    renumbers_state = True

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self.naming = location, Naming("/" if options.raw else ".")
        is_per_rank = location.anchor != INDEX
        self.kind = "PyTorch distributed" + (", an index for each rank" if is_per_rank else "")
        names = rank_indexes(storage.list_directory(location.directory)) if is_per_rank else []
        indexes = [storage.open_file(location.path(name), among=len(names)) for name in names or [location.anchor]]
        self._index = _in_saved_order(_merged(indexes))
        entries = self._index.entries
        self._data = DataFiles(location.directory, entries.values(), options.verify)
        self.files = [*indexes, *self._data.files.values()]
        self._by_key = {key: self._data.tensor(key, e, e.dtype) for key, e in entries.items() if e.dtype}
        self._items = {key: entry.chunks[0].place for key, entry in entries.items() if not entry.dtype}
        self.tensors = dict(zip(self.naming.paths_of(self._by_key), self._by_key.values(), strict=True))
        self.structure = Optimizers(self.naming, self._by_key, self._items)
        self.damage = list(self._data.damage.values())
        self.is_wrecked = bool(self.damage) and len(self.damage) == len(self._data.places)
        # The checksums are not in the index, so only a file's version tells that its values are the same.
        hasher = hashlib.sha256(ascii([file.version for file in self.files]).encode())
        for chunk in (chunk for file in indexes for chunk in file.chunks()):
            hasher.update(chunk)
        self.fingerprint = hasher.hexdigest()
        # By the key of each item, the new values in it by path. None deletes the item.
        self._item_edits: dict[str, dict[str, Any] | None] = {}

    def _item(self, key: str) -> Item:
        return Item(key, self._data.load(key, self._items[key]) if key in self._items else None)

    def metadata(self) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        for key in self._items:
            try:
                found |= self._item(key).values()
            except (Damaged, FormatError, Unavailable):
                found[path_of_item(key)] = Unshown("unreadable bytes")
        return found

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        changed, keys = copy.copy(self), {path_of_item(key): key for key in self._items}
        changed._item_edits = dict(self._item_edits)
        edits = changed._item_edits
        for path, value in changes.items():
            key = next((keys[scope] for scope in (path, *ancestors(path)) if scope in keys), key_of_item(path))
            if key in self._by_key:
                raise Refused(path, "is the name of a tensor", "Choose another")
            if key not in self._items and path_of_item(key) != path:
                raise Refused(path, "keys are split at dots here", f"Write it as {path_of_item(key)}")
            is_deleted = value is REMOVED and path == path_of_item(key)
            edits[key] = None if is_deleted else {**(edits.get(key) or {}), path: value}
        changed._edited_items([])  # raises what it cannot hold
        return changed

    def _edited_items(self, changes: Sequence[Change]) -> dict[str, Item]:
        edited = {}
        for key, values in self._item_edits.items():
            if values is not None:
                edited[key] = self._item(key)
                edited[key].change(values)
        for key, names in self.structure.lists_of_parameters(changes):
            if (item := edited.get(key) or self._item(key)).rename_parameters(names):
                edited[key] = item
        return edited

    def _item_origins(self, changes: Sequence[Change]) -> dict[str, str]:
        """The key that each item will have, and the one that it has. One that moves replaces one that stays."""
        keys = [key for key in {**self._items, **self._item_edits} if self._item_edits.get(key, {}) is not None]
        if not keys:
            return {}
        moved = self.structure.item_moves(changes)
        staying = {key: key for key in keys if key not in moved}
        origins = staying | {new: key for key in keys if (new := moved.get(key)) is not None}
        for copied in self.structure.item_copies(changes):
            origins |= {new: key for key in keys if (new := copied.get(key)) is not None and new not in origins}
        return origins

    def has_extra_state(self) -> bool:
        return self.structure.has_extra_state

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        return {
            self.naming.path_of(key): self._data.stored(origin, self._items[origin]).sha256()
            for key, origin in self._item_origins(changes).items()
            if is_extra_state(key)
        }

    def review(self, changes: Sequence[Change]) -> Review:
        given = changes
        changes, refusals = self.structure.followed(changes)
        items = self._item_origins(changes)
        for change in changes:
            if change.value and not keyed.is_own(self._by_key, change.value) and (reason := unstorable(change.value)):
                refusals.append(Message(change.path, reason))
        if items and (both := sorted(keyed.after(self, changes).keys() & items.keys())):
            refusals.append(Message(some(both), "a value that is not a tensor has this key too", "Choose another name"))
        warnings = [*self.structure.warnings(given), *self.structure.extra_state_warnings(changes, items)]
        in_place = list(self._undone_by_masters(changes))
        return Review(changes, [*warnings, *self._optimizer_left_out(given, changes)], refusals, in_place)

    def _optimizer_left_out(self, given: Sequence[Change], changes: Sequence[Change]) -> Iterator[str]:
        step, name = posixpath.split(self.location.directory.rstrip("/"))
        if name not in MODEL_DIRECTORIES:
            return
        old = self.tensors
        reshaped = [c.path for c in changes if c.value and (c.path not in old or c.value.shape != old[c.path].shape)]
        if not (reshaped or self.structure.moves(given)):
            return
        others = (posixpath.join(step, other) for other in OPTIMIZER_DIRECTORIES)
        try:
            optimizer = next((path for path in others if is_file(posixpath.join(path, INDEX))), None)
        except Unreachable as error:  # status must answer while a server is down
            yield Message(error.subject, "cannot be reached. If it is an optimizer's, that does not follow")
            return
        if optimizer:
            # dcp.load asks by name, so it would take another weight's state without a word.
            moves = self.structure.moves(given)
            taken = sorted(key for key in moves.values() if key in self._by_key)
            yield Message(
                some([self.naming.path_of(key) for key in taken or moves] or reshaped),
                f"the optimizer is another checkpoint, {optimizer}, and does not follow"
                + (", so these would resume with other weights' state" if taken else ""),
                "Make the same edit there, or resume with a new optimizer",
            )

    def _undone_by_masters(self, changes: Sequence[Change]) -> Iterator[str]:
        """Megatron trains float32 masters, and overwrites the weights with them at its first step."""
        weights = [c.path for c in changes if c.op == "modified" and not c.path.startswith(("optimizer", "chained_"))]
        touched = {change.origin for change in changes} if weights else set()
        masters = (
            path
            for path, tensor in self.tensors.items()
            if (key := tensor.key or "").startswith(("optimizer.", "chained_"))
            and {"fp32_param", "param"} & {*key.split(".")}
            and path not in touched
        )
        if weights and (master := next(masters, None)):
            yield Message(
                some(weights),
                f"resuming takes the optimizer's float32 masters, such as {master}, which undoes this edit",
                phrase("Remove the optimizer too, or write a copy to load without it, with: `commit --to PATH`"),
            )

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        taken = set(storage.list_directory((target or self.location).directory))
        names = unused_names(taken | self._data.places.keys())
        fresh = NewFile(next(names))
        index = self._changed_index(changes, fresh)
        used = places_by_file(index.entries.values())
        used.pop(fresh.name, None)
        outputs: list[Output] = []
        moved: dict[Place, Place] = {}
        for name, places in sorted(used.items()):
            if target or (compact and name not in self._data.damage and self._data.unused_bytes(name, places)):
                file = NewFile(name if is_data(name) and name not in taken else next(names))
                for place in sorted(places):
                    # Copied with its own checksum, so damage stays visible. A loss must show before any writing.
                    (stored := self._data.stored(self.location.name, place)).verify()
                    moved[place] = file.add(stored)._replace(transforms=place.transforms)
                outputs += file.outputs()
        entries = index.entries
        if moved:
            entries = {key: entry.moved(lambda place: moved.get(place, place)) for key, entry in entries.items()}
        index, outputs = replace(index, entries=entries), [*outputs, *fresh.outputs()]
        if target:
            companions = {name: storage.open_file(self.location.path(name)) for name in self.companions()}
            return write_new(target, outputs, index, companions)
        kept = places_by_file(entries.values()) if moved else used
        return Publication(
            "rewritten" if moved else "appended" if outputs else "index only",
            [*outputs, Output.of(INDEX, write_index(index))],
            obsolete=[name for name in self._data.files if name not in kept and is_data(name)],
        )

    def _changed_index(self, changes: Sequence[Change], fresh: NewFile) -> Index:
        """The index after the changes. New values are added to `fresh`."""
        old, items = self._index.entries, self._item_origins(changes)
        by_origin, paths = {change.origin: change for change in changes}, iter(self.tensors)
        entries: dict[str, Entry] = {}
        origins: dict[str, str | None] = {}

        def put(key: str, value: Tensor, origin: str | None) -> None:
            if value.key is not None and keyed.is_own(self._by_key, value):
                entries[key], origins[key] = old[value.key], value.key
                return
            entries[key], origins[key] = fresh.add_tensor(value), origin
            if origin is not None and old[origin].shape == value.shape:
                entries[key] = replace(entries[key], note=old[origin].note)

        # A tensor keeps its place under any name, and an item if its key stays. All others come last.
        for key, entry in old.items():
            change = by_origin.get(next(paths)) if entry.dtype else None
            if change is None and (entry.dtype or key in items):
                entries[key], origins[key] = entry, key
            elif change and change.value:
                put(self.key_for(change.path) if change.op == "renamed" else key, change.value, key)
        for change in changes:
            if change.origin is None and change.value:
                put(keyed.key_at(self, change.path), change.value, None)
        edited = self._edited_items(changes)
        for key, origin in items.items():
            origins[key], item = origin, edited.get(origin)
            entries[key] = item_at(fresh.add(*item.archive(self.location))) if item else old[origin]
        nesting = self._index.nesting
        return replace(self._index, entries=entries, nesting=None if nesting is None else renested(nesting, origins))

    def companions(self) -> list[str]:
        return [name for name in COMPANIONS if is_file(self.location.path(name))]

    def left_behind(self, target: Location | None) -> list[str]:
        if target:
            return []
        items = [f"the values that are not tensors ({some(list(self._items), most=6)})"] if self._items else []
        return [*items, *self.companions()]

    def dead_bytes(self) -> int:
        return sum(self._data.unused_bytes(name, places) for name, places in self._data.places.items())

    def unaccounted(self) -> list[str]:
        found = list(self._index.unaccounted)
        names = set() if self.location.anchor == INDEX else set(storage.list_directory(self.location.directory))
        if lost := [name for name in (self._strays() if names else ()) if index_of_rank(name) not in names]:
            found.append(f"{self.location.name}: lacks the index of the rank that wrote {some(lost)}")
        return found

    def findings(self) -> list[str]:
        found = []
        for key, place in self._items.items():
            if place is None or place.file not in self._data.damage:
                try:
                    for stored in self._data.load(key, place).storages:
                        stored.data().verify()
                except (Damaged, FormatError) as error:
                    found.append(str(error))
        if self.location.anchor == INDEX and (strays := self._strays()):
            found.append(f"{self.location.name}: its index refers to nothing in {some(strays)}")
        return found

    def _strays(self) -> list[str]:
        names = sorted(filter(is_data, storage.list_directory(self.location.directory)))
        return [name for name in names if name not in self._data.places and not self._is_empty(name)]

    def _is_empty(self, name: str) -> bool:
        """A rank that has nothing to save still makes its file."""
        status = storage.stat(self.location.path(name))
        return not (status and status.size)


def _in_saved_order(index: Index) -> Index:
    """Entries go by the rank that wrote each. The nesting has the state dict's order, which numbers its parameters."""
    entries, nesting = index.entries, index.nesting or {}
    if list(entries) == list(nesting):
        return index
    return replace(index, entries={key: entries[key] for key in nesting if key in entries} | entries)


def _merged(files: Sequence[storage.File]) -> Index:
    """One index from those of all ranks. A chunk that several have is taken from the first."""
    index, *others = map(read_index, files)
    for file, other in zip(files[1:], others, strict=True):
        for key, entry in other.entries.items():
            first = index.entries.setdefault(key, entry)
            if (first.dtype, first.shape) != (entry.dtype, entry.shape):
                raise FormatError(file.path, f"disagrees with another rank's index about {key}", "Do not mix two saves")
            corners = {chunk.corner for chunk in first.chunks if 0 not in chunk.shape}
            more = tuple(chunk for chunk in entry.chunks if chunk.corner not in corners and 0 not in chunk.shape)
            index.entries[key] = replace(first, chunks=first.chunks + more)
        if index.nesting is not None:
            index.nesting.update(other.nesting or {})
        index.shared.update(other.shared)
        index = replace(index, unaccounted=index.unaccounted + other.unaccounted)
    return index
