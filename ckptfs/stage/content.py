"""The bytes of a staged file: pieces of blobs, with zeros between them."""

import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any

from ckptfs.errors import Damaged, IncompleteArray, InvalidArray, StorageError
from ckptfs.stage.blobs import Blob, BlobStore
from ckptfs.storage import CHUNK, Source, disk
from ckptfs.storage.source import Bytes
from ckptfs.tensors import npy
from ckptfs.tensors.ranges import Range, Sized
from ckptfs.tensors.tensor import Tensor

# (start, stop, blob). Bytes have the same offsets in their blob as in the file.
Piece = tuple[int, int, Blob]

_MOST_PIECES = 1024
_ADVICE = "Staging failed. If its disk is full, make room or set CKPTFS_STATE_DIR to a larger one"
_start, _stop = itemgetter(0), itemgetter(1)


class Pieces(Sized):
    def __init__(self, size: int = 0, pieces: Sequence[Piece] = ()) -> None:
        super().__init__(size)
        self.pieces = pieces

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end, position = offset + len(buffer), offset
        first, last = bisect_right(self.pieces, offset, key=_stop), bisect_left(self.pieces, end, key=_start)
        for start, stop, blob in self.pieces[first:last]:
            start, stop = max(start, offset), min(stop, end)
            buffer[position - offset : start - offset] = bytes(start - position)
            blob.read_into(start, buffer[start - offset : stop - offset])
            position = stop
        buffer[position - offset :] = bytes(end - position)

    @property
    def has_holes(self) -> bool:
        return sum(stop - start for start, stop, _ in self.pieces) < self.size

    def check_start(self) -> int | None:
        """The size of the header, if it is whole. Raises InvalidArray if it can never be. Holes are not judged."""
        written = 0
        for start, stop, _ in self.pieces:
            if start > written or written >= npy.LONGEST_HEADER:
                break
            written = stop
        with suppress(IncompleteArray):
            return npy.parse_header(self.read(0, min(written, npy.LONGEST_HEADER))).size
        return None


class Content(Pieces):
    """A file's bytes at one moment."""

    def __init__(self, size: int = 0, pieces: Sequence[Piece] = (), doubt: str | None = None) -> None:
        super().__init__(size, pieces)
        # Why these may not be the bytes that their writer meant, however valid they look.
        self.doubt = doubt

    @cached_property
    def _verdict(self) -> npy.Header | str:
        if self.doubt:
            return self.doubt
        try:
            return npy.read_header(self)
        except (InvalidArray, Damaged) as error:
            return str(error)

    @property
    def flaw(self) -> str | None:
        """Why this is not a whole, valid .npy file."""
        return self._verdict if isinstance(self._verdict, str) else None

    @property
    def header(self) -> npy.Header:
        if isinstance(self._verdict, str):
            raise Damaged(self._verdict)
        return self._verdict

    @cached_property
    def tensor(self) -> Tensor:
        # Over a twin: a cycle through this object would keep its blobs on disk until a garbage collection.
        return npy.tensor_in(Pieces(self.size, self.pieces), self.header)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """For costly facts about these bytes."""
        return {}

    @property
    def blobs(self) -> set[Blob]:
        return {blob for _, _, blob in self.pieces}


EMPTY = Content()


class WorkingCopy(Pieces):
    """A file being written. Writes go to a new blob, so each earlier Content stays whole for undo."""

    pieces: list[Piece]

    def __init__(self, store: BlobStore, start: Content = EMPTY) -> None:
        super().__init__(start.size, list(start.pieces))
        self._store = store
        self._open: tuple[Blob, int, Any] | None = None

    def write(self, offset: int, data: Bytes) -> None:
        if not data:
            return
        try:
            blob, descriptor = self._blob()
            self._store.require_room(len(data))
            if len(data) >= CHUNK:
                self._store.allocate(descriptor, offset, len(data))
            disk.write_at(descriptor, data, offset)
        except OSError as error:
            raise StorageError.of(error, self._store.directory, _ADVICE) from None
        self._cover(offset, offset + len(data), blob)

    def copy_from(self, source: Source, offset: int = 0) -> None:
        if not source.size:
            return
        try:
            blob, descriptor = self._blob()
            self._store.require_room(source.size)
            sink = disk.FileSink(descriptor, offset)
            sink.copy(source)
            sink.flush()
        except OSError as error:
            raise StorageError.of(error, self._store.directory, _ADVICE) from None
        self._cover(offset, offset + source.size, blob)

    def truncate(self, size: int) -> None:
        self.pieces = [(start, min(stop, size), blob) for start, stop, blob in self.pieces if start < size]
        self._size = size

    def seal(self) -> Content:
        self._close()
        content = Content(self._size, tuple(self.pieces))
        if len(self.pieces) <= _MOST_PIECES:
            return content
        self.pieces = []
        try:
            self.copy_from(Range(content, 0, content.size))
        except BaseException:
            self.pieces = list(content.pieces)
            raise
        return self.seal()

    def _blob(self) -> tuple[Blob, int]:
        if self._open is None:
            blob, descriptor = self._store.create()
            self._open = blob, descriptor, weakref.finalize(self, os.close, descriptor)
        return self._open[:2]

    def _close(self) -> None:
        if self._open:
            self._open[2]()
            self._open = None

    def _cover(self, start: int, stop: int, blob: Blob) -> None:
        first, last = bisect_left(self.pieces, start, key=_stop), bisect_right(self.pieces, stop, key=_start)
        before: list[Piece] = []
        after: list[Piece] = []
        for low, high, other in self.pieces[first:last]:
            if other is blob:
                start, stop = min(start, low), max(stop, high)
                continue
            if low < start:
                before.append((low, start, other))
            if high > stop:
                after.append((stop, high, other))
        self.pieces[first:last] = [*before, (start, stop, blob), *after]
        self._size = max(self._size, stop)


def store(blobs: BlobStore, *parts: Source) -> Content:
    copy = WorkingCopy(blobs)
    for part in parts:
        copy.copy_from(part, copy.size)
    return copy.seal()
