"""The datasets of an HDF5 file, which may be the weights in a .keras archive."""

import copy
import hashlib
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from ckptfs import storage
from ckptfs.errors import Damaged, Refused
from ckptfs.formats import keyed
from ckptfs.formats.interface import Checkpoint, Copies, Location, Review
from ckptfs.formats.keras import ARCHIVE_SUFFIX, WEIGHTS_MEMBER, conventions
from ckptfs.formats.keras.attributes import LAYER_NAMES, names_of, read_list
from ckptfs.formats.keras.datasets import BFLOAT16
from ckptfs.formats.keras.hdf5 import Names
from ckptfs.formats.keras.layer_names import LayerNames, attributes_of
from ckptfs.formats.keras.metadata import as_attributes, read_metadata
from ckptfs.formats.keras.rebuild import Item, Patch, patched, rebuilt
from ckptfs.formats.keras.relink import is_only_a_link, links_to_move, relinked
from ckptfs.formats.keras.ties import tied_embeddings
from ckptfs.formats.keras.weight_map import INDEX_SUFFIX
from ckptfs.formats.keras.weights import Weights
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.zip.archive import Archive
from ckptfs.formats.zip.writer import ZipWriter
from ckptfs.messages import Message
from ckptfs.regexes import lazy_regex
from ckptfs.storage import Sink, Source
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming, decode, join, leaf, parent, scopes_of, unusual
from ckptfs.tensors.ranges import Concatenation, Range, Unreadable
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

# About what a dataset's header and its name in its group take.
_DATASET_OVERHEAD = 400
_CONFIG_MEMBER, _CONFIG_READ, _USES_AVERAGES = "config.json", 16 << 20, b'"use_ema": true'
_METADATA_MEMBER, _SAVED_BY_KERAS_2 = "metadata.json", lazy_regex(rb'"keras_version":\s*"2\.')


class KerasCheckpoint(Checkpoint):
    def __init__(self, location: Location, verify: bool) -> None:
        self.location, self.naming = location, Naming("/")
        file = storage.open_file(location.name)
        self.files, self.weights = [file], Weights(file, verify)
        self._archive, self._hdf5, self._by_key = self.weights.archive, self.weights.hdf5, self.weights.tensors
        with self._hdf5.reading():
            dialect = conventions.dialect_of(self._hdf5)
        notes, config = partial(attributes_of, self._hdf5), partial(_member, self._archive, _CONFIG_MEMBER)
        names = LayerNames(self._by_key, self._hdf5.names.groups, self.naming, notes, config)
        self.structure = self._dialect = replace(dialect, layer_names=names) if dialect.is_keras else dialect
        self.tensors = self._by_key  # where every key is its own path, one table does
        if unusual(self._by_key):
            self.tensors = {self.naming.path_of(key): tensor for key, tensor in self._by_key.items()}
        self.kind = "Keras archive" if self._archive else self._dialect.kind
        self.fingerprint = self._archive.fingerprint if self._archive else _fingerprint(file.version, self._by_key)
        self._new_members: Mapping[str, Source | None] = {}
        self._new_attributes: Mapping[str, str | None] = {}

    def members(self) -> Mapping[str, Source]:
        members = self._archive.members if self._archive else {}
        return {name: member.data() for name, member in members.items() if name != WEIGHTS_MEMBER and name[-1:] != "/"}

    def with_members(self, changes: Mapping[str, Source | None]) -> Checkpoint:
        if WEIGHTS_MEMBER in changes:
            raise Refused(WEIGHTS_MEMBER, "holds the tensors, and is no side file")
        if needed := [name for name in (_CONFIG_MEMBER, _METADATA_MEMBER) if name in changes and changes[name] is None]:
            raise Refused(needed[0], "Keras cannot load an archive without it")
        changed = copy.copy(self)
        changed._new_members = changes
        return changed

    @cached_property
    def _metadata(self) -> Mapping[str, Any]:
        with self._hdf5.reading():
            if self._archive or not names_of(self._hdf5.open("")):
                return {}
        self._hdf5.probe({"metadata": True})
        return read_metadata(self._hdf5)

    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        if self._archive:
            raise Refused(
                next(iter(changes)), f"an archive's metadata is under {_CONFIG_MEMBER}/ and {_METADATA_MEMBER}/"
            )
        changed = copy.copy(self)
        changed._new_attributes = as_attributes(changes)
        return changed

    def unaccounted(self) -> list[str]:
        return self.weights.unaccounted

    def findings(self) -> list[str]:
        found = []
        if links := self._hdf5.names.links:
            found.append(f"{self.location.name}: has links, which neither Keras nor ckptfs follows: {some(links)}")
        problems = self._mismatches(())
        return [*found, *(f"the weights do not match the model's configuration: {problem}" for problem in problems)]

    @property
    def _new_config(self) -> bytes | None:
        if member := self._new_members.get(_CONFIG_MEMBER):
            return bytes(member.read())
        return (self._new_attributes.get("model_config") or "").encode(errors="replace") or None

    def _mismatches(self, changes: Sequence[Change]) -> list[str]:
        """Between the weights after `changes` and the model's configuration as it is staged."""
        from ckptfs.formats.keras.config_check import mismatches

        config = self._new_config or self._member(_CONFIG_MEMBER)
        if self._dialect.has_config and not config:
            with self._hdf5.reading():
                config = "".join(read_list(self._hdf5.open(""), "model_config") or ()).encode(errors="replace")
        shapes = {keyed.key_at(self, path): tensor.shape for path, tensor in apply(self.tensors, changes).items()}
        return [] if self._hdf5.names.links else mismatches(config, shapes, self._dialect.is_legacy)

    def _load_warnings(self, changes: Sequence[Change]) -> list[str]:
        has_config = self._archive is not None or self._dialect.has_config
        warnings = list(self._dialect.warnings(self.tensors, changes, has_config))
        if has_config and (warnings or self._new_config) and (problems := self._mismatches(changes)):
            problem = f"load_model will fail, or leave weights unused: {problems[0]}"
            return [
                Message(problem, hint="Change the rest to match, or use load_weights on a model built by your code")
            ]
        return [] if self._new_config else warnings

    def copies(self) -> Sequence[Copies]:
        return self._ties

    @cached_property
    def _ties(self) -> list[Copies]:
        return list(tied_embeddings(self.tensors, self._dialect)) if self._dialect.is_keras else []

    def left_behind(self, target: Location | None) -> list[str]:
        found = []
        if self._archive and not (target and self._archive_for(target)):
            names = [name for name in self._archive.members if name != WEIGHTS_MEMBER and not name.endswith("/")]
            found.append(f"the model's configuration and the archive's other members ({some(names)})")
        if target is None:
            with self._hdf5.reading():
                names = [name for name in map(decode, names_of(self._hdf5.open(""))) if name != LAYER_NAMES]
            if names:
                what = "model's configuration and the other" if self._dialect.has_config else "file's"
                found.append(f"the {what} HDF5 attributes ({some(names, most=6)})")
            if links := self._hdf5.names.links:
                found.append(f"the HDF5 links ({some(links)})")
        return found

    def review(self, changes: Sequence[Change]) -> Review:
        refusals = keyed.refusals(self, changes, self._unstorable)
        for change in changes:
            is_odd = change.value and ("%" in change.path or "." in change.path)
            if is_odd and any(name in ("", ".") or {"/", "\0"} & set(name) for name in self._names(change)):
                refusals.append(
                    Message(change.path, "a name in HDF5 is not empty or a dot, and has no / or NUL", "Rename it")
                )
        if not refusals and any(change.op in ("added", "renamed") for change in changes):
            refusals += self._collisions(changes)
        warnings = [] if refusals else self._load_warnings(changes)
        state = [
            change.path
            for change in changes
            if change.op == "deleted" and self._dialect.role(change.path) == "optimizer"
        ]
        # State that goes with its layer is no loss.
        is_alone = len(state) == sum(change.op == "deleted" for change in changes)
        is_lost = state and (is_alone or len(state) == sum(self._dialect.role(p) == "optimizer" for p in self.tensors))
        if is_lost and (any(map(conventions.AVERAGE_NAME.search, state)) or self._uses_averages):
            warnings.append(
                "the optimizer's state includes moving averages (use_ema), and Keras loads all of it or none. "
                "To keep them, first copy them over the weights"
            )
        if (narrowed := self._new_bfloat16(changes)) and self._may_be_from_tf_keras:
            warnings.append(
                Message(
                    some(narrowed), "tf_keras may have saved this file, and cannot load bfloat16", "Only Keras 3 will"
                )
            )
        return Review(changes, warnings, refusals, list(self._unloadable(changes)))

    def _unloadable(self, changes: Sequence[Change]) -> Iterator[str]:
        """HDF5 holds these values, and so may another format, but the Keras that the file is for would fail on them."""
        if not self._dialect.is_keras:
            return
        narrowed = self._new_bfloat16(changes)
        if narrowed and (self._dialect.is_legacy or _SAVED_BY_KERAS_2.search(self._member(_METADATA_MEMBER))):
            reason = (
                "no Keras loads bfloat16 from a legacy .h5 file"
                if self._dialect.is_legacy
                else "tf_keras saved this archive, and cannot load bfloat16"
            )
            yield Message(some(narrowed), reason, "Undo that and use float16, or use convert to write another format")
        texts = (change for change in changes if change.value and change.value.dtype.kind == "string")
        if paths := [change.path for change in texts if change.origin and self.tensors[change.origin].dtype.itemsize]:
            yield Message(some(paths), "Keras cannot load strings into a variable of numbers", "Write numbers")

    def _new_bfloat16(self, changes: Sequence[Change]) -> list[str]:
        return [
            change.path
            for change in changes
            if change.value and change.value.dtype is BFLOAT16
            if change.origin is None or self.tensors[change.origin].dtype is not BFLOAT16
        ]

    @cached_property
    def _may_be_from_tf_keras(self) -> bool:
        """Whether this could be tf_keras's .weights.h5. Such a file does not say which Keras saved it."""
        if self._archive or self._dialect.is_legacy or not self._dialect.is_keras:
            return False
        with self._hdf5.reading():
            return not conventions.names_its_layers(self._hdf5)

    @cached_property
    def _uses_averages(self) -> bool:
        """An archive numbers its optimizer's tensors, so only its config tells."""
        return _USES_AVERAGES in self._member(_CONFIG_MEMBER)

    def _member(self, name: str) -> bytes:
        return _member(self._archive, name)

    def _names(self, change: Change) -> list[str]:
        return self.naming.components(change.path)

    def _unstorable(self, key: str, value: Tensor) -> str | None:
        is_foreign = value.dtype.kind == "opaque" or (value.dtype.is_widened and value.dtype is not BFLOAT16)
        return keyed.lacks_dtype("HDF5", value) if is_foreign and not keyed.is_own(self._by_key, value) else None

    def _renamed_group(self, changes: Sequence[Change]) -> tuple[str, str] | None:
        """Its old and new key, if `changes` only give one group a free name, and everything has just one."""
        names, scopes = self._hdf5.names, keyed.renamed_scope(self.tensors, changes)
        if not scopes or names.others or names.first_names:
            return None
        return None if scopes[1] in names.groups or scopes[1] in self._by_key else scopes

    def _collisions(self, changes: Sequence[Change]) -> Iterator[str]:
        if self._renamed_group(changes):
            return
        items = self._items(changes)
        keys, places = {item.key for item in items}, self._places(items) if self._hdf5.names.others else {}
        links = {places[other] for other in self._hdf5.names.others}
        scopes = scopes_of((*keys, *links))
        for key in sorted(keys & scopes):
            yield Message(self.naming.path_of(key), "in HDF5 a name cannot be both a tensor and a scope", "Rename one")
        for key in sorted(links & (keys | scopes)):
            yield Message(self.naming.path_of(key), "the file has a link of this name", "Choose another")

    def _items(self, changes: Sequence[Change]) -> list[Item]:
        origins = {change.path: change.origin for change in changes}
        items = []
        for path, value in apply(self.tensors, changes).items():
            origin = origins.get(path, path)
            copies = value.key if keyed.is_own(self._by_key, value) else None
            replaces = None if origin is None else self.tensors[origin].key
            items.append(Item(keyed.key_at(self, path), value, copies, replaces))
        return items

    def _places(self, items: Sequence[Item]) -> dict[str, str]:
        fates: dict[str, str | None] = dict.fromkeys(self._by_key)
        fates |= {item.replaces: item.key for item in items if item.replaces is not None}
        return regroup(self._hdf5.names, fates, {item.key for item in items})

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if reason := next(self._unloadable(changes), None):
            raise Refused(reason)
        location, archive = target or self.location, self._archive_for(target)
        patches = None if compact or self._new_attributes else self._patches(changes)

        def write(sink: Sink) -> None:
            self.weights.verify()
            with self._new_weights(changes, patches, location.directory, compact) as weights:
                if archive:
                    _write_archive(sink, archive, {**self._new_members, WEIGHTS_MEMBER: weights})
                else:
                    for part in weights.parts:
                        sink.copy(part)

        size = (self.files[0].size if archive else self.weights.contents.size) + self._growth(changes)
        size += sum(data.size for data in self._new_members.values() if data is not None)
        return Publication("written" if target else "rewritten", [Output(location.anchor, max(size, 0), write)])

    def _archive_for(self, target: Location | None) -> Archive | None:
        """The archive to write the weights into. None if `target` is to be a bare HDF5 file."""
        name = target.anchor.lower() if target else ""
        if target and name.endswith(INDEX_SUFFIX):
            raise Refused(target.name, "only Keras can split weights into shards", "Name an .h5 file")
        if target and name.endswith(ARCHIVE_SUFFIX) and not self._archive:
            raise Refused(target.name, f"only Keras can make a {ARCHIVE_SUFFIX} archive from HDF5", "Name an .h5 file")
        return None if name.endswith((".h5", ".hdf5")) else self._archive

    def _growth(self, changes: Sequence[Change]) -> int:
        """At most this much: a compressed tensor that goes may free little."""
        gained = sum(change.value.nbytes + _DATASET_OVERHEAD for change in changes if change.value)
        old = (self.tensors[change.origin].data for change in changes if change.origin is not None)
        return gained - sum(data.size for data in old if isinstance(data, Range))

    def _patches(self, changes: Sequence[Change]) -> list[Patch] | None:
        """If every change is a new value that fits the old one's bytes, the rest of the file can stay as it is."""
        if any(change.op != "modified" for change in changes):
            return None
        if keyed.arrivals(self, changes) and self._dialect.is_keras and not self._dialect.is_legacy:
            return None  # the names of layers have to follow
        patches = []
        for change in changes:
            old = self.tensors.get(change.path)
            if not old or not change.value or old.key in self.weights.sharing_bytes:
                return None
            if not isinstance(old.data, Range) or change.value.describe() != old.describe():
                return None
            patches.append((old.data.start, change.value.data))
        return patches

    def _new_weights(
        self, changes: Sequence[Change], patches: list[Patch] | None, directory: str, compact: bool
    ) -> AbstractContextManager[Concatenation]:
        if patches is not None:
            return nullcontext(patched(self.weights.contents, patches))
        while not (storage.is_remote(directory) or storage.stat(directory)):  # a new directory appears last
            directory = posixpath.dirname(directory)
        if not compact and self._only_renames(changes) and (moves := self._links_to_move(changes)):
            self.metadata()  # raises if the root's attributes are damaged, as laying the file out would
            return nullcontext(relinked(self._hdf5, self.weights.contents, moves))
        items = self._items(changes)
        return rebuilt(self.weights, items, self._places(items), directory, self._new_attributes)

    def _links_to_move(self, changes: Sequence[Change]) -> dict[str, str] | None:
        if group := self._renamed_group(changes):
            with self._hdf5.reading():
                return dict([group]) if is_only_a_link(self._hdf5, *group) else None
        items = self._items(changes)
        places, fates = self._places(items), {item.replaces or "": item.key for item in items}
        del items
        with self._hdf5.reading():
            return links_to_move(self._hdf5, places, fates)

    def _only_renames(self, changes: Sequence[Change]) -> bool:
        """Whether the changes only give new names, in a whole file that has no lists of them."""
        if self._new_attributes or self._dialect.is_legacy:
            return False
        if not all(c.op == "renamed" and c.value is self.tensors[c.origin or ""] for c in changes):
            return False
        return not (self.unaccounted() or any(isinstance(tensor.data, Unreadable) for tensor in self.tensors.values()))


def _fingerprint(version: str, tensors: Mapping[str, Tensor]) -> str:
    forms = {(tensor.dtype, tensor.shape): tensor for tensor in tensors.values()}
    described = {form: tensor.describe() for form, tensor in forms.items()}
    # Of the `ascii` of a list of the version and then pairs, a part at a time.
    digest = hashlib.sha256(f"[{version!a}".encode())
    pairs = ((key, described[tensor.dtype, tensor.shape]) for key, tensor in tensors.items())
    while part := list(islice(pairs, 1024)):
        digest.update(f", {ascii(part)[1:-1]}".encode())
    digest.update(b"]")
    return digest.hexdigest()


def _member(archive: Archive | None, name: str) -> bytes:
    """The start of one of an archive's JSON members; nothing if it is absent or damaged."""
    member = archive.members.get(name) if archive else None
    with suppress(Damaged):
        return bytes(member.unchecked().read(0, _CONFIG_READ)) if member else b""
    return b""


def _write_archive(sink: Sink, archive: Archive, new: Mapping[str, Source | None]) -> None:
    """The archive with `new` bytes for some members. None removes one."""
    writer = ZipWriter(sink)
    for name in {**archive.members, **new}:
        member = archive.members.get(name)
        if member and name not in new:
            writer.copy(member)
        elif (data := new[name]) is not None:
            writer.add(name, data, bool(member and member.is_deflated))
    writer.finish(archive.comment)


def regroup(names: Names, fates: Mapping[str, str | None], keys: Collection[str]) -> dict[str, str]:
    """The new key of each group or link that stays.

    `fates` has the new key of each old tensor, or None. `keys` are all that the new file has, added ones too.
    """
    needed = scopes_of(keys)
    destinations, taken = _destinations(fates), set(names.groups)
    places = {"": ""}
    for group in islice(names.groups, 1, None):
        if group in destinations:
            place = _place_of_filled(group, destinations[group], taken, needed)
        else:
            place = join(places[parent(group)], leaf(group)) if parent(group) in places else None
        if place is not None and place not in keys and (place == group or place not in taken):
            places[group] = place
            taken.add(place)
    for other in names.others:
        places[other] = join(places.get(parent(other), parent(other)), leaf(other))
    return places


def _destinations(fates: Mapping[str, str | None]) -> dict[str, set[str]]:
    """For each group that had tensors: the groups that are as far above those tensors now."""
    destinations: dict[str, set[str]] = {}
    for group, new in fates.items():
        while group := parent(group):
            new, found = None if new is None else parent(new), destinations.get(group)
            if found is not None and (new is None or new in found):
                break  # another tensor has gone on from here
            found = destinations.setdefault(group, set())
            if new is not None:
                found.add(new)
    return destinations


def _place_of_filled(group: str, destinations: set[str], taken: set[str], needed: set[str]) -> str | None:
    if len(destinations) == 1 and destinations.isdisjoint(taken):
        return next(iter(destinations))
    return group if group in needed else None
