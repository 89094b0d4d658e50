"""The TensorFlow bundle as a Format."""

import posixpath

from ckptfs import storage
from ckptfs.errors import Refused, UsageError
from ckptfs.formats.interface import Checkpoint, Contents, Format, Location, Options, Publication
from ckptfs.formats.tensorflow.bundle import Bundle
from ckptfs.formats.tensorflow.index import INDEX_SUFFIX
from ckptfs.formats.tensorflow.named import NamedCheckpoint, unstorable
from ckptfs.formats.tensorflow.writer import SHARD_SUFFIX, Item, write_new


class BundleFormat(Format):
    name = "tensorflow"
    extensions = (".ckpt", INDEX_SUFFIX)

    def locate(self, path: str) -> Location | None:
        prefix = SHARD_SUFFIX.sub("", path).removesuffix(INDEX_SUFFIX).removesuffix(".meta")
        return self._at(prefix) if storage.stat(prefix + INDEX_SUFFIX) else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        return NamedCheckpoint(location, Bundle(location.name, options.verify))

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        status = storage.stat(path)
        if status and status.is_directory:
            raise UsageError(f"{path}: is a directory. Name a prefix in it, such as {path}/model.ckpt")
        return self._at(path.removesuffix(INDEX_SUFFIX))

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        items: dict[str, Item] = {}
        for components, value in contents.items():
            key = "/".join(components)
            if reason := "two tensors would have this key" if key in items else unstorable(key, value):
                raise Refused(f"{key}: {reason}")
            items[key] = Item(key, value)
        return write_new(target, items.values())

    def owns(self, location: Location, name: str) -> bool:
        return name == location.anchor or SHARD_SUFFIX.sub(INDEX_SUFFIX, name) == location.anchor

    def _at(self, prefix: str) -> Location:
        directory, stem = posixpath.split(prefix)
        return Location(self, prefix, directory, stem + INDEX_SUFFIX)


FORMAT = BundleFormat()
