"""Distributed checkpoints as a Format: telling which one a directory names."""

import posixpath
from collections.abc import Sequence

from ckptfs import storage
from ckptfs.errors import AlreadyExists, FormatError
from ckptfs.formats.dcp.filenames import (
    COMPANIONS,
    INDEX,
    MODEL_DIRECTORIES,
    OPTIMIZER_DIRECTORIES,
    SLICE_FILE,
    is_data,
    rank_indexes,
)
from ckptfs.formats.discovery.directory import file_at, is_file
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Format, Location, Options
from ckptfs.formats.publication import Detour, Publication


class DistributedFormat(DiscoverableFormat):
    name = "dcp"
    is_directory = True

    def locate(self, path: str) -> Location | None:
        directory, name = posixpath.split(path)
        if name == INDEX or rank_indexes([name]):
            return _in_directory(directory, storage.list_directory(directory)) if is_file(path) else None
        status = storage.stat(path)
        if not (status.is_directory if status else storage.is_remote(path)):
            return None
        names = storage.list_directory(path)
        return _in_directory(path, names) or _model_in(path, names)

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.dcp.checkpoint import DistributedCheckpoint

        return DistributedCheckpoint(location, options)

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        if is_file(path):
            raise AlreadyExists(path, "is a file, and a distributed checkpoint is a directory", "Choose another name")
        return Location(self, path, path, INDEX)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.dcp.writer import create

        return create(target, contents)

    def occupants(self, target: Location) -> list[str]:
        names = sorted(storage.list_directory(target.directory))
        own = [*super().occupants(target), *rank_indexes(names), *filter(is_data, names)]
        return [*own, *(name for name in COMPANIONS if name in names)] if own else []

    def owns(self, location: Location, name: str) -> bool:
        return name == INDEX or name in COMPANIONS or is_data(name) or bool(rank_indexes([name]))

    def detour(self, anchor: storage.File, target: Location, shards: Sequence[str]) -> Detour:
        from ckptfs.formats.dcp.writer import detour

        return detour(anchor, target, shards)


class PerRankFormat(DistributedFormat):
    """No one rename replaces the indexes of all ranks, so it is only read."""

    name = "dcp-per-rank"

    @property
    def successor(self) -> Format:
        return FORMAT


class SlicesFormat(DistributedFormat):
    """Its loader takes every file in the directory, so no rename commits, and it is only read."""

    name = "dcp-safetensors"

    @property
    def successor(self) -> Format:
        from ckptfs.formats.safetensors.format import FORMAT as SAFETENSORS

        return SAFETENSORS

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.dcp.slices import SlicesCheckpoint

        return SlicesCheckpoint(location, options)


def _in_directory(directory: str, names: Sequence[str]) -> Location | None:
    """`names` is empty on a server that cannot list."""
    has_data = any(map(is_data, names))
    index = file_at(posixpath.join(directory, INDEX)) if INDEX in names or not names else None
    safetensors = sorted(name for name in names if name.endswith(".safetensors"))
    if index and (has_data or (not safetensors and b"torch.distributed" in index.read(0, 64))):
        return Location(FORMAT, directory, directory, INDEX)
    if has_data and (indexes := rank_indexes(names)):
        return Location(_PER_RANK, directory, directory, indexes[0])
    if has_data and not safetensors:
        raise FormatError(
            directory,
            f"a distributed checkpoint without its {INDEX}, which PyTorch writes last",
            f"If it is not still being saved, copy {INDEX} too: cp with * leaves out hidden files",
        )
    if safetensors and all(map(SLICE_FILE.fullmatch, safetensors)):
        return Location(_SLICES, directory, directory, safetensors[0])
    return None


def _model_in(directory: str, names: Sequence[str]) -> Location | None:
    """The model of a step that is saved as several checkpoints. Raises FormatError if its optimizer is unfinished."""

    def inside(candidates: Sequence[str]) -> list[Location]:
        paths = (storage.resolved(posixpath.join(directory, name)) for name in candidates if name in names)
        return [found for path in paths if (found := _in_directory(path, storage.list_directory(path)))]

    if set(MODEL_DIRECTORIES).isdisjoint(names):
        return None
    from ckptfs.formats.discovery.side_files import is_weights

    if any(map(is_weights, names)) or len(models := inside(MODEL_DIRECTORIES)) != 1:
        return None
    inside(OPTIMIZER_DIRECTORIES)
    return models[0]


FORMAT = DistributedFormat()
_PER_RANK = PerRankFormat()
_SLICES = SlicesFormat()
