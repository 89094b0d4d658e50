"""The staged tree, call by call. docs/semantics.md is its specification."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ckptfs import storage
from ckptfs.errors import (
    AlreadyExists,
    CkptfsError,
    Frozen,
    InvalidName,
    IsADirectory,
    NotADirectory,
    NotEmpty,
)
from ckptfs.stage import files
from ckptfs.stage.content import EMPTY, Content
from ckptfs.stage.values import file_of, is_opaque, known_value_of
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
    tensor_reads,
    wants_to_write,
)
from ckptfs.vfs.open_files import OpenFile, OpenFiles
from ckptfs.vfs.stored import listing_of
from ckptfs.workspace import Workspace

_INTERRUPTED = Content(doubt="the mount stopped while it was being replaced or removed, so that must be done again")


class StagedTree(Filesystem):
    def __init__(self, workspace: Workspace, kernel: Kernel) -> None:
        self.workspace, self.stage, self.kernel = workspace, workspace.stage, kernel
        self.gate = Gate(lambda: self.kernel.caller())
        self.open_files = OpenFiles(self.stage, self.gate, kernel, workspace.checkpoint.files[0].mtime_ns)
        # By leaf, which is unique. The stage's lock guards it.
        self._hidden: dict[str, OpenFile] = {}
        self._is_remote = storage.is_remote(workspace.location.name)
        self.stage.watch(self.open_files.before_edit)

    def source(self, name: str) -> Source:
        source = file_of(self.stage, name, self.workspace.options.raw)
        if source is None:
            self.workspace.require_opened()
            raise no_such_file(name)
        return source

    # Looking

    def attributes(self, name: str) -> Attributes:
        self.gate.settle(name)
        with self.stage.lock:
            if self.stage.tree.is_directory(name):
                return Attributes(DIRECTORY, 0, self.open_files.mtime(name))
            file = self._open_file(name)
        return self._file_attributes(file.name if file else name, file.size() if file else self.source(name).size)

    def _file_attributes(self, name: str, size: int) -> Attributes:
        mode = READ_ONLY if self.stage.is_frozen(name) or is_opaque(self.stage, name) else WRITABLE
        return Attributes(mode, size, self.open_files.mtime(name))

    def _open_file(self, name: str) -> OpenFile | None:
        return self._hidden.get(leaf(name)) if is_hidden(name) else self.open_files.by_name.get(name)

    def listing(self, name: str) -> Mapping[str, int]:
        self.gate.settle()
        with self.stage.lock:
            self.workspace.require_opened()
            return listing_of(self.stage.tree, name)

    def extended_attributes(self, name: str) -> Mapping[str, str]:
        with self.stage.lock:
            node = self.stage.node(name)
            if node is None or self.stage.loose_file(name) is not None or not is_tensor_file(name):
                return {}
            return describing(known_value_of(self.stage, name, node), self.workspace.key_of(name[: -len(SUFFIX)]))

    # Open files

    def open(self, name: str, flags: int) -> Handle:
        handle = self._open(name, flags)
        if flags & os.O_TRUNC and self._has_failed(name):
            try:
                handle.flush()  # frees the bytes of the failed write, which may be what fills the disk
            except Exception:
                handle.release()
                raise
        return handle

    def _has_failed(self, name: str) -> bool:
        draft = self.stage.loose_file(name)
        return draft is not None and bool(draft.doubt and draft.pieces)

    def _open(self, name: str, flags: int) -> Handle:
        self.gate.settle(name)
        if wants_to_write(flags) and not is_hidden(name):
            self._check_writable(name)
        with self.stage.lock:
            file = self._open_file(name)
            if file is None:
                if not self.stage.is_file(name):
                    raise no_such_file(name)
                file = self.open_files.by_name[name] = OpenFile(self.stage, name, self.source)
            handle = StagedHandle(self.open_files, file, flags, self._file_attributes)
        if flags & os.O_TRUNC:
            handle.truncate(0)
        elif not wants_to_write(flags):
            with suppress(CkptfsError):  # a read will say what is wrong
                handle.reads = tensor_reads(file.size(), self._is_remote)
        return handle

    def create(self, name: str, flags: int) -> Handle:
        with self.gate.entered():
            if flags & os.O_EXCL or not self.stage.is_file(name):
                self._check_new(name)
                files.write(self.stage, name, EMPTY)
            return self._open(name, flags)

    def truncate(self, name: str, size: int) -> None:
        handle = self.open(name, os.O_WRONLY)
        try:
            handle.truncate(size)
        finally:
            handle.release()

    def sync(self) -> None:
        self.open_files.sync()

    def _check_writable(self, name: str) -> None:
        if self.stage.read_only:
            self.stage.check_writable()
        if is_tensor_file(name):
            self.stage.check_editable([name])
        if is_opaque(self.stage, name):
            raise Frozen(name, "an opaque value can be moved and removed, but not written")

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
        if is_hidden(new):
            self._hide(old, new)
            return
        with self.gate.entered(replacing=new) as hiding:
            if hiding:
                self._finish_replacing(hiding, old, exchange)
            elif old != new:
                self._rename(old, new, exchange)
            self.stage.collect_garbage()

    def _rename(self, old: str, new: str, exchange: bool) -> None:
        self._check_rename(old, new, exchange)
        moves = {old: new, new: old} if exchange else {old: new}
        for name in moves:
            if file := self.open_files.by_name.get(name):
                file.stage()
        self.open_files.pin([*moves, new])
        with self.stage.lock:
            files.rename(self.stage, old, new, exchange)
            if not exchange:
                self.open_files.detach(new)
            self.open_files.move(moves)

    def _remove(self, name: str) -> None:
        if not self.stage.is_file(name):
            raise IsADirectory(name, "is a directory") if self.stage.tree.is_directory(name) else no_such_file(name)
        self.open_files.pin([name])
        with self.stage.lock:
            files.remove(self.stage, name)
            self.open_files.detach(name)

    def _hide(self, name: str, hidden_as: str) -> None:
        """Begin an unlink or a replacement of an open file. A kill before a replacement ends must delete nothing."""
        call, stage = self.kernel.system_call(), self.stage
        with self.gate.entered():
            if not stage.is_file(name):  # a command took the name from this open file, and libfuse does not know
                return
            # Its last handle may be released by now, but libfuse still expects a file under the hidden name.
            stand_in = OpenFile(stage, name, self.source)
            stand_in.follow_name(self.source(name))
            stand_in.is_detached = True
            self.open_files.pin([name])
            file = self.open_files.by_name.get(name, stand_in)
            if call == "unlink":
                self._remove(name)
            elif call is None:
                # An unlink would now return as done. Until it is known which this is, a draft blocks commit.
                is_tensor = is_tensor_file(name) and stage.loose_file(name) is None
                stage.apply({}, {name: _INTERRUPTED} if is_tensor else {})
            with stage.lock:
                self._hidden[leaf(hidden_as)] = file
            if call != "unlink":
                finish_unlink = partial(self._finish_unlink, name) if call is None else lambda: None
                self.gate.hiding = Hiding(name, self.kernel.caller(), self.kernel.watch_answer(), finish_unlink)
        if call is None:
            threading.Thread(target=self.gate.settle, daemon=True).start()

    def _finish_unlink(self, name: str) -> None:
        with suppress(CkptfsError):  # the draft stays, and says what to do
            self._remove(name)

    def _finish_replacing(self, hiding: Hiding, old: str, exchange: bool) -> None:
        """If the rename is refused, its target is still there."""
        is_replaced = False
        try:
            if self.stage.loose_file(hiding.name) is _INTERRUPTED:
                self.stage.apply({}, {hiding.name: None})
            self._rename(old, hiding.name, exchange)
            is_replaced = not exchange
        finally:
            if not is_replaced:  # the kernel has a name for the hidden file, and can drop it once this call returns
                threading.Thread(target=self.kernel.forget, args=[[old, hiding.name]], daemon=True).start()

    def _check_new(self, name: str) -> None:
        if self.stage.is_file(name) or self.stage.tree.is_directory(name):
            raise AlreadyExists(name, "already exists")
        if not self.stage.tree.is_directory(parent(name)):
            raise no_such_file(parent(name))
        if len(encode(leaf(name))) > NAME_MAX:
            raise InvalidName(f"{name[:40]}...", f"a file name has at most {NAME_MAX} bytes")

    def _check_empty_directory(self, name: str) -> None:
        if not self.stage.tree.is_directory(name):
            raise NotADirectory(name, "not a directory") if self.stage.is_file(name) else no_such_file(name)
        if not self.stage.tree.is_empty(name):
            raise NotEmpty(name, "the directory is not empty")

    def _check_rename(self, old: str, new: str, exchange: bool) -> None:
        tree, is_file = self.stage.tree, self.stage.is_file
        for source, target in [(old, new), (new, old)] if exchange else [(old, new)]:
            if tree.is_directory(source):
                _check_directory_name(target)
                if is_within(target, source):
                    raise InvalidName(source, "cannot be moved into itself")
            elif not is_file(source):
                raise no_such_file(source)
        if exchange:
            return
        if not (tree.is_directory(new) or is_file(new)):
            self._check_new(new)
        elif tree.is_directory(old):
            self._check_empty_directory(new)
        elif tree.is_directory(new):
            raise IsADirectory(new, "is a directory")


def _check_directory_name(name: str) -> None:
    if name.endswith(SUFFIX):
        raise InvalidName(name, f"only a tensor's name can end in {SUFFIX}", f"Use {name[: -len(SUFFIX)]}%2Enpy")
