"""Open files. All handles of a name share one OpenFile, as they share the kernel's pages."""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain, repeat

from ckptfs.errors import CkptfsError, Damaged, Frozen, InvalidArray, StorageError
from ckptfs.stage import files
from ckptfs.stage.content import EMPTY, Content, WorkingCopy
from ckptfs.stage.stage import Stage
from ckptfs.storage import Source
from ckptfs.tensors import npy
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, is_within, parent
from ckptfs.tensors.ranges import Range
from ckptfs.vfs.gate import Gate
from ckptfs.vfs.interface import Kernel, read_from

_STILL_OPEN = "it has gaps, and its writer never closed it"
# An edit of more names than this gives every directory its time, which spares an entry for each.
_MOST_DIRECTORIES_DATED = 10_000


class OpenFile:
    """Locks are taken in the order: gate, this file's, the stage's."""

    def __init__(self, stage: Stage, name: str, look_up: Callable[[str], Source]) -> None:
        self._stage, self._look_up = stage, look_up
        self.name = name
        # Unlinked or replaced: it can still be used, and nothing of it is staged.
        self.is_detached = False
        # It shows what it did before a commit, which stored the same values in other bytes.
        self.is_pinned = False
        self.handles = self.writers = self.mappers = 0
        self.lock = threading.RLock()
        self._source: Source | None = None
        # Present from a write until it is staged.
        self._copy: WorkingCopy | None = None
        # Set once the header is found good, until a write touches it.
        self._header_size: int | None = None
        # Set when a write fails. The file is then a draft until it is written from the start, or discarded.
        self.doubt: str | None = None

    @property
    def is_dirty(self) -> bool:
        return self._copy is not None

    def source(self) -> Source:
        with self.lock:
            if self._source is None:
                self._source = self._look_up(self.name)
            return self._source

    def size(self) -> int:
        copy = self._copy
        return (self._source or self.source()).size if copy is None else copy.size

    def follow_name(self, source: Source) -> None:
        """Show what now stands at the name."""
        with self.lock:
            self._source, self.is_pinned, self._header_size = source, False, None
            self.doubt = None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self.lock:
            if self._copy is not None:
                return read_from(self._copy, offset, buffer)
            source = self.source()
        return read_from(source, offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        with self.lock:
            copy = self._copy or self._working_copy(None)
            copy.write(offset, data)
            self._copy = copy
            if offset < (self._header_size or npy.LONGEST_HEADER):
                self._header_size = None
                self.check_start()

    def truncate(self, size: int) -> None:
        with self.lock:
            if not size:
                self._copy = self.doubt = None
            self._copy = self._copy or self._working_copy(size)
            self._copy.truncate(size)
            self._header_size = None

    def check_start(self) -> None:
        """Raise if a tensor's file has bytes that can never become an array."""
        with self.lock:
            written = self._copy or self._source
            if self._header_size or self.is_detached or not is_tensor_file(self.name):
                return
            if isinstance(written, Content | WorkingCopy):
                try:
                    self._header_size = written.check_start()
                except InvalidArray as error:
                    raise InvalidArray(self.name, error) from None

    def stage(self, is_final: bool = True) -> None:
        """Hand what was written to the stage, or else leave a draft. Call it inside the gate.

        A map is filled after its descriptor is closed. So unless `is_final`, a file with gaps stays a draft.
        """
        with self.lock:
            if self._copy is None or self.is_detached:
                return
            try:
                content = self._copy.seal()
                is_early = not (is_final or content.flaw) and content.has_holes
                if doubt := self.doubt or (_STILL_OPEN if is_early else None):
                    content = Content(content.size, content.pieces, doubt)
                files.write(self._stage, self.name, content)
            except Frozen:
                raise
            except Exception as error:
                self.doubt = self.doubt or _doubt_after(error)
                self._stage.force_draft(self.name, self.doubt)
                raise
            if not is_early:
                self._copy, self._source, self.is_pinned = None, content, False

    def note_failure(self, error: Exception) -> None:
        """Leave a draft, because the writer of a map hears of no error. Call it inside the gate."""
        with self.lock:
            if self.doubt or self.is_detached:
                return
            self.doubt = _doubt_after(error)
            with suppress(CkptfsError):
                source = self.source()  # its readers and maps keep these bytes
                if isinstance(source, Content):
                    self._copy = self._copy or self._stage.working_copy(source)
            if self._copy is None:
                self._stage.force_draft(self.name, self.doubt)
            with suppress(CkptfsError):
                self.stage()

    def _working_copy(self, size: int | None) -> WorkingCopy:
        source = EMPTY if size == 0 else self.source()
        if isinstance(source, Content):
            self.doubt = self.doubt or source.doubt
            return self._stage.working_copy(source)
        # A whole copy, so that the staged value does not depend on a checkpoint that may be overwritten.
        copy = self._stage.working_copy()
        copy.copy_from(Range(source, 0, source.size if size is None else min(size, source.size)))
        return copy


def _doubt_after(error: Exception) -> str:
    cause = os.strerror(error.errno) if isinstance(error, StorageError | OSError) and error.errno else error
    return f"a write to it failed and it must be saved again from the start: {cause}"


class OpenFiles:
    """The open files of a staged tree, and what the kernel may have cached of any file. The stage's lock guards it."""

    def __init__(self, stage: Stage, gate: Gate, kernel: Kernel, default_mtime: int) -> None:
        self.stage, self._gate, self._kernel = stage, gate, kernel
        self.by_name: dict[str, OpenFile] = {}
        # The files whose pages in the kernel, if it has any, are current.
        self.cached: set[str] = set()
        self._default_mtime = self._directory_mtime = default_mtime
        self._mtimes: dict[str, int] = {}
        # The time of each edited name that has no entry. It spares a large edit the entries.
        self._edited_mtime = stage.changed_ns

    # Times and the kernel's pages

    def mtime(self, name: str) -> int:
        if (own := self._mtimes.get(name)) is not None:
            return own
        if self.stage.is_edited(name):
            return self._edited_mtime
        return self._default_mtime if name.endswith(SUFFIX) else self._directory_mtime

    def before_edit(self, names: Collection[str]) -> None:
        """As `touch`, for names that the stage is about to change. Those that are not yet edited will be."""
        if len(names) <= _MOST_DIRECTORIES_DATED:
            self.touch(names)
            return
        now, mtimes = time.time_ns(), self._mtimes
        mtimes.update({name: self._edited_mtime for name in self.stage.edited_names() if name not in mtimes})
        mtimes.update({name: now for name in mtimes if name in names or self._is_directory(name)})
        self._edited_mtime = self._directory_mtime = now
        self.cached.difference_update([name for name in self.cached if name in names])

    def _is_directory(self, name: str) -> bool:
        return not (name.endswith(SUFFIX) or self.stage.is_file(name))

    def touch(self, names: Collection[str]) -> None:
        now, mtimes = time.time_ns(), self._mtimes
        if len(names) > _MOST_DIRECTORIES_DATED:
            directories = list(filter(self._is_directory, mtimes))
            self._directory_mtime = now
        else:
            directories = list(map(parent, names))
        mtimes.update(zip(chain(names, directories), repeat(now)))
        self.cached.difference_update(names)

    def note_cached(self, name: str, mtime: int) -> None:
        """An open of the file as it was at `mtime` has returned, so the kernel has dropped any older pages."""
        with self.stage.lock:
            if mtime == self.mtime(name):
                self.cached.add(name)

    # What handles do

    def before_write(self, file: OpenFile) -> None:
        if not file.is_detached:
            if self.stage.frozen:
                self.stage.check_editable([file.name])
            self._mtimes[file.name] = time.time_ns()

    def note_failure(self, file: OpenFile, error: Exception) -> None:
        # These are refusals, which leave the tensor as it was. A damaged one cannot even be read into a map.
        is_refusal = isinstance(error, Frozen) or (isinstance(error, Damaged) and not file.is_dirty)
        if not (file.doubt or is_refusal):
            with self._gate.entered():
                file.note_failure(error)

    def flush(self, file: OpenFile, is_final: bool = True) -> None:
        if file.is_dirty and not file.is_detached:
            with self._gate.entered():
                file.stage(is_final)
                with suppress(StorageError, OSError):  # the file is staged, so its writer must not hear of a failure
                    self.stage.collect_garbage()

    def sync(self) -> None:
        self._gate.settle()
        self.stage.sync()

    def closed(self, file: OpenFile) -> None:
        """One of its handles is released."""
        with self.stage.lock:
            if file.handles or self.by_name.get(file.name) is not file:
                return
            del self.by_name[file.name]
            is_outdated = file.is_pinned or file.is_dirty or file.doubt
            if is_outdated:
                self.touch([file.name])
        if is_outdated:
            self._kernel.invalidate([file.name], [])

    # Following names

    def pin(self, scopes: list[str]) -> None:
        """Have the files there fetch their bytes while their names still lead to them."""
        for file in list(self.by_name.values()):
            if any(is_within(file.name, scope) for scope in scopes):
                with suppress(CkptfsError):
                    file.source()

    def detach(self, name: str) -> None:
        with self.stage.lock:
            if file := self.by_name.pop(name, None):
                file.is_detached = True

    def move(self, moves: Mapping[str, str]) -> None:
        for file in self.by_name.values():
            if source := next((name for name in moves if is_within(file.name, name)), None):
                file.name = moves[source] + file.name[len(source) :]
        self.by_name = {file.name: file for file in self.by_name.values()}
