"""What HuggingFaceStorageWriter saves with save_distributed: safetensors files that hold each rank's slices.

A slice has its whole tensor's name, and its corner is in the file's metadata. Nothing records the whole's shape.
"""

import hashlib
from collections.abc import Sequence

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats import keyed
from ckptfs.formats.dcp.boxes import Box, whole
from ckptfs.formats.dcp.filenames import SLICE_FILE
from ckptfs.formats.interface import Checkpoint, Location, Options, Review
from ckptfs.formats.publication import Publication
from ckptfs.formats.safetensors.header import corners_of
from ckptfs.formats.safetensors.shard import Shard
from ckptfs.formats.safetensors.writer import create, unstorable
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Shape, Tensor


class SlicesCheckpoint(Checkpoint):
    kind = "PyTorch distributed, safetensors slices"

    def __init__(self, location: Location, options: Options) -> None:
        self.location, self.naming = location, Naming("/" if options.raw else ".")
        matches = list(filter(None, map(SLICE_FILE.fullmatch, sorted(storage.list_directory(location.directory)))))
        limits.check(f"{location.name}: the number of its files", len(matches), limits.SHARDS)
        self._ranks = {match[1] for match in matches}
        self.files = [storage.open_file(location.path(match[0]), among=len(matches)) for match in matches]
        self._shards = list(map(Shard, self.files))
        slices: dict[str, list[tuple[Shape, Tensor]]] = {}
        for shard in self._shards:
            corners = corners_of(shard.header.metadata)
            for key, entry in shard.header.entries.items():
                if key not in corners or len(corners[key]) != len(entry.shape):
                    raise FormatError(shard.file.path, f"does not say where its slice of {key} belongs")
                slices.setdefault(key, []).append((corners[key], shard.tensor(key)))
        self.tensors = {self.naming.path_of(key): self._joined(key, found) for key, found in slices.items()}
        self.damage = [shard.damage for shard in self._shards if shard.damage]
        versions = [(shard.file.version, shard.header.digest) for shard in self._shards]
        self.fingerprint = hashlib.sha256(ascii(versions).encode()).hexdigest()

    def _joined(self, key: str, slices: Sequence[tuple[Shape, Tensor]]) -> Tensor:
        dtype, rank = slices[0][1].dtype, len(slices[0][0])
        if not dtype.itemsize or any(part.dtype is not dtype or len(corner) != rank for corner, part in slices):
            raise FormatError(self.location.name, f"the slices of {key} are not of one known dtype and number of axes")
        shape = tuple(max(corner[axis] + part.shape[axis] for corner, part in slices) for axis in range(rank))
        limits.check_shape(key, shape, dtype.itemsize)
        boxes = [Box(corner, part.shape, part.data) for corner, part in slices]
        return Tensor(dtype, shape, whole(key, shape, dtype.itemsize, boxes), key)

    def review(self, changes: Sequence[Change]) -> Review:
        return Review(changes, (), keyed.refusals(self, changes, unstorable))

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        assert target is not None
        return create(target, {(key,): value for key, value in keyed.after(self, changes).items()}, None)

    def write_sharded(self, changes: Sequence[Change], target: Location, max_shard_size: int) -> Publication:
        return create(target, {(key,): value for key, value in keyed.after(self, changes).items()}, max_shard_size)

    def left_behind(self, target: Location | None) -> list[str]:
        return ["the slices of any other rank: only one rank's files are here"] if len(self._ranks) == 1 else []

    def unaccounted(self) -> list[str]:
        return [message for shard in self._shards for message in shard.unaccounted()]
