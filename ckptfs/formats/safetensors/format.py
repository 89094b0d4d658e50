"""safetensors as a Format: telling which checkpoint a file or directory names."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.directory import files_in, only_one
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.interface import Checkpoint, Contents, Location, Options
from ckptfs.formats.publication import Detour, Publication
from ckptfs.formats.safetensors.filenames import INDEX_MARK, INDEX_SUFFIX, SUFFIX, shard_stem, stem_of, unaliased
from ckptfs.formats.safetensors.header import starts_as_header
from ckptfs.formats.safetensors.index import read_index

# Hugging Face's libraries load these in preference to weights of any other format beside them.
_MODEL_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")


class SafetensorsFormat(DiscoverableFormat):
    name = "safetensors"
    extensions = (SUFFIX, INDEX_SUFFIX)
    can_shard = True

    def locate(self, path: str) -> Location | None:
        status = storage.stat(path)
        if status and status.is_directory:
            return self._in_directory(path)
        if status is None:
            index = stem_of(path) + INDEX_SUFFIX
            return self._at(index) if storage.stat(index) else self._set_of(path)
        if starts_as_header(storage.open_file(path)):
            return self._set_of(path) or self._at(path)
        return self._at(path) if _is_index(path) else self._set_of(path)

    def _in_directory(self, directory: str) -> Location | None:
        paths = files_in(directory, (SUFFIX, ".json"))
        indexes = [path for path in paths if _is_index(path)]
        stems = {stem_of(index) for index in indexes}
        lone = [path for path in paths if path.endswith(SUFFIX) and shard_stem(path) not in stems]
        for index in indexes if lone else ():
            listed = {posixpath.join(directory, name) for name in _shards_in(index)}
            lone = [path for path in lone if path not in listed]
        found = only_one(directory, map(self._at, (*indexes, *lone)))
        return found if found and stem_of(found.anchor) in _MODEL_STEMS else None

    def _set_of(self, path: str) -> Location | None:
        """The set whose index lists `path`. A damaged or missing shard names its set too."""
        directory, name = posixpath.split(path)
        if not name.endswith(SUFFIX):
            return None
        candidates = files_in(directory, (".json",))
        if not candidates and (stem := shard_stem(path)) and storage.stat(stem + INDEX_SUFFIX):
            candidates = [stem + INDEX_SUFFIX]  # on a server that cannot list
        indexes = [index for index in candidates if _is_index(index) and name in _shards_in(index)]
        own = [index for index in indexes if stem_of(index) == shard_stem(path)]
        return only_one(directory, map(self._at, own or indexes))

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.safetensors.checkpoint import SafetensorsCheckpoint

        is_sharded = location.name.endswith(".json") and not starts_as_header(storage.open_file(location.name))
        return SafetensorsCheckpoint(location, is_sharded, options.raw)

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        status, is_sharded = storage.stat(path), max_shard_size is not None
        if (status and status.is_directory) or (is_sharded and not path.endswith(self.extensions)):
            path = posixpath.join(path, "model" + SUFFIX)
        return self._at(stem_of(path) + INDEX_SUFFIX if is_sharded else path)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.safetensors.writer import create

        return create(target, contents, max_shard_size)

    def occupants(self, location: Location) -> list[str]:
        """A set and a lone file of one stem stand for each other. The index is first, so that it is removed first."""
        if not location.anchor.endswith(self.extensions):
            return super().occupants(location)
        names = [name for name in storage.list_directory(location.directory) if _shares_stem(location, name)]
        return sorted(names, key=lambda name: (name.endswith(SUFFIX), name))

    def owns(self, location: Location, name: str) -> bool:
        is_possible_shard = location.anchor.endswith(".json") and name.endswith(SUFFIX)
        return name == location.anchor or is_possible_shard or _shares_stem(location, name)

    def detour(self, anchor: storage.File, target: Location, shards: Sequence[str]) -> Detour:
        index = read_index(anchor)
        return index.detour(target, shards, index.weight_map, {})

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        saves = []
        for name in names:
            if _is_index(path := posixpath.join(directory, name)):
                shards = sorted(shard for shard in _shards_in(path) if shard in names)
                title = name if stem_of(name) + SUFFIX in names else stem_of(name) + SUFFIX
                saves.append(Save(self, title, (name, *shards), self._at(path)))
        listed = {name for save in saves for name in save.files}
        unindexed: dict[str, list[str]] = defaultdict(list)
        for name in sorted(name for name in names if name.endswith(SUFFIX) and name not in listed):
            if stem := shard_stem(name):
                unindexed[stem].append(name)
            else:
                saves.append(Save(self, name, (name,), self._at(posixpath.join(directory, name))))
        taken = {save.name for save in saves}
        return saves + [
            Save(self, stem + SUFFIX, tuple(shards), lacks=stem + INDEX_SUFFIX)
            for stem, shards in unindexed.items()
            if stem + SUFFIX not in taken
        ]

    def _at(self, path: str) -> Location:
        return Location(self, path, *posixpath.split(path))


def _shares_stem(location: Location, name: str) -> bool:
    stem = stem_of(location.anchor)
    return name in (stem + SUFFIX, stem + INDEX_SUFFIX) or shard_stem(name) == stem


def _is_index(path: str) -> bool:
    """One with the usual name is an index even if damaged. Another format's differs only in its shards."""
    name = posixpath.basename(path)
    if not name.endswith(".json") or "index" not in name:
        return False
    return INDEX_MARK in name or any(shard.endswith(SUFFIX) for shard in _shards_in(path))


def _shards_in(index: str) -> set[str]:
    """Also while a commit has the shards listed under their aliases."""
    try:
        return set(map(unaliased, read_index(storage.open_file(index)).shard_names))
    except FormatError:
        return set()


FORMAT = SafetensorsFormat()
