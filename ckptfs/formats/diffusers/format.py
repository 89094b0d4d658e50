"""Telling a pipeline by its model_index.json."""

import posixpath

from ckptfs import storage
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.discovery.side_files import PIPELINE_INDEX, is_weights
from ckptfs.formats.interface import Checkpoint, Location, Options


class PipelineFormat(DiscoverableFormat):
    name = "diffusers"
    is_directory = True

    def locate(self, path: str) -> Location | None:
        """A directory that also has one checkpoint of its own stands for that. Its index then names the pipeline."""
        directory, name = posixpath.split(path)
        if name == PIPELINE_INDEX:
            return self.target(directory) if is_file(path) else None
        status = storage.stat(path)
        if not (status and status.is_directory and is_file(posixpath.join(path, PIPELINE_INDEX))):
            return None
        own = [name for name in storage.list_directory(path) if name.endswith((".safetensors", ".pt", ".pth", ".bin"))]
        return None if len(own) == 1 else self.target(path)

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.diffusers.checkpoint import PipelineCheckpoint

        return PipelineCheckpoint(location, options)

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        return Location(self, posixpath.join(path, PIPELINE_INDEX), path, PIPELINE_INDEX)

    def owns(self, location: Location, name: str) -> bool:
        return name == PIPELINE_INDEX or (name.count("/") == 1 and is_weights(name))


FORMAT = PipelineFormat()
