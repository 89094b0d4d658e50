"""Keras as a Format."""

from collections.abc import Collection, Sequence

from ckptfs import storage
from ckptfs.errors import import_extra
from ckptfs.formats.discovery.directory import file_at
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.formats.keras import ARCHIVE_SUFFIX, SIGNATURE, WEIGHTS_MEMBER
from ckptfs.formats.keras.weight_map import INDEX_SUFFIX, WeightMap, is_shard_of
from ckptfs.formats.publication import Detour
from ckptfs.formats.zip import is_zip
from ckptfs.storage import File

# The signature follows a user block, whose size is a power of two.
_SIGNATURE_OFFSETS = (0, *(1 << power for power in range(9, 17)))


class KerasFormat(DiscoverableFormat):
    name = "keras"
    extensions = (ARCHIVE_SUFFIX, ".h5", ".hdf5", INDEX_SUFFIX)

    def locate(self, path: str) -> Location | None:
        file = file_at(path)
        return self.target(path) if file and (_is_keras(file) or _is_index(file)) else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        import_extra("h5py", "keras", f"{location.name}: reading it")
        from ckptfs.formats.keras.checkpoint import KerasCheckpoint

        if location.anchor.endswith(INDEX_SUFFIX) and not _is_keras(storage.open_file(location.name)):
            from ckptfs.formats.keras.sharded import ShardedCheckpoint

            return ShardedCheckpoint(location, options.verify)
        return KerasCheckpoint(location, options.verify)

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        """The numbers of a sharded model's files must not be taken for steps."""
        sets = [
            Save(self, index, (index, *sorted(name for name in names if is_shard_of(index, name))))
            for index in names
            if index.endswith(INDEX_SUFFIX)
        ]
        listed = {name for save in sets for name in save.files}
        return sets + super().saves_in(directory, set(names) - listed)

    def occupants(self, target: Location) -> list[str]:
        found = super().occupants(target)
        if not target.anchor.endswith(INDEX_SUFFIX):
            return found
        return found + sorted(n for n in storage.list_directory(target.directory) if is_shard_of(target.anchor, n))

    def owns(self, location: Location, name: str) -> bool:
        is_possible_shard = location.anchor.endswith(INDEX_SUFFIX) and name.endswith(".h5") and "/" not in name
        return name == location.anchor or is_possible_shard

    def detour(self, anchor: File, target: Location, shards: Sequence[str]) -> Detour:
        return WeightMap.read(anchor).detour(target, shards)


def _is_index(file: File) -> bool:
    """One with the usual name is an index even if damaged."""
    return file.path.endswith(INDEX_SUFFIX)


def _is_keras(file: File) -> bool:
    if is_zip(file):
        from ckptfs.formats.zip.archive import Archive

        return WEIGHTS_MEMBER in Archive(file).members
    start = file.read(0, _SIGNATURE_OFFSETS[-1] + len(SIGNATURE))
    return any(start.startswith(SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


FORMAT = KerasFormat()
