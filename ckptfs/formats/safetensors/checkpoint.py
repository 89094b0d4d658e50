"""A lone file or a sharded set, and which of its files a change must rewrite."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptfs import storage
from ckptfs.errors import FormatError, NotFound, Refused
from ckptfs.formats import keyed
from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.metadata import REMOVED, keys_of, path_of
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.safetensors.dtypes import bits_of
from ckptfs.formats.safetensors.filenames import SUFFIX, shard_name, stem_of
from ckptfs.formats.safetensors.header import Metadata, has_slices, with_sharding_note
from ckptfs.formats.safetensors.index import UNKNOWN, Index, lost_tensor, read_index
from ckptfs.formats.safetensors.shard import Shard
from ckptfs.formats.safetensors.writer import (
    NEW_METADATA,
    FileContents,
    Item,
    file_output,
    split,
    unfit_key,
    unstorable,
    write_new,
    write_set,
)
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.ranges import Range
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some

# For each file, the tensors that it is to hold, by key.
Layout = dict[str, dict[str, Tensor]]


class _OneHome(dict[str, str]):
    """The file of each key, where there is only one. It holds no keys, so it can only be subscripted."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __missing__(self, key: str) -> str:
        return self._name


class SafetensorsCheckpoint(Checkpoint):
    metadata_is_text = True

    def __init__(self, location: Location, is_sharded: bool, raw: bool) -> None:
        self.location, self._raw = location, raw
        # By key, for every file.
        self._new_metadata: dict[str, Any] = {}
        anchor = storage.open_file(location.name)
        self.files: list[storage.File] = [anchor]
        self._index = read_index(anchor) if is_sharded else None
        self._shards: dict[str, Shard] = {} if self._index else {location.anchor: Shard(anchor)}
        # Why each file that cannot serve all its tensors cannot.
        self._damage: dict[str, str] = {}
        if self._index:
            self._open_shards(self._index)
        self._damage |= {name: shard.damage for name, shard in self._shards.items() if shard.damage}
        # Loaders take all that a listed shard holds, whether the index names it or not.
        self._homes: dict[str, str] = {} if self._index else _OneHome(location.anchor)
        for name, shard in self._shards.items() if self._index else ():
            self._homes |= dict.fromkeys(shard.header.entries, name)
        self._by_key: dict[str, Tensor] = {}
        if self._index and self._index.weight_map != self._homes:
            self._homes |= self._index.weight_map
            self._by_key = {key: self._tensor(key) for key in self._homes}
        else:
            if self._index:
                self._index.document["weight_map"] = self._homes  # which spares a second copy of every key
            for shard in self._shards.values():
                self._by_key |= shard.tensors()
        self.naming = Naming("/") if raw else Naming.for_dotted(self._by_key)
        self.tensors = dict(zip(self.naming.paths_of(self._by_key), self._by_key.values(), strict=True))
        self.kind = "safetensors, sharded" if self._index else "safetensors"
        self.damage = list(self._damage.values())
        self.is_wrecked = bool(self._damage) and self._damage.keys() >= self._shards.keys()
        self.fingerprint = self._fingerprint()
        self.has_slices = any(has_slices(name, shard.header.metadata) for name, shard in self._shards.items())

    def _open_shards(self, index: Index) -> None:
        listed: dict[str, list[str]] = {name: [] for name in index.shard_names}
        for key, name in index.weight_map.items():
            listed[name].append(key)
        for name, keys in listed.items():
            path = self.location.path(name)
            try:
                self.files.append(file := storage.open_file(path, among=len(listed)))
                shard = self._shards[name] = Shard(file)
            except NotFound:
                lost = counted(len(keys), "tensor")
                self._damage[name] = Message(
                    path, f"this shard is missing, so {lost} cannot be read", "Copy or download it"
                )
            except FormatError as error:
                self._damage[name] = str(error)
            else:
                if absent := [key for key in keys if key not in shard.header.entries]:
                    self._damage[name] = Message(
                        path, f"lacks {some(absent)}, which the index puts there", "Copy or download both again"
                    )

    def _shard_of(self, key: str) -> Shard | None:
        shard = self._shards.get(self._homes[key])
        return shard if shard and key in shard.header.entries else None

    def _tensor(self, key: str) -> Tensor:
        if shard := self._shard_of(key):
            return shard.tensor(key)
        return lost_tensor(key, self._damage[self._homes[key]])

    def _fingerprint(self) -> str:
        """The format has no checksums, so only a file's version tells that its values are the same."""
        hasher = hashlib.sha256()
        for piece in self._index.pieces() if self._index else ():
            hasher.update(piece)
        hasher.update(ascii([file.version for file in self.files]).encode())
        for shard in self._shards.values():
            hasher.update(shard.header.digest)
        return hasher.hexdigest()

    def left_behind(self, target: Location | None) -> list[str]:
        """The metadata that is not carried over. `format` does not count: every new file gets its own."""
        keys = {key for shard in self._shards.values() for key in shard.header.metadata or ()} - {"format"}
        return [f"the metadata ({some(sorted(keys), most=6)})"] if keys and not target else []

    def metadata(self) -> Mapping[str, Any]:
        """Of a set, what any of its files has."""
        maps = (shard.header.metadata or {} for shard in self._shards.values())
        return {path_of([key]): value for found in maps for key, value in found.items()}

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        if nested := [path for path in changes if "/" in path]:
            raise Refused(nested[0], "safetensors metadata has no scopes", "For a slash in a key, write %2F")
        changed = copy.copy(self)
        changed._new_metadata = {keys_of(path)[0]: value for path, value in changes.items()}
        return changed

    def _changed(self, metadata: Metadata) -> Metadata:
        if not self._new_metadata:
            return metadata
        merged = {**(metadata or {}), **self._new_metadata}
        # Some versions of transformers take an empty map for one that lacks `format`, and accept none at all.
        return {key: value for key, value in merged.items() if value is not REMOVED} or None

    def review(self, changes: Sequence[Change]) -> Review:
        if not (changes or self._new_metadata):
            return Review(changes)
        refusals = keyed.refusals(self, changes, self._unstorable)
        return Review(changes, list(self._naming_warnings(changes)), refusals, list(self._obstacles(changes)))

    def _unstorable(self, key: str, value: Tensor) -> str | None:
        if not keyed.is_own(self._by_key, value):
            return unstorable(key, value)
        if self._damage and self._is_lost(value):
            return "its bytes are lost, and safetensors cannot move it without them. Replace or remove it"
        return unfit_key(key)

    def _is_lost(self, value: Tensor) -> bool:
        if not self._damage or value.key is None or not keyed.is_own(self._by_key, value):
            return False
        shard = self._shard_of(value.key)
        return shard is None or shard.is_lost(shard.header.entries[value.key])

    def _naming_warnings(self, changes: Sequence[Change]) -> Iterator[str]:
        if (
            self.naming.separator == "."
            and "/" not in "".join(self._by_key)
            and not any("%" in c.path for c in changes)
        ):
            return  # no key has or gets a slash
        if not self._raw and any(change.op != "modified" for change in changes):
            separator = Naming.for_dotted(keys := keyed.after(self, changes)).separator
            if separator != self.naming.separator and any("/" in key for key in keys):
                yield f"after the commit, keys will split into directories at {separator!r}, so paths will differ"

    def _obstacles(self, changes: Sequence[Change]) -> Iterator[str]:
        if not self._damage and (not self._index or all(name.endswith(SUFFIX) for name in self._shards)):
            return
        layout = self._layout(changes)
        for name in self._outdated(layout, changes):
            if any(map(self._is_lost, layout[name].values())):
                yield f"{self._damage.get(name, name)}, or replace or remove its lost tensors: it must be rewritten"
            elif self._index and not name.endswith(SUFFIX):
                yield Message(
                    name, f"a shard is replaced only if its name ends in {SUFFIX}", phrase("Use: `commit --to PATH`")
                )

    def _layout(self, changes: Sequence[Change]) -> Layout:
        """A tensor stays in its file, also when it moves or changes. New ones go to the smallest whole file."""
        layout: Layout = {name: {} for name in sorted({*self._shards, *self._damage})}
        whole = [name for name in self._shards if name not in self._damage]
        fallback = next(iter(layout), shard_name(stem_of(self.location.anchor), 1, 1))
        spare = min(whole, key=lambda name: self._shards[name].file.size, default=fallback)
        moved = {change.origin: change for change in changes if change.origin is not None}
        for path, tensor in self.tensors.items():
            key, change = tensor.key or "", moved.get(path)
            if change is None:
                layout[self._homes[key]][key] = tensor
            elif change.value:
                layout[self._homes[key]][key if change.path == path else self.key_for(change.path)] = change.value
        for change in changes:
            if change.origin is None and change.value:
                layout.setdefault(spare, {})[keyed.key_at(self, change.path)] = change.value
        return layout

    def _outdated(self, layout: Layout, changes: Sequence[Change]) -> list[str]:
        """The files to rewrite: those that hold a changed key, before or after the changes, or get other metadata."""
        touched = {self.tensors[change.origin].key or "" for change in changes if change.origin is not None}
        if layout.keys() <= (names := set(map(self._homes.__getitem__, touched))):
            return list(layout)
        touched |= {keyed.key_at(self, change.path) for change in changes}
        names |= {self._homes[key] for key in touched if key in self._homes}
        names |= {name for name, shard in self._shards.items() if not touched.isdisjoint(shard.header.entries)}
        if self._new_metadata:
            names |= self._damage.keys()
            maps = {name: shard.header.metadata for name, shard in self._shards.items()}
            names |= {name for name, found in maps.items() if self._changed(found) != found}
        return [name for name, tensors in layout.items() if name in names or not touched.isdisjoint(tensors)]

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        location, layout = self.location, self._layout(changes)
        if target:
            plans = [self._plan(name, tensors) for name, tensors in layout.items()]
            return write_new(target, plans, self._index or Index(), self._parameters(changes))
        if not self._index:
            plan = self._plan(location.anchor, layout.pop(location.anchor))
            return Publication("rewritten", [file_output(location, location.anchor, plan)])
        outdated = self._outdated(layout, changes)
        if compact:
            outdated += (name for name, shard in self._shards.items() if not shard.is_tiled() and name not in outdated)
        rewritten = {name: self._plan(name, layout[name]) for name in outdated if layout[name]}
        weight_map = {key: name for name, tensors in layout.items() for key in tensors}
        totals = self._parameters(changes) | self._size(layout)
        publication = write_set(location, rewritten, self._index, weight_map, totals)
        return replace(publication, obsolete=[name for name in outdated if not layout[name]])

    def patch(self, changes: Sequence[Change]) -> Publication:
        from ckptfs.formats.safetensors.patch import file_patch

        layout, former, patches = self._layout(changes), self._layout([]), []
        for name in self._outdated(layout, changes):
            if name in self._damage:
                raise Refused(self._damage[name])
            patches.append(file_patch(name, self._shards[name], list(former[name]), self._plan(name, layout[name])))
        if not self._index:
            return Publication("patched", [], patches=patches)
        weight_map = {key: name for name, tensors in layout.items() for key in tensors}
        text = self._index.updated(weight_map, self._parameters(changes) | self._size(layout))
        index = [] if text == self._index.text else [Output.of(self.location.anchor, text)]
        return Publication("patched", [], after=index, patches=patches)

    def write_sharded(self, changes: Sequence[Change], target: Location, max_shard_size: int) -> Publication:
        """Every new shard gets the metadata of all the old ones."""
        metadata = dict(NEW_METADATA)
        for shard in self._shards.values():
            metadata.update(shard.header.metadata or {})
        items = [self._item(keyed.key_at(self, path), value) for path, value in apply(self.tensors, changes).items()]
        plans = [FileContents(group, self._noted(metadata, group)) for group in split(items, max_shard_size)]
        return write_new(target, plans, self._index or Index(), self._parameters(changes))

    def _plan(self, name: str, tensors: dict[str, Tensor]) -> FileContents:
        items = [self._item(key, value) for key, value in tensors.items()]
        model = self._shards.get(name) or next(iter(self._shards.values()), None)
        if model is None:
            return FileContents(items, None)
        return FileContents(items, self._noted(model.header.metadata, items), model.header.alignment)

    def _noted(self, metadata: Metadata, items: Sequence[Item]) -> Metadata:
        metadata = self._changed(metadata)
        return metadata if self.has_slices else with_sharding_note(metadata, ((item.key, item.entry) for item in items))

    def _item(self, key: str, value: Tensor) -> Item:
        if self._damage and self._is_lost(value):
            value.data.verify()  # a loss must show before anything is written
        if (old := value.key) is not None and self._by_key.get(old) is value and (shard := self._shard_of(old)):
            return Item(key, shard.header.entries[old], value.data if type(value.data) is Range else shard.stored(old))
        return Item.new(key, value)

    def _parameters(self, changes: Sequence[Change]) -> dict[str, int]:
        """Writers leave buffers out of this count, so it can be adjusted but not made anew."""
        old = self._index.total("total_parameters") if self._index else None
        if old is None:
            return {}
        gained = sum(change.value.count for change in changes if change.value)
        lost = sum(self.tensors[change.origin].count for change in changes if change.origin is not None)
        return {"total_parameters": max(old + gained - lost, 0)}

    def _size(self, layout: Layout) -> dict[str, int]:
        values = [value for tensors in layout.values() for value in tensors.values()]
        if any(value.dtype is UNKNOWN for value in values):
            return {}
        return {"total_size": sum(value.count * bits_of(value.dtype) // 8 or value.nbytes for value in values)}

    def dead_bytes(self) -> int:
        return sum(shard.dead_bytes() for shard in self._shards.values())

    def unaccounted(self) -> list[str]:
        found = []
        for name, shard in self._shards.items():
            found += shard.unaccounted()
            if hidden := [
                key for key in shard.header.entries if self._homes[key] != name and self._differs(shard, key)
            ]:
                found.append(f"{shard.file.path}: has another value than the one in another shard for {some(hidden)}")
        return found

    def _differs(self, shard: Shard, key: str) -> bool:
        """Whether a second copy of a tensor is more than a repetition of the one that is shown."""
        other, shown = shard.tensor(key), self._by_key[key]
        if self._is_lost(shown) or shard.is_lost(shard.header.entries[key]) or other.describe() != shown.describe():
            return True
        return any(bytes(a) != bytes(b) for a, b in zip(other.data.chunks(), shown.data.chunks(), strict=False))

    def findings(self) -> list[str]:
        return list(self._findings())

    def _findings(self) -> Iterator[str]:
        for name, shard in self._shards.items():
            path, keys = shard.file.path, shard.header.entries
            if not shard.is_tiled() and not shard.unaccounted():
                yield Message(
                    path, "has gaps or overlaps, so safetensors will not load it", phrase("Run: `commit --compact`")
                )
            if self._index and (unlisted := [key for key in keys if self._index.weight_map.get(key) != name]):
                yield f"{path}: holds {some(unlisted)}, which the index does not put there"
        if self._index:
            for name in self.location.format.occupants(self.location):
                if name != self.location.anchor and name not in self._shards and name not in self._damage:
                    yield f"{self.location.path(name)}: is named like a part of this set, but is not in its index"
