"""A whole run: each step is a read-only directory, beside the link `latest`."""

import stat
import threading
import weakref
from collections.abc import Hashable, Mapping

from cachetools import LRUCache, TTLCache

from ckptfs import formats
from ckptfs.formats.interface import Checkpoint, Options
from ckptfs.operations.views import ViewFiles
from ckptfs.runs import in_use
from ckptfs.runs.discovery import Watch
from ckptfs.runs.run import Step
from ckptfs.tensors.paths import encode, join
from ckptfs.vfs.interface import DIRECTORY, Attributes, Filesystem, Handle, Kernel, no_such_file
from ckptfs.vfs.stored import StoredTree
from ckptfs.vfs.view import Loads, Reader, View
from ckptfs.workspace import Workspace

LATEST = "latest"
# Open steps cost memory by their tensors and descriptors by their files. Two always fit, to be compared.
_ROOM = 40_000
_ROOM_PER_FILE = 100
_MOST_FOLLOWERS = 1024


def _room_for(checkpoint: Checkpoint) -> int:
    return min(len(checkpoint.tensors) + _ROOM_PER_FILE * len(checkpoint.files), _ROOM // 2)


class AllSteps(Filesystem):
    def __init__(self, watch: Watch, options: Options, home: str) -> None:
        """`home` is the mount's own directory under the state directory."""
        self._watch, self._options, self._claims = watch, options, in_use.Claims(home)
        self._lock = threading.Lock()
        # A step that is saved again is another Step.
        self._trees: TTLCache[Step, tuple[Filesystem, int]] = TTLCache(
            _ROOM, in_use.LINGER_SECONDS, getsizeof=lambda entry: entry[1]
        )
        self._readers: dict[str, weakref.WeakKeyDictionary[Handle, Step]] = {}

    def attributes(self, name: str) -> Attributes:
        if name in ("", LATEST):
            latest = self._watch.run().latest
            mtime_ns = latest.mtime_ns if latest else 0
            if name:
                return Attributes(stat.S_IFLNK | 0o777, len(encode(self._latest())), mtime_ns)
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
        if name != LATEST:
            raise no_such_file(name)
        return self._latest()

    def _latest(self) -> str:
        run = self._watch.run()
        # A trainer may keep a `latest` of its own.
        latest = run.latest if run.latest and run.latest.name != LATEST else next(reversed(run.main_series), None)
        if latest is None:
            raise no_such_file(LATEST)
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
        handle = Reader(file, lambda: self._claims.closed(checkpoint))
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

    def _tree(self, step: Step) -> Filesystem:
        with self._lock:
            entry = self._trees.get(step)
        entry = entry or self._open_step(step)
        with self._lock:
            self._trees[step] = entry
        return entry[0]

    def _open_step(self, step: Step) -> tuple[Filesystem, int]:
        """Its directory, and the room that it takes in the cache."""
        checkpoint = formats.open_checkpoint(step.checkpoint, self._options)
        return StoredTree(checkpoint, self._options.raw), _room_for(checkpoint)


class StepViews(AllSteps):
    """Each step is a checkpoint in one format. One that is saved again shows as it was until nobody has it open."""

    def __init__(self, watch: Watch, options: Options, home: str, kernel: Kernel, format_name: str) -> None:
        super().__init__(watch, options, home)
        self._home, self._kernel, self._format_name = home, kernel, format_name
        self._in_use: weakref.WeakKeyDictionary[Handle, tuple[Step, Filesystem]] = weakref.WeakKeyDictionary()
        # By thread: the step that its last lookup of `latest` led to. That link may move in the middle of a load.
        self._followed: LRUCache[Hashable, str] = LRUCache(_MOST_FOLLOWERS)
        self._loads = Loads()

    def read_link(self, name: str) -> str:
        target = super().read_link(name)
        with self._lock:
            self._followed[self._kernel.caller()] = target
        return target

    def open(self, name: str, flags: int) -> Handle:
        step, inner = self._route(name)
        view = self._tree(step)
        assert isinstance(view, View)
        with self._lock:
            is_latest = self._followed.pop(self._kernel.caller(), None) == step.name
        self._loads.admit(self._kernel.lineage(), LATEST if is_latest else step.name, view, inner)
        handle = super().open(name, flags)
        with self._lock:
            self._in_use[handle] = step, view
        return handle

    def _route(self, name: str) -> tuple[Step, str]:
        first, _, inner = name.partition("/")
        with self._lock:
            step = next((step for step, _ in self._in_use.values() if step.name == first), None)
        return (step, inner) if step else super()._route(name)

    def _open_step(self, step: Step) -> tuple[Filesystem, int]:
        with self._lock:
            view = next((view for other, view in self._in_use.values() if other == step), None)
        if view:
            return view, _ROOM_PER_FILE
        with Workspace(step.checkpoint, "private", self._options.verify, self._options.raw) as workspace:
            files = ViewFiles(workspace, self._format_name, self._home)
        view = View(files, lambda name: self._kernel.invalidate([join(step.name, name)], ()), step.mtime_ns)
        return view, _room_for(workspace.checkpoint)
