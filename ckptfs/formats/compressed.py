"""The compressed chunks of Orbax and of PyTorch's distributed checkpoints, read at any offset in bounded memory.

A chunk is one frame that can only be decoded from its start, and a decoder cannot be copied. So the decoders that were
used last wait where they stopped. A chunk that has to be started again and again is decoded into a temporary file.
"""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from ckptfs.errors import Damaged, StorageError, import_extra
from ckptfs.storage import Source, cache
from ckptfs.storage.spill import Spills
from ckptfs.storage.stream import Stream
from ckptfs.tensors import limits
from ckptfs.tensors.ranges import Blocks

COMPRESSORS = ("zstd", "gzip")
# A waiting decoder takes about 1 MB at the level that Orbax compresses with.
_MOST_WAITING = 32
_MOST_STARTS = 3
_INPUT_STEP = 128 << 10
_LARGEST_WINDOW = 128 << 20

_lock = threading.Lock()
# By chunk: the offset that its decoder has reached, and that decoder.
_waiting: "OrderedDict[object, tuple[int, Any]]" = OrderedDict()
# By array.
_spills = Spills(most=2)


def _zstandard() -> Any:
    return import_extra("zstandard", "zstd", "Reading a checkpoint that is compressed with Zstandard")


def _decoder(stored: Source, compressor: str) -> Any:
    stream: Any = Stream(stored)
    if compressor == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=stream)
    decompressor = _zstandard().ZstdDecompressor(max_window_size=_LARGEST_WINDOW)
    return decompressor.stream_reader(stream, _INPUT_STEP, read_across_frames=True)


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


class Decoded(Blocks):
    block_size = 256 << 10

    def __init__(self, stored: Source, compressor: str, size: int | None, name: str, array: object) -> None:
        """`array` is the same for all the chunks of one array, which is called `name`. `size` is None if unknown."""
        super().__init__(size or 0)
        self._stored, self._compressor, self._name, self._array = stored, compressor, name, array
        self._starts = 0
        self._lock = threading.Lock()
        if size is None:
            self._measure()

    def _measure(self) -> None:
        """Only decoding tells the size. The blocks are cached, so a chunk that fits there is not decoded again."""
        decoder = _decoder(self._stored, self._compressor)
        while (block := _read(decoder, self.block_size)) != b"":
            if block is None or self._size % self.block_size:
                raise self._damaged()
            cache.put((self._cache_key, self._size), block)
            self._size += len(block)
            limits.check(f"{self._name}: the size of a chunk", self._size, limits.TENSOR_BYTES)

    def _damaged(self) -> Damaged:
        return Damaged(self._name, "a chunk does not decompress to its size", "Copy or download the checkpoint again")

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
            raise self._damaged()
        return block

    def _all_blocks(self) -> Iterator[bytes]:
        decoder = _decoder(self._stored, self._compressor)
        for start in range(0, self._size, self.block_size):
            yield self._next_block(decoder, start)

    def _from_spill(self, start: int, stop: int) -> bytes:
        try:
            spill = _spills.of(self._array)
            return spill.read(spill.offset_of(self._cache_key, self._all_blocks()) + start, stop - start)
        except OSError as error:
            raise StorageError.of(error, self._name, "It is decoded into a temporary file: see TMPDIR") from None
