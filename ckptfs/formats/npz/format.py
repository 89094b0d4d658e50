""".npz as a Format."""

from ckptfs import storage
from ckptfs.formats.discovery.directory import file_at
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Location, Options
from ckptfs.formats.keras import WEIGHTS_MEMBER
from ckptfs.formats.publication import Publication
from ckptfs.formats.zip import END_MAGIC, first_name, is_zip
from ckptfs.tensors.paths import SUFFIX


class NpzFormat(DiscoverableFormat):
    name = "npz"
    extensions = (".npz",)
    # Beside checkpoints of another format these are samples or predictions.
    step_rank = 2

    def locate(self, path: str) -> Location | None:
        file = file_at(path)
        return self.target(path) if file and is_zip(file) and _holds_arrays(file) else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.npz.checkpoint import NpzCheckpoint
        from ckptfs.formats.zip.archive import Archive

        return NpzCheckpoint(location, Archive(storage.open_file(location.name), options.verify))

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.npz.writer import create

        return create(target, contents)


def _holds_arrays(file: storage.File) -> bool:
    """The first name usually tells, and spares reading the directory twice."""
    if file.read(0, 4) == END_MAGIC or first_name(file).endswith(SUFFIX.encode()):
        return True
    from ckptfs.formats.zip.archive import Archive

    names = Archive(file).members
    return WEIGHTS_MEMBER not in names and any(name.endswith(SUFFIX) for name in names)


FORMAT = NpzFormat()
