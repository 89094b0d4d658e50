"""PyTorch's two formats, and telling them by their first bytes."""

import posixpath
import re
from collections.abc import Sequence

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.directory import file_at, is_directory
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Format, Location, Options
from ckptfs.formats.publication import Detour, Publication
from ckptfs.formats.pytorch.filenames import SHARD_SUFFIX, is_index, set_stem
from ckptfs.formats.zip import first_name, is_zip
from ckptfs.storage import File

# In a directory the first of these is the model, whatever else a trainer has saved beside it.
_MODEL_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "diffusion_pytorch_model.bin.index.json")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TAR_MAGIC_OFFSET = 257
# With fewer, a shortcut for plain state dicts would save too little to notice.
_MANY_MEMBERS = 1000


class TorchFormat(DiscoverableFormat):
    name = "pytorch"
    extensions = (".pt", ".pth", ".bin", ".pth.tar")
    is_saved_by_lightning = True

    def locate(self, path: str) -> Location | None:
        paths = [posixpath.join(path, name) for name in _MODEL_FILES] if is_directory(path) else [path]
        file = next(filter(None, map(file_at, paths)), None)
        if file is None:
            return None
        return self._locate_file(file) or (self.target(file.path) if is_index(file.path) else None)

    def _locate_file(self, file: File) -> Location | None:
        """If `torch.save` wrote it. A shard that is named alone is opened alone."""
        if is_zip(file):
            return self.target(file.path) if _holds_pickle(file) else None
        start = file.read(0, 2048)
        if start.startswith(b"ustar", _TAR_MAGIC_OFFSET) and b"sys_info\0" in start:
            raise FormatError(
                file.path,
                "PyTorch's tar format of 2016, which ckptfs does not read",
                "Load it with PyTorch and save it again",
            )
        is_legacy = _LEGACY_MAGIC.to_bytes(10, "little") in start[:24] or start.startswith(b"L%d" % _LEGACY_MAGIC)
        return _LEGACY.target(file.path) if is_legacy else None

    def open(self, location: Location, options: Options) -> Checkpoint:
        if is_index(location.anchor) and not self._locate_file(storage.open_file(location.name)):
            from ckptfs.formats.pytorch.sharded import ShardedCheckpoint

            return ShardedCheckpoint(location, options)
        from ckptfs.formats.pytorch.checkpoint import TorchCheckpoint
        from ckptfs.formats.zip.archive import Archive

        file = storage.open_file(location.name)
        archive = None if self is _LEGACY else Archive(file, options.verify)
        if archive and len(archive.members) >= _MANY_MEMBERS:
            from ckptfs.formats.pytorch.plain import open_plain

            if plain := open_plain(location, options, archive):
                return plain
        return TorchCheckpoint(location, options, file, archive)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.pytorch.zipped import create

        return create(target, contents)

    def occupants(self, target: Location) -> list[str]:
        """An index takes the place of the shards of its stem, and of the lone file that loaders would prefer."""
        if not is_index(target.anchor):
            return super().occupants(target)
        own = re.compile(rf"{re.escape(set_stem(target.anchor))}(-\d{{5,}}-of-\d{{5,}})?\.bin")
        return [*super().occupants(target), *sorted(filter(own.fullmatch, storage.list_directory(target.directory)))]

    def owns(self, location: Location, name: str) -> bool:
        return name == location.anchor or (is_index(location.anchor) and name.endswith(SHARD_SUFFIX))

    def detour(self, anchor: File, target: Location, shards: Sequence[str]) -> Detour:
        from ckptfs.formats.safetensors.index import read_index

        index = read_index(anchor)
        return index.detour(target, shards, index.weight_map, {})


class LegacyFormat(TorchFormat):
    name = "pytorch-legacy"

    @property
    def successor(self) -> Format:
        return FORMAT


def _holds_pickle(file: File) -> bool:
    """The first name usually tells. That spares reading the directory twice, and a truncated file has none."""
    root, _, rest = first_name(file).partition(b"/")
    if rest == b"data.pkl":
        return True
    if rest.endswith(b".npy") or root.endswith(b".npy"):
        return False
    from ckptfs.formats.zip.archive import Archive

    return f"{root.decode(errors='replace')}/data.pkl" in Archive(file).members


FORMAT = TorchFormat()
_LEGACY = LegacyFormat()
