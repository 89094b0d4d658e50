"""The stage's SQLite database. A transaction survives the process at once, and the machine after `sync`."""

import errno
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckptfs.errors import FormatError, StorageError

VERSION = 1
FILE_NAME = "stage.db"

# Names are bytes. Nodes and contents are JSON (see nodes.py); a NULL node is an absent tensor.
_SCHEMA = f"""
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
"""


class Journal:
    """Not safe for threads: the stage's lock guards it."""

    def __init__(self, directory: str | None = None, writable: bool = True) -> None:
        """With no directory it is in memory. One that is not `writable` creates nothing."""
        self.path = os.path.join(directory, FILE_NAME) if directory else ":memory:"
        self._depth = 0
        self._is_synced = False
        with self._errors():
            self._connect(self.path if writable or os.path.exists(self.path) else ":memory:")
            version = self.rows("PRAGMA user_version")[0][0]
            if version > VERSION:
                self.close()
                raise FormatError(f"{self.path}: a newer ckptfs staged these edits (format {version}). Upgrade ckptfs")
            if not version and not writable:
                self.close()
                self._connect(":memory:")
            if not version:
                # Until the first sync there is nothing to lose, and a new stage should cost no waiting.
                self._database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;" + _SCHEMA)
            self._database.execute("PRAGMA synchronous = NORMAL")

    def _connect(self, path: str) -> None:
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            code = errno.ENOSPC if "full" in str(error) else errno.EIO
            raise StorageError(f"{self.path}: {error}. Staged edits are kept there", code) from None
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self.path}: the stage is damaged ({error}). See: ckptfs stages") from None

    def rows(self, query: str, *parameters: object) -> list[Any]:
        with self._errors():
            return self._database.execute(query, parameters).fetchall()

    def change(self, statement: str, rows: Iterable[Sequence[object]] = ((),)) -> None:
        with self.transaction():
            self._database.executemany(statement, rows)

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
            finally:
                self._depth = 0
                if self._database.in_transaction:
                    self._database.execute("ROLLBACK")

    def setting(self, key: str) -> Any:
        found = self.rows("SELECT value FROM settings WHERE key = ?", key)
        return json.loads(found[0][0]) if found else None

    def set(self, **settings: object) -> None:
        self.change(
            "REPLACE INTO settings VALUES (?, ?)", [(key, json.dumps(value)) for key, value in settings.items()]
        )

    def sync(self) -> None:
        if not self._is_synced:
            self.rows("PRAGMA synchronous = FULL")
            try:
                self.set(synced=os.urandom(4).hex())  # only a transaction that changes something syncs the log
            finally:
                self.rows("PRAGMA synchronous = NORMAL")
            self._is_synced = True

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
