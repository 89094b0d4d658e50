"""The stage's SQLite database. A transaction survives the process at once, and the machine after `sync`."""

import errno
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from ckptfs.errors import FormatError, StorageError
from ckptfs.messages import Message, phrase
from ckptfs.stage.home import CHOOSE_ANOTHER
from ckptfs.storage import disk

# Version 2 has the tables of version 1, with more kinds of value in them, and short forms for large moves.
VERSION = 2
FILE_NAME = "stage.db"
# Enough for SQLite's shared memory and the log of a small transaction.
_RESERVE = 128 << 10

# Names are bytes. Nodes and contents are JSON (see nodes.py); a NULL node is an absent tensor.
_SCHEMA = f"""
PRAGMA synchronous = OFF;
BEGIN;
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE tensors (name BLOB PRIMARY KEY, node TEXT) WITHOUT ROWID;
CREATE TABLE loose (name BLOB PRIMARY KEY, content TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE history (step INTEGER, name BLOB, node TEXT, PRIMARY KEY (step, name)) WITHOUT ROWID;
CREATE TABLE snapshots (snapshot BLOB PRIMARY KEY, created REAL NOT NULL) WITHOUT ROWID;
CREATE TABLE snapshot_tensors (snapshot BLOB, name BLOB, node TEXT, PRIMARY KEY (snapshot, name)) WITHOUT ROWID;
CREATE TABLE frozen (path BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE unsynced (blob TEXT PRIMARY KEY, boot TEXT NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
PRAGMA journal_mode = WAL;
"""


class NewerStage(FormatError):
    """Its edits cannot even be counted."""


class DamagedStage(FormatError):
    @classmethod
    def of(cls, error: Exception, path: str) -> "DamagedStage":
        stage = os.path.basename(os.path.dirname(path))
        return cls(
            Message(
                path,
                f"the stage is damaged ({error})",
                phrase("To give up its edits: `ckptfs stages --drop {}`", stage),
            )
        )


def _create(path: str) -> None:
    """It is synced before it gets its name: SQLite drops the log of a database that a power loss left empty."""
    try:
        for remnant in ("-new", "-new-journal", "-wal", "-shm"):
            disk.unlink(path + remnant)
        os.close(disk.open_new(path + "-new", 0o600))
        with closing(sqlite3.connect(path + "-new", isolation_level=None)) as database:
            database.executescript(_SCHEMA)
        disk.sync_path(path + "-new")
        disk.rename(path + "-new", path)
    except OSError as error:
        raise StorageError.of(error, path, CHOOSE_ANOTHER) from None


def _is_full(directory: str) -> bool:
    with suppress(OSError):
        return disk.free_space(directory) < _RESERVE
    return False


def _tend_reserve(path: str) -> None:
    """Hold room beside the journal `path`, and give it up once the disk is full, so that edits can still be dropped."""
    directory = os.path.dirname(path)
    reserve = os.path.join(directory, "reserve")
    with suppress(OSError):
        size = _RESERVE + 2 * os.path.getsize(path)  # a discard logs each row's removal, and its undo step
        free = disk.free_space(directory)
        if free < size:
            os.unlink(reserve)
        elif free > 4 * size and hasattr(os, "posix_fallocate"):
            with open(reserve, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                os.posix_fallocate(file.fileno(), 0, size)


class Journal:
    """Not safe for threads: the stage's lock guards it."""

    def __init__(self, directory: str | None = None, writable: bool = True) -> None:
        """With no directory it is in memory. One that is not `writable` creates nothing."""
        self.path = os.path.join(directory, FILE_NAME) if directory else ":memory:"
        self.is_on_disk = directory is not None
        self._depth, self._has_reserve = 0, bool(directory and writable)
        self._is_synced, self._unsynced_directory = False, directory
        with self._errors():
            if directory and writable and not os.path.exists(self.path):
                _create(self.path)
            if self._has_reserve:
                _tend_reserve(self.path)
            if directory and os.path.exists(self.path):
                self._connect(self.path)
                if not writable and _is_full(directory):
                    self._do_without_shared_memory()
            else:
                self._connect(":memory:")
                self._database.executescript(_SCHEMA)
            try:
                self._check_version(upgrade=writable)
                self._database.execute("PRAGMA synchronous = NORMAL")
            except BaseException:
                self.close()
                raise

    def _check_version(self, upgrade: bool) -> None:
        version = self.rows("PRAGMA user_version")[0][0]
        if version > VERSION:
            raise NewerStage(self.path, f"a newer ckptfs staged these edits (format {version})", "Upgrade ckptfs")
        if version < 1:
            raise sqlite3.DatabaseError("it has no version")
        if upgrade and version < VERSION:
            self._database.execute(f"PRAGMA user_version = {VERSION}")

    def _connect(self, path: str) -> None:
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)

    def _do_without_shared_memory(self) -> None:
        """Reading needs a file of 32 KiB, unless the database is locked for this connection alone."""
        try:
            self._database.execute("PRAGMA user_version")
        except sqlite3.OperationalError:
            self._database.close()
            self._connect(self.path)
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if str(error).startswith("no such "):
                raise DamagedStage.of(error, self.path) from None
            if _is_full(os.path.dirname(self.path)):
                advice = "Staged edits are kept there. Make room"
                raise StorageError(self.path, "its disk is full", advice, errno=errno.ENOSPC) from None
            code = errno.ENOSPC if "full" in str(error) else errno.EIO
            advice = "Staged edits are kept there. If its disk is full, make room"
            raise StorageError(self.path, error, advice, errno=code) from None
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise DamagedStage.of(error, self.path) from None

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._errors():
            return self._database.execute(query, parameters).fetchall()

    def change(self, statement: str, rows: Iterable[Sequence[object]] = ((),)) -> None:
        if self._depth:
            self._database.executemany(statement, rows)
        else:
            with self.transaction():
                self._database.executemany(statement, rows)

    def alter(self, statement: str) -> None:
        """Make or drop a table."""
        with self.transaction():
            self._database.execute(statement)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Nested ones are part of the outermost."""
        if self._depth:
            yield
            return
        with self._errors():
            self._database.execute("BEGIN IMMEDIATE")
            self._depth, self._is_synced = 1, False
            try:
                yield
                self._database.execute("COMMIT")
            except sqlite3.OperationalError:
                if self._has_reserve:
                    _tend_reserve(self.path)
                raise
            finally:
                self._depth = 0
                if self._database.in_transaction:
                    self._database.execute("ROLLBACK")

    def setting(self, key: str) -> Any:
        found = self.rows("SELECT value FROM settings WHERE key = ?", key)
        with self._errors():
            return json.loads(found[0][0]) if found else None

    def set(self, **settings: object) -> None:
        self.change(
            "REPLACE INTO settings VALUES (?, ?)", [(key, json.dumps(value)) for key, value in settings.items()]
        )

    def sync(self) -> None:
        if not self._is_synced:
            self._sync_name()
            self.rows("PRAGMA synchronous = FULL")
            try:
                self.set(synced=os.urandom(4).hex())  # only a transaction that changes something syncs the log
            finally:
                self.rows("PRAGMA synchronous = NORMAL")
            self._is_synced = True

    def _sync_name(self) -> None:
        if self._unsynced_directory:
            try:
                disk.sync_path(self._unsynced_directory)
            except OSError as error:
                raise StorageError.of(error, self.path, "Staged edits could not be synced") from None
            self._unsynced_directory = None

    def detached(self) -> "Journal":
        """From now on, changes go nowhere."""
        with self._errors():
            on_disk = self._database
            self._connect(":memory:")
            on_disk.backup(self._database)
            on_disk.close()
        return self

    def close(self) -> None:
        self._database.close()
        if self._has_reserve:
            _tend_reserve(self.path)
