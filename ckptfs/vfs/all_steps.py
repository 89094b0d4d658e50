"""A whole run: each step is a read-only directory, beside the link `latest`."""

import stat
import threading
import weakref
from collections.abc import Callable, Mapping

from cachetools import TTLCache

from ckptfs import formats
from ckptfs.formats.interface import Options
from ckptfs.runs import in_use
from ckptfs.runs.discovery import Watch
from ckptfs.runs.run import Step
from ckptfs.tensors.paths import encode
from ckptfs.vfs.interface import DIRECTORY, Attributes, Filesystem, Handle, no_such_file
from ckptfs.vfs.stored import StoredTree

LATEST = "latest"
# Open steps cost memory by their tensors and descriptors by their files. Two always fit, to be compared.
_ROOM = 40_000
_ROOM_PER_FILE = 100


def _room_for(tree: StoredTree) -> int:
    return min(len(tree.checkpoint.tensors) + _ROOM_PER_FILE * len(tree.checkpoint.files), _ROOM // 2)


class AllSteps(Filesystem):
    def __init__(self, watch: Watch, options: Options, home: str) -> None:
        """`home` is the mount's own directory under the state directory."""
        self._watch, self._options, self._claims = watch, options, in_use.Claims(home)
        self._lock = threading.Lock()
        # A step that is saved again is another Step.
        self._trees: TTLCache[Step, StoredTree] = TTLCache(_ROOM, in_use.LINGER_SECONDS, getsizeof=_room_for)
        self._readers: dict[str, weakref.WeakKeyDictionary[Handle, Step]] = {}

    def attributes(self, name: str) -> Attributes:
        if name in ("", LATEST):
            latest = self._watch.run().latest
            mtime_ns = latest.mtime_ns if latest else 0
            if name:
                return Attributes(stat.S_IFLNK | 0o777, len(encode(self.read_link(name))), mtime_ns)
            return Attributes(DIRECTORY, 0, mtime_ns)
        step, inner = self._route(name)
        return self._tree(step).attributes(inner) if inner else Attributes(DIRECTORY, 0, step.mtime_ns)

    def listing(self, name: str) -> Mapping[str, int]:
        if name:
            step, inner = self._route(name)
            return self._tree(step).listing(inner)
        steps = {name: stat.S_IFDIR for name in self._watch.run(afresh=True).whole if name != LATEST}
        return {**steps, LATEST: stat.S_IFLNK} if steps else {}

    def read_link(self, name: str) -> str:
        run = self._watch.run()
        # A trainer may keep a `latest` of its own.
        latest = run.latest if run.latest and run.latest.name != LATEST else next(reversed(run.main_series), None)
        if name != LATEST or latest is None:
            raise no_such_file(name)
        return latest.name

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        if "/" not in name:
            return {}
        step, inner = self._route(name)
        return self._tree(step).extended_attributes(inner)

    def open(self, name: str, flags: int) -> Handle:
        step, inner = self._route(name)
        file, checkpoint = self._tree(step).open(inner, flags), step.checkpoint.name
        self._claims.opened(checkpoint)
        handle = _Reader(file, lambda: self._claims.closed(checkpoint))
        with self._lock:
            others = self._readers.setdefault(name, weakref.WeakKeyDictionary())
            # The kernel has one set of pages for a name, and those of the step as it was saved before are in use.
            handle.direct_io = any(other is not step for other in others.values())
            others[handle] = step
        return handle

    def tidy(self) -> None:
        """Call it now and then. A deleted step takes up the disk for as long as it is open."""
        self._claims.expire()
        with self._lock:
            self._trees.expire()
            self._readers = {name: readers for name, readers in self._readers.items() if readers}

    def _route(self, name: str) -> tuple[Step, str]:
        first, _, inner = name.partition("/")
        step = self._watch.run().whole.get(first)
        if step is None:
            raise no_such_file(name)
        return step, inner

    def _tree(self, step: Step) -> StoredTree:
        with self._lock:
            tree = self._trees.get(step)
        tree = tree or StoredTree(formats.open_checkpoint(step.checkpoint, self._options), self._options.raw)
        with self._lock:
            self._trees[step] = tree
        return tree


class _Reader(Handle):
    def __init__(self, file: Handle, on_release: Callable[[], None]) -> None:
        self._file, self._on_release = file, on_release

    def attributes(self) -> Attributes:
        return self._file.attributes()

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return self._file.read_into(offset, buffer)

    def release(self) -> None:
        self._on_release()
