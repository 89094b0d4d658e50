"""An archive whose member `KEY.npy` is the tensor KEY. Other members are carried along."""

from collections.abc import Iterator, Sequence

from ckptfs import storage
from ckptfs.errors import Damaged, InvalidArray
from ckptfs.formats import keyed
from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.npz.writer import Item, Style, publication, unstorable
from ckptfs.formats.publication import Publication
from ckptfs.formats.zip.archive import Archive
from ckptfs.formats.zip.member import LOCAL_HEADER, Member
from ckptfs.formats.zip.writer import unfit_name
from ckptfs.storage.stream import Window
from ckptfs.tensors import npy
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.dtypes import UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX, Naming
from ckptfs.tensors.ranges import Range
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

# Pickled objects, records, dates. The value is the bytes of the whole .npy file.
_OTHER = DType("npy_file", "opaque", 0, "|V")
_AHEAD, _HEADERS_SIZE = 16, 4 << 10


class NpzCheckpoint(Checkpoint):
    def __init__(self, location: Location, archive: Archive) -> None:
        self.location, self.naming, self._archive = location, Naming("/"), archive
        self.files, self.fingerprint = [archive.file], archive.fingerprint
        self._members = {name.removesuffix(SUFFIX): m for name, m in archive.members.items() if name.endswith(SUFFIX)}
        self._is_compressed = any(member.is_deflated for member in self._members.values())
        self.kind = "NumPy .npz, compressed" if self._is_compressed else "NumPy .npz"
        self._unicode_keys: set[str] = set()
        # How this file spells the types that NumPy lacks. It can be given more of those, and of no others.
        self._spellings: dict[DType, npy.Descr] = {}
        self.damage: list[str] = []
        # Members that go on after their array, as when np.save was called twice on one.
        self._overlong: list[str] = []
        is_remote = storage.is_remote(archive.file.path)
        self._window = Window(archive.file, 0 if is_remote else archive.page_size)
        # By the size of a stored member: the last header that a plain array had, and that array. A few are repeated.
        self._plain: dict[int, tuple[bytes, Tensor]] = {}
        members = self._prefetching() if is_remote else self._members.items()
        self._by_key = {key: self._tensor(key, member) for key, member in members}
        del self._window, self._plain
        self.tensors = dict(zip(self.naming.paths_of(self._by_key), self._by_key.values(), strict=True))

    def _prefetching(self) -> Iterator[tuple[str, Member]]:
        """Each member has its own header, and a server can send the next few meanwhile."""
        members = list(self._members.values())
        for index, item in enumerate(self._members.items()):
            for later in members[index + _AHEAD if index else 0 : index + _AHEAD + 1]:
                later.file.prefetch(later.header_offset, _HEADERS_SIZE)
            yield item

    def _tensor(self, key: str, member: Member) -> Tensor:
        member.note_start(self._window.read(member.header_offset, LOCAL_HEADER.size))
        if member.start is not None and not member.is_deflated and (known := self._plain.get(member.size)):
            text, like = known
            if self._window.read(member.start, len(text)) == text:
                return Tensor(like.dtype, like.shape, Range(member.data(key), len(text), like.data.size), key)
        try:
            header = npy.read_header(member.unchecked(key))
        except InvalidArray:
            header = None
        except Damaged as error:
            self.damage.append(str(error))
            header = None
        if header is None or header.dtype is UNNAMED_BYTE:
            return Tensor(_OTHER, (), member.data(key), key)
        if member.size > header.file_size:
            self._overlong.append(member.name)
        if header.dtype.is_widened:
            self._spellings[header.dtype] = header.descr
        if header.dtype.kind == "string" and "U" in header.descr:
            self._unicode_keys.add(key)
        tensor = npy.tensor_in(member.data(key), header)
        is_plain = type(tensor.data) is Range and member.size == header.file_size and not member.is_deflated
        if is_plain and member.start is not None:
            self._plain[member.size] = self._window.read(member.start, header.size), tensor
        return Tensor(tensor.dtype, tensor.shape, tensor.data, key, tensor.stored_size)

    def left_behind(self, target: Location | None) -> list[str]:
        names = [name for name in self._archive.members if not name.endswith((SUFFIX, "/"))]
        return [f"the archive's other members ({some(names)})"] if names and not target else []

    def review(self, changes: Sequence[Change]) -> Review:
        return Review(changes, refusals=keyed.refusals(self, changes, self._unstorable))

    def _unstorable(self, key: str, value: Tensor) -> str | None:
        if keyed.is_own(self._by_key, value) or value.dtype in self._spellings:
            return unfit_name(key + SUFFIX)
        return unstorable(key, value)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        origins = {change.path: change.origin for change in changes}
        items = [self._item(path, value, origins.get(path)) for path, value in apply(self.tensors, changes).items()]
        others = [Item(name, member) for name, member in self._archive.members.items() if not name.endswith(SUFFIX)]
        method = "written" if target else "rewritten"
        return publication(target or self.location, [*items, *others], method, self._archive.comment)

    def unaccounted(self) -> list[str]:
        overlong = [f"{self.location.name}: has more bytes after the array in {some(self._overlong)}"]
        return self._archive.unaccounted + (overlong if self._overlong else [])

    def _item(self, path: str, value: Tensor, origin: str | None) -> Item:
        """The member to write for a tensor. A new value is compressed and typed like the one that it replaces."""
        name = keyed.key_at(self, path) + SUFFIX
        if value.key is not None and keyed.is_own(self._by_key, value):
            return Item(name, self._members[value.key])
        old_key = None if origin is None else keyed.key_at(self, origin)
        is_deflated = self._is_compressed if old_key is None else self._members[old_key].is_deflated
        return Item(name, value, Style(is_deflated, old_key in self._unicode_keys, self._spellings.get(value.dtype)))
