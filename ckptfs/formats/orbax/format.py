"""Orbax as a Format."""

import posixpath
from collections.abc import Sequence

from ckptfs import storage
from ckptfs.errors import CkptfsError, Corrupt, UsageError
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Location, Options
from ckptfs.formats.orbax.layout import AGGREGATE, MANIFEST, METADATA, STEP_METADATA, items_of
from ckptfs.formats.publication import Publication


class OrbaxFormat(DiscoverableFormat):
    name = "orbax"
    is_directory = True
    has_numbered_versions = True

    def __init__(self, new_anchor: str) -> None:
        """A copy has the layout of its source, so there is one of these for each file that may complete a copy."""
        self._new_anchor = new_anchor

    def locate(self, path: str) -> Location | None:
        directory, name = posixpath.split(path)
        if name in (METADATA, AGGREGATE, MANIFEST, STEP_METADATA) and is_file(path):
            items = items_of(directory)
            if name == AGGREGATE and "" not in items:
                return None
        else:
            directory, items = path, items_of(path) if is_directory(path) else {}
        if not items:
            return None
        item, anchor = next(iter(items.items()))
        if not item:
            return Location(FORMAT if anchor == METADATA else _BY_ANCHOR[anchor], directory, directory, anchor)
        anchor = STEP_METADATA if is_file(posixpath.join(directory, STEP_METADATA)) else f"{item}/{anchor}"
        return Location(_BY_ANCHOR[STEP_METADATA], directory, directory, anchor)

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.orbax.checkpoint import OrbaxCheckpoint

        return OrbaxCheckpoint(location)

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        if is_file(path):
            raise UsageError(path, "is a file, and an Orbax checkpoint is a directory", "Choose another name")
        return Location(self, path, path, self._new_anchor)

    def occupants(self, target: Location) -> list[str]:
        return [posixpath.join(*pair) for pair in items_of(target.directory).items()] or super().occupants(target)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.orbax.checkpoint import create

        return create(target, contents)

    def owns(self, location: Location, name: str) -> bool:
        """An array that is kept as files may have any name."""
        return not name.startswith(".") or "/" in name

    def restoring(self, saved: Checkpoint, location: Location, differing: Sequence[str]) -> Publication | None:
        from ckptfs.formats.orbax.checkpoint import OrbaxCheckpoint

        assert isinstance(saved, OrbaxCheckpoint)
        return saved.restoring(location, differing)

    def explain(self, path: str) -> CkptfsError | None:
        names = storage.list_directory(path) if is_directory(path) else []
        if STEP_METADATA in names or any(name.startswith("ocdbt.process_") for name in names):
            return Corrupt(path, "an Orbax directory with no finished tree of arrays", "Use another step")
        return None


FORMAT = OrbaxFormat(METADATA)
_BY_ANCHOR = {anchor: OrbaxFormat(anchor) for anchor in (STEP_METADATA, AGGREGATE, MANIFEST)}
