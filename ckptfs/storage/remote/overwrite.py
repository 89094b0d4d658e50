"""Keeping a checkpoint in a bucket recoverable while its files are replaced.

Before any old file is deleted, a record is written and the store copies the old files, in the checkpoint's directory:

    .ckptfs-overwrite/ANCHOR.json    the record
    .ckptfs-overwrite/ANCHOR/...     the old checkpoint, under its own names

The anchor is the first file to go and the last to come. So if it is there the checkpoint is whole, and the copies can
go. If not, they are put back. There is no lock: whoever recovers first rewrites the record, and whoever finds that the
record is no longer theirs stops.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from shlex import quote

from ckptfs.errors import Busy, Damaged, FormatError, NotFound, Stale
from ckptfs.storage import progress
from ckptfs.storage.remote import lookup, upload, urls
from ckptfs.storage.remote.calls import USUAL, Denied, Patience
from ckptfs.storage.remote.file import RemoteFile
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.store import ANYTHING, Entry

DIRECTORY = ".ckptfs-overwrite"
_VERSION = 1
_LARGEST_RECORD = 64 << 20


@dataclass
class Overwrite:
    """One replacement of several files, and its record. Names are relative to `directory`."""

    directory: str
    # What the checkpoint is called. It is empty if that is the directory.
    name: str
    anchor: str
    # The version of each old file, in the order of deletion.
    old: dict[str, str]
    # Each new file's unfinished upload, where the store gives that a name that is no secret.
    new: dict[str, str]
    # The new files carry it in their metadata.
    mark: str
    # Once it is, even the new anchor does not make the checkpoint whole: it can only have arrived late.
    is_restoring: bool = False
    _saved: Entry | None = field(default=None, init=False)

    @property
    def checkpoint(self) -> str:
        return self._path(self.name).rstrip("/")

    @property
    def copies(self) -> str:
        """The directory that holds the old checkpoint."""
        return self._path(f"{DIRECTORY}/{self.anchor.replace('/', '-')}")

    @property
    def record(self) -> str:
        return self.copies + ".json"

    @property
    def way_out(self) -> str:
        kept = f"The old checkpoint is kept under {self.copies}/"
        return f"{kept}. Run the overwrite again, or put the old one back: ckptfs rollback {quote(self.checkpoint)}"

    def _path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def keep(self, old: dict[str, Entry]) -> None:
        """Save the record and copy the old files. After a failure, call `settle`."""
        self._save()
        # Someone who may not delete should learn that before there are copies that they cannot get rid of.
        self._remove_record()
        self._save()
        progress.start("Keeping the old files", sum(entry.size for entry in old.values()))
        for name, entry in old.items():
            upload.copy(self._path(name), entry, f"{self.copies}/{name}", ANYTHING, self.mark)

    def require_ours(self, patience: Patience = USUAL) -> None:
        found = upload.describe(self.record, patience)
        if not (found and self._saved and found.mark == self._saved.mark):
            raise self._taken_over()

    def _taken_over(self) -> Busy:
        return Busy(self.checkpoint, "another ckptfs is overwriting it or putting it back", "Let that one finish")

    def _save(self) -> None:
        fields = {key: value for key, value in asdict(self).items() if key not in ("directory", "_saved")}
        writer = secrets.token_hex(16)  # in the text too, so that the ETag changes
        data = json.dumps({"version": _VERSION, "writer": writer, **fields}).encode()
        try:
            upload.write_small(self.record, data, self._saved, writer)
        except Stale:
            raise self._taken_over() from None
        found = upload.describe(self.record)
        if not found or found.mark != writer:
            raise self._taken_over()
        self._saved = found

    def _remove_record(self) -> None:
        if self._saved:
            upload.remove(self.record, self._saved)
            self._saved = None

    def is_unsettled(self) -> bool:
        """Whether the checkpoint's own names may hold neither the old one nor the new."""
        return self.is_restoring or (not lookup.find(self._path(self.anchor)) and self.has_changed())

    def has_changed(self) -> bool:
        """Whether any old file is no longer as it was."""
        found = {name: lookup.find(self._path(name)) for name in self.old}
        return any(not entry or entry.version != self.old[name] for name, entry in found.items())

    def size(self) -> int:
        return sum(entry.size for name in self.old if (entry := lookup.find(f"{self.copies}/{name}")))

    def settle(self) -> bool:
        """Leave one whole checkpoint, and nothing of this overwrite. Whether the old one had to be put back."""
        if not self._saved:
            return False
        self._save()
        for name, identity in self.new.items():
            upload.abandon(self._path(name), identity)
        is_restored = self.is_unsettled() and self._restore()
        self.clear()
        return is_restored

    def _restore(self) -> bool:
        found = {name: upload.describe(self._path(name)) for name in {self.anchor: "", **self.new, **self.old}}
        present = {name: entry for name, entry in found.items() if entry}
        ours = {name: entry for name, entry in present.items() if entry.mark == self.mark}
        restored = f"{self.mark}-old"
        sound = {name for name, got in present.items() if got.mark == restored or got.version == self.old.get(name)}
        missing = [name for name in reversed(self.old) if name in ours or name not in sound]
        copies = {name: copy for name in missing if (copy := lookup.find(f"{self.copies}/{name}"))}
        if len(copies) < len(missing):  # some are absent only while the checkpoint is whole, so this is not our doing
            return False
        if foreign := [name for name in present if name not in ours and name not in sound]:
            raise Busy(
                self._path(foreign[0]),
                "another program wrote it after an overwrite was interrupted, so it is left alone",
                f"The old checkpoint is kept under {self.copies}/. "
                f"Move that file away to have it put back, or delete {self.record} to give it up",
            )
        self.is_restoring = True
        self._save()
        for name, entry in ours.items():
            upload.remove(self._path(name), entry)
        progress.start("Putting the old files back", sum(entry.size for entry in copies.values()))
        for name, entry in copies.items():
            self.require_ours()
            upload.copy(f"{self.copies}/{name}", entry, self._path(name), None, restored)
        return True

    def clear(self) -> None:
        """Delete the copies, and then the record."""
        self.require_ours()
        for name in self.old:
            upload.remove(f"{self.copies}/{name}", ANYTHING)
        self._remove_record()


def _load(directory: str, path: str) -> Overwrite:
    entry = upload.describe(path)
    if entry is None:
        raise NotFound(path, "no such file")
    try:
        if entry.size > _LARGEST_RECORD:
            raise ValueError
        fields = json.loads(RemoteFile(path).read())
        if fields.pop("version") > _VERSION:
            raise FormatError(path, "an interrupted overwrite of a newer ckptfs", "Upgrade to finish it")
        del fields["writer"]
        found = Overwrite(directory, **fields)
        names = ("-" if found.name == "" else found.name, found.anchor, *found.old.keys(), *found.new.keys())
        if any({"", ".", ".."}.intersection(name.split("/")) for name in names) or found.record != path:
            raise ValueError
        if not (found.mark and all(isinstance(text, str) for text in (found.mark, *found.new.values()))):
            raise ValueError
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError(path, "not the record of an overwrite", "Move it away") from None
    found._saved = entry
    return found


def _recorded_in(directory: str) -> list[Overwrite]:
    found, records = [], f"{directory}/{DIRECTORY}"
    if store_for(directory).can_copy and lookup.stat(records):
        for name in sorted(lookup.list_directory(records)):
            with suppress(NotFound, Stale, Denied):  # it has just ended, or is not for us to read
                if name.endswith(".json"):
                    found.append(_load(directory, f"{records}/{name}"))
    return found


def settle(directory: str, anchor: str) -> None:
    """Before writing a checkpoint: finish with an overwrite of it that was interrupted."""
    for found in _recorded_in(directory):
        if found.anchor == anchor:
            found.settle()


def unsettled(path: str) -> Overwrite | None:
    """One that has left no whole checkpoint at `path`, or in that directory."""
    if not store_for(path).can_copy:
        return None
    beside = [] if urls.is_root(path) else _recorded_in(path.rpartition("/")[0])
    found = [one for one in beside if path == one.checkpoint or path.rpartition("/")[2] in (one.anchor, *one.old)]
    if (status := lookup.stat(path)) and status.is_directory:
        found += _recorded_in(path)
    return next(filter(Overwrite.is_unsettled, found), None)


def refuse_unsettled(path: str) -> None:
    if found := unsettled(path):
        raise Damaged(found.checkpoint, "an overwrite of it was interrupted, or is still under way", found.way_out)
