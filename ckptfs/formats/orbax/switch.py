"""Getting from one state of an Orbax directory to another, so that at every moment a restore gives the old or the new.

Orbax reads the list of leaves first, and then looks each up by name in the store and in a few JSON files. So:

    one file differs          its rename commits
    the same leaves, OCDBT    the manifest's rename commits
    no name changes meaning   those files first hold old and new names together, and the new list commits
    otherwise                 the new arrays first get the keys of the other Zarr version, and a list that
                              names that version commits. Then the usual keys are replaced, and the list goes back

Where none of these can work, as for two trees at once, the lists are blocked meanwhile, and a restore gets an error.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.flax.msgpack import parts_of
from ckptfs.formats.orbax.draft import data_file_name, file_by_name, files_by_name, held_inline, replicated
from ckptfs.formats.orbax.folder import Folder, within
from ckptfs.formats.orbax.layout import AGGREGATE, MANIFEST, METADATA
from ckptfs.formats.orbax.listing import metadata_file
from ckptfs.formats.orbax.ocdbt import Store, Stored, Value, index_of, side_by_side, source_of
from ckptfs.formats.orbax.tree import Tree, Values, in_batches
from ckptfs.formats.publication import BLOCKER, Output, Publication
from ckptfs.storage import Source
from ckptfs.tensors.paths import ancestors, join, scopes_of
from ckptfs.tensors.ranges import Memory, same_bytes

Files = Mapping[str, Source]


@dataclass(frozen=True)
class State:
    """One version of a directory."""

    folder: Folder
    # By subdirectory.
    trees: Mapping[str, Tree]

    @classmethod
    def read(cls, folder: Folder, anchors: Mapping[str, str]) -> "State":
        return cls(folder, {item: Tree(folder.subfolder(item), anchor) for item, anchor in anchors.items()})

    def own_files(self) -> set[str]:
        return {join(item, name) for item, tree in self.trees.items() for name in tree.own_files()}


@dataclass(frozen=True)
class _Steps:
    point: str
    # The commit point's file, and files with unused names.
    outputs: Files
    before: Files
    after: list[tuple[str, Source]]
    # Those of `outputs` that are only needed on the way.
    passing: Collection[str] = ()


def outputs_of(files: Files, item: str = "") -> list[Output]:
    return [Output.of(join(item, name), *parts_of(data)) for name, data in files.items()]


def switch(folder: Folder, old: State | None, new: State, written: Files, method: str) -> Publication:
    """`folder` is as it is now, and `old` is None if that cannot be read. `written` are the files that differ."""
    gone = sorted(old.own_files().difference(new.folder.names)) if old else []
    present = set(folder.names)
    # Until it is deleted, an old chunk would pass for one that the new array leaves out.
    sparse = {join(i, name) for i, tree in new.trees.items() for name, a in tree.arrays.items() if a.absent_chunks()}
    harmful = [name for name in gone if not sparse.isdisjoint(ancestors(name))]
    steps, item = None, ""
    for candidate, tree in new.trees.items():
        inner = within(candidate, written)
        if old and len(inner) == len(written) and inner.keys() <= tree.own_files():
            steps, item = _within_tree(old.trees[candidate], tree, inner), candidate
            break
    else:
        if old and len(written) == 1:
            steps = _Steps(next(iter(written)), written, {}, [])
    if steps is None:
        steps, item = _blocking(new, written, present), ""
    emptied = scopes_of(gone) - scopes_of({*present.difference(gone), *new.folder.names})
    return Publication(
        method,
        outputs_of(steps.outputs, item),
        obsolete=[*(name for name in gone if name not in harmful), *(join(item, name) for name in steps.passing)],
        obsolete_directories=sorted(name for name in emptied if emptied.isdisjoint(ancestors(name))),
        commit_point=join(item, steps.point),
        before=outputs_of(steps.before, item),
        after=[output for name, data in steps.after for output in outputs_of({name: data}, item)],
        obsolete_side_files=harmful,
    )


def _blocking(new: State, written: Files, present: Collection[str]) -> _Steps:
    anchors = {join(item, tree.anchor): tree.folder[tree.anchor] for item, tree in new.trees.items()}
    (point, *others), blocker = anchors, Memory(BLOCKER)
    rest = {name: data for name, data in written.items() if name not in anchors}
    outputs = {name: data for name, data in rest.items() if name not in present and _is_unnoticed(name)}
    after = [(name, data) for name, data in rest.items() if name not in outputs]
    return _Steps(
        point, {**outputs, point: blocker}, {}, [*((name, blocker) for name in others), *after, *anchors.items()]
    )


def _is_unnoticed(name: str) -> bool:
    """Whether it is a data file of a store, which is read only if a manifest leads to it."""
    return "/d/" in f"/{name}"


def _within_tree(old: Tree, new: Tree, written: Files) -> _Steps | None:
    if (old.anchor, old.version, bool(old.store)) != (new.anchor, new.version, bool(new.store)):
        return None
    anchor = new.anchor
    fresh = {name: data for name, data in written.items() if not old.folder.get(name)}
    replaced = {name: data for name, data in written.items() if name not in fresh}
    reused = [name for name in old.by_name.keys() & new.arrays.keys() if _differs(old, new, name, written)]
    if len(replaced) == 1 and not (reused and fresh and not new.store):
        return _Steps(next(iter(replaced)), written, {}, [])
    bridge = _bridge(old, new, replaced)
    if bridge is None or (new.store and any(map(_is_unnoticed, replaced))):
        return None
    if new.store and (anchor == MANIFEST or (anchor == METADATA and _is_restored_alike(old, new))):
        later = [(name, data) for name, data in replaced.items() if name != MANIFEST]
        return _Steps(MANIFEST, {**fresh, MANIFEST: new.folder[MANIFEST]}, bridge, later)
    keys = set() if new.store else new.array_keys()
    stored = {name: data for name, data in written.items() if name in keys}
    last = [(name, data) for name, data in replaced.items() if name != anchor and name not in stored]
    if not reused:
        before = bridge | {name: data for name, data in stored.items() if name in replaced}
        nodes: dict[str, Source] = {}
        if old.store and new.store and MANIFEST in replaced:
            before[MANIFEST] = _manifest(new, nodes, old.values, new.values, stores=(old.store, new.store))
        return _Steps(anchor, {**fresh, **nodes, anchor: new.folder[anchor]}, before, last, nodes)
    if not new.head:
        return None
    pairs = ((f"{name}/{k}", v) for name, array in new.arrays.items() for k, v in array.in_other_version().items())
    other: dict[str, Source] = {}
    in_store: dict[str, Value] = {}
    try:
        if new.store:
            in_store = {key: value if isinstance(value, Stored) else value.read() for key, value in pairs}
        else:
            other = dict(pairs)
    except (Damaged, FormatError):
        return None
    flipped = metadata_file(new.head, new.fields | {"use_zarr3": new.version == 2})
    if new.store:
        nodes = {}
        first, second = (_manifest(new, nodes, tree.values, Values({}, in_store)) for tree in (old, new))
        after = [(MANIFEST, second), (anchor, new.folder[anchor]), *last]
        return _Steps(anchor, {**fresh, **nodes, anchor: flipped}, bridge | {MANIFEST: first}, after, nodes)
    if any(map(old.folder.get, other)):
        return None
    outputs = {name: data for name, data in fresh.items() if name not in stored}
    after = [*stored.items(), (anchor, new.folder[anchor]), *last]
    return _Steps(anchor, {**outputs, **other, anchor: flipped}, bridge, after, other)


def _is_restored_alike(old: Tree, new: Tree) -> bool:
    """Whether a restore takes the same from the _METADATA of both."""
    before, after = old.pytree, new.pytree
    if before.leaves.keys() != after.leaves.keys() or before.containers != after.containers or old.fields != new.fields:
        return False
    kinds = ((leaf.entry, before.leaves[keys].entry) for keys, leaf in after.leaves.items())
    return all(now.get("value_type") == was.get("value_type") for now, was in kinds)


def _differs(old: Tree, new: Tree, name: str, written: Files) -> bool:
    """Whether the old tree's leaf of this name would be read otherwise from the new store."""
    if name not in old.arrays:
        return old.by_name[name].tensor is not None
    if new.store and old.arrays[name] is new.arrays[name]:
        return False
    before, after = old.arrays[name].values, new.arrays[name].values
    if before.keys() != after.keys():
        return True
    if not new.store:
        return any(f"{name}/{key}" in written for key in after)
    return any(_identity(before[key]) != _identity(value) for key, value in after.items())


def _identity(value: Value) -> object:
    return (value.name, value.start, value.size) if isinstance(value, Stored) else source_of(value).read()


def _bridge(old: Tree, new: Tree, replaced: Files) -> dict[str, Source] | None:
    """The files that leaves are looked up in, made to suit both trees. None if nothing can."""
    if AGGREGATE in replaced and new.anchor != AGGREGATE:
        before, after = held_inline(old.pytree.leaves), held_inline(new.pytree.leaves)
        if before.keys() != after.keys() or not all(same_bytes(before[keys], after[keys]) for keys in after):
            return None
    leaves = {}
    for name in old.by_name.keys() & new.by_name.keys():
        was, now = old.by_name[name], new.by_name[name]
        if was.extension != now.extension or ((was.is_string or now.is_string) and was.value != now.value):
            return None
        if was.sharding != now.sharding and (sharding := now.sharding or was.sharding):
            leaves[name] = replace(now, sharding=replicated(sharding))
    if replaced.keys().isdisjoint(files_by_name({}, new.note_files)):
        return {}
    files = files_by_name(old.by_name | new.by_name | leaves, new.note_files)
    return {name: file_by_name(name, value) for name, value in files.items() if name in replaced}


def _manifest(new: Tree, nodes: dict[str, Source], *layers: Values, stores: Collection[Store] = ()) -> Source:
    """A passing version of the store. Its node is added to `nodes`. `stores` are those that have just these layers."""
    assert new.store
    name, version = data_file_name(new.folder[MANIFEST].read(), len(nodes)), new.store.version
    index = side_by_side(stores, version, name) or index_of(in_batches(*layers), version, name)
    nodes[name] = index.node
    return index.manifest
