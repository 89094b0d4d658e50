"""All the files of an edited Orbax tree, as sources. A file that does not change is the very source that was read."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.pytree import Keys, Leaf, PyTree, walk
from ckptfs.formats.orbax.folder import Folder
from ckptfs.formats.orbax.layout import AGGREGATE, MANIFEST, METADATA, PLACEHOLDER, SHARDING, STRINGS
from ckptfs.formats.orbax.ocdbt import LARGEST_INLINE, Stored, Version, index_of, used_bytes
from ckptfs.formats.orbax.tree import (
    INDEX_KEY,
    NAME_KEY,
    OrbaxLeaf,
    Tree,
    name_of,
    sharding_key,
    string_keys,
)
from ckptfs.formats.orbax.zarr import new_values
from ckptfs.storage import Source
from ckptfs.tensors.ranges import Concatenation, Memory
from ckptfs.tensors.tensor import Shape, Tensor

_DATA_FILE_BYTES = 2 << 30


def json_file(value: Any) -> Source:
    return Memory(json.dumps(value).encode())


def empty_tree(directory: str) -> Tree:
    """What a new checkpoint is an edit of."""
    fields = {"tree_metadata": {}, "use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    now = time.time_ns()
    manifest, _ = index_of({}, Version.first(hashlib.sha256(ascii((directory, now)).encode()).digest(), now), "")
    return Tree(Folder(directory, {METADATA: json_file(fields), MANIFEST: manifest}), METADATA)


def leaf_for(value: Tensor | None, old: OrbaxLeaf | None) -> OrbaxLeaf:
    """A new value, which restores as what it replaces did: a jax.Array with its sharding, a Python number."""
    if value is None:
        return OrbaxLeaf(entry={"value_type": "None", "skip_deserialize": True})
    if old is None or old.tensor is None:
        return OrbaxLeaf(value, entry={"value_type": "np.ndarray", "skip_deserialize": False})
    entry, notes, sharding = dict(old.entry), dict(old.notes), old.sharding
    if entry.get("value_type") == "scalar" and value.shape:
        entry["value_type"] = "np.ndarray"
    if value.shape != old.tensor.shape:
        shapes = {"write_shape": list(value.shape), "chunk_shape": list(value.shape)}
        entry |= {key: shapes[key] for key in shapes.keys() & entry}
        notes = {file: {**note, **shapes} for file, note in notes.items()}
        sharding = sharding if sharding is None or _divides(sharding, value.shape) else replicated(sharding)
    if value.dtype is not old.tensor.dtype or value.shape[-1:] != old.tensor.shape[-1:]:
        notes = {file: {**note, "ext_metadata": None} for file, note in notes.items()}
    packed = msgpack.tensor_bytes(value, old) if old.packed and not msgpack.unstorable(value) else None
    return OrbaxLeaf(value, None, packed, entry, sharding=sharding, notes=notes)


def _divides(sharding: str, shape: Shape) -> bool:
    try:
        fields = json.loads(sharding)
        devices = dict(zip(fields.get("axis_names", ()), fields.get("shape", ()), strict=False))
        axes = [names if isinstance(names, list) else [names] for names in fields.get("partition_spec") or ()]
        counts = [math.prod(devices.get(name, 1) for name in names) for names in axes]
        return len(counts) <= len(shape) and not any(a % b for a, b in zip(shape, counts, strict=False))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError):
        return True


def replicated(sharding: str) -> str:
    """On the same devices, but whole on each. That suits any shape."""
    try:
        fields = json.loads(sharding)
        return json.dumps(fields | {"partition_spec": []}) if "partition_spec" in fields else sharding
    except (ValueError, TypeError):
        return sharding


def files_by_name(leaves: Mapping[str, OrbaxLeaf], note_files: Iterable[str]) -> dict[str, Any]:
    """The JSON of the files in which Orbax looks a leaf up by its name."""
    strings: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if leaf.is_string:
            *outer, last = string_keys(name)
            scope = strings
            for key in outer:
                scope = scope.setdefault(key, {})
            scope[last] = leaf.value
    files: dict[str, Any] = {STRINGS: strings}
    files[SHARDING] = {sharding_key(name): leaf.sharding for name, leaf in leaves.items() if leaf.sharding}
    for file in note_files:
        notes = ({**leaf.notes[file], "param_name": name} for name, leaf in leaves.items() if file in leaf.notes)
        files[file] = {"array_metadatas": [{"array_metadata": note} for note in notes]}
    return files


def draft(tree: Tree, new: PyTree[OrbaxLeaf], settings: Mapping[str, Any], compact: bool) -> dict[str, Source]:
    """`settings` are new fields for _METADATA. With `compact`, no file keeps bytes that nothing refers to."""
    folder, leaves = tree.folder, dict(walk(new.nested()))
    by_name = {name_of(keys): leaf for keys, leaf in leaves.items()}
    note_files = sorted({*tree.note_files, *(file for leaf in leaves.values() for file in leaf.notes)})
    old_json, new_json = files_by_name(tree.by_name, note_files), files_by_name(by_name, note_files)
    files: dict[str, Source] = {}
    for name, value in new_json.items():
        if not _same_entries(value, old_json[name]):
            files[name] = json_file(value)
        elif file := folder.get(name):
            files[name] = file
    values = _values(tree, by_name)
    files |= _store_files(tree, values, compact) if tree.store else values
    if tree.aggregate:
        is_same = held_inline(leaves) == held_inline(tree.pytree.leaves) and leaves.keys() == tree.pytree.leaves.keys()
        files[AGGREGATE] = folder[AGGREGATE] if is_same else _aggregate(new)
    if tree.anchor == METADATA:
        fields = {**tree.fields, **settings, "tree_metadata": _entries(leaves, new)}
        if leaves.keys() != tree.pytree.leaves.keys() or fields["tree_metadata"] != _entries(
            tree.pytree.leaves, tree.pytree
        ):
            fields.pop("value_metadata_tree", None)  # an optional second copy of the structure
            files[METADATA] = json_file(fields)
        else:
            files[METADATA] = json_file({**tree.fields, **settings}) if settings else folder[METADATA]
    return files


def _same_entries(first: Any, second: Any) -> bool:
    """In any order."""
    if "array_metadatas" in first and isinstance(first["array_metadatas"], list):
        return sorted(map(json.dumps, first["array_metadatas"])) == sorted(map(json.dumps, second["array_metadatas"]))
    return bool(first == second)


def held_inline(leaves: Mapping[Keys, OrbaxLeaf]) -> dict[Keys, Source]:
    return {keys: leaf.packed for keys, leaf in leaves.items() if leaf.packed}


def _aggregate(tree: PyTree[OrbaxLeaf]) -> Source:
    leaves = {
        keys: leaf if leaf.packed or leaf.is_empty else Leaf(None, PLACEHOLDER + name_of(keys))
        for keys, leaf in tree.leaves.items()
    }
    return msgpack.tree_bytes(PyTree(leaves, tree.containers))


def _entries(leaves: Mapping[Keys, OrbaxLeaf], tree: PyTree[OrbaxLeaf]) -> dict[str, Any]:
    @cache
    def described(key: str, is_index: bool) -> dict[str, Any]:
        return {"key": key, "key_type": INDEX_KEY if is_index else NAME_KEY}

    lists = {keys for keys, kind in tree.containers.items() if kind == "list"}
    return {
        str(keys): {
            "key_metadata": [described(key, bool(lists) and keys[:depth] in lists) for depth, key in enumerate(keys)],
            "value_metadata": leaf.entry or {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for keys, leaf in leaves.items()
    }


def _values(tree: Tree, leaves: Mapping[str, OrbaxLeaf]) -> dict[str, Source]:
    """All of the new store. Keys that belong to no array that could be read stay as they are."""
    known = tree.array_keys()
    values = {key: value for key, value in tree.store.values.items() if key not in known} if tree.store else {}
    for name, leaf in leaves.items():
        if leaf.array and leaf.home and leaf.home[0] is tree.folder:
            own = leaf.array.values
        elif leaf.tensor and not leaf.packed and leaf.tensor.dtype.itemsize:
            own = new_values(leaf.tensor, tree.version)
        else:
            continue
        values |= {f"{name}/{key}": value for key, value in own.items()}
    return values


def data_file_name(*seed: object) -> str:
    """The same commit always makes the same names, and the next one makes others."""
    return "d/" + hashlib.sha256(ascii(seed).encode()).hexdigest()[:32]


def _store_files(tree: Tree, values: dict[str, Source], compact: bool) -> dict[str, Source]:
    assert tree.store
    store, folder = tree.store, tree.folder
    live = used_bytes(values.values())
    wasteful = {name for name, size in live.items() if compact and size < folder[name].size}
    if values == store.values and not wasteful:
        return {name: file for name in (*store.used_bytes(), MANIFEST) if (file := folder.get(name))}
    # Hashed once: it has every key, and a name is made from it for each value that moves.
    seed = data_file_name(store.version.generation, sorted(store.used_bytes()), sorted(values))
    parts: list[list[Source]] = [[]]
    size = 0
    moved: dict[object, Stored] = {}
    for key, value in values.items():
        if isinstance(value, Stored):
            if value.name not in wasteful:
                continue
        elif isinstance(value, Memory) and value.size <= LARGEST_INLINE:
            continue
        identity = (value.name, value.start, value.size) if isinstance(value, Stored) else value
        if identity not in moved:
            if size > _DATA_FILE_BYTES:
                parts, size = [*parts, []], 0
            moved[identity] = Stored(
                data_file_name(seed, len(parts)), value, size, value.size
            )  # only its place is used
            parts[-1].append(value)
            size += value.size
        values[key] = moved[identity]
    files: dict[str, Source] = {name: file for name in live.keys() - wasteful if (file := folder.get(name))}
    files |= {data_file_name(seed, number): Concatenation(part) for number, part in enumerate(parts, 1) if part}
    version = replace(store.version, generation=store.version.generation + 1, time_ns=store.version.time_ns + 1)
    manifest, node = index_of(values, version, node_name := data_file_name(seed))
    return {**files, node_name: node, MANIFEST: manifest}
