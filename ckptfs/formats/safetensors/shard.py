"""Reading one file, whether it stands alone or is part of a set."""

from collections.abc import Iterator
from operator import attrgetter

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.accounting import unexplained
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.patching import refuse_blocked
from ckptfs.formats.safetensors.dtypes import BY_CODE, UNPACKED_BY_CODE, unpacked
from ckptfs.formats.safetensors.header import Entry, read_header, repeated_keys
from ckptfs.messages import Message
from ckptfs.storage import File, Source
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Range, Unreadable
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some


class Shard:
    def __init__(self, file: File) -> None:
        self.file = file
        try:
            self.header = read_header(file)
        except FormatError as error:
            refuse_blocked(file)
            refuse_placeholder(file)
            raise type(error)(file.path, error, "Copy or download it again") from None
        self._data_size = file.size - self.header.size
        self._is_tiled: bool | None = None
        self.damage = self._find_damage()

    def is_lost(self, entry: Entry) -> bool:
        return entry.end > self._data_size and entry.end > entry.begin

    def stored(self, key: str) -> Source:
        entry = self.header.entries[key]
        if self.is_lost(entry):
            return Unreadable(entry.end - entry.begin, Damaged(key, self.damage))
        start = entry.begin if entry.begin < self._data_size else self._data_size
        return Range(self.file, self.header.size + start, entry.end - entry.begin)

    def tensor(self, key: str) -> Tensor:
        entry = self.header.entries[key]
        # A dtype from a newer library is opaque: its tensors can still be moved and removed.
        dtype = BY_CODE.get(entry.code) or DType(f"safetensors_{entry.code}", "opaque", 0, "|V")
        return Tensor(dtype, entry.shape, unpacked(self.stored(key), dtype), key)

    def tensors(self) -> dict[str, Tensor]:
        """All of them by key, as `tensor` gives each."""
        file, start, size, tensors = self.file, self.header.size, self._data_size, {}
        for key, entry in self.header.entries.items():
            if entry.end <= size and (dtype := UNPACKED_BY_CODE.get(entry.code)):
                tensors[key] = Tensor(
                    dtype, entry.shape, Range(file, start + entry.begin, entry.end - entry.begin), key
                )
            else:
                tensors[key] = self.tensor(key)
        return tensors

    def dead_bytes(self) -> int:
        return sum(gap for gap in self._gaps() if gap > 0)

    def unaccounted(self) -> list[str]:
        if self.is_tiled():
            return []
        path, start = self.file.path, self.header.size
        if repeated := repeated_keys(self.file, self.header):
            return [f"{path}: has a tensor that is hidden by a later one of the same name: {some(repeated)}"]
        spans = [(start + entry.begin, start + entry.end) for entry in self.header.entries.values()]
        return unexplained(path, self.file, [(0, start), *spans], "the tensors that its header lists")

    def is_tiled(self) -> bool:
        if self._is_tiled is None:
            self._is_tiled = not any(self._gaps())
        return self._is_tiled

    def _gaps(self) -> Iterator[int]:
        """The distance from each range to the next. An overlap is negative."""
        reached, size = 0, self._data_size
        for begin, end in sorted(map(attrgetter("begin", "end"), self.header.entries.values())):
            yield (begin if begin < size else size) - reached
            if end > reached:
                reached = end if end < size else max(reached, size)
        yield size - reached

    def _find_damage(self) -> str | None:
        size = self._data_size
        ends = [entry.end for entry in self.header.entries.values() if entry.end > size and self.is_lost(entry)]
        if not ends:
            return None
        return Message(
            self.file.path,
            f"truncated at {self.file.size:,} of {self.header.size + max(ends):,} bytes, "
            f"so {counted(len(ends), 'tensor')} cannot be read",
            "Copy or download it again",
        )
