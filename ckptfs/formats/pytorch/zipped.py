"""The zip format. Under one root directory: data.pkl, data/KEY for each storage, and a few small records."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from ckptfs.errors import FormatError, Refused
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.interface import Contents, Location
from ckptfs.formats.keyed import by_key
from ckptfs.formats.publication import Publication
from ckptfs.formats.pytorch.contents import Packing, Saved
from ckptfs.formats.pytorch.dtypes import unstorable
from ckptfs.formats.pytorch.nodes import Dict, Document
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.formats.pytorch.rebuild import rebuilt
from ckptfs.formats.pytorch.storages import Storage, StorageTable, in_byte_order, pickled
from ckptfs.formats.pytorch.views import View
from ckptfs.formats.zip.archive import Archive
from ckptfs.formats.zip.member import Member
from ckptfs.formats.zip.writer import ZipWriter, archive_output, estimate
from ckptfs.messages import phrase
from ckptfs.storage import Source
from ckptfs.tensors.ranges import Memory
from ckptfs.text import some

PICKLE, STORAGES = "data.pkl", "data/"
# The first would let a loader compute offsets as if PyTorch had laid the file out. The second names the old bytes.
_NOT_KEPT = (".format_version", ".data/serialization_id", PICKLE)
_NEW_RECORDS = {"byteorder": b"little", "version": b"3\n"}
_LARGEST_ALIGNMENT = 1 << 15


@dataclass(slots=True)
class Copied:
    """A member of the old archive, with what `ZipWriter.copy` asks to know of it."""

    member: Member
    tensor: str | None = None
    checked: Source | None = None

    @property
    def size(self) -> int:
        return self.member.size


def packing_of(archive: Archive) -> Packing:
    path, root = archive.file.path, next(iter(archive.members), "").partition("/")[0]
    inside, of_storages = root + "/", f"{root}/{STORAGES}"
    records = {
        name[len(inside) :]: member
        for name, member in archive.members.items()
        if not name.startswith(of_storages) and name.startswith(inside) and not name.endswith("/")
    }
    if "constants.pkl" in records:
        raise Refused(
            path,
            "a TorchScript program, not a checkpoint",
            "Save its weights with: torch.save(torch.jit.load(PATH).state_dict(), NEW_PATH)",
        )
    if PICKLE not in records:
        raise FormatError(f"it has no {PICKLE}")
    return Packing(root, _alignment(records), _small_record(records, "byteorder") == b"big", records, archive.comment)


def read_zipped(archive: Archive, packing: Packing | None = None, pickle: Source | None = None) -> Saved:
    """A caller that has the `packing` and the `pickle` already can give them."""
    packing = packing or packing_of(archive)
    inside, of_storages, stored = packing.root + "/", f"{packing.root}/{STORAGES}", (packing.records or {})[PICKLE]
    table = StorageTable(f"its storage is missing from {archive.file.path}, or cut short. Replace or remove it")
    document, end = read_pickle(pickle or stored.data(), resolve=table.resolve)
    # By whole name, those that are not yet explained.
    members = dict(archive.members)
    for key, storage in table.by_key.items():
        member = None if key.endswith("/") or not key else members.pop(of_storages + key, None)
        if member and member.size >= storage.size:
            storage.origin, storage.is_big_endian = member, packing.is_big_endian
    strays = [
        name for name, member in members.items() if member.size and name.startswith(of_storages) and name[-1] != "/"
    ]
    strays += (name for name, member in members.items() if member.size and not name.startswith(inside))
    rest = partial(_unaccounted, archive, strays, stored, end)
    return Saved(document, list(table.by_key.values()), archive.fingerprint, packing, rest)


def _unaccounted(archive: Archive, strays: list[str], pickle: Member, pickle_end: int) -> list[str]:
    path, found = archive.file.path, list(archive.unaccounted)
    if strays:
        found.append(f"{path}: has members that its pickle does not refer to: {some(strays)}")
    return found + unexplained(f"{path}: {PICKLE} in it", pickle.unchecked(), [(0, pickle_end)], "its first pickle")


def _small_record(records: dict[str, Member], name: str) -> bytes:
    return records[name].data().read(0, 16) if name in records else b""


def _alignment(records: dict[str, Member]) -> int:
    text = _small_record(records, ".storage_alignment")
    return int(text) if text.isdigit() and 0 < int(text) <= _LARGEST_ALIGNMENT else Packing.alignment


def create(target: Location, contents: Contents) -> Publication:
    """A new PyTorch file that holds `contents` as one dict with dotted keys."""
    tensors = by_key(contents, ".", lambda key, value: unstorable(value))
    root = Dict.of((key, rebuilt(View.of(value))) for key, value in tensors.items())
    return write_zipped(target, Document(root), Packing(), "written")


def write_zipped(target: Location, document: Document, packing: Packing, method: str) -> Publication:
    try:
        pickle, storages = pickled(document)
    except FormatError as error:
        raise Refused(target.name, error, phrase("Write only its tensors, with: `ckptfs convert`")) from None
    for storage in storages if packing.records is None else ():
        if isinstance(storage.origin, str):
            storage.data().verify()
    return _publication(target, partial(_members, pickle, storages, packing), packing, method)


def write_with_pickle(
    target: Location, pickle: Source, storages: Callable[[], Iterable[Copied]], packing: Packing, method: str
) -> Publication:
    """A new pickle that refers to the old `storages` by their old keys."""

    def members() -> Iterator[tuple[str, Source | Copied]]:
        yield f"{packing.root}/{PICKLE}", pickle
        yield from ((copied.member.name, copied) for copied in storages())
        yield from _records(packing)

    return _publication(target, members, packing, method)


def _members(pickle: Source, storages: list[Storage], packing: Packing) -> Iterator[tuple[str, Source | Copied]]:
    yield f"{packing.root}/{PICKLE}", pickle
    for key, storage in enumerate(storages):
        name = f"{packing.root}/{STORAGES}{key}"
        if isinstance(storage.origin, Member):
            yield name, Copied(storage.origin, storage.users, storage.data())
        elif not isinstance(storage.origin, str):  # one that was missing from the archive stays so
            yield name, in_byte_order(storage.data(), storage.element, packing.is_big_endian)
    yield from _records(packing)


def _records(packing: Packing) -> Iterable[tuple[str, Source | Copied]]:
    if packing.records is None:
        return [(f"{packing.root}/{name}", Memory(data)) for name, data in _NEW_RECORDS.items()]
    return [(member.name, Copied(member)) for name, member in packing.records.items() if name not in _NOT_KEPT]


def _publication(
    target: Location, members: Callable[[], Iterable[tuple[str, Source | Copied]]], packing: Packing, method: str
) -> Publication:
    def fill(writer: ZipWriter) -> None:
        for name, content in members():
            if isinstance(content, Copied):
                writer.copy(content.member, name, content.tensor, content.checked)
            else:
                writer.add(name, content)
        writer.finish(packing.comment)

    sizes = ((name, content.size) for name, content in members())
    return Publication(
        method, [archive_output(target.anchor, estimate(sizes, packing.alignment), fill, packing.alignment)]
    )
