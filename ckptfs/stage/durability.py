"""Closing a file does not wait for the disk. So the journal notes which blobs are not synced, and during which
boot: after a power loss those cannot be trusted."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from ckptfs.errors import StorageError
from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.content import Content
from ckptfs.stage.journal import Journal
from ckptfs.storage import disk


@cache
def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""


def mark_suspects(journal: Journal, blobs: BlobStore) -> None:
    for (name,) in journal.rows("SELECT blob FROM unsynced WHERE boot != ?", boot_id()):
        blobs.named(name).is_suspect = True


def note_unsynced(journal: Journal, contents: Iterable[Content]) -> None:
    fresh = {blob for content in contents for blob in content.blobs if blob.is_fresh}
    for blob in fresh:
        blob.is_recorded = True
    if fresh:
        journal.change("INSERT OR IGNORE INTO unsynced VALUES (?, ?)", [(blob.name, boot_id()) for blob in fresh])


def sync_blobs(journal: Journal, blobs: BlobStore) -> None:
    names = [name for (name,) in journal.rows("SELECT blob FROM unsynced WHERE boot = ?", boot_id())]
    if not names:
        return
    try:
        for blob in map(blobs.named, names):
            with suppress(FileNotFoundError):
                disk.sync_path(blob.path)
            blob.is_fresh = False
        disk.sync_path(blobs.directory)
    except OSError as error:
        raise StorageError.of(error, blobs.directory, "Staged bytes could not be synced") from None
    journal.change("DELETE FROM unsynced WHERE boot = ?", [(boot_id(),)])
