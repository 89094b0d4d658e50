"""Laying out a new HDF5 file.

h5py must seek, and a Sink cannot. So h5py writes a scratch file in which contiguous datasets are only holes, and
the output is that file with each tensor's bytes in place of its hole. Those are copied once, and never by h5py.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import h5py
from h5py import h5a, h5d, h5g, h5l, h5o, h5p

from ckptfs.formats.keras import attributes, values
from ckptfs.formats.keras.attributes import LAYER_NAMES, WEIGHT_NAMES
from ckptfs.formats.keras.hdf5 import Hdf5File, absolute, bound_cache, tracks_order
from ckptfs.formats.keras.legacy_order import LAYERS_GROUP, STATE_GROUP, configured_layers, layer_of, state_in_order
from ckptfs.formats.keras.metadata import write_attributes
from ckptfs.formats.keras.weights import Weights
from ckptfs.storage import Source, is_remote
from ckptfs.tensors.paths import ancestors, is_within, join, leaf, parent
from ckptfs.tensors.ranges import Concatenation, Range, Sized, Unreadable
from ckptfs.tensors.tensor import Tensor

# Bytes, and the offset in a file at which they take the place of as many others.
Patch = tuple[int, Source]


@dataclass(frozen=True, slots=True)
class Item:
    """A dataset of the new file."""

    key: str
    value: Tensor
    # The old dataset that has this value, if any, and the one whose attributes and compression it takes.
    copies: str | None
    replaces: str | None


def patched(file: Source, patches: Iterable[Patch]) -> Concatenation:
    parts: list[Source] = []
    done = 0
    for offset, data in sorted(patches, key=lambda patch: patch[0]):
        parts += (Range(file, done, offset - done), data)
        done = offset + data.size
    return Concatenation([*parts, Range(file, done, file.size - done)])


@contextmanager
def rebuilt(
    weights: Weights, items: Sequence[Item], places: Mapping[str, str], directory: str, texts: Mapping[str, str | None]
) -> Iterator[Concatenation]:
    """The new file. Its scratch file is on the disk of `directory`, and has no name that a crash could leave.

    `texts` are new attributes for the root. None removes one.
    """
    old, contents = weights.hdf5, weights.contents
    with old.reading():
        if _is_risky(old, items):
            layout = [(item.key, item.copies, item.replaces) for item in items]
            old.probe({"items": layout, "places": places, "directory": directory})
    settings = old.file.id.get_create_plist()
    user_block, is_modern = settings.get_userblock(), settings.get_version()[0] >= 2
    with tempfile.TemporaryFile(dir=None if is_remote(directory) else directory) as scratch:
        with (
            old.reading(),
            h5py.File(
                scratch,
                "w",
                libver=("v108" if is_modern else "earliest", "latest"),
                userblock_size=user_block,
                track_order=tracks_order(old.open("")),
            ) as file,
        ):
            bound_cache(file)
            patches = _Builder(old, file.id, items, places).build(configured_layers(texts.get("model_config")))
            write_attributes(old.file, file, texts)
        scratch.flush()
        yield patched(_Scratch(scratch), [(0, Range(contents, 0, user_block)), *patches])


def _is_risky(old: Hdf5File, items: Sequence[Item]) -> bool:
    """Whether there is more to carry over than names and plain ranges."""
    if old.names.others or any(item.copies is not None and not isinstance(item.value.data, Range) for item in items):
        return True
    keys = (*old.names.groups, *(key for item in items for key in {item.copies, item.replaces} if key is not None))
    return any(h5a.get_num_attrs(old.open(key)) for key in keys)


class _Scratch(Sized):
    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        super().__init__(os.fstat(self._descriptor).st_size)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = os.pread(self._descriptor, len(buffer), offset)


class _Builder:
    def __init__(self, old: Hdf5File, new: Any, items: Sequence[Item], places: Mapping[str, str]) -> None:
        self._old, self._new, self._items, self._places = old, new, items, places
        self._made = {""}
        self._patches: list[Patch] = []
        self._fates = {item.replaces: item.key for item in items if item.replaces is not None}

    def build(self, layers: Sequence[str] = ()) -> list[Patch]:
        """`layers` are those of a new configuration, in its order."""
        names, places = self._old.names, self._places
        groups = sorted((group for group in names.groups if group in places), key=lambda g: places[g].count("/"))
        for group in groups:
            self._make_group(places[group], tracks_order(self._old.open(group)))
        self._add_datasets()
        for other in names.others:
            self._add_other(other, places[other])
        lists = self._changed_lists(groups, layers)
        for group in groups:
            old, new = self._old.open(group), h5o.open(self._new, absolute(places[group]))
            changed = lists.get(group, {})
            stale = [part for name in changed for part in attributes.parts_of_list(old, name)]
            attributes.copy_attributes(old, new, group, stale)
            for name, entries in changed.items():
                attributes.write_list(new, name, entries)
        self._move_layer_names()
        return self._patches

    def _move_layer_names(self) -> None:
        """Keras 3 notes a layer's name on its `vars`. It goes along when the weights take another's place."""
        staying = {item.key for item in self._items if item.copies == item.key}
        moves = {
            parent(item.key): parent(item.copies)
            for item in self._items
            if item.copies and leaf(item.copies) == leaf(item.key)
            if leaf(parent(item.key)) == leaf(parent(item.copies)) == "vars"
            if staying.isdisjoint(join(parent(key), "0") for key in (item.key, item.copies))
        }
        old, new = self._old.file, h5py.Group(h5o.open(self._new, b"/"))
        for group in {*moves, *moves.values()} & self._made:
            new[absolute(group)].attrs.pop("name", None)
        for group, source in moves.items():
            if (name := old[absolute(source)].attrs.get("name")) is not None:
                new[absolute(group)].attrs["name"] = name

    def _make_group(self, key: str, is_ordered: bool = False) -> None:
        if key in self._made:
            return
        settings = h5p.create(h5p.GROUP_CREATE)
        settings.set_obj_track_times(False)
        if is_ordered:
            settings.set_link_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
            settings.set_attr_creation_order(h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED)
        for group in reversed([key, *ancestors(key)]):
            if group not in self._made:
                h5g.create(self._new, absolute(group), values.link_settings(group), settings)
                self._made.add(group)

    def _add_datasets(self) -> None:
        first_names = self._old.names.first_names
        written: dict[str, str] = {}
        for item in self._items:
            self._make_group(parent(item.key))
            if item.copies is not None and item.copies == item.replaces:
                # Names of one dataset stay so for as long as their values do.
                first = written.setdefault(first_names.get(item.copies, item.copies), item.key)
                if first != item.key:
                    self._link(item.key, first)
                    continue
            self._add_dataset(item)

    def _link(self, key: str, existing: str) -> None:
        self._new.links.create_hard(absolute(key), self._new, absolute(existing), lcpl=values.link_settings(key))

    def _add_dataset(self, item: Item) -> None:
        model_key = item.copies if item.replaces is None else item.replaces
        model = None if model_key is None else self._old.open(model_key)
        is_plain = isinstance(item.value.data, Range)
        if isinstance(item.value.data, Unreadable) and item.value.dtype.itemsize:
            item.value.data.verify()
        if item.copies is not None and not is_plain and (item.copies == model_key or not item.value.dtype.itemsize):
            self._copy(item.copies, item.key)
            return
        if (hole := values.add_dataset(self._new, item.key, item.value, model)) is not None:
            self._patches.append((hole, item.value.data))

    def _copy(self, old_key: str, key: str) -> None:
        """Copy an object from the old file, with its attributes and without recompressing it."""
        old = self._old.open(old_key)
        attributes.refuse_references(old.get_type() if isinstance(old, h5d.DatasetID) else old, old_key)
        for name in attributes.names_of(old):
            attributes.refuse_references(h5a.open(old, name).get_type(), old_key)
        h5o.copy(self._old.file.id, absolute(old_key), self._new, absolute(key), lcpl=values.link_settings(key))

    def _add_other(self, old_key: str, key: str) -> None:
        links, first = self._old.file.id.links, self._old.names.first_names.get(old_key)
        kind = links.get_info(absolute(old_key)).type
        self._make_group(parent(key))
        if kind == h5l.TYPE_SOFT:
            self._new.links.create_soft(absolute(key), links.get_val(absolute(old_key)))
        elif kind == h5l.TYPE_EXTERNAL:
            self._new.links.create_external(absolute(key), *links.get_val(absolute(old_key)))
        elif first is None:
            self._copy(old_key, key)
        elif first in self._places:
            self._link(key, self._places[first])

    def _changed_lists(self, groups: Sequence[str], layers: Sequence[str]) -> dict[str, dict[str, list[str]]]:
        """For each old group, its lists of layer and weight names that the edit changes."""
        moves = {LAYER_NAMES: self._places, WEIGHT_NAMES: self._fates}
        before = {
            (group, name): entries
            for group in groups
            for name in moves
            if (entries := attributes.read_list(self._old.open(group), name)) is not None
        }
        after = {
            (group, name): [
                key
                for entry in entries
                if (key := moves[name].get(join(group, entry))) and is_within(parent(key), self._places[group])
            ]
            for (group, name), entries in before.items()
        }
        weights = {self._places[group]: keys for (group, name), keys in after.items() if name == WEIGHT_NAMES}
        listed = after.get((LAYERS_GROUP, LAYER_NAMES), [])
        filled = {layer_of(item.key) for item in self._items if is_within(item.key, LAYERS_GROUP)}
        follows = bool(listed and layers) and filled.issubset(layers)
        added: dict[str, list[str]] = {layer: [] for layer in filled - weights.keys() if follows}
        old_keys = (join(group, e) for (group, name), found in before.items() if name == WEIGHT_NAMES for e in found)
        self._list_arrivals(weights | added, {key: place for place, key in enumerate(old_keys)})
        for layer, keys in added.items():
            entries = [key.removeprefix(f"{layer}/") for key in keys]
            attributes.write_list(h5o.open(self._new, absolute(layer)), WEIGHT_NAMES, entries)
        if follows:
            if state := weights.get(STATE_GROUP):
                state[:] = state_in_order(state, {item.key: item.value for item in self._items}, listed, layers)
            present = {*listed, *added}
            listed[:] = [layer for layer in layers if layer in present]
        changed: dict[str, dict[str, list[str]]] = {}
        for (group, name), keys in after.items():
            entries = [key.removeprefix(self._places[group]).removeprefix("/") for key in keys]
            if entries != before[group, name]:
                changed.setdefault(group, {})[name] = entries
        return changed

    def _list_arrivals(self, lists: Mapping[str, list[str]], ranks: Mapping[str, int]) -> None:
        """Append each new tensor to its layer's list of weights. `ranks` has the places in the old lists."""
        listed = {key for keys in lists.values() for key in keys}
        # A layer is loaded in the order of its list, so weights that come together keep theirs.
        for item in sorted(self._items, key=lambda item: ranks.get(item.replaces or item.copies or "", len(ranks))):
            layer = next((scope for scope in ancestors(item.key) if scope in lists), None)
            if layer is not None and item.key != item.replaces and item.key not in listed:
                lists[layer].append(item.key)
