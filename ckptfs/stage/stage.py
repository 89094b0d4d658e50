"""The staged tree. It has two layers over the checkpoint, both by file name:

- `overlay`, the tensors. Every change of it is an undo step.
- `loose`, the scratch files, drafts and directory markers. A loose file hides a tensor of the same name, which is
  how a half-written file leaves the last whole value in place.

`sides` has the edits of side files and metadata. They are not in the tree, but share the tensors' undo steps, snapshots
and tables in the journal.

Only this package touches a stage's fields. Everything else uses its methods and read-only properties.
Hold `lock` to see a steady state. Only one thread at a time may make edits.
"""

import copy
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from ckptfs.errors import Busy, Frozen, IsADirectory, NotADirectory, ReadOnly, Stale, StorageError
from ckptfs.messages import phrase
from ckptfs.stage import durability, rows
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import EMPTY, Content, WorkingCopy
from ckptfs.stage.history import History, Snapshots
from ckptfs.stage.journal import DamagedStage, Journal
from ckptfs.stage.nodes import (
    Node,
    Nodes,
    Side,
    SideKind,
    contents_of,
    decode_content,
    encode_content,
    is_side,
    side_name,
    side_path,
    unedited,
)
from ckptfs.stage.originals import Originals, paths_used_by
from ckptfs.stage.table import NodeTable
from ckptfs.stage.tree import Tree, is_marker
from ckptfs.tensors.paths import SUFFIX, Naming, decode, encode, is_tensor_file, unusual
from ckptfs.tensors.tensor import Tensor

Loose = Mapping[str, Content | None]


class Stage:
    def __init__(self, journal: Journal, blobs: BlobStore) -> None:
        self.journal, self.blobs = journal, blobs
        self._lock = threading.RLock()
        self.base: Mapping[str, Tensor] = {}
        self.naming = Naming()
        self._has_extra_state: Callable[[], bool] = lambda: False
        self._stale: str | None = None
        self._read_only: str | None = None
        self._on_change: Callable[[Collection[str]], None] | None = None
        self._tree: Tree | None = None
        # Loose files that the journal could not take. They go with its next transaction.
        self._unrecorded: dict[str, Content] = {}
        try:
            self._load()
        except (ValueError, TypeError, KeyError) as error:
            raise DamagedStage.of(error, journal.path) from None

    @classmethod
    def on_disk(cls, directory: str) -> "Stage":
        """The stage in `directory`, for editing. The caller holds that directory's lock."""
        stage = cls(Journal(directory), BlobStore(directory))
        stage.blobs.find_strays()
        return stage

    @classmethod
    def read_from(cls, directory: str) -> "Stage":
        """The stage in `directory`, loaded into memory. Nothing that is done to it reaches the disk."""
        return cls(Journal(directory, writable=False).detached(), BlobStore(directory))

    @classmethod
    def temporary(cls, directory: str, prepare: Callable[[], None] | None = None) -> "Stage":
        """An empty stage that ends with this process. `prepare` is called before it first writes to `directory`."""
        return cls(Journal(), BlobStore(directory, prepare))

    def _load(self) -> None:
        journal, blobs = self.journal, self.blobs
        self.overlay = rows.nodes_in(journal.rows("SELECT * FROM tensors"), blobs)
        self.sides = {name: self.overlay.pop(name) for name in list(filter(is_side, self.overlay.others))}
        self.loose = {decode(name): decode_content(text, blobs) for name, text in journal.rows("SELECT * FROM loose")}
        self._frozen = frozenset(decode(path) for (path,) in journal.rows("SELECT path FROM frozen"))
        self.history, self.snapshots = History(journal, blobs), Snapshots(journal, blobs)
        self._committing: list[str] = journal.setting("committing") or []
        self._changed_ns: int = journal.setting("changed_ns") or 0
        durability.mark_suspects(journal, blobs)

    def attach(self, base: Mapping[str, Tensor], naming: Naming, stale: str | None = None) -> None:
        """Lay the edits over the checkpoint's tensors. `stale` says why they do not fit them, if they do not."""
        with self.lock:
            self.base, self.naming, self._stale, self._tree = base, naming, stale, None
            self.overlay.share_paths(base)

    def ask_about_extra_state(self, answer: Callable[[], bool]) -> None:
        """Have this say, when it first matters, whether the checkpoint has any."""
        self._has_extra_state = answer

    def has_extra_state(self) -> bool:
        """If so, a tensor that takes an equal one's place is a change, since its layer's state follows."""
        return self._has_extra_state()

    def forbid_edits(self, reason: str) -> None:
        self._read_only = reason

    def watch(self, on_change: Callable[[Collection[str]], None]) -> None:
        """Have this called, in place of any earlier one, with the names that each edit is about to touch."""
        self._on_change = on_change

    def setting(self, key: str) -> Any:
        """What `tie_to` noted under `key`, or None."""
        with self.lock:
            return self.journal.setting(key)

    @cached_property
    def originals(self) -> Originals:
        with self.lock:
            return Originals(self.journal)

    def tie_to(self, **settings: object) -> None:
        """Note which checkpoint the stage belongs to."""
        with self.lock:
            self.journal.set(**settings)
            self.__dict__.pop("originals", None)

    def fork(self, tensors: Nodes | None = None, loose: Loose | None = None) -> "Stage":
        """A read-only copy that later edits do not change, as it would be after `apply(tensors, loose)`.

        It copies no data, and keeps the staged bytes that it refers to on disk. It has no journal or undo history.
        """
        with self.lock:
            fork = copy.copy(self)
            fork.overlay, fork.loose, fork.sides = self.overlay.copy(), dict(self.loose), dict(self.sides)
        for field in ("journal", "history"):  # so that not even a bug can write to the real stage
            vars(fork).pop(field, None)
        fork._lock, fork._tree, fork._on_change = threading.RLock(), None, None
        fork._read_only = self._read_only or "this command only looks"
        table = NodeTable.of(tensors or {})
        fork._update(table, fork._unlike_base(table), loose or {})
        return fork

    # Its state

    @property
    def lock(self) -> threading.RLock:
        return self._lock

    @property
    def stale(self) -> str | None:
        """The message to give if the checkpoint has changed since the edits were made."""
        return self._stale

    @property
    def read_only(self) -> str | None:
        """Why edits are forbidden, if they are."""
        return self._read_only

    @property
    def committing(self) -> Sequence[str]:
        """During a commit, or after one was interrupted: the marks that identify the files that it publishes."""
        return self._committing

    @property
    def frozen(self) -> frozenset[str]:
        """The paths that may not be edited."""
        return self._frozen

    @property
    def newest_step(self) -> int:
        """The number of the last undo step, or 0."""
        return self.history.newest

    @property
    def changed_ns(self) -> int:
        """The time of the last edit."""
        return self._changed_ns

    def edited_names(self) -> list[str]:
        """Those of edited tensors, and of loose files."""
        return [*self.overlay, *self.loose]

    def is_edited(self, name: str) -> bool:
        """Whether it is one of `edited_names`."""
        return name in self.overlay or name in self.loose

    def copy_edits(self) -> NodeTable:
        """All that differs from the checkpoint, to compare later or give to `revert.restore`."""
        with self.lock:
            return NodeTable(self.overlay.plain.copy(), self.overlay.others | self.sides)

    def side_edits(self, kind: SideKind) -> dict[str, Side]:
        """The edited side files by name, or the edited values of the format's metadata by path."""
        with self.lock:
            return {
                side_path(name): node.value
                for name, node in sorted(self.sides.items())
                if node and isinstance(node.value, Side) and name == side_name(kind, side_path(name))
            }

    def count_edits(self) -> int:
        """How many names are edited, whether or not that makes a net difference."""
        return len(self.overlay) + len(self.sides)

    def is_tied(self) -> bool:
        """Whether it has edits or snapshots, which mean something only on the checkpoint that they were made on."""
        return bool(self.overlay or self.sides or self.snapshots.created)

    def has_tensor_work(self) -> bool:
        """Whether it has edits, snapshots, undo steps or drafts."""
        return bool(self.is_tied() or self.history.newest or any(map(is_tensor_file, self.loose)))

    def outlasts_commit(self) -> bool:
        """Whether it has scratch files or freezes, which a commit leaves."""
        return bool(self._frozen) or not all(map(is_marker, self.loose))

    def is_empty(self, but_for_undo: bool = False) -> bool:
        return not (self.is_tied() or self.loose or self._frozen or (self.history.newest and not but_for_undo))

    # Looking at names

    def in_base(self, name: str) -> Node | None:
        """The checkpoint's tensor whose file is `name`, if there is one."""
        path = name.removesuffix(SUFFIX)
        return unedited(path) if path in self.base and path != name else None

    def is_in_base(self, name: str) -> bool:
        path = name.removesuffix(SUFFIX)
        return path in self.base and path != name

    def node(self, name: str) -> Node | None:
        return self.overlay[name] if name in self.overlay else self.in_base(name) or self.sides.get(name)

    def origin_of(self, path: str) -> str | None:
        """The path in the checkpoint that an edited tensor came from, if any."""
        if path in self.overlay.plain:
            return self.overlay.plain[path]
        node = self.overlay.others.get(path + SUFFIX)
        return node and node.origin

    def loose_file(self, name: str) -> Content | None:
        """The scratch file, draft or directory marker at `name`."""
        return self.loose.get(name)

    def is_file(self, name: str) -> bool:
        if name in self.loose or name in self.overlay.others:
            return name in self.loose or self.overlay.others[name] is not None
        path, plain = name.removesuffix(SUFFIX), self.overlay.plain
        return path != name and (plain[path] is not None if path in plain else path in self.base)

    def unedited_paths(self) -> list[str]:
        """The checkpoint's paths that no edit has touched."""
        plain, others = self.overlay.plain, self.overlay.others
        paths = [path for path in self.base if path not in plain]
        return [path for path in paths if path + SUFFIX not in others] if others else paths

    def tensor_names(self) -> Iterator[str]:
        """The file names of all tensors, including those that were moved to scratch names."""
        yield from (path + SUFFIX for path in chain(self.unedited_paths(), self.overlay.arriving()))
        yield from (name for name, node in self.overlay.others.items() if node)

    @property
    def tree(self) -> Tree:
        with self.lock:
            if self._tree is None:
                self._tree = Tree(chain(self.tensor_names(), self.loose))
            return self._tree

    def is_frozen(self, name: str) -> bool:
        return name.endswith(SUFFIX) and name[: -len(SUFFIX)] in self._frozen

    # Checking

    def check_writable(self) -> None:
        if self._read_only:
            raise ReadOnly(self._read_only)
        if self._committing:
            raise Busy("a commit was left unfinished", hint=phrase("Finish it with: `commit`"))

    def check_editable(self, names: Iterable[str]) -> None:
        """Raise if these tensors' files may not change."""
        if self._stale:
            raise Stale(self._stale)
        for name in names if self._frozen else ():
            if self.is_frozen(name):
                raise Frozen(
                    name[: -len(SUFFIX)], "is frozen", phrase("To edit it, first: `thaw {}`", name[: -len(SUFFIX)])
                )

    def check(self, tensors: NodeTable, loose: Loose) -> None:
        """Raise if this edit is not allowed."""
        if tensors or any(map(is_tensor_file, loose)):
            self.check_editable(chain(tensors, filter(is_tensor_file, loose)))

        def is_file_after(name: str) -> bool:
            if not (name in tensors or name in loose):
                return self.is_file(name)
            node = None if is_side(name) else tensors[name] if name in tensors else self.node(name)
            return node is not None or (loose[name] if name in loose else self.loose.get(name)) is not None

        paths = tensors.arriving()
        if not (paths or any(tensors.others.values()) or any(content is not None for content in loose.values())):
            return
        # A file is seldom named like a directory. For a large edit, that is quicker to rule out than to look for.
        is_large = len(tensors) > max(rows.MOST_ROWS, len(self.overlay.others))
        names = chain(tensors.others, loose, self.overlay.others, self.loose)
        has_scratch = not is_large or not all(name.endswith((SUFFIX, "/")) for name in names)
        checked, inside_file = {""}, SUFFIX + "/"
        arriving = chain(
            (path + SUFFIX for path in (paths if has_scratch else unusual(paths))),
            (name for name, node in tensors.others.items() if node and not is_side(name)),
        )
        for name in chain(arriving, filter(is_file_after, loose)):
            if (name in self.overlay or name in self.loose) and self.is_file(name):
                continue
            if is_tensor_file(name):
                if (path := name[: -len(SUFFIX)]) not in self.base:
                    self.naming.check(path)
                elif name not in self.overlay:
                    continue
            elif self.tree.is_directory(name) and any(map(is_file_after, self.tree.files_under(name))):
                raise IsADirectory(name, "a directory of that name is in the way", "Move or remove it")
            scope = name if has_scratch or inside_file in name else ""
            while (scope := scope.rpartition("/")[0]) not in checked:
                checked.add(scope)
                if is_file_after(scope):
                    raise NotADirectory(name, f"the file {scope} is in the way", "Move or remove it")

    # Changing

    def apply(self, tensors: Nodes, loose: Loose, rewind_to: int | None = None) -> None:
        """Set both layers at once, as a new undo step or in place of the steps after `rewind_to`. None removes."""
        tensors = NodeTable.of(tensors)
        # This may read a large tensor, so readers are not kept waiting for the lock.
        is_noted = bool(tensors) and self.journal.is_on_disk and not self._stale
        originals = self.originals.observe(self.base, paths_used_by(tensors)) if is_noted else {}
        with self.lock:
            before = self._replaced_by(tensors)
            if len(before) < len(tensors):
                tensors = tensors.only(before)
            loose = {name: content for name, content in loose.items() if content is not self.loose.get(name)}
            self.check_writable()
            self.check(tensors, loose)
            overlay = self._unlike_base(tensors)
            now = time.time_ns()
            with self.journal.transaction():
                self._write(tensors, overlay, {**self._unrecorded, **loose})
                # It dates the edited files at the next mount. A run of removals, as by `rm -r`, leaves none to date.
                has_tensors = any(tensors.plain.values()) or any(tensors.others.values())
                if has_tensors or not all(map(is_marker, loose)) or now >> 30 != self._changed_ns >> 30:
                    self.journal.set(changed_ns=now)
                if originals:
                    self.originals.write(originals)
                if rewind_to is not None:
                    self.history.write_rewind(rewind_to)
                elif before:
                    self.history.write_step(before)
            self._changed_ns, self._unrecorded = now, {}
            if len(originals) > rows.MOST_ROWS:
                del self.originals  # they take much memory, and are read again if there is another edit
            elif originals:
                self.originals.written(originals)
            self._update(tensors, overlay, loose)
            if rewind_to is not None:
                self.history.rewound(rewind_to)
            elif before:
                self.history.stepped(before)

    def _replaced_by(self, tensors: NodeTable) -> NodeTable:
        """What is now at those names that `tensors` would change."""
        plain, others, base, before = self.overlay.plain, self.overlay.others, self.base, NodeTable()
        for path, source in tensors.plain.items():
            if others and (name := path + SUFFIX) in others:
                before.others[name] = others[name]
            elif (stored := plain.get(path, path if path in base else None)) != source:
                before.plain[path] = stored
        for name, node in tensors.others.items():
            origin = (node and node.origin) or ""
            if origin + SUFFIX == name and origin in base and name not in self.overlay:
                before.plain[origin] = origin  # the usual case, with one string for all three
            elif (old := self.node(name)) != node:
                before[name] = old
        return before

    def _unlike_base(self, tensors: NodeTable) -> NodeTable:
        base = self.base
        alike = [path for path, source in tensors.plain.items() if source == (path if path in base else None)]
        if not alike and all(tensors.others.values()):
            return tensors
        unlike = NodeTable(tensors.plain.copy(), {name: node for name, node in tensors.others.items() if node})
        for path in alike:
            del unlike.plain[path]
        return unlike

    def working_copy(self, start: Content = EMPTY) -> WorkingCopy:
        """A file to write to, whose bytes go to the stage's directory."""
        return WorkingCopy(self.blobs, start)

    def force_draft(self, name: str, doubt: str) -> None:
        """Put an empty draft at `name`, so that nothing commits. It works even while the journal cannot be written."""
        with self.lock:
            self._unrecorded[name] = Content(doubt=doubt)
            self._update(NodeTable(), NodeTable(), {name: self._unrecorded[name]})
            with suppress(StorageError):
                self._record_drafts()

    def _record_drafts(self) -> None:
        if self._unrecorded:
            with self.journal.transaction():
                self._write(NodeTable(), NodeTable(), self._unrecorded)
            self._unrecorded = {}

    def _write(self, tensors: NodeTable, overlay: NodeTable, loose: Loose) -> None:
        change = self.journal.change
        if len(tensors) > max(rows.MOST_ROWS, self.count_edits() // 8):
            kept = self.copy_edits()
            kept.drop(tensors)
            if kept:
                kept.add(overlay)
            rows.write_all_edits(self.journal, kept or overlay)
        elif tensors:
            replaced = sum(name in self.overlay or name in self.sides for name in tensors)
            taken_back = [name for name in tensors if name not in overlay]
            rows.write_edits(self.journal, overlay, taken_back, self.count_edits() - replaced + len(overlay))
        written = {name: content for name, content in loose.items() if content is not None}
        if len(written) < len(loose):
            change("DELETE FROM loose WHERE name = ?", ((encode(name),) for name in loose if name not in written))
        if written:
            change(
                "REPLACE INTO loose VALUES (?, ?)", ((encode(n), encode_content(file)) for n, file in written.items())
            )
        if contents := [*contents_of(overlay.others.values()), *written.values()]:
            durability.note_unsynced(self.journal, contents)

    def _update(self, tensors: NodeTable, overlay: NodeTable, loose: Loose) -> None:
        sides = list(filter(is_side, tensors.others))
        names = tensors.copy() if sides or loose else tensors
        for name in sides:
            del names[name]
            self.sides.pop(name, None)
        names.update((name, None) for name in loose if name not in tensors)
        if self._on_change:
            self._on_change(names.keys())
        self.overlay.drop(tensors)
        self.overlay.add(overlay)
        self.sides.update((name, self.overlay.pop(name)) for name in sides if name in overlay)
        for name, content in loose.items():
            if content is None:
                del self.loose[name]
            else:
                self.loose[name] = content
        if len(names) > max(rows.MOST_ROWS, len(self.base)):
            self._tree = None  # it is quicker to make again
        if self._tree is not None:
            present = []
            for name in names:  # removals first: a file may replace a directory
                if self.is_file(name):
                    present.append(name)
                else:
                    self._tree.remove(name)
            for name in present:
                self._tree.add(name)

    def set_frozen(self, paths: Iterable[str], frozen: bool) -> None:
        with self.lock:
            self.check_writable()
            paths = set(paths)
            statement = "REPLACE INTO frozen VALUES (?)" if frozen else "DELETE FROM frozen WHERE path = ?"
            self.journal.change(statement, [(encode(path),) for path in paths])
            self._frozen = self._frozen | paths if frozen else self._frozen - paths

    def set_committing(self, marks: list[str]) -> None:
        with self.lock:
            self.journal.set(committing=marks)
            self._committing = marks
            self.journal.sync()

    def start_over(self, base: Mapping[str, Tensor], naming: Naming, **settings: object) -> None:
        """Forget all that described a difference from the old checkpoint. Scratch files and freezes stay."""
        with self.lock:
            scratch = {name for name in self.loose if not is_marker(name)}
            with self.journal.transaction():
                for table in ("tensors", "history", "snapshots", "snapshot_tensors"):
                    self.journal.change(f"DELETE FROM {table}")
                markers = [(encode(name),) for name in self.loose if name not in scratch]
                self.journal.change("DELETE FROM loose WHERE name = ?", markers)
                self.tie_to(committing=[], **settings)
            if self._on_change:
                names = self.overlay.copy()
                names.update((name, None) for name in self.loose if name not in scratch)
                self._on_change(names.keys())
            self.overlay, self.sides, self.loose = NodeTable(), {}, {name: self.loose[name] for name in scratch}
            self.history, self.snapshots = History(self.journal, self.blobs), Snapshots(self.journal, self.blobs)
            self._committing = []
            self.attach(base, naming)

    # Snapshots

    def snapshot_times(self) -> dict[str, float]:
        """By name, when each snapshot was taken, in seconds since the epoch."""
        return dict(self.snapshots.created)

    def save_snapshot(self, name: str) -> None:
        with self.lock:
            self.check_writable()
            self.snapshots.save(name, self.copy_edits())

    def load_snapshot(self, name: str) -> Nodes:
        with self.lock:
            return self.snapshots.load(name)

    def drop_snapshot(self, name: str) -> None:
        with self.lock:
            self.check_writable()
            self.snapshots.drop(name)

    # The disk

    def sync(self) -> None:
        """Make every edit so far survive a power loss."""
        with self.lock:
            self._record_drafts()
            durability.sync_blobs(self.journal, self.blobs)
            self.journal.sync()

    def free_memory(self) -> None:
        """Drop what is made again when it is next needed."""
        with self.lock:
            self._tree = None
            self.__dict__.pop("originals", None)

    def collect_garbage(self) -> None:
        with self.lock:
            self.blobs.collect(self.journal.sync)

    def close(self, keep: bool = False) -> None:
        """With `keep`, first make the edits durable and delete the bytes that nothing refers to."""
        try:
            if keep:
                self.blobs.remove_unrecorded()
                self.sync()
                self.collect_garbage()
        finally:
            self.journal.close()
