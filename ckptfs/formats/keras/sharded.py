"""A .weights.json and the HDF5 files that it lists, as one checkpoint. A tensor stays in its shard, even if renamed."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfs import storage
from ckptfs.errors import Damaged, Refused
from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.keras.checkpoint import KerasCheckpoint
from ckptfs.formats.keras.conventions import Dialect
from ckptfs.formats.keras.layer_names import LayerNames, attributes_of
from ckptfs.formats.keras.weight_map import INDEX_SUFFIX, WeightMap, shard_name, unaliased
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming, parent, scopes_of
from ckptfs.tensors.tensor import Tensor


def _attributes(shards: Iterable[KerasCheckpoint]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for shard in shards:
        found |= attributes_of(shard.weights.hdf5)
    return found


class ShardedCheckpoint(Checkpoint):
    kind = "Keras HDF5 weights, sharded"

    def __init__(self, location: Location, verify: bool) -> None:
        self.location, self.naming = location, Naming("/")
        index = storage.open_file(location.name)
        self._map, self._first = WeightMap.read(index), shard_name(location.anchor, 0)
        names = self._map.shards
        if self._first not in map(unaliased, names) and (not names or storage.stat(location.path(self._first))):
            names.insert(0, self._first)
        self._shards = {name: self._open(name, verify) for name in names}
        # The shard of each path.
        self._homes: dict[str, str] = {}
        tensors: dict[str, Tensor] = {}
        for name, shard in self._shards.items():
            shard.naming = self.naming
            for key, tensor in shard.weights.tensors.items():
                if (other := self._homes.setdefault(path := self.naming.path_of(key), name)) != name:
                    raise Damaged(location.name, f"{path} is in both {other} and {name}", "Copy the whole set again")
                tensors[path] = tensor
        self.tensors, self.files = tensors, [index, *(shard.files[0] for shard in self._shards.values())]
        groups = sorted({group for shard in self._shards.values() for group in shard.weights.hdf5.names.groups})
        by_key = {tensor.key or "": tensor for tensor in tensors.values()}
        layer_names = LayerNames(by_key, groups, self.naming, partial(_attributes, self._shards.values()))
        self.structure = self._dialect = Dialect(self.kind, layer_names=layer_names)
        listing = ascii([index.version, *(shard.fingerprint for shard in self._shards.values())])
        self.fingerprint = hashlib.sha256(listing.encode()).hexdigest()

    def _open(self, name: str, verify: bool) -> KerasCheckpoint:
        if not storage.stat(path := self.location.path(name)):
            raise Damaged(self.location.name, f"its shard {name} is missing", "Copy or download it again")
        return KerasCheckpoint(self.location.format.target(path), verify)

    def unaccounted(self) -> list[str]:
        return [reason for shard in self._shards.values() for reason in shard.unaccounted()]

    def findings(self) -> list[str]:
        found = [finding for shard in self._shards.values() for finding in shard.findings()]
        if not storage.stat(self.location.path(self._first)):
            found.append(f"{self._first}: is missing, and Keras opens it by that name")
        unlisted = (p for p, name in self._homes.items() if name not in self._map.groups.get(self._group(p), ()))
        return found + [f"{path}: the weight_map does not lead to it, so Keras may not find it" for path in unlisted]

    def review(self, changes: Sequence[Change]) -> Review:
        reviews = [self._shards[name].review(own) for name, own in self._by_shard(changes).items()]
        refusals = [reason for review in reviews for reason in review.refusals]
        if any(change.op in ("added", "renamed") for change in changes) and not refusals:
            after = apply(self.tensors, changes)
            refusals += (
                Message(path, "in HDF5 a name cannot be both a tensor and a scope", "Rename one")
                for path in sorted(after.keys() & scopes_of(after))
            )
        in_place = [reason for review in reviews for reason in review.refusals_in_place]
        return Review(changes, list(self._dialect.warnings(self.tensors, changes, False)), refusals, in_place)

    def _group(self, path: str) -> str:
        return "/" + parent(self.naming.key_of(path))

    def _by_shard(self, changes: Sequence[Change]) -> dict[str, list[Change]]:
        """A new tensor goes to a shard that has its group, or else to the last."""
        of_scope, last = {parent(path): name for path, name in self._homes.items()}, list(self._shards)[-1]
        found: dict[str, list[Change]] = {}
        for change in changes:
            name = self._homes[change.origin] if change.origin else of_scope.get(parent(change.path), last)
            found.setdefault(name, []).append(change)
        return found

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if target and not target.anchor.endswith(INDEX_SUFFIX):
            return self._as_one_file(changes, target)
        location, by_shard = target or self.location, self._by_shard(changes)
        contents = {name: apply(shard.tensors, by_shard.get(name, ())) for name, shard in self._shards.items()}
        kept = [name for at, name in enumerate(contents) if contents[name] or name == self._first or not at]
        new_names = {name: shard_name(location.anchor, at) if target else name for at, name in enumerate(kept)}
        outputs = [
            replace(self._shards[name].write(by_shard.get(name, ()), None, compact).outputs[0], name=new)
            for name, new in new_names.items()
            if target or compact or name in by_shard
        ]
        new_map = self._map_of({new: contents[name] for name, new in new_names.items()})
        written = [output.name for output in outputs]
        detour = new_map.detour(location, written) if written and storage.stat(location.name) else None
        before = location.format.occupants(location) if target else list(self._shards)
        obsolete = [name for name in before if name not in (location.anchor, *new_names.values())]
        outputs.append(Output.of(location.anchor, new_map.encode()))
        return Publication("written" if target else "rewritten", outputs, detour=detour, obsolete=obsolete)

    def _map_of(self, contents: Mapping[str, Mapping[str, Tensor]]) -> WeightMap:
        groups: dict[str, list[str]] = {}
        for name, tensors in contents.items():
            for group in dict.fromkeys(map(self._group, tensors)):
                groups.setdefault(group, []).append(name)
        metadata = self._map.document.get("metadata")
        size = sum(tensor.nbytes for tensors in contents.values() for tensor in tensors.values())
        totals = {**(metadata if isinstance(metadata, dict) else {}), "total_size": size}
        return WeightMap({**self._map.document, "metadata": totals}, groups)

    def _as_one_file(self, changes: Sequence[Change], target: Location) -> Publication:
        """The first shard, with all the other tensors added."""
        if not target.anchor.lower().endswith((".h5", ".hdf5")):
            raise Refused(target.name, "cannot hold sharded Keras weights", f"Name a {INDEX_SUFFIX} or an .h5 file")
        first, after = next(iter(self._shards.values())), apply(self.tensors, changes)
        merged = [Change("deleted", path, path, None) for path in first.tensors if path not in after]
        for path, value in after.items():
            if path not in first.tensors:
                merged.append(Change("added", path, None, value))
            elif value is not first.tensors[path]:
                merged.append(Change("modified", path, path, value))
        return first.write(merged, target, True)
