"""The staged tree, call by call. docs/semantics.md is its specification."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from ckptfs.errors import (
    AlreadyExists,
    CkptfsError,
    Frozen,
    InvalidName,
    IsADirectory,
    NotADirectory,
    NotEmpty,
    NotFound,
)
from ckptfs.stage import files
from ckptfs.stage.content import EMPTY
from ckptfs.stage.values import file_of, value_of, written
from ckptfs.storage import Source
from ckptfs.tensors.paths import NAME_MAX, SUFFIX, encode, is_tensor_file, is_within, leaf, parent
from ckptfs.vfs.gate import Gate, Hiding, is_hidden
from ckptfs.vfs.handles import StagedHandle
from ckptfs.vfs.interface import (
    DIRECTORY,
    READ_ONLY,
    WRITABLE,
    Attributes,
    Filesystem,
    Handle,
    Kernel,
    describing,
    no_such_file,
    wants_to_write,
)
from ckptfs.vfs.open_files import OpenFile
from ckptfs.vfs.stored import listing_of
from ckptfs.workspace import Workspace


class StagedTree(Filesystem):
    def __init__(self, workspace: Workspace, kernel: Kernel) -> None:
        self.workspace, self.stage, self.kernel = workspace, workspace.stage, kernel
        self.gate = Gate(lambda: self.kernel.caller())
        # Both are guarded by the stage's lock. A hidden file goes by its leaf, which is unique.
        self.open_files: dict[str, OpenFile] = {}
        self._hidden: dict[str, OpenFile] = {}
        # The files whose pages in the kernel, if it has any, are current.
        self._cached: set[str] = set()
        self._default_mtime = workspace.checkpoint.files[0].mtime_ns
        self._mtimes = dict.fromkeys([*self.stage.overlay, *self.stage.loose], self.stage.changed_ns)
        self.stage.on_change = self.touch

    def touch(self, names: Iterable[str]) -> None:
        now = time.time_ns()
        for name in names:
            self._mtimes[name] = self._mtimes[parent(name)] = now
            self._cached.discard(name)

    def source(self, name: str) -> Source:
        source = file_of(self.stage, name, self.workspace.options.raw)
        if source is None:
            raise no_such_file(name)
        return source

    # Looking

    def attributes(self, name: str) -> Attributes:
        try:
            return self._attributes(name)
        except NotFound:
            self.gate.await_name(name)
            return self._attributes(name)

    def _attributes(self, name: str) -> Attributes:
        with self.stage.lock:
            if self.stage.tree.is_directory(name):
                return Attributes(DIRECTORY, 0, self._mtimes.get(name, self._default_mtime))
            file = self._hidden.get(leaf(name)) if is_hidden(name) else self.open_files.get(name)
        return self._file_attributes(file.name if file else name, file.size() if file else self.source(name).size)

    def _file_attributes(self, name: str, size: int) -> Attributes:
        mode = READ_ONLY if self.stage.is_frozen(name) or self._is_opaque(name) else WRITABLE
        return Attributes(mode, size, self._mtimes.get(name, self._default_mtime))

    def _is_opaque(self, name: str) -> bool:
        with self.stage.lock:
            node = self.stage.node(name)
            return node is not None and isinstance(node.value, str) and written(self.stage, node).dtype.kind == "opaque"

    def listing(self, name: str) -> Mapping[str, int]:
        with self.stage.lock:
            return listing_of(self.stage.tree, name)

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        with self.stage.lock:
            node = self.stage.node(name)
            if node is None or name in self.stage.loose or not is_tensor_file(name):
                return {}
            return describing(value_of(self.stage, name, node), self.workspace.key_of(name[: -len(SUFFIX)]))

    # Open files

    def open(self, name: str, flags: int) -> Handle:
        if wants_to_write(flags) and not is_hidden(name):
            self._check_writable(name)
        with self.stage.lock:
            file = self._hidden.get(leaf(name)) if is_hidden(name) else self.open_files.get(name)
            if file is None:
                if not self.stage.is_file(name):
                    raise no_such_file(name)
                file = self.open_files[name] = OpenFile(self.stage, name, self.source)
            handle = StagedHandle(self, file, flags, keep_cache=name in self._cached)
        if flags & os.O_TRUNC:
            handle.truncate(0)
        return handle

    def create(self, name: str, flags: int) -> Handle:
        with self.gate.entered():
            if flags & os.O_EXCL or not self.stage.is_file(name):
                self._check_new(name)
                files.write(self.stage, name, EMPTY)
            return self.open(name, flags)

    def truncate(self, name: str, size: int) -> None:
        handle = self.open(name, os.O_WRONLY)
        try:
            handle.truncate(size)
        finally:
            handle.release()

    def file_attributes(self, file: OpenFile) -> Attributes:
        return self._file_attributes(file.name, file.size())

    def before_write(self, file: OpenFile) -> None:
        if not file.is_detached:
            if self.stage.frozen:
                self.stage.check_editable([file.name])
            self._mtimes[file.name] = time.time_ns()

    def flush(self, file: OpenFile) -> None:
        if file.is_dirty and not file.is_detached:
            with self.gate.entered():
                file.stage()
                self.stage.collect_garbage()

    def version_of(self, name: str) -> tuple[str, int | None]:
        return name, self._mtimes.get(name)

    def note_cached(self, version: tuple[str, int | None]) -> None:
        """An open of that version has returned, so the kernel has dropped any older pages."""
        with self.stage.lock:
            if version == self.version_of(version[0]):
                self._cached.add(version[0])

    def closed(self, file: OpenFile) -> None:
        """One of its handles is released."""
        with self.stage.lock:
            if file.handles or self.open_files.get(file.name) is not file:
                return
            del self.open_files[file.name]
            is_outdated = file.is_pinned or file.is_dirty
            if is_outdated:
                self.touch([file.name])
        if is_outdated:
            self.kernel.invalidate([file.name], [])

    def sync(self) -> None:
        self.stage.sync()

    def _check_writable(self, name: str) -> None:
        if self.stage.read_only:
            self.stage.check_writable()
        if is_tensor_file(name):
            self.stage.check_editable([name])
        if self._is_opaque(name):
            raise Frozen(f"{name}: an opaque value can be moved and removed, but not written")

    # Names

    def unlink(self, name: str) -> None:
        if is_hidden(name):
            with self.stage.lock:
                self._hidden.pop(leaf(name), None)
            return
        with self.gate.entered():
            self._remove(name)
            self.stage.collect_garbage()

    def make_directory(self, name: str) -> None:
        with self.gate.entered():
            self._check_new(name)
            _check_directory_name(name)
            files.make_directory(self.stage, name)

    def remove_directory(self, name: str) -> None:
        with self.gate.entered():
            self._check_empty_directory(name)
            files.remove(self.stage, name + "/")

    def rename(self, old: str, new: str, exchange: bool = False) -> None:
        with self.gate.entered() as hiding:
            if is_hidden(new):
                self._hide(old, new)
            elif hiding and hiding.name == new:
                self._finish_replacing(hiding, old, exchange)
            elif old != new:
                self._rename(old, new, exchange)
            self.stage.collect_garbage()

    def _rename(self, old: str, new: str, exchange: bool) -> None:
        self._check_rename(old, new, exchange)
        moves = {old: new, new: old} if exchange else {old: new}
        for name in moves:
            if file := self.open_files.get(name):
                file.stage()
        self._pin_open_files([*moves, new])
        with self.stage.lock:
            files.rename(self.stage, old, new, exchange)
            if not exchange:
                self.detach(new)
            for file in self.open_files.values():
                if source := next((name for name in moves if is_within(file.name, name)), None):
                    file.name = moves[source] + file.name[len(source) :]
            self.open_files = {file.name: file for file in self.open_files.values()}

    def _remove(self, name: str) -> OpenFile | None:
        if not self.stage.is_file(name):
            raise IsADirectory(f"{name}: is a directory") if self.stage.tree.is_directory(name) else no_such_file(name)
        self._pin_open_files([name])
        with self.stage.lock:
            files.remove(self.stage, name)
            return self.detach(name)

    def _pin_open_files(self, scopes: list[str]) -> None:
        """Have them fetch their bytes while their names still lead there."""
        for file in list(self.open_files.values()):
            if any(is_within(file.name, scope) for scope in scopes):
                with suppress(CkptfsError):
                    file.source()

    def detach(self, name: str) -> OpenFile | None:
        with self.stage.lock:
            if file := self.open_files.pop(name, None):
                file.is_detached = True
            return file

    def _hide(self, name: str, hidden_as: str) -> None:
        stage = self.stage
        tensors, loose, step = {name: stage.node(name)}, {name: stage.loose.get(name)}, stage.history.newest
        # Its last handle may be released by now, but libfuse still expects a file under the hidden name.
        stand_in = OpenFile(stage, name, self.source)
        stand_in.follow_name(self.source(name))
        stand_in.is_detached = True
        self.gate.begin_hiding(name, hidden_as, partial(stage.apply, tensors, loose, rewind_to=step))
        file = self._remove(name)
        with stage.lock:
            self._hidden[leaf(hidden_as)] = file or stand_in

    def _finish_replacing(self, hiding: Hiding, old: str, exchange: bool) -> None:
        """Make the two calls one edit. If the rename is refused, its target is still there."""
        hiding.put_back()
        is_replaced = False
        try:
            self._rename(old, hiding.name, exchange)
            is_replaced = not exchange
        finally:
            if not is_replaced:  # the kernel has a name for the hidden file, and can drop it once this call returns
                threading.Thread(target=self.kernel.forget, args=[[old, hiding.name]], daemon=True).start()
        with self.stage.lock:
            file = self._hidden.get(leaf(hiding.hidden_as))
            if exchange and file and file.handles and old not in self.open_files:
                file.name, file.is_detached, self.open_files[old] = old, False, file

    def _check_new(self, name: str) -> None:
        if self.stage.is_file(name) or self.stage.tree.is_directory(name):
            raise AlreadyExists(f"{name}: already exists")
        if not self.stage.tree.is_directory(parent(name)):
            raise no_such_file(parent(name))
        if len(encode(leaf(name))) > NAME_MAX:
            raise InvalidName(f"{name[:40]}...: a file name has at most {NAME_MAX} bytes")

    def _check_empty_directory(self, name: str) -> None:
        if not self.stage.tree.is_directory(name):
            raise NotADirectory(f"{name}: not a directory") if self.stage.is_file(name) else no_such_file(name)
        if not self.stage.tree.is_empty(name):
            raise NotEmpty(f"{name}: the directory is not empty")

    def _check_rename(self, old: str, new: str, exchange: bool) -> None:
        tree, is_file = self.stage.tree, self.stage.is_file
        for source, target in [(old, new), (new, old)] if exchange else [(old, new)]:
            if tree.is_directory(source):
                _check_directory_name(target)
                if is_within(target, source):
                    raise InvalidName(f"{source}: cannot be moved into itself")
            elif not is_file(source):
                raise no_such_file(source)
        if exchange:
            return
        if not (tree.is_directory(new) or is_file(new)):
            self._check_new(new)
        elif tree.is_directory(old):
            self._check_empty_directory(new)
        elif tree.is_directory(new):
            raise IsADirectory(f"{new}: is a directory")


def _check_directory_name(name: str) -> None:
    if name.endswith(SUFFIX):
        raise InvalidName(f"{name}: only a tensor's name can end in {SUFFIX}. Use {name[: -len(SUFFIX)]}%2Enpy")
