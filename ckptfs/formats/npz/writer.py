"""Writing an .npz."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptfs.formats.interface import Contents, Location
from ckptfs.formats.keyed import by_key, lacks_dtype
from ckptfs.formats.publication import Publication
from ckptfs.formats.zip.member import Member
from ckptfs.formats.zip.writer import ZipWriter, archive_output, estimate, unfit_name
from ckptfs.storage import Source
from ckptfs.tensors import npy
from ckptfs.tensors.dtypes import STRING
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.ranges import Concatenation, Memory
from ckptfs.tensors.tensor import Tensor

_USUAL_HEADER_SIZE = 128


@dataclass(frozen=True, slots=True)
class Style:
    is_deflated: bool = False
    # For strings: str rather than bytes, if they are text.
    is_unicode: bool = False
    # For a type that NumPy lacks.
    descr: npy.Descr | None = None


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Item:
    """A member of the new archive: an old one to copy, or a new value."""

    name: str
    content: Member | Tensor
    style: Style = Style()

    @property
    def size(self) -> int:
        content = self.content
        return content.stored_size if isinstance(content, Member) else _USUAL_HEADER_SIZE + content.nbytes


def unstorable(key: str, value: Tensor) -> str | None:
    if value.dtype.is_widened:
        return f".npz cannot hold {value.dtype.name} values. Cast it to {value.dtype.shown.name}, which is exact"
    return lacks_dtype(".npz", value) if value.dtype.kind == "opaque" else unfit_name(key + SUFFIX)


def create(target: Location, contents: Contents) -> Publication:
    items = [Item(key + SUFFIX, value) for key, value in by_key(contents, "/", unstorable).items()]
    return publication(target, items, "written")


def publication(location: Location, items: Sequence[Item], method: str, comment: bytes = b"") -> Publication:
    def write(writer: ZipWriter) -> None:
        for item in items:
            if isinstance(item.content, Member):
                writer.copy(item.content, item.name, item.name.removesuffix(SUFFIX))
            else:
                writer.add(item.name, _npy_file(item.content, item.style), item.style.is_deflated)
        writer.finish(comment)

    size = estimate((item.name, item.size) for item in items)
    deflates = any(item.style.is_deflated and isinstance(item.content, Tensor) for item in items)
    return Publication(method, [archive_output(location.anchor, size, write, deflates=deflates)])


def _npy_file(value: Tensor, style: Style) -> Source:
    descr, data = style.descr, value.data
    if value.dtype is STRING and style.is_unicode:
        from ckptfs.formats.npz.unicode import as_unicode

        descr, data = as_unicode(value) or (None, data)
    return npy.view(value) if descr is None else Concatenation([Memory(npy.header(descr, value.shape)), data])
