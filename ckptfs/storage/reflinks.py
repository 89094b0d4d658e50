"""Which bytes a new file can share with an old one, on a filesystem that has reflinks.

Only whole blocks are shared, so old bytes must have the same place within a block in both files. Formats lay their
output out for that, and `disk.FileSink` shares what it can. The layout depends only on where the old file lies, so a
view, an upload and a copy on another disk all get the same bytes.
"""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptfs.storage.local import LocalFile
from ckptfs.storage.mount_table import kind_of_filesystem
from ckptfs.storage.source import File, Source

# Fewer bytes in a row are copied sooner than shared, and are not worth up to a block of padding.
WORTH_SHARING = 128 << 10

_FILESYSTEMS = ("xfs", "btrfs", "bcachefs")
_blocks: "weakref.WeakKeyDictionary[File, int]" = weakref.WeakKeyDictionary()


class Run(NamedTuple):
    """Bytes that lie in a row in a local file."""

    file: LocalFile
    start: int
    size: int

    def shareable(self, position: int) -> range:
        """The offsets in the run of the blocks that a file can share if it has the run at `position`."""
        block = block_size(self.file) if self.size >= WORTH_SHARING else 0
        if not block or (position - self.start) % block:
            return range(0)
        return range(-self.start % block, self.size - (self.start + self.size) % block)


def block_size(file: File) -> int:
    """That of its filesystem, or 0 if that is not of a kind that has reflinks."""
    if file not in _blocks:
        _blocks[file] = _block_size(file) if isinstance(file, LocalFile) else 0
    return _blocks[file]


def _block_size(file: LocalFile) -> int:
    descriptor = file.descriptor()
    if kind_of_filesystem(descriptor.number) in _FILESYSTEMS:
        with suppress(OSError):
            return os.fstatvfs(descriptor.number).f_bsize
    return 0


def padding_for(source: Source, position: int) -> int:
    """How far past `position` the old bytes `source` should go to be shared. 0 if they cannot be, or are too few."""
    if source.size < WORTH_SHARING or not (extent := source.extent()) or not (block := block_size(extent[0])):
        return 0
    return (extent[1] - position) % block


def runs_in(parts: Iterable[Source]) -> Iterator[Run | Source]:
    """The same bytes, with each stretch of parts that are neighbours in a local file as one Run."""
    run = None
    for part in parts:
        file, start = part.extent() or (None, 0)
        is_plain = isinstance(file, LocalFile) and start + part.size <= file.size
        if run and is_plain and file is run.file and start == run.start + run.size:
            run = Run(run.file, run.start, run.size + part.size)
            continue
        if run:
            yield run
        run = Run(file, start, part.size) if is_plain and isinstance(file, LocalFile) else None
        if run is None:
            yield part
    if run:
        yield run
