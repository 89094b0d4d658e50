"""The format from before PyTorch 1.6, which is only read:

five pickles: a magic number, a version, facts about the machine, the object, the keys of the storages
for each of those keys: a 64-bit count of elements, and the elements; all little-endian
"""

from dataclasses import replace
from functools import partial

from ckptfs.errors import Corrupt
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.pytorch.contents import Saved
from ckptfs.formats.pytorch.nodes import Value
from ckptfs.formats.pytorch.pickle_reader import read_pickle
from ckptfs.formats.pytorch.storages import Storage, StorageTable, is_count
from ckptfs.storage import File
from ckptfs.tensors.ranges import Range

_COUNT_SIZE = 8


class _LegacyTable(StorageTable):
    """A reference has a sixth field, which before PyTorch 1.0 could pick out a window on the storage."""

    def __init__(self, missing: str) -> None:
        super().__init__(missing)
        # By key: the window, its storage, and its first element in that.
        self.windows: dict[str, tuple[Storage, Storage, int]] = {}

    def resolve(self, identifier: Value) -> Value:
        match identifier:
            case ("module", module_class, *_):  # with its source code, which only ever served for a warning
                return module_class
            case (_, _, _, _, _, None):
                return super().resolve(identifier[:5])
            case (_, _, _, _, _, (str(key), first, count)) if is_count(first) and is_count(count):
                whole = super().resolve(identifier[:5])
                if first + count <= whole.count:
                    return self.windows.setdefault(key, (replace(whole, count=count), whole, first))[0]
        return super().resolve(None)


def read_legacy(file: File) -> Saved:
    position = 0
    for _ in range(3):
        _, position = read_pickle(file, position)
    table = _LegacyTable(f"{file.path} is truncated at {file.size:,} bytes. Copy or download it again")
    document, position = read_pickle(file, position, table.resolve)
    listing, position = read_pickle(file, position)
    keys: list[Value] = listing.root if type(listing.root) is list else [None]
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(table.by_key):
        raise Corrupt("its list of storages does not match its tensors")
    for key in keys:
        storage, position = table.by_key[key], position + _COUNT_SIZE
        if position + storage.size <= file.size:
            if int.from_bytes(file.read(position - _COUNT_SIZE, _COUNT_SIZE), "little") != storage.count:
                raise Corrupt(f"the storage at byte {position:,} is not of the size that its tensors expect")
            storage.origin = Range(file, position, storage.size)
        position += storage.size
    for window, whole, first in table.windows.values():
        if isinstance(whole.origin, Range):
            window.origin = Range(whole.origin, first * whole.element.itemsize, window.size)
    suspicion = ". torch.save may have been called on it more than once"
    rest = partial(unexplained, file.path, file, [(0, position)], "its first saved object", suspicion)
    return Saved(document, list(table.by_key.values()), file.version, unaccounted=rest)
