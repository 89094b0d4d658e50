"""Compressed chunks, read at any offset in bounded memory.

A chunk is one frame that can only be decoded from its start, and a decoder cannot be copied. So the decoders that were
used last wait where they stopped. A chunk that has to be started again and again is decoded into a temporary file.
"""

import io
import os
import threading
import zlib
from collections import OrderedDict
from typing import IO, Any

from ckptfs.errors import Damaged, StorageError, import_extra
from ckptfs.storage import Source, cache
from ckptfs.tensors.ranges import Blocks

COMPRESSORS = ("zstd", "gzip")
# A waiting decoder takes about 1 MB at the level that Orbax compresses with.
_MOST_WAITING = 32
_MOST_STARTS = 3
_MOST_SPILLS = 2
_INPUT_STEP = 128 << 10
_LARGEST_WINDOW = 128 << 20

_lock = threading.Lock()
# By chunk: the offset that its decoder has reached, and that decoder.
_waiting: "OrderedDict[object, tuple[int, Any]]" = OrderedDict()
# By array.
_spills: "OrderedDict[object, _Spill]" = OrderedDict()


class _Reader(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, size)
        self._position += len(data)
        return data


def _zstandard() -> Any:
    return import_extra("zstandard", "zstd", "Reading an Orbax checkpoint")


def _decoder(stored: Source, compressor: str) -> Any:
    if compressor == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=_Reader(stored))
    decompressor = _zstandard().ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    return decompressor.stream_reader(_Reader(stored), _INPUT_STEP, read_across_frames=True)


def _read(decoder: Any, size: int) -> bytes | None:
    """None if the stream is malformed."""
    try:
        return bytes(decoder.read(size))
    except (_zstandard().ZstdError, zlib.error, EOFError, OSError):
        return None


def decompressed(stored: Source, limit: int) -> bytes | None:
    """All of a small Zstandard frame, or a little more than `limit` bytes of it. None if it is malformed."""
    decoder, whole = _decoder(stored, "zstd"), bytearray()
    while len(whole) <= limit and (part := _read(decoder, 1 << 20)) != b"":
        if part is None:
            return None
        whole += part
    return bytes(whole)


class _Spill:
    """A nameless temporary file with decoded chunks of one array."""

    def __init__(self) -> None:
        import tempfile
        import weakref

        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.offsets: dict[object, int] = {}
        self.lock = threading.Lock()


class Decoded(Blocks):
    block_size = 256 << 10

    def __init__(self, stored: Source, compressor: str, size: int, name: str, array: object) -> None:
        """`array` is the same for all the chunks of one array, which is called `name`."""
        super().__init__(size)
        self._stored, self._compressor, self._name, self._array = stored, compressor, name, array
        self._starts = 0
        self._lock = threading.Lock()

    def make(self, start: int, stop: int) -> bytes:
        with self._lock:
            if (block := cache.get((self._cache_key, start))) is not None:  # another thread has just passed it
                return block
            with _lock:
                position, decoder = _waiting.pop(self._cache_key, (0, None))
            if decoder is None or position > start:
                self._starts += start > 0
                if self._starts >= _MOST_STARTS:
                    return self._from_spill(start, stop)
                position, decoder = 0, _decoder(self._stored, self._compressor)
            for skipped in range(position, start, self.block_size):
                block = self._next_block(decoder, skipped)
                if start - skipped <= 8 * self.block_size:  # the kernel's reads ahead arrive a little out of order
                    cache.put((self._cache_key, skipped), block)
            block = self._next_block(decoder, start)
            if stop < self._size:
                with _lock:
                    _waiting[self._cache_key] = stop, decoder
                    if len(_waiting) > _MOST_WAITING:
                        _waiting.popitem(last=False)
            return block

    def _next_block(self, decoder: Any, start: int) -> bytes:
        size = min(self.block_size, self._size - start)
        block = _read(decoder, size)
        if block is None or len(block) != size or (start + size == self._size and _read(decoder, 1) != b""):
            raise Damaged(
                self._name, "a chunk does not decompress to its size", "Copy or download the checkpoint again"
            )
        return block

    def _from_spill(self, start: int, stop: int) -> bytes:
        try:
            with _lock:
                spill = _spills[self._array] = _spills.get(self._array) or _Spill()
                _spills.move_to_end(self._array)
                if len(_spills) > _MOST_SPILLS:
                    _spills.popitem(last=False)
            with spill.lock:
                if self._cache_key not in spill.offsets:
                    offset, decoder = spill.file.tell(), _decoder(self._stored, self._compressor)
                    spill.file.writelines(self._next_block(decoder, at) for at in range(0, self._size, self.block_size))
                    spill.file.flush()
                    spill.offsets[self._cache_key] = offset
            return os.pread(spill.file.fileno(), stop - start, spill.offsets[self._cache_key] + start)
        except OSError as error:
            raise StorageError.of(error, self._name, "It is decoded into a temporary file: see TMPDIR") from None
