"""All the files of an edited Orbax tree, as sources. A file that does not change is the very source that was read."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, cast

from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.pytree import Keys, Leaf, PyTree
from ckptfs.formats.orbax.folder import Folder
from ckptfs.formats.orbax.layout import AGGREGATE, MANIFEST, METADATA, PLACEHOLDER, SHARDING, STRINGS
from ckptfs.formats.orbax.listing import batched, json_of_many, listed, metadata_file
from ckptfs.formats.orbax.ocdbt import LARGEST_INLINE, Store, Stored, Value, Version, index_of, source_of, used_bytes
from ckptfs.formats.orbax.tree import (
    OrbaxLeaf,
    Tree,
    Values,
    in_batches,
    name_of,
    sharding_key,
    string_keys,
    without_keys_of,
)
from ckptfs.formats.orbax.zarr import Array, new_values
from ckptfs.storage import Source
from ckptfs.tensors.paths import encode
from ckptfs.tensors.ranges import Concatenation, Memory
from ckptfs.tensors.tensor import Shape, Tensor

_DATA_FILE_BYTES = 2 << 30
_NUMPY = {"value_type": "np.ndarray", "skip_deserialize": False}
_NAME_START = '{"param_name": '


def json_file(value: Any) -> Source:
    return Memory(json.dumps(value).encode())


def empty_tree(directory: str) -> Tree:
    """What a new checkpoint is an edit of."""
    fields = {"tree_metadata": {}, "use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    now = time.time_ns()
    index = index_of([], Version.first(hashlib.sha256(ascii((directory, now)).encode()).digest(), now), "")
    return Tree(Folder(directory, {METADATA: json_file(fields), MANIFEST: index.manifest}), METADATA)


def leaf_for(value: Tensor | None, old: OrbaxLeaf | None) -> OrbaxLeaf:
    """A new value, which restores as what it replaces did: a jax.Array with its sharding, a Python number."""
    if value is None:
        return OrbaxLeaf(entry={"value_type": "None", "skip_deserialize": True})
    if old is None or old.tensor is None:
        return OrbaxLeaf(value, entry=_NUMPY)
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


def files_by_name(leaves: Mapping[str, OrbaxLeaf], note_files: Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each file in which Orbax looks a leaf up by its name, what it has for each name."""
    files: dict[str, dict[str, Any]] = {
        STRINGS: {name: leaf.value for name, leaf in leaves.items() if leaf.is_string},
        SHARDING: {name: leaf.sharding for name, leaf in leaves.items() if leaf.sharding},
    }
    for file in note_files:
        files[file] = {name: leaf.notes[file] for name, leaf in leaves.items() if file in leaf.notes}
    return files


def file_by_name(file: str, entries: Mapping[str, Any]) -> Source:
    """The JSON of one of `files_by_name`."""
    if file == STRINGS:
        strings: dict[str, Any] = {}
        for name, text in entries.items():
            *outer, last = string_keys(name)
            scope = strings
            for key in outer:
                scope = scope.setdefault(key, {})
            scope[last] = text
        return json_file(strings)
    # Nearly all arrays share a few of these objects, so each is spelled once.
    distinct = {id(value): value for value in entries.values()}
    if file == SHARDING:
        texts = {identity: json.dumps(value) for identity, value in distinct.items()}
        members = (f'"{sharding_key(name)}": {texts[id(value)]}' for name, value in entries.items())
        return json_of_many("{", map(", ".join, batched(members)), "}")
    texts = {identity: _after_name(note) for identity, note in distinct.items()}
    members = (f'{{"array_metadata": {_NAME_START}{json.dumps(n)}{texts[id(note)]}}}' for n, note in entries.items())
    return json_of_many('{"array_metadatas": [', map(", ".join, batched(members)), "]}")


def _after_name(note: Mapping[str, Any]) -> str:
    """A note's JSON from the end of its `param_name`, which comes first and is empty."""
    return json.dumps({"param_name": "", **note}).removeprefix(_NAME_START + '""')


class Draft(NamedTuple):
    files: dict[str, Source]
    # The tree in those files, where it is known without reading them.
    tree: Tree | None


def draft(tree: Tree, new: PyTree[OrbaxLeaf], settings: Mapping[str, Any], compact: bool) -> Draft:
    """`settings` are new fields for _METADATA. With `compact`, no file keeps bytes that nothing refers to."""
    folder, leaves = tree.folder, new.in_order()
    names = list(map(name_of, leaves))
    by_name = dict(zip(names, leaves.values(), strict=True))
    note_files = sorted({*tree.note_files, *(file for leaf in leaves.values() for file in leaf.notes)})
    old_json, new_json = files_by_name(tree.by_name, note_files), files_by_name(by_name, note_files)
    files: dict[str, Source] = {}
    for name, value in new_json.items():
        if value != old_json[name]:
            files[name] = file_by_name(name, value)
        elif file := folder.get(name):
            files[name] = file
    store, values = tree.store, _values(tree, zip(names, leaves.values(), strict=True))
    if store:
        store, values, own_files = _store_files(tree, store, values, compact)
        files |= own_files
    else:
        files |= {f"{name}/{k}": source_of(v) for name, array in values.arrays.items() for k, v in array.values.items()}
    if tree.aggregate:
        is_same = held_inline(leaves) == held_inline(tree.pytree.leaves) and leaves.keys() == tree.pytree.leaves.keys()
        files[AGGREGATE] = folder[AGGREGATE] if is_same else _aggregate(new)
    if not (head := tree.head):
        return Draft(files, None)
    fields = {**tree.fields, **settings}
    if not _is_listed_alike(tree.pytree, new):
        head = listed(((keys, leaf.entry or _NUMPY) for keys, leaf in leaves.items()), new.lists())
        fields.pop("value_metadata_tree", None)  # an optional second copy of the structure
    files[METADATA] = metadata_file(head, fields) if settings or head is not tree.head else folder[METADATA]
    if not store or tree.aggregate or not all(leaf.entry for leaf in leaves.values()):
        return Draft(files, None)
    drafted = Folder(folder.directory, files)
    for name in files.keys() & {METADATA, *new_json}:
        drafted.json_source(name)  # what could not be read again is not written
    return Draft(files, tree.as_edited(drafted, new, by_name, (head, fields), (store, values)))


def _is_listed_alike(old: PyTree[OrbaxLeaf], new: PyTree[OrbaxLeaf]) -> bool:
    if old.leaves.keys() != new.leaves.keys() or old.lists() != new.lists():
        return False
    return all((leaf.entry or _NUMPY) == (old.leaves[keys].entry or _NUMPY) for keys, leaf in new.leaves.items())


def held_inline(leaves: Mapping[Keys, OrbaxLeaf]) -> dict[Keys, Source]:
    return {keys: leaf.packed for keys, leaf in leaves.items() if leaf.packed}


def _aggregate(tree: PyTree[OrbaxLeaf]) -> Source:
    leaves = {
        keys: leaf if leaf.packed or leaf.is_empty else Leaf(None, PLACEHOLDER + name_of(keys))
        for keys, leaf in tree.leaves.items()
    }
    return msgpack.tree_bytes(PyTree(leaves, tree.containers))


def _values(tree: Tree, leaves: Iterable[tuple[str, OrbaxLeaf]]) -> Values:
    """All of the new store. Keys that belong to no array that could be read stay as they are."""
    arrays: dict[str, Array] = {}
    made: dict[str, Value] = {}
    finder = tree.finder(made.pop)
    for name, leaf in leaves:
        if leaf.array and leaf.home is tree.folder:
            arrays[name] = leaf.array
        elif leaf.tensor and not leaf.packed and leaf.tensor.dtype.itemsize:
            for key, value in new_values(leaf.tensor, tree.version).items():
                is_inline = isinstance(value, Memory) and value.size <= LARGEST_INLINE
                made[f"{name}/{key}"] = value.read() if is_inline else value
            arrays[name] = finder.array(name)
    return Values(arrays, without_keys_of(arrays, dict(tree.values.others)))


def data_file_name(*seed: object) -> str:
    """The same commit always makes the same names, and the next one makes others."""
    return "d/" + hashlib.sha256(ascii(seed).encode()).hexdigest()[:32]


def _store_files(tree: Tree, store: Store, values: Values, compact: bool) -> tuple[Store, Values, dict[str, Source]]:
    """The new version of the store, `values` in the places that they have there, and its files."""
    folder, (arrays, others) = tree.folder, values
    held = chain(others.values(), chain.from_iterable(array.stored for array in arrays.values()))
    in_files = cast(list[Source], [value for value in held if value is not None and type(value) is not bytes])
    live = used_bytes(in_files)
    wasteful = {name for name, size in live.items() if compact and size < folder[name].size}
    if values == tree.values and not wasteful:
        return store, values, {name: file for name in (*store.used_bytes(), MANIFEST) if (file := folder.get(name))}
    names = hashlib.sha256(encode("\0".join([*arrays, *others]))).digest()
    seed = data_file_name(store.version.generation, sorted(store.used_bytes()), names)
    files, moved = _data_files([v for v in in_files if not isinstance(v, Stored) or v.name in wasteful], seed)
    if moved:
        arrays = {name: array.with_values(moved) for name, array in arrays.items()}
        values = Values(arrays, {key: moved.get(value, value) for key, value in others.items()})
    version = replace(store.version, generation=store.version.generation + 1, time_ns=store.version.time_ns + 1)
    manifest, node, only_node = index_of(in_batches(values), version, node_name := data_file_name(seed))
    ranges = [Stored(node_name, node, 0, node.size), *(moved.get(value) or cast(Stored, value) for value in in_files)]
    kept = {name: file for name in live.keys() - wasteful if (file := folder.get(name))}
    return Store(version, ranges, only_node), values, {**kept, **files, node_name: node, MANIFEST: manifest}


def _data_files(values: list[Source], seed: str) -> tuple[dict[str, Source], dict[Value | None, Stored]]:
    """New files that hold `values`, and the place of each. Ranges that were one stay one."""
    alike: dict[object, list[Source]] = {}
    for value in values:
        alike.setdefault((value.name, value.start, value.size) if isinstance(value, Stored) else value, []).append(
            value
        )
    contents: list[list[list[Source]]] = []
    size = 0
    for group in alike.values():
        if not contents or size > _DATA_FILE_BYTES:
            contents.append([])
            size = 0
        contents[-1].append(group)
        size += group[0].size
    files: dict[str, Source] = {}
    places: dict[Value | None, Stored] = {}
    for number, groups in enumerate(contents, 1):
        name, start = data_file_name(seed, number), 0
        files[name] = Concatenation([group[0] for group in groups])
        for group in groups:
            places |= dict.fromkeys(group, Stored(name, files[name], start, group[0].size))
            start += group[0].size
    return files, places
