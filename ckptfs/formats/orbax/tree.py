"""Reading one Orbax tree: which leaves it has, and where each is kept.

`_METADATA` lists the leaves. In the old layout the msgpack file `checkpoint` does, and holds the small ones itself.
An array is stored under its keys joined by dots, and so are its sharding, its notes and the text of a string.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from ckptfs.errors import Corrupt, Damaged, FormatError
from ckptfs.formats.discovery.foreign import T5X
from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.pytree import DEPTH, Keys, Leaf, PyTree
from ckptfs.formats.metadata import REMOVED, Unshown, list_index, look_up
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
from ckptfs.formats.orbax.ocdbt import Store
from ckptfs.formats.orbax.zarr import DESCRIPTIONS, Array
from ckptfs.storage import Source, list_directory
from ckptfs.tensors import limits
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import encode, leaf, parent
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

INDEX_KEY, NAME_KEY = 1, 2
_EMPTY_VALUES: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": None}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_NO_NOTES: Mapping[str, Mapping[str, Any]] = {}
_UNKNOWN = DType("unknown", "opaque", 0, "|V")


@dataclass(frozen=True, eq=False, slots=True)
class OrbaxLeaf(Leaf):
    # Its `value_metadata` in _METADATA.
    entry: Mapping[str, Any] = field(default_factory=dict)
    # These two are None for a new value.
    array: Array | None = None
    home: "tuple[Folder, str] | None" = None
    # JSON text.
    sharding: str | None = None
    # What each file in array_metadatas says of it.
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @property
    def is_string(self) -> bool:
        return self.packed is None and isinstance(self.value, str)

    @property
    def extension(self) -> Any:
        """What makes it more than an array, as for a PRNG key."""
        return next((note["ext_metadata"] for note in self.notes.values() if note.get("ext_metadata")), None)


def _once(known: dict[object, dict[str, Any]], found: dict[str, Any]) -> dict[str, Any]:
    """One object for all that describe the same key or kind of value. `_METADATA` has them for every leaf."""
    if len(found) == 2 and type(key := found.get("key")) is str and type(kind := found.get("key_type")) is int:
        return known.setdefault((key, kind), found)
    return known.setdefault(repr(found), found) if "skip_deserialize" in found else found


def name_of(keys: Keys) -> str:
    return ".".join(keys)


def sharding_key(name: str) -> str:
    return base64.urlsafe_b64encode(encode(name)).decode()


def string_keys(name: str) -> list[str]:
    """Orbax uses the name as a JSON pointer."""
    return [key.replace("~1", "/").replace("~0", "~") for key in name.split("/")]


class Tree:
    def __init__(self, folder: Folder, anchor: str) -> None:
        self.folder, self.anchor = folder, anchor
        self.pytree = PyTree[OrbaxLeaf]()
        self.damage: list[str] = []
        self._described: dict[bytes, Array] = {}
        # All of _METADATA.
        self.fields: dict[str, Any] = folder.json(METADATA, partial(_once, {})) if anchor == METADATA else {}
        self.aggregate, self.aggregate_end = self._read_aggregate()
        try:
            has_store = folder.get(MANIFEST) or self.fields.get("use_ocdbt")
            if has_store and not folder.get(MANIFEST) and any(map(_is_array, self.fields["tree_metadata"].values())):
                raise Damaged(folder.path(MANIFEST), "is missing", AGAIN)
            self.store = Store(folder, MANIFEST) if folder.get(MANIFEST) else None
            self.version = 3 if self.fields.get("use_zarr3") else 2
            if anchor != METADATA and any(leaf(key) == DESCRIPTIONS[3] for key in self.stored_keys):
                self.version = 3
            self._read_leaves()
        except (KeyError, TypeError, ValueError, AttributeError):
            raise Corrupt(folder.path(anchor), "it or a file beside it is not as Orbax writes it", AGAIN) from None
        self.damage = list(dict.fromkeys([*(self.store.damage.values() if self.store else ()), *self.damage]))

    def _read_aggregate(self) -> tuple[PyTree[Leaf] | None, int]:
        if (file := self.folder.get(AGGREGATE)) is None:
            return None, 0
        tree, end = msgpack.read_tree(file, self.folder.path(AGGREGATE))
        if self.anchor == AGGREGATE and any(keys[-2:] == ("kvstore", "driver") for keys in tree.leaves):
            raise FormatError(self.folder.directory, T5X)
        return tree, end

    def get(self, key: str) -> Source | None:
        return self.store.values.get(key) if self.store else self.folder.get(key)

    @property
    def stored_keys(self) -> list[str]:
        return list(self.store.values) if self.store else self.folder.names

    def stored_names(self) -> list[str]:
        return [parent(key) for key in self.stored_keys if "/" in key and leaf(key) == DESCRIPTIONS[self.version]]

    def _read_leaves(self) -> None:
        inline = self.aggregate.leaves if self.aggregate else {}
        entries: dict[Keys, Mapping[str, Any]] = {}
        if self.anchor == METADATA:
            limits.check(
                f"{self.folder.directory}: the number of leaves", len(self.fields["tree_metadata"]), limits.TENSORS
            )
            entries = {
                self._keys(found): _mapping(found["value_metadata"]) for found in self.fields["tree_metadata"].values()
            }
            if len(entries) != len(self.fields["tree_metadata"]):
                raise ValueError("a leaf is listed twice")
        elif self.aggregate:
            entries, self.pytree.containers = {keys: {} for keys in inline}, self.aggregate.containers
        else:
            entries = {tuple(name.split(".")): {} for name in self.stored_names()}
        shardings, strings, notes = self.folder.json(SHARDING), self.folder.json(STRINGS), self._read_notes()
        for keys, entry in entries.items():
            name, held, kind = name_of(keys), inline.get(keys), entry.get("value_type")
            make = partial(OrbaxLeaf, entry=entry, home=(self.folder, name))
            if held and not (isinstance(held.value, str) and held.value.startswith((PLACEHOLDER, "AGGREGATED://"))):
                found = make(tensor=held.tensor, value=held.value, packed=held.packed)
            elif kind in _EMPTY_VALUES:
                found = make(value=_EMPTY_VALUES[kind])
            elif kind in ("string", None) and isinstance(text := look_up(strings, string_keys(name)), str):
                found = make(value=text)
            elif kind in (*_ARRAY_TYPES, None) or self.get(f"{name}/{DESCRIPTIONS[self.version]}"):
                sharding = shardings.get(sharding_key(name), shardings.get(name)) if shardings != {} else None
                tensor, array = self._array(name)
                found = make(tensor=tensor, array=array, sharding=sharding, notes=notes.get(name, _NO_NOTES))
            else:
                found = make(value=Unshown(str(kind)))
                if kind == "string" and look_up(strings, string_keys(name)) is REMOVED:
                    self.damage.append(str(Damaged(self.folder.path(STRINGS), f"lacks the string {name}", AGAIN)))
            self.pytree.leaves[keys] = found

    def _keys(self, entry: Mapping[str, Any]) -> Keys:
        keys = tuple([str(part["key"]) for part in entry["key_metadata"]])
        if len(keys) > DEPTH:
            limits.check(f"{self.folder.path(METADATA)}: the depth of a name", len(keys), DEPTH)
        if not keys:
            raise ValueError("a leaf has no name")
        for depth, part in enumerate(entry["key_metadata"]):
            if part["key_type"] == INDEX_KEY and list_index(keys[depth]) is not None:
                self.pytree.containers[keys[:depth]] = "list"
        return keys

    @cached_property
    def note_files(self) -> list[str]:
        on_disk = list_directory(self.folder.path(ARRAY_NOTES)) if self.folder.opened else None
        names = self.folder.names if on_disk is None else [f"{ARRAY_NOTES}/{name}" for name in ("process_0", *on_disk)]
        return sorted({n for n in names if re.fullmatch(rf"{ARRAY_NOTES}/process_\w+", n) and self.folder.get(n)})

    def _read_notes(self) -> dict[str, dict[str, Mapping[str, Any]]]:
        notes: dict[str, dict[str, Mapping[str, Any]]] = {}
        for file in self.note_files:
            for item in self.folder.json(file)["array_metadatas"]:
                notes.setdefault(item["array_metadata"]["param_name"], {})[file] = item["array_metadata"]
        return notes

    def _array(self, name: str) -> tuple[Tensor, Array | None]:
        needs_every_chunk = bool(self.fields.get("store_array_data_equal_to_fill_value"))
        try:
            array = Array(name, self.version, self.get, needs_every_chunk, self._described)
        except (Damaged, FormatError) as error:
            if isinstance(error, Damaged):
                self.damage.append(str(error))
            return Tensor(_UNKNOWN, (), Unreadable(0, error), name), None
        if loss := array.loss():
            self.damage.append(str(loss))
        return Tensor(array.dtype, array.shape, Unreadable(array.size, loss) if loss else array, name), array

    @cached_property
    def by_name(self) -> dict[str, OrbaxLeaf]:
        return {name_of(keys): found for keys, found in self.pytree.leaves.items()}

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: found.array for name, found in self.by_name.items() if found.array}

    def array_keys(self) -> set[str]:
        return {f"{name}/{key}" for name, array in self.arrays.items() for key in array.values}

    def own_files(self) -> set[str]:
        """The files that a commit may replace or delete, among them the store's that nothing refers to."""
        names = {METADATA, AGGREGATE, SHARDING, STRINGS, *self.note_files}
        if self.store is None:
            return {name for name in names if self.folder.get(name)} | self.array_keys()
        names |= {MANIFEST, *self.store.used_bytes(), *filter(STORE_FILE.fullmatch, self.folder.names)}
        return {name for name in names if self.folder.get(name)}


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else dict(value)


def _is_array(entry: Mapping[str, Any]) -> bool:
    return entry["value_metadata"]["value_type"] in _ARRAY_TYPES and not entry["value_metadata"]["skip_deserialize"]
