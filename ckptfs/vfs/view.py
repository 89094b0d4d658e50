"""One version of a view: a read-only directory that a framework loads the model from, and whose bytes never change."""

import heapq
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from cachetools import LRUCache

from ckptfs.errors import Busy
from ckptfs.formats.discovery.side_files import CONFIGURATIONS
from ckptfs.operations.views import ViewFiles
from ckptfs.stage.tree import Tree
from ckptfs.storage import Source
from ckptfs.vfs.interface import (
    DIRECTORY,
    READ_ONLY,
    Attributes,
    Filesystem,
    FixedHandle,
    Handle,
    no_such_file,
    wants_to_write,
)
from ckptfs.vfs.stored import listing_of

# A larger side file is not compared, and counts as different in every version.
_LARGEST_COMPARED = 64 << 20
_MOST_LOADS = 4096


class View(Filesystem):
    def __init__(self, files: ViewFiles, on_written: Callable[[str], None], mtime_ns: int | None = None) -> None:
        """`on_written` gets the name of each file whose size was an estimate until it was first opened."""
        self.files, self._on_written = files, on_written
        self._tree, self._mtime_ns = Tree(files.outputs), mtime_ns or time.time_ns()
        self._marks: dict[str, object] = {}

    def attributes(self, name: str) -> Attributes:
        if self._tree.is_directory(name):
            return Attributes(DIRECTORY & ~0o200, 0, self._mtime_ns)
        if name not in self.files.outputs:
            raise no_such_file(name)
        return Attributes(READ_ONLY, self.files.size(name), self._mtime_ns)

    def listing(self, name: str) -> Mapping[str, int]:
        return listing_of(self._tree, name)

    def open(self, name: str, flags: int) -> Handle:
        if wants_to_write(flags):
            raise self.read_only(name)
        if name not in self.files.outputs:
            raise no_such_file(name)
        estimated = [other for other in self.files.outputs if not self.files.is_ready(other)]
        source = self.files.source(name)
        for other in filter(self.files.is_ready, estimated):
            self._on_written(other)
        # A remote file is fetched ahead by rules of its own.
        is_local_weights = name in self.files.weights and not self.files.is_remote
        return (_Weights if is_local_weights else FixedHandle)(source, self.attributes(name))

    def mark(self, name: str) -> object:
        """Equal in two versions only if the file is. Weights are never compared."""
        if name not in self._marks:
            files = self.files
            is_compared = name in files.outputs and (name not in files.weights or name.endswith(".json"))
            if is_compared and files.is_ready(name) and files.size(name) <= _LARGEST_COMPARED:
                return self._marks.setdefault(name, files.source(name).sha256())
        return self._marks.setdefault(name, object())

    def rank(self, name: str) -> int:
        """Loaders go from the configuration (0) through the index (1) to the shards or components (2)."""
        return 1 if name == self.files.anchor else 2 if name in self.files.weights or "/" in name else 0


class _Weights(FixedHandle):
    """The kernel reads far ahead in it, in many threads at once. They take turns, from the lowest offset up.

    Out of order, a compressed tensor would be decoded from its start again and again.
    """

    reads = "weights"

    def __init__(self, source: Source, attributes: Attributes) -> None:
        super().__init__(source, attributes)
        self._lock, self._is_reading = threading.Lock(), False
        self._waiting: list[tuple[int, int, threading.Event]] = []

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            turn = threading.Event() if self._is_reading else None
            if turn:
                heapq.heappush(self._waiting, (offset, threading.get_ident(), turn))
            self._is_reading = True
        if turn:
            turn.wait()
        try:
            return super().read_into(offset, buffer)
        finally:
            with self._lock:
                self._is_reading = bool(self._waiting)
                if self._waiting:
                    heapq.heappop(self._waiting)[2].set()


class Reader(Handle):
    """Another handle, and a call for when it is released."""

    def __init__(self, file: Handle, on_release: Callable[[], None]) -> None:
        self._file, self._on_release, self.reads = file, on_release, file.reads

    def attributes(self) -> Attributes:
        return self._file.attributes()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._file.read_into(offset, buffer)

    def release(self) -> None:
        self._on_release()


@dataclass
class _Load:
    """The files that a process has opened in one go, in order, each with its mark."""

    marks: dict[str, object] = field(default_factory=dict)
    rank: int = 0
    latest: str = ""
    is_complete: bool = False
    # It has only side files that came after weights, such as fingerprint.pb, so it may be the last load's end.
    is_trailing: bool = False


class Loads:
    """Keeps a process that opens several files by their paths from getting some of one version and some of the next.

    No call says where a load begins. It is taken to begin where the process goes back: from the weights to the
    configuration, from a shard to the index, or to the file that it opened first. A process that starts at a shard,
    while an ancestor is in the middle of a load, is taken for a worker of that load.
    """

    def __init__(self) -> None:
        self._loads: LRUCache[Hashable, _Load] = LRUCache(_MOST_LOADS)
        self._lock = threading.Lock()

    def _loader(self, lineage: Iterator[Hashable], place: str, rank: int) -> Hashable:
        own = next(lineage), place
        with self._lock:
            if rank == 2 and own not in self._loads:
                for ancestor in lineage:
                    if (load := self._loads.get((ancestor, place))) and not (load.is_complete or load.is_trailing):
                        return ancestor, place
        return own

    def admit(self, lineage: Iterator[Hashable], place: str, view: View, name: str) -> None:
        """Note that a process opens this file, or raise Busy, once, if it has files of another version.

        `place` is the name that all the versions go by.
        """
        mark, rank = view.mark(name), view.rank(name)
        loader = self._loader(lineage, place, rank)
        with self._lock:
            load = self._loads.get(loader) or _Load()
            earlier = dict(load.marks)
        if load.is_trailing:
            earlier = {other: earlier[other] for other in earlier if other in CONFIGURATIONS}
        old = [other for other in earlier if other != name and earlier[other] != view.mark(other)]
        is_first_again = name == next(iter(earlier), None) and bool(old or load.is_complete)
        with self._lock:
            if rank < load.rank or is_first_again or (old and load.is_complete):
                load, old, earlier = _Load(is_trailing=rank < load.rank), [], {}
            elif old and earlier.get(name) != mark:
                self._loads.pop(loader, None)
                raise Busy(name, f"the model changed after this program had opened {old[0]}", "Load it again")
            elif load.is_complete and rank == 2 and name in view.files.weights and name != load.latest:
                # Another pass over the shards, as after one for their headers, must also keep to one version.
                earlier = {
                    other: earlier[other]
                    for other in earlier
                    if view.rank(other) < 2 or other not in view.files.weights
                }
            load.marks, load.rank, load.latest = earlier | {name: mark}, rank, name
            load.is_trailing &= rank == 0
            load.is_complete = not old and view.files.weights <= load.marks.keys()
            self._loads[loader] = load
