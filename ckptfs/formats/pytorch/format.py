"""PyTorch's two formats, and telling them by their first bytes."""

import posixpath

from ckptfs.errors import FormatError
from ckptfs.formats.discovery.directory import file_at
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Checkpoint, Contents, Format, Location, Options
from ckptfs.formats.publication import Publication
from ckptfs.formats.zip import first_name, is_zip
from ckptfs.storage import File

# In a directory this is the model, whatever else a trainer has saved beside it.
_MODEL_FILE = "pytorch_model.bin"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TAR_MAGIC_OFFSET = 257


class TorchFormat(DiscoverableFormat):
    name = "pytorch"
    extensions = (".pt", ".pth", ".bin", ".pth.tar")
    is_saved_by_lightning = True

    def locate(self, path: str) -> Location | None:
        file = file_at(path) or file_at(posixpath.join(path, _MODEL_FILE))
        if file is None:
            return None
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
        from ckptfs.formats.pytorch.checkpoint import TorchCheckpoint

        return TorchCheckpoint(location, options, is_legacy=self is _LEGACY)

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.pytorch.zipped import create

        return create(target, contents)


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
