"""String tensors. As a Source they are the fixed-width records of their .npy file."""

import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ckptfs.errors import InvalidArray, Refused
from ckptfs.storage import CHUNK, Source
from ckptfs.tensors.tensor import Tensor

Descr = str | list[tuple[str, str]]

_BATCH = 16_384
_WIDEST = 2**31 - 9


class Strings(Source):
    """Records are `|S<longest>`. NumPy strips trailing NULs from those, so if a value has one, each record
    is a length and then the bytes."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._recent = (-1, b"")
        self._lock = threading.Lock()

    @abstractmethod
    def elements(self, start: int, stop: int) -> list[bytes]:
        """The values from `start` to `stop`, in C order."""

    @abstractmethod
    def widest(self) -> int:
        """No value has more bytes than this. It only has to be close."""

    def batches(self) -> Iterator[list[bytes]]:
        step = _per_batch(self.widest())
        for start in range(0, self.count, step):
            yield self.elements(start, min(start + step, self.count))

    @cached_property
    def descr(self) -> Descr:
        longest, ends_in_nul = 1, False
        for batch in self.batches():
            longest = max(longest, *map(len, batch))
            ends_in_nul = ends_in_nul or any(value.endswith(b"\0") for value in batch)
        if longest > _WIDEST:
            raise Refused(f"a string of {longest:,} bytes is more than NumPy can hold")
        return [("len", "<u8"), ("data", f"|S{longest}")] if ends_in_nul else f"|S{longest}"

    @cached_property
    def _record(self) -> np.dtype[Any]:
        return np.dtype(self.descr)

    @property
    def size(self) -> int:
        return self.count * self._record.itemsize

    def read_into(self, offset: int, buffer: memoryview) -> None:
        step = _per_batch(self._record.itemsize)
        while buffer:
            batch, inside = divmod(offset, step * self._record.itemsize)
            part = memoryview(self._records(batch * step, step))[inside : inside + len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def _records(self, start: int, count: int) -> bytes:
        with self._lock:
            if self._recent[0] == start:
                return self._recent[1]
            values = self.elements(start, min(start + count, self.count))
            rows = [(len(value), value) for value in values] if self._record.names else values
            records = np.array(rows, self._record).tobytes()
            if self.size > CHUNK:  # small ones are cheap to make again, and may be many
                self._recent = (start, records)
            return records


def _per_batch(width: int) -> int:
    return max(min(CHUNK // max(width, 1), _BATCH), 1)


class ListedStrings(Strings):
    def __init__(self, values: Sequence[bytes]) -> None:
        super().__init__(len(values))
        self._values = values

    def elements(self, start: int, stop: int) -> list[bytes]:
        return list(self._values[start:stop])

    def widest(self) -> int:
        return max(map(len, self._values), default=0)


class RecordStrings(Strings):
    """The strings in the data of a .npy file: bytes, Unicode, or lengths with bytes."""

    def __init__(self, source: Source, count: int, descr: Descr) -> None:
        super().__init__(count)
        self._source, self._stored = source, np.dtype(descr)

    def elements(self, start: int, stop: int) -> list[bytes]:
        width = self._stored.itemsize
        if not width:
            return [b""] * (stop - start)
        data = self._source.read(start * width, (stop - start) * width)
        if self._stored.kind == "U":
            return self._encoded(data)
        values = np.frombuffer(data, self._stored).tolist()
        if not self._stored.names:
            return list(values)
        if any(length > width - 8 for length, _ in values):
            raise InvalidArray("a string's `len` is more than its `data` field holds")
        return [value[:length].ljust(length, b"\0") for length, value in values]

    def _encoded(self, data: bytes) -> list[bytes]:
        characters = self._stored.itemsize // 4
        try:
            text = data.decode("utf-32-be" if self._stored.byteorder == ">" else "utf-32-le", "surrogatepass")
            values = (text[start : start + characters] for start in range(0, len(text), characters))
            return [value.rstrip("\0").encode("utf-8", "surrogateescape") for value in values]
        except UnicodeError:
            raise InvalidArray("holds text that is not valid Unicode", hint="Save it as bytes") from None

    def widest(self) -> int:
        return self._stored.itemsize

    def verify(self) -> None:
        self._source.verify()


def strings_of(tensor: Tensor) -> Strings:
    assert isinstance(tensor.data, Strings)
    return tensor.data
