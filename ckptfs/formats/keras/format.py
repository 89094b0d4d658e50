"""Keras as a Format."""

import re
from collections.abc import Collection

from ckptfs.errors import import_extra
from ckptfs.formats.discovery.directory import file_at
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.formats.keras import ARCHIVE_SUFFIX, SIGNATURE, WEIGHTS_MEMBER
from ckptfs.formats.zip import is_zip
from ckptfs.storage import File

# One of the files that STEM.weights.json lists.
_SHARD = re.compile(r"_[0-9]{5}\.weights\.h5\Z")
# The signature follows a user block, whose size is a power of two.
_SIGNATURE_OFFSETS = (0, *(1 << power for power in range(9, 17)))


class KerasFormat(DiscoverableFormat):
    name = "keras"
    extensions = (ARCHIVE_SUFFIX, ".h5", ".hdf5")

    def locate(self, path: str) -> Location | None:
        file = file_at(path)
        return self.target(path) if file and _is_keras(file) else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        import_extra("h5py", "keras", f"{location.name}: reading it")
        from ckptfs.formats.keras.checkpoint import KerasCheckpoint

        return KerasCheckpoint(location, options.verify)

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        """Leaves out the shards of a sharded model, whose numbers would be taken for steps."""
        shards = {name for name in names if _SHARD.search(name) and _SHARD.sub(".weights.json", name) in names}
        return super().saves_in(directory, set(names) - shards)


def _is_keras(file: File) -> bool:
    if is_zip(file):
        from ckptfs.formats.zip.archive import Archive

        return WEIGHTS_MEMBER in Archive(file).members
    start = file.read(0, _SIGNATURE_OFFSETS[-1] + len(SIGNATURE))
    return any(start.startswith(SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


FORMAT = KerasFormat()
