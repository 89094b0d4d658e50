"""Reading one Orbax tree: which leaves it has, and where each is kept.

`_METADATA` lists the leaves. In the old layout the msgpack file `checkpoint` does, and holds the small ones itself.
An array is stored under its keys joined by dots, and so are its sharding, its notes and the text of a string.
"""

import base64
import copy
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptfs.errors import Corrupt, Damaged, FormatError
from ckptfs.formats.discovery.foreign import T5X
from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.pytree import Keys, Leaf, PyTree
from ckptfs.formats.metadata import REMOVED, Unshown, look_up
from ckptfs.formats.orbax.folder import AGAIN, Folder
from ckptfs.formats.orbax.layout import (
    AGGREGATE,
    ARRAY_NOTES,
    MANIFEST,
    METADATA,
    PLACEHOLDER,
    SHARDING,
    STORE_FILE,
    STRINGS,
)
from ckptfs.formats.orbax.listing import Entry, read_listing
from ckptfs.formats.orbax.ocdbt import Store, Value, read_store
from ckptfs.formats.orbax.zarr import DESCRIPTIONS, Array, Finder
from ckptfs.storage import Source, list_directory
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import encode, leaf, parent
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

# What each file in array_metadatas says of an array, with an empty `param_name`.
Notes = Mapping[str, Mapping[str, Any]]

_EMPTY_VALUES: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": None}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_NO_NOTES: Notes = {}
_UNKNOWN = DType("unknown", "opaque", 0, "|V")
_BATCH = 2048


@dataclass(eq=False, slots=True)
class OrbaxLeaf(Leaf):
    # Its `value_metadata` in _METADATA.
    entry: Entry = field(default_factory=dict)
    # The tree that it was read from, and its name and array there. A new value has none.
    home: Folder | None = None
    name: str | None = None
    array: Array | None = None
    # JSON text.
    sharding: str | None = None
    notes: Notes = field(default_factory=dict)

    @property
    def is_string(self) -> bool:
        return self.packed is None and isinstance(self.value, str)

    @property
    def extension(self) -> Any:
        """What makes it more than an array, as for a PRNG key."""
        return next((note["ext_metadata"] for note in self.notes.values() if note.get("ext_metadata")), None)


def name_of(keys: Keys) -> str:
    return ".".join(keys)


def sharding_key(name: str) -> str:
    return base64.urlsafe_b64encode(encode(name)).decode()


def string_keys(name: str) -> list[str]:
    """Orbax uses the name as a JSON pointer."""
    return [key.replace("~1", "/").replace("~0", "~") for key in name.split("/")]


class Values(NamedTuple):
    """All that a store holds."""

    arrays: Mapping[str, Array]
    # By key: what belongs to none of those.
    others: Mapping[str, Value]


def in_batches(*layers: Values) -> Iterator[dict[bytes, Value]]:
    """For `index_of`, so that the keys never exist all at once. Where layers have the same key, the last one counts."""
    # No array has keys on both sides of one of these.
    starts = {name.partition("/")[0] for layer in layers for name in list(layer.arrays)[_BATCH::_BATCH]}
    bounds = sorted(encode(f"{start}/") for start in starts)
    groups: list[list[tuple[list[str], list[str]]]] = [[([], []) for _ in layers] for _ in range(len(bounds) + 1)]
    for number, layer in enumerate(layers):
        for name in layer.arrays:
            groups[bisect_right(bounds, encode(f"{name}/"))][number][0].append(name)
        for key in layer.others:
            groups[bisect_right(bounds, encode(key))][number][1].append(key)
    for group in groups:
        batch: dict[bytes, Any] = {}
        for (arrays, others), (names, keys) in zip(layers, group, strict=True):
            batch |= {encode(key): others[key] for key in keys}
            for name in names:
                array, prefix = arrays[name], encode(name)
                for number, ending in enumerate(array.form.endings):
                    batch[prefix + ending] = array.stored[number]
        # A chunk that an array leaves out hides an earlier key, which would pass for it.
        yield {key: value for key, value in batch.items() if value is not None} if None in batch.values() else batch


class Tree:
    def __init__(self, folder: Folder, anchor: str) -> None:
        self.folder, self.anchor = folder, anchor
        self.pytree = PyTree[OrbaxLeaf]()
        self.damage: list[str] = []
        self.store: Store | None = None
        # The store's values, until the arrays have taken theirs.
        self._others: dict[str, Value] = {}
        # Of _METADATA: its text up to the end of the leaves, and its other fields.
        self.head: Source | None = None
        self.fields: dict[str, Any] = {}
        if anchor == METADATA:
            folder.put_last([METADATA])
        self.aggregate, self.aggregate_end = self._read_aggregate()
        try:
            # These first, since parsing them takes far more room than is kept.
            notes, shardings = self._read_notes(), self._read_shardings()
            if folder.get(MANIFEST):
                self.store, self._others = read_store(folder, MANIFEST)
            folder.put_last([SHARDING, STRINGS, *self.note_files])
            self.version = 2
            if anchor != METADATA and any(leaf(key) == DESCRIPTIONS[3] for key in self._unclaimed_keys()):
                self.version = 3
            self._read_leaves(self._read_entries(), shardings, notes)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Corrupt(folder.path(anchor), "it or a file beside it is not as Orbax writes it", AGAIN) from None
        self.damage = list(dict.fromkeys([*(self.store.damage if self.store else ()), *self.damage]))

    def _read_aggregate(self) -> tuple[PyTree[Leaf] | None, int]:
        if (file := self.folder.get(AGGREGATE)) is None:
            return None, 0
        tree, end = msgpack.read_tree(file, self.folder.path(AGGREGATE))
        if self.anchor == AGGREGATE and any(keys[-2:] == ("kvstore", "driver") for keys in tree.leaves):
            raise FormatError(self.folder.directory, T5X)
        return tree, end

    def _unclaimed_keys(self) -> list[str]:
        return list(self._others) if self.store else self.folder.names

    def unclaimed_names(self) -> list[str]:
        """The names of stored arrays: at least of all those that are not in `arrays`."""
        return [parent(key) for key in self._unclaimed_keys() if "/" in key and leaf(key) == DESCRIPTIONS[self.version]]

    def _read_entries(self) -> dict[Keys, Entry]:
        if self.anchor == METADATA:
            entries, self.pytree.containers, self.head, self.fields = read_listing(self.folder)
            self.version = 3 if self.fields.get("use_zarr3") else 2
            if self.fields.get("use_ocdbt") and not self.store and any(map(_is_array, entries.values())):
                raise Damaged(self.folder.path(MANIFEST), "is missing", AGAIN)
            return entries
        if self.aggregate:
            self.pytree.containers = self.aggregate.containers
            return {keys: {} for keys in self.aggregate.leaves}
        return {tuple(name.split(".")): {} for name in self.unclaimed_names()}

    def finder(self, get: Callable[[str], Value | None]) -> Finder:
        return Finder(self.version, get, bool(self.fields.get("store_array_data_equal_to_fill_value")))

    def _read_leaves(self, entries: Mapping[Keys, Entry], shardings: dict[str, Any], notes: dict[str, Notes]) -> None:
        inline, folder, leaves = self.aggregate.leaves if self.aggregate else {}, self.folder, self.pytree.leaves
        get = self._others.get if self.store else folder.get
        finder, strings = self.finder(get), folder.json(STRINGS)
        for keys, entry in entries.items():
            name, held, kind = name_of(keys), inline.get(keys) if inline else None, entry.get("value_type")
            found = leaves[keys] = OrbaxLeaf(None, None, None, entry, folder, name, None, None, _NO_NOTES)
            if held and not (isinstance(held.value, str) and held.value.startswith((PLACEHOLDER, "AGGREGATED://"))):
                found.tensor, found.value, found.packed = held.tensor, held.value, held.packed
            elif kind in _EMPTY_VALUES:
                found.value = _EMPTY_VALUES[kind]
            elif kind in ("string", None) and isinstance(text := look_up(strings, string_keys(name)), str):
                found.value = text
            elif kind in _ARRAY_TYPES or kind is None or get(f"{name}/{DESCRIPTIONS[self.version]}") is not None:
                found.tensor, found.array = self._array(finder, name)
                found.sharding = shardings.get(sharding_key(name), shardings.get(name)) if shardings else None
                found.notes = notes.get(name, _NO_NOTES)
            else:
                found.value = Unshown(str(kind))
                if kind == "string" and look_up(strings, string_keys(name)) is REMOVED:
                    self.damage.append(str(Damaged(self.folder.path(STRINGS), f"lacks the string {name}", AGAIN)))
        if self.store:
            self._others = without_keys_of(self.arrays, self._others)

    @cached_property
    def note_files(self) -> list[str]:
        on_disk = list_directory(self.folder.path(ARRAY_NOTES)) if self.folder.opened else None
        names = self.folder.names if on_disk is None else [f"{ARRAY_NOTES}/{name}" for name in ("process_0", *on_disk)]
        return sorted({n for n in names if re.fullmatch(rf"{ARRAY_NOTES}/process_\w+", n) and self.folder.get(n)})

    def _read_notes(self) -> dict[str, Notes]:
        """By name. Arrays whose notes are alike share them."""
        notes: dict[str, Notes] = {}
        known: dict[tuple[int, str, str], Notes] = {}
        for file in self.note_files:
            for item in self.folder.json(file)["array_metadatas"]:
                note = item["array_metadata"]
                name, note["param_name"] = note["param_name"], ""
                before = notes.get(name, _NO_NOTES)
                if (key := (id(before), file, repr(note))) not in known:
                    known[key] = {**before, file: note}
                notes[name] = known[key]
        return notes

    def _read_shardings(self) -> dict[str, Any]:
        found = self.folder.json(SHARDING).items()
        return {key: sys.intern(text) if isinstance(text, str) else text for key, text in found}

    def _array(self, finder: Finder, name: str) -> tuple[Tensor, Array | None]:
        try:
            array = finder.array(name)
        except (Damaged, FormatError) as error:
            if isinstance(error, Damaged):
                self.damage.append(str(error))
            return Tensor(_UNKNOWN, (), Unreadable(0, error), name), None
        if loss := array.loss():
            self.damage.append(str(loss))
        return Tensor(array.form.dtype, array.form.shape, Unreadable(array.size, loss) if loss else array, name), array

    def as_edited(
        self,
        folder: Folder,
        pytree: PyTree[OrbaxLeaf],
        by_name: dict[str, OrbaxLeaf],
        listing: tuple[Source, dict[str, Any]],
        stored: tuple[Store, Values],
    ) -> "Tree":
        """What a commit needs of the tree in `folder`, without reading that. Its leaves are still those of the edit."""
        new = copy.copy(self)
        vars(new).pop("note_files", None)
        new.folder, new.pytree, new.by_name = folder, pytree, by_name
        (new.head, new.fields), (new.store, values) = listing, stored
        new.arrays, new._others = values.arrays, dict(values.others)
        return new

    @cached_property
    def by_name(self) -> dict[str, OrbaxLeaf]:
        return {found.name or "": found for found in self.pytree.leaves.values()}

    @cached_property
    def arrays(self) -> Mapping[str, Array]:
        return {found.array.name: found.array for found in self.pytree.leaves.values() if found.array}

    @property
    def values(self) -> Values:
        return Values(self.arrays, self._others)

    def array_keys(self) -> set[str]:
        return {f"{name}/{key}" for name, array in self.arrays.items() for key in array.values}

    def own_files(self) -> set[str]:
        """The files that a commit may replace or delete, among them the store's that nothing refers to."""
        names = {METADATA, AGGREGATE, SHARDING, STRINGS, *self.note_files}
        if self.store is None:
            return {name for name in names if self.folder.get(name)} | self.array_keys()
        names |= {MANIFEST, *self.store.used_bytes(), *filter(STORE_FILE.fullmatch, self.folder.names)}
        return {name for name in names if self.folder.get(name)}


def without_keys_of(arrays: Mapping[str, Array], values: dict[str, Value]) -> dict[str, Value]:
    """Takes the keys of these arrays, by name, out of `values`. Returns the rest as a dict of no more than its size."""
    for name, array in arrays.items() if values else ():
        for key in array.form.keys:
            values.pop(f"{name}/{key}", None)
    return dict(values.items())


def _is_array(entry: Entry) -> bool:
    return entry["value_type"] in _ARRAY_TYPES and not entry["skip_deserialize"]
