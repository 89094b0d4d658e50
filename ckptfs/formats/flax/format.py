"""Flax msgpack as a Format. Its files have no magic number, and often no extension."""

import re

from ckptfs.formats.discovery.directory import file_at
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Location, Options
from ckptfs.formats.publication import Publication
from ckptfs.regexes import lazy_regex

# A map, and the first byte of a key that is text or a small integer.
MAP_START = lazy_regex(rb"(?:[\x81-\x8f]|\xde..|\xdf\0...)[\xa0-\xbf\xd9\xda\0-\x7f]|\x80\Z", re.DOTALL)
# An array's extension type, its shape, and the name of a dtype.
_ARRAY = lazy_regex(rb"[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb2](?:b?float|u?int|bool|complex)", re.DOTALL)
_LOOKED_AT = 16 << 10


class FlaxFormat(DiscoverableFormat):
    name = "flax"
    extensions = (".msgpack", ".mpk", ".flax")
    # Beside checkpoints of another format these are data, or the same model again.
    step_rank = 2
    gives_way = True

    def locate(self, path: str) -> Location | None:
        file = file_at(path)
        if not (file and MAP_START.match(file.read(0, 6))):
            return None
        is_flax = path.lower().endswith(self.extensions) or _ARRAY.search(file.read(0, _LOOKED_AT))
        return self.target(path) if is_flax else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.flax.checkpoint import FlaxCheckpoint

        return FlaxCheckpoint(location)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.flax.checkpoint import create

        return create(target, contents)


FORMAT = FlaxFormat()
