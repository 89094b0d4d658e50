"""Running a command on a mounted workspace, and keeping the kernel's caches true to the result.

1. Have the kernel hand over pages written through open maps, and stage them.
2. Run the command. One that edits runs inside the gate. One that only looks gets a fork of the stage and leaves the
   gate, so that files can be written meanwhile. Commands take turns, so no commit replaces files that a fork reads.
3. Have the kernel forget each file that changed, and each name that went away.

Steps 1 and 3 make the kernel call us, so they hold no lock.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import NamedTuple

from ckptfs import storage
from ckptfs.commands.request import Reply, Request, execute
from ckptfs.commands.verb import Data, Rows
from ckptfs.errors import CkptfsError, IncompleteArray, Refused, Stale, StorageError
from ckptfs.formats.interface import Checkpoint
from ckptfs.stage.stage import Stage
from ckptfs.stage.tree import is_marker
from ckptfs.storage import Source, progress
from ckptfs.storage.local import closing_dropped_files
from ckptfs.storage.progress import Progress
from ckptfs.tensors import npy
from ckptfs.tensors.paths import CONTROL_DIRECTORY, SUFFIX, ancestors, is_tensor_file
from ckptfs.vfs.interface import Kernel
from ckptfs.vfs.open_files import OpenFile
from ckptfs.vfs.staged import StagedTree
from ckptfs.vfs.stored import StoredTree
from ckptfs.workspace import Workspace

BASE_DIRECTORY = f"{CONTROL_DIRECTORY}/base"
# A file's release comes a little after its close has returned.
_RELEASE_DELAY = 0.03
_NAMES_AT_ONCE = 10_000


class _Opened(NamedTuple):
    """What to compare a checkpoint that is opened again with. It does not keep the old one in memory."""

    checkpoint: "weakref.ref[Checkpoint]"
    fingerprint: str
    paths: tuple[str, ...]

    @classmethod
    def of(cls, workspace: Workspace, as_staged: bool) -> "_Opened":
        """The result of a commit differs least from the paths `as_staged`, which take longer to list."""
        checkpoint = workspace.checkpoint
        paths = tuple(iter(workspace.tensors if as_staged else checkpoint.tensors))
        return cls(weakref.ref(checkpoint), checkpoint.fingerprint, paths)


class Runner:
    def __init__(self, tree: StagedTree, mount_point: str | None) -> None:
        self._tree, self._workspace, self._mount_point = tree, tree.workspace, mount_point
        self._turn = threading.Lock()
        self._running: tuple[str, Progress] | None = None
        self.last_refusal: dict[str, str] | None = None
        # The names under BASE_DIRECTORY that the kernel has asked about.
        self.base_names: set[str] = set()
        self._base: StoredTree | None = None
        # Called after each command that edits, with no lock held.
        self.after_edits: list[Callable[[], None]] = []
        # The same for every command: one that only looks first stages what was written to open files.
        self.after_commands: list[Callable[[], None]] = []

    @property
    def base(self) -> StoredTree:
        """The tree under BASE_DIRECTORY."""
        with self._tree.stage.lock:
            self._workspace.require_opened()
            base = self._base  # a commit may drop it at any moment
            if base is None or base.checkpoint is not self._workspace.checkpoint:
                base = self._base = StoredTree(self._workspace.checkpoint, self._workspace.options.raw)
            return base

    def run(self, request: Request, watcher: Progress | None = None) -> Reply:
        self._refuse_own_paths(request)
        watcher = watcher or Progress()
        if request.verb.reports_stage:
            return self._status(request)
        with progress.watched_by(watcher), closing_dropped_files(self._workspace.files_in_use):
            return self._run(request, watcher)

    def _status(self, request: Request) -> Reply:
        if running := self._running:
            with self._tree.stage.lock:
                reply = Reply(request.verb.run(self._workspace, is_busy=True))
        else:
            reply = self._run(request, None)
        deadline = time.monotonic() + _RELEASE_DELAY
        while (writing := self._open_names(writers=True)) and time.monotonic() < deadline:
            time.sleep(0.002)
        warnings = [f"{name}: is open for writing, so more may follow" for name in writing]
        extra: Data = {"warnings": [*reply.data["warnings"], *warnings], "refused": self.last_refusal, "running": None}
        if running:
            extra["running"] = {"command": running[0], "done": running[1].done, "total": running[1].total}
        return reply._replace(data=reply.data | extra)

    def _run(self, request: Request, watcher: Progress | None) -> Reply:
        self._fetch_mapped_pages()
        try:
            reply = (self._edit if request.edits else self._look)(request, watcher)
        finally:
            for tell in self.after_commands:
                tell()
        if request.verb.commits and reply.data["method"]:
            self.last_refusal = None
        return reply

    def _fetch_mapped_pages(self) -> None:
        mapped = [file.name for file in list(self._tree.open_files.by_name.values()) if file.mappers]
        self._tree.kernel.invalidate(mapped, mapped)

    @contextmanager
    def between_edits(self) -> Iterator[Workspace]:
        """A fork of all that a commit would now find staged. Edits and commits wait until the block ends."""
        self._fetch_mapped_pages()
        with self._tree.gate.entered():
            self._collect()
            yield self._workspace.fork()

    @contextmanager
    def _taking_turn(self, request: Request, watcher: Progress | None) -> Iterator[None]:
        while not self._turn.acquire(timeout=0.05):
            _notice_cancelling()
        try:
            self._running = (request.verb.name, watcher) if watcher else None
            yield
        finally:
            self._running = None
            self._turn.release()

    def _look(self, request: Request, watcher: Progress | None) -> Reply:
        with self._taking_turn(request, watcher):
            with self._tree.gate.entered(while_waiting=_notice_cancelling):
                self._collect()
                fork = self._workspace.fork()
            try:
                return execute(request, fork)
            finally:
                self._workspace.recovered = fork.recovered  # it is reported once

    def _edit(self, request: Request, watcher: Progress | None) -> Reply:
        tree, stage = self._tree, self._tree.stage
        # Each name that changed, and whether it existed before.
        changed: dict[str, bool] = {}

        def note(names: Collection[str]) -> None:
            if request.verb.commits:  # which brings no name back unless `_note_reopening` finds it
                changed.update(names := dict.fromkeys(filter(stage.is_file, names), True))
            else:
                changed.update((name, stage.is_file(name)) for name in names if name not in changed)
            tree.open_files.touch(names)

        reply: Reply | None = None
        try:
            with self._taking_turn(request, watcher), tree.gate.entered(while_waiting=_notice_cancelling):
                self._collect()
                if request.verb.commits:
                    self._base = None  # it would keep the old index in memory while the new one is read
                before, frozen = _Opened.of(self._workspace, request.verb.commits), stage.frozen
                was_outdated = self._workspace.is_outdated
                stage.watch(note)
                try:
                    reply = execute(request, self._workspace)
                finally:
                    stage.watch(tree.open_files.before_edit)
                    changed.update({path + SUFFIX: False for path in frozen ^ stage.frozen})
                    is_commit = reply is not None and request.verb.commits and bool(reply.data["method"])
                    if is_reopened := self._workspace.checkpoint is not before.checkpoint():
                        self._note_reopening(before, reply.data["changes"] if reply and is_commit else None, changed)
                    is_rewritten = is_commit if request.verb.commits else request.verb.replaces_files
                    if not self._workspace.is_outdated:  # or they would pass for unlinked, and writes go nowhere
                        self._refresh_open_files(changed, is_rewritten or was_outdated, is_reopened)
                    with stage.lock:
                        tree.open_files.touch(changed)  # again, for whoever opened one before it was refreshed
                    stage.collect_garbage()
        finally:
            self._tell_kernel(changed)
            for tell in self.after_edits:
                tell()
        return reply

    def _collect(self) -> None:
        """Stage what has been written to files that are still open."""
        for file in list(self._tree.open_files.by_name.values()):
            if not self._tree.stage.committing:
                with suppress(StorageError, Stale):  # it is now a draft, which the command reports or discards
                    file.stage()
            with suppress(CkptfsError):
                file.source()  # while its name still leads there

    def _note_reopening(self, old: _Opened, committed: Rows | None, changed: dict[str, bool]) -> None:
        """Add to `changed` the files that differ now that the checkpoint has been opened again.

        After a commit those are all that it wrote, which may be more than was staged. Otherwise any may differ.
        """
        new, old_paths = self._workspace.checkpoint, set(old.paths)
        paths: Iterable[str] = old_paths.symmetric_difference(new.tensors)
        if committed is not None:
            paths = chain(paths, (change.path for change in committed.items))
        elif new.fingerprint != old.fingerprint:
            paths = chain(paths, old.paths)
        for path in paths:
            changed.setdefault(path + SUFFIX, path in old_paths)
        changed.update(dict.fromkeys(self.base_names.copy(), True))
        self.base_names.clear()
        self._base = None  # it would keep the old files open

    def _refresh_open_files(self, changed: dict[str, bool], is_rewritten: bool, reopened: bool) -> None:
        tree = self._tree
        for name, file in list(tree.open_files.by_name.items()):
            if not (name in changed or reopened) or file.is_dirty:
                continue
            if _is_half_written(file):
                file.is_pinned = True  # the rest of its writer's bytes must not land on another value
            elif not tree.stage.is_file(name):
                tree.open_files.detach(name)
            elif is_rewritten and _header(file.source()) != _header(tree.source(name)):
                file.is_pinned = True  # otherwise a reader or writer in mid-file would find the data shifted
            else:
                file.follow_name(tree.source(name))

    def _tell_kernel(self, changed: dict[str, bool]) -> None:
        kernel, stage = self._tree.kernel, self._tree.stage
        names = sorted(changed)
        stale, open_names = _known_files(kernel, names), set(self._open_names())
        while some := set(islice(stale, _NAMES_AT_ONCE)):
            kernel.invalidate(some, some & open_names)
        with stage.lock:
            lost = _lost(stage, filter(changed.__getitem__, names))
        kernel.forget(list(lost - {CONTROL_DIRECTORY, BASE_DIRECTORY}))

    def _open_names(self, writers: bool = False) -> list[str]:
        with self._tree.stage.lock:
            return [name for name, file in self._tree.open_files.by_name.items() if file.writers or not writers]

    def _refuse_own_paths(self, request: Request) -> None:
        for path in request.verb.disk_paths(request.arguments):
            if self._mount_point and leads_into(path, self._mount_point):
                raise Refused(path, "is inside this mount", "Name a place outside it, or use cp")


def _known_files(kernel: Kernel, names: Iterable[str]) -> Iterator[str]:
    """Invalidate the directories above these sorted names, and yield the files in those that the kernel knows.

    Of a large model it seldom knows more than a few.
    """
    previous, unknown = "", "\0"
    for name in names:
        if name.startswith(unknown):
            continue
        for scope in reversed([scope for scope in ancestors(name) if not previous.startswith(scope + "/")]):
            if not kernel.invalidate_directory(scope):
                unknown = scope + "/"
                break
        else:
            if not is_marker(name):
                yield name
        previous = name


def _lost(stage: Stage, names: Iterable[str]) -> set[str]:
    """Of these sorted names, which were files, and of the directories above them, the outermost that are gone."""
    lost, inside = set(), "\0"
    for name in names:
        if not (name.startswith(inside) or stage.is_file(name)):
            gone = None if is_marker(name) else name
            for scope in ancestors(name):
                if scope in (CONTROL_DIRECTORY, BASE_DIRECTORY) or stage.tree.is_directory(scope):
                    break
                gone = scope
            if gone:
                lost.add(gone)
                inside = gone + "/"
    return lost


def _notice_cancelling() -> None:
    """Raises if the waiting command has been cancelled."""
    progress.advance(0)


def _is_half_written(file: OpenFile) -> bool:
    if not (file.writers and is_tensor_file(file.name)):
        return False
    try:
        npy.read_header(file.source())
    except CkptfsError as error:
        return isinstance(error, IncompleteArray)
    return False


def _header(file: Source) -> bytes:
    with suppress(CkptfsError):
        start = file.read(0, 12)
        return file.read(0, 10 + int.from_bytes(start[8:10], "little"))
    return b""


_MOST_LINKS = 40


def leads_into(path: str, mount_point: str) -> bool:
    """Whether following `path` enters the mount. No call that is made here does."""
    if storage.is_remote(path):
        return False
    reached, waiting, links = "/", path.split("/")[::-1], 0
    while waiting:
        reached = os.path.normpath(os.path.join(reached, waiting.pop()))
        if reached == mount_point:
            return True
        if links < _MOST_LINKS and os.path.islink(reached):
            target, links = os.readlink(reached), links + 1
            reached = "/" if os.path.isabs(target) else os.path.dirname(reached)
            waiting += target.split("/")[::-1]
    return False
