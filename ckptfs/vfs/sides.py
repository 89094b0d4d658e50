"""`.ckptfs/files/` and `.ckptfs/meta/`: the side files, and the metadata as one JSON value a file.

Names here start with `files` or `meta`. A file is staged when it is closed. What editors make along the way is scratch,
which only this process knows of. Every handle bypasses the page cache, so the kernel holds only names and attributes.
"""

import json
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckptfs.commit.sides import Sides
from ckptfs.errors import AlreadyExists, CkptfsError, Frozen, NotEmpty, Refused
from ckptfs.formats.metadata import REMOVED, Unshown, shown
from ckptfs.regexes import lazy_regex
from ckptfs.stage.content import Content, WorkingCopy
from ckptfs.storage import Source
from ckptfs.tensors import limits
from ckptfs.tensors.paths import CONTROL_DIRECTORY, NAME_MAX, ancestors, decode, encode, join, leaf, parent
from ckptfs.tensors.ranges import Memory
from ckptfs.vfs.gate import Hiding, is_hidden
from ckptfs.vfs.interface import (
    DIRECTORY,
    READ_ONLY,
    WRITABLE,
    Attributes,
    Filesystem,
    FixedHandle,
    Handle,
    no_such_file,
    read_from,
    wants_to_write,
)
from ckptfs.vfs.staged import StagedTree
from ckptfs.workspace.sides import add_to_edit, why_no_side_file

SIDE_DIRECTORIES = ("files", "meta")

# The temporary files and backups of vim, emacs, sed, rsync, mktemp and the like.
_SCRATCH = lazy_regex(r"[.#].*|.*(~|\.(tmp|temp|bak|orig|new|sw.))|4913|sed\w{6}|tmp\.?\w{6,10}", re.DOTALL)
# Other programs can change side files, so a listing is trusted for only so many seconds.
_LISTING_LIFE = 1.0


@dataclass(eq=False)
class _Written:
    """A file that is being written, or is scratch. Without a name, it has been removed or replaced."""

    name: str | None
    data: WorkingCopy
    is_dirty: bool = False
    mtime_ns: int = 0


class _Listing:
    """One of the two directories at one moment."""

    def __init__(self, sides: Sides, top: str) -> None:
        # The mode and size of each file, and something that changes when its bytes do.
        self.files: dict[str, tuple[int, int, object]] = {}
        self.directories: dict[str, dict[str, int]] = {top: {}}
        if top == "files":
            for name, size in sides.sizes().items():
                self._add(join(top, name), (WRITABLE, size, (size, sides.file_edits.get(name))))
        else:
            for path, value in sides.values().items():
                text, mode = _text_of(value), READ_ONLY if isinstance(value, Unshown) else WRITABLE
                self._add(join(top, path), None if value == {} else (mode, len(text), text))
        self.made = time.monotonic()

    def _add(self, name: str, file: tuple[int, int, object] | None) -> None:
        if any(len(encode(part)) > NAME_MAX for part in name.split("/")):
            return
        if file:
            self.files[name] = file
        else:
            self.directories.setdefault(name, {})
        for entry in [name, *ancestors(name)][:-1]:
            is_file = file and entry == name and name not in self.directories
            self.directories.setdefault(parent(entry), {})[leaf(entry)] = stat.S_IFREG if is_file else stat.S_IFDIR


def _text_of(value: Any) -> bytes:
    return json.dumps(shown(value), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


class SideDirectories(Filesystem):
    def __init__(self, tree: StagedTree) -> None:
        self._workspace, self._stage, self._gate, self._kernel = tree.workspace, tree.stage, tree.gate, tree.kernel
        # Guards the fields below and each written file. It is taken after the gate, and before the stage's lock.
        self.lock = threading.RLock()
        self._written: dict[str, _Written] = {}
        # Files that were moved to scratch names. They only look gone, so that an editor's save is one undo step.
        self._parked: set[str] = set()
        self._empty_directories: set[str] = set()
        self._listings: dict[str, _Listing] = {}
        self._versions: dict[str, tuple[object, int]] = {}
        # The type of each name that the kernel has been told of.
        self._known: dict[str, int] = {}
        self._state = self._current_state()

    # Looking

    def _current_state(self) -> object:
        """It holds no checkpoint, which would keep files open after a commit."""
        sides = self._workspace.sides()
        return sides.checkpoint.fingerprint, id(sides.checkpoint), sides.file_edits, sides.value_edits

    def _listed(self, name: str) -> _Listing:
        top = name.partition("/")[0]
        if top not in self._listings or time.monotonic() - self._listings[top].made > _LISTING_LIFE:
            self._listings[top] = _Listing(self._workspace.sides(), top)
        return self._listings[top]

    def _is_staged(self, name: str) -> bool:
        return name in self._listed(name).files

    def _find(self, name: str) -> Attributes | None:
        if file := self._written.get(name):
            return Attributes(WRITABLE, file.data.size, file.mtime_ns)
        if name in SIDE_DIRECTORIES or name in self._empty_directories or name in self._listed(name).directories:
            return Attributes(DIRECTORY, 0, self._stage.changed_ns)
        if name in self._parked or not self._is_staged(name):
            return None
        mode, size, version = self._listed(name).files[name]
        if name not in self._versions or self._versions[name][0] != version:
            self._versions[name] = version, time.time_ns()
        return Attributes(mode, size, self._versions[name][1])

    def attributes(self, name: str) -> Attributes:
        self._gate.settle(name)
        with self.lock:
            if (found := self._find(name)) is None:
                raise no_such_file(name)
            self._known[name] = stat.S_IFMT(found.mode)
            return found

    def listing(self, name: str) -> Mapping[str, int]:
        self._gate.settle()
        with self.lock:
            staged = self._listed(name).directories.get(name, {})
            found = {child: kind for child, kind in staged.items() if join(name, child) not in self._parked}
            found |= {leaf(other): stat.S_IFDIR for other in self._empty_directories if parent(other) == name}
            return found | {leaf(o): stat.S_IFREG for o in self._written if parent(o) == name and not is_hidden(o)}

    def source(self, name: str) -> Source:
        """The bytes that are staged at `name`."""
        top, _, path = name.partition("/")
        sides = self._workspace.sides()
        if top == "files" and (data := sides.file(path)) is not None:
            return data
        if top == "meta" and (value := sides.value(path)) is not REMOVED:
            return Memory(_text_of(value))
        raise no_such_file(name)

    # Open files

    def open(self, name: str, flags: int) -> Handle:
        attributes = self.attributes(name)
        with self.lock:
            file = self._written.get(name)
            if not wants_to_write(flags):
                return FixedHandle(file.data.seal() if file else self.source(name), attributes, direct_io=True)
            self._check_writable()
            if attributes.mode == READ_ONLY:
                raise Frozen(name, "cannot be shown or changed without running code")
            file = file or self._copy_of(name, None if flags & os.O_TRUNC else self.source(name))
            handle = _SideHandle(self, file)
            if flags & os.O_TRUNC:
                handle.truncate(0)
            return handle

    def _copy_of(self, name: str, source: Source | None) -> _Written:
        data = self._stage.working_copy(source) if isinstance(source, Content) else self._stage.working_copy()
        if source is not None and not isinstance(source, Content):
            data.copy_from(source)
        return _Written(name, data, mtime_ns=time.time_ns())

    def create(self, name: str, flags: int) -> Handle:
        self._check_writable()
        with self.lock:
            if self._find(name) is None:
                is_side_file = name.startswith("files/") and not self._is_scratch(name)
                if is_side_file and (reason := why_no_side_file(self._workspace.sides(), name.partition("/")[2])):
                    raise Refused(name, reason)
                self._parked.discard(name)
                self._written[name] = self._copy_of(name, None)
            elif flags & os.O_EXCL:
                raise AlreadyExists(name, "already exists")
        return self.open(name, flags)

    def truncate(self, name: str, size: int) -> None:
        handle = self.open(name, os.O_WRONLY)
        try:
            handle.truncate(size)
            handle.flush()
        finally:
            handle.release()

    def sync(self) -> None:
        self._stage.sync()

    def _check_writable(self) -> None:
        if self._stage.read_only:
            self._stage.check_writable()
        self._stage.check_editable([])

    def _is_scratch(self, name: str) -> bool:
        return bool(_SCRATCH.fullmatch(leaf(name))) and not self._is_staged(name)

    def note_write(self, file: _Written) -> None:
        file.is_dirty, file.mtime_ns = True, time.time_ns()
        if file.name:
            self._written[file.name] = file

    def abandon(self, file: _Written) -> None:
        """After a failed write: what is left of the file must not be staged."""
        if file.name:
            self._drop(file.name)

    def flush(self, file: _Written, is_last: bool) -> None:
        """A shell closes a file once before it writes, so an empty one counts only at the last close."""
        if not (file.is_dirty or is_last):
            return

        def save() -> None:
            name = file.name
            if name is None or self._is_scratch(name) or not (file.data.size or is_last):
                return
            if not file.data.size and not self._is_staged(name):
                return  # it is new, and stays scratch until it has bytes
            try:
                if file.is_dirty and (file.data.size or name.startswith("files/")):
                    self._stage_edit({name: file.data.seal()})
                file.is_dirty = False
            finally:
                if self._written.get(name) is file and (is_last or not file.is_dirty):
                    del self._written[name]

        self._edit(save)

    # Names

    def unlink(self, name: str) -> None:
        self._edit(lambda: self._remove(name))

    def _remove(self, name: str) -> None:
        if self._is_staged(name):
            self._stage_edit({name: None})
            self._empty_directories.add(parent(name))  # for `rm -r` to find
        self._drop(name)

    def _drop(self, name: str) -> None:
        self._parked.discard(name)
        if file := self._written.pop(name, None):
            file.name = None

    def make_directory(self, name: str) -> None:
        self._check_writable()
        with self.lock:
            if self._find(name):
                raise AlreadyExists(name, "already exists")
            self._empty_directories.add(name)

    def remove_directory(self, name: str) -> None:
        if self.listing(name):
            raise NotEmpty(name, "the directory is not empty")

        def remove() -> None:
            if name in self._listed(name).directories:
                self._stage_edit({name: None})
            self._empty_directories.discard(name)
            self._empty_directories.add(parent(name))

        self._edit(remove)

    def rename(self, old: str, new: str, exchange: bool = False) -> None:
        if exchange:
            raise Refused(old, "cannot be swapped with another file")
        if is_hidden(new):
            self._hide(old, new)
        elif old != new:
            self._edit(lambda: self._rename(old, new), replacing=new)

    def _rename(self, old: str, new: str) -> None:
        self._check_writable()
        file, is_staged = self._written.get(old), self._is_staged(old)
        if not (file or is_staged):
            raise Refused(old, "a directory cannot be moved here", "Copy it, and remove the original")
        if self._is_scratch(new):
            file = self._written.pop(old, None) or self._copy_of(new, self.source(old))
            self._drop(new)
            self._written[new], file.name = file, new
            self._parked.update([old] if is_staged else [])
            return
        try:
            self._stage_edit({new: file.data.seal() if file else self.source(old)} | ({old: None} if is_staged else {}))
        finally:
            self._parked.discard(new)
        self._drop(new)
        if file:
            del self._written[old]
            file.name, file.is_dirty = new, False

    def _hide(self, name: str, hidden_as: str) -> None:
        """libfuse does this to an open file before it unlinks or replaces it. See `gate.py`."""
        call = self._kernel.system_call()

        def finish_unlink() -> None:
            with self.lock, suppress(CkptfsError):
                self._parked.discard(name)
                if call is None:
                    self._remove(name)
            self._invalidate()

        def hide() -> None:
            if call == "unlink":
                self._remove(name)
            else:
                self._drop(name)
                self._parked.add(name)
                self._gate.hiding = Hiding(name, self._kernel.caller(), self._kernel.watch_answer(), finish_unlink)
            self._written[hidden_as] = self._copy_of(hidden_as, None)

        self._edit(hide)
        threading.Thread(target=self._gate.settle, daemon=True).start()

    # Staging, and the kernel

    def _edit(self, action: Callable[[], None], replacing: str | None = None) -> None:
        try:
            with self._gate.entered(replacing=replacing), self.lock:
                action()
        finally:
            self._invalidate()
            # The kernel may hold the directory's lock until this call returns.
            if retyped := self._lost(only_retyped=True):
                threading.Thread(target=self._kernel.forget, args=[retyped], daemon=True).start()

    def _stage_edit(self, new: Mapping[str, Source | None]) -> None:
        files, values = {}, {}
        for name, data in new.items():
            top, _, path = name.partition("/")
            if top == "files":
                files[path] = data
            else:
                values[path] = REMOVED if data is None else self._value_in(path, data)
        edit = self._workspace.edit()
        add_to_edit(edit, self._workspace, files, values)
        edit.apply()
        self._listings.clear()
        self._stage.collect_garbage()

    def _value_in(self, path: str, data: Source) -> Any:
        limits.check(f"{path}: its size", data.size, limits.JSON_SIDE_FILE_BYTES)
        text = decode(data.read()).removesuffix("\n")
        if text.lstrip()[:1] in '[{"':
            try:
                json.loads(text)
            except (ValueError, RecursionError) as error:
                raise Refused(path, f"is not valid JSON ({error})") from None
        from ckptfs.operations.meta import parse_value  # it brings all that reviews an edit

        return parse_value(self._workspace.sides(), path, text)

    def after_command(self) -> None:
        """Have the kernel forget what a command may have changed. Hold no lock."""
        with self.lock:
            if self._state == (state := self._current_state()) and not (self._parked or self._empty_directories):
                return
            self._state = state
            self._listings.clear()
            self._parked.clear()
            self._empty_directories = {scope for name in self._written for scope in ancestors(name)}
        self._invalidate()
        self._kernel.forget(self._lost(only_retyped=False))

    def _invalidate(self) -> None:
        with self.lock:
            self._state = self._current_state()
            names = [join(CONTROL_DIRECTORY, name) for name in self._known]
        self._kernel.invalidate(names, ())

    def _lost(self, only_retyped: bool) -> list[str]:
        """The outermost names that are not what the kernel was told. They count as forgotten."""
        lost = set()
        with self.lock, suppress(CkptfsError):
            for name, kind in list(self._known.items()):
                found = self._find(name)
                if stat.S_IFMT(found.mode) != kind if found else not only_retyped:
                    lost.add(name)
                    del self._known[name]
        return [join(CONTROL_DIRECTORY, name) for name in lost if parent(name) not in lost]


class _SideHandle(Handle):
    direct_io = True

    def __init__(self, directories: SideDirectories, file: _Written) -> None:
        self._directories, self._file = directories, file
        self._failure: CkptfsError | None = None

    def attributes(self) -> Attributes:
        return Attributes(WRITABLE, self._file.data.size, self._file.mtime_ns)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._directories.lock:
            return read_from(self._file.data, offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        with self._directories.lock:
            self._directories.note_write(self._file)
            try:
                self._file.data.write(offset, data)
            except CkptfsError as error:
                self._failure = error
            if self._failure:
                self._directories.abandon(self._file)
                raise self._failure

    def truncate(self, size: int) -> None:
        with self._directories.lock:
            self._directories.note_write(self._file)
            self._file.data.truncate(size)

    def flush(self) -> None:
        if self._failure:
            raise self._failure
        self._directories.flush(self._file, is_last=False)

    def sync(self) -> None:
        self.flush()
        self._directories.sync()

    def release(self) -> None:
        with suppress(CkptfsError):  # its close has told of that
            self._directories.flush(self._file, is_last=True)
