"""`commit --patch`: writing within a checkpoint's files, so that a loader gets all old, all new or an error.

1. All the new bytes are worked out, into a file with no name. The old ones that they differ from are saved beside
   the checkpoint, and then the record. So no value is read from a file that is being written.
2. Each file is blocked, by a marker over its first bytes, and grows if its header needs room.
3. The saved bytes are renamed to MIXED, and the new ones are written.
4. Renaming them to DONE is the commit point.
5. An index and side files are replaced. Then each file gets its first bytes and a new time.

Each step is synced before the next. `commit/recover.py` rolls back up to 4, and does 5.
"""

import errno
import os
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from ckptfs import storage
from ckptfs.commit import record as records
from ckptfs.commit import signals
from ckptfs.commit.patched_file import PatchedFile, first_hole, overtaken, sample
from ckptfs.commit.plan import Plan
from ckptfs.commit.publish import NOT_CLEARED, BeforeSwitch, check_names, check_space
from ckptfs.commit.record import DONE, MIXED, SAVED, PatchRecord, Record, file_mark, saved_bytes_path
from ckptfs.commit.recover import change_phase, clear, recover_locked
from ckptfs.commit.sides import write_in_place
from ckptfs.errors import CkptfsError, Refused, Stale, StorageError
from ckptfs.formats.discovery.hub_cache import is_in_cache
from ckptfs.formats.interface import Location
from ckptfs.formats.patching import BLOCK, MARK, MARKER_SIZE, WITHOUT_PATCH
from ckptfs.formats.publication import BLOCKER, Output, Patch, Publication
from ckptfs.messages import Message, phrase
from ckptfs.storage import CHUNK, Sink, Source, disk, progress, rclone
from ckptfs.storage.local import own_patch
from ckptfs.storage.overwritten import Overwritten
from ckptfs.tensors.ranges import Concatenation, Memory, Range, Sized, Zeros

# A file up to this size grows at its end, and all of it is written again. That works on any filesystem.
_SMALL_FILE = 1 << 20

NOT_ROLLED_BACK = Message(
    "The edits are still staged and the old bytes are saved, but the checkpoint may not load until they are put back",
    hint=phrase("Do that with: `commit`"),
)


def describe_patch(plan: Plan) -> Publication:
    """Raises Refused for what the edits, the files or the filesystem do not allow. It changes nothing."""
    checkpoint = plan.sides.checkpoint
    for change in plan.changes:
        if change.op in ("added", "deleted"):
            checkpoint.patch([])  # that its format takes no patch at all comes first
            raise Refused(change.path, f"is {change.op}, and a patch cannot change the size of the data", WITHOUT_PATCH)
    publication = write_in_place(plan.sides, plan.changes, compact=False, patch=True)
    if publication.patches:
        _require_patchable(checkpoint.location, publication)
    elif (publication.commit_point or checkpoint.location.anchor) == checkpoint.location.anchor:
        raise Refused(checkpoint.location.name, "these edits leave no file of tensors to patch", WITHOUT_PATCH)
    return publication


def _require_patchable(location: Location, publication: Publication) -> None:
    check_names(location, publication)
    for name in publication.touched_names():
        if not records.may_replace(location, name):
            raise Refused(location.path(name), "is not one of the checkpoint's files, so a commit may not write it")
    # These change after the commit point, where a failure would leave the weights blocked.
    for name in (*(output.name for output in publication.replacements), *publication.obsolete_side_files):
        if not os.access(directory := os.path.dirname(location.path(name)), os.W_OK):
            raise Refused(directory, f"is missing or read-only, and {name} must change with the patch", WITHOUT_PATCH)
    for patch in publication.patches:
        path = location.path(patch.name)
        if is_in_cache(os.path.realpath(path)):
            way_out = phrase("To write a model of your own, use: `commit --to DIR/`")
            raise Refused(path, "is in the Hugging Face cache, where other revisions may share its bytes", way_out)
        if cause := _why_not_file(path) or _why_no_room(path, patch):
            raise Refused(path, cause, WITHOUT_PATCH)


def _why_not_file(path: str) -> str | None:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return f"is a link, and a patch would change {os.path.realpath(path)} for all who use that"
    if status.st_nlink > 1:
        return "has other hard links, and a patch would change the file under those names too"
    if kind := rclone.fuse_type(path):
        return f"is on a {kind} mount, where writes within a file may not reach the store in order"
    if not (status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        return "is read-only"
    if os.geteuid() not in (0, status.st_uid):
        return "belongs to another user, so its time could not be put back after a failure"
    return "is too small to be marked while it is written" if status.st_size < MARKER_SIZE else None


def _split(patch: Patch) -> int:
    """Where the file grows. The marker must stay at its start."""
    return BLOCK if patch.growth and patch.file.size > _SMALL_FILE else patch.file.size


def _why_no_room(path: str, patch: Patch) -> str | None:
    if _split(patch) == patch.file.size:
        return None
    if not disk.can_insert(os.path.dirname(path), BLOCK):
        return "has no room for its longer header, and this filesystem cannot insert any, as ext4 and XFS can"
    with open(path, "rb") as file:
        if first_hole(file.fileno()) < patch.file.size:
            return "has no room for its longer header, and none can be safely inserted in a sparse file"
    return None


def patch_in_place(location: Location, publication: Publication, before_switch: BeforeSwitch) -> None:
    """As `publish`, for a publication from `describe_patch`."""
    check_space(location.directory, room_for(publication))
    _Patcher(location, publication).run(before_switch)


def room_for(publication: Publication) -> int:
    """The free space that a patch needs: for the old bytes, the new ones, and the files that it replaces."""
    changed = sum(size for patch in publication.patches for _, size in _candidates(patch))
    return 2 * changed + sum(output.size for output in publication.replacements)


def _candidates(patch: Patch) -> list[tuple[int, int]]:
    """The start and size of each run of the patched file that may differ.

    They are whole blocks, because a power loss can garble all of a sector that was being written.
    """
    header = max(len(patch.header), _split(patch) + patch.growth if patch.growth else 0)
    spans = [(0, header), *((start + patch.growth, value.size) for start, value in patch.values)]
    runs: list[tuple[int, int]] = []
    for start, size in spans:
        end = min(start + size + -(start + size) % BLOCK, patch.file.size + patch.growth)
        _extend(runs, start - start % BLOCK, end)
    return runs


def _extend(runs: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a run after the others, or join it to the last."""
    if runs and start <= sum(runs[-1]):
        start, end = runs[-1][0], max(end, sum(runs.pop()))
    if start < end:
        runs.append((start, end - start))


def _patched(patch: Patch) -> Source:
    """All that the file is to hold."""
    file, reached = patch.file, len(patch.header) - patch.growth
    parts: list[Source] = [Memory(patch.header)]
    for start, value in patch.values:
        parts += [Range(file, reached, start - reached), value]
        reached = start + value.size
    return Concatenation([*parts, Range(file, reached, file.size - reached)])


def _grown(patch: Patch) -> Source:
    """What the file holds between growing and being written."""
    file, split = patch.file, _split(patch)
    return Concatenation([Range(file, 0, split), Zeros(patch.growth), Range(file, split, file.size - split)])


class _Spool(Sized):
    """The new bytes. Recovery never needs them, so they have no name and are not synced."""

    def __init__(self, location: Location) -> None:
        super().__init__(0)
        self.file = tempfile.TemporaryFile(  # noqa: SIM115
            prefix=records.temporary_prefix(location), dir=location.directory, buffering=0
        )

    def add(self, data: bytes) -> None:
        disk.write_at(self.file.fileno(), data, self._size)
        self._size += len(data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if os.preadv(self.file.fileno(), [buffer], offset) < len(buffer):
            raise OSError(errno.EIO, os.strerror(errno.EIO))


class _Patcher:
    def __init__(self, location: Location, publication: Publication) -> None:
        self.location, self.publication = location, publication
        self.record = Record(None)
        self.saved: Source = Memory(b"")
        self.has_begun = self.is_done = self.is_settled = False

    def run(self, before_switch: BeforeSwitch) -> None:
        with signals.interrupting_once() as hold_signals, ExitStack() as readers:
            try:
                spool = _Spool(self.location)
                with spool.file:  # on a full disk, its room is then free for rolling back
                    self._prepare(spool, before_switch)
                    for patch, place in self.record.placed_patches():
                        readers.enter_context(
                            own_patch(self.location.path(patch.name), partial(self._outcome, patch, place))
                        )
                    self._write(spool)
                hold_signals()
                recover_locked(self.location)
                self.is_settled = True
            except BaseException as error:
                hold_signals()
                self._settle_after(error)

    def _prepare(self, spool: _Spool, before_switch: BeforeSwitch) -> None:
        location, record, patches = self.location, self.record, self.publication.patches
        progress.start("Saving the old bytes", sum(size for patch in patches for _, size in _candidates(patch)))
        path = saved_bytes_path(location, SAVED)
        with disk.create(path, like=location.path(patches[0].name)) as sink:
            new_time = _later_time(sink.descriptor, max(patch.file.mtime_ns for patch in patches))
            record.patches = [self._save(patch, sink, spool, new_time) for patch in patches]
        self.saved = storage.open_file(path)
        self._write_replacements()
        progress.advance(0)
        before_switch(record.patch_marks())
        disk.sync_path(location.directory)
        records.save(location, record)

    def _save(self, patch: Patch, sink: Sink, spool: _Spool, new_time: int) -> PatchRecord:
        old, new = _grown(patch), _patched(patch)
        runs: list[tuple[int, int]] = []
        crc = 0
        for start, size in _chunks(_candidates(patch)):
            before, after = old.read(start, size), new.read(start, size)
            # What was inserted is written even if it is zeros, so that the file has no hole.
            if before != after or (patch.growth and start < _split(patch) + patch.growth):
                sink.write(before)
                spool.add(after)
                _extend(runs, start, start + size)
                crc = zlib.crc32(before, crc)
            progress.advance(size)
        marker = patch.blocker + MARK + os.urandom(MARKER_SIZE).hex().encode()
        return PatchRecord(
            name=patch.name,
            inode=os.stat(self.location.path(patch.name)).st_ino,
            size=patch.file.size,
            split=_split(patch),
            growth=patch.growth,
            runs=runs,
            crc=crc,
            marker=marker[:MARKER_SIZE].hex(),
            old_head=patch.file.read(0, MARKER_SIZE).hex(),
            new_head=new.read(0, MARKER_SIZE).hex(),
            old_sample=sample(patch.file),
            new_sample=sample(new),
            old_time=patch.file.mtime_ns,
            new_time=new_time,
        )

    def _write_replacements(self) -> None:
        """They are put in place while the weights are blocked. A tokenizer reads several, so those are blocked too."""
        location, record, publication = self.location, self.record, self.publication
        sides = [*(output.name for output in publication.side_files), *publication.obsolete_side_files]
        record.side_files, record.obsolete = sides if sides[1:] else [], list(publication.obsolete_side_files)
        record.marks = {name: file_mark(location.path(name)) for name in publication.touched_names()}
        outputs = [*(Output.of(name, BLOCKER) for name in record.side_files), *publication.replacements]
        for number, output in enumerate(outputs):
            temporary = f"{records.temporary_prefix(location)}{number}"
            model = output.name if record.marks[output.name] else location.anchor
            with disk.create(location.path(temporary), like=location.path(model)) as sink:
                output.write(sink)
            record.after.append((temporary, output.name))
        record.written = [mark for name, _ in record.after if (mark := file_mark(location.path(name)))]

    def _write(self, spool: _Spool) -> None:
        location = self.location
        files = [(PatchedFile(location, patch), place) for patch, place in self.record.placed_patches()]
        progress.start("Patching", spool.size)
        try:
            self._require_unchanged(self.record.marks)
        except Stale:
            clear(location)  # recovery could take that program's save for a file that we had put back
            raise
        self.has_begun = True
        for file, _ in files:
            file.block()
        for file, _ in files:
            file.grow()
        change_phase(location, SAVED, MIXED)
        for file, place in files:
            file.write(Range(spool, *place))
            file.require_body(patched=True)
        self._require_unchanged(self.record.marks.keys() - {patch.name for patch in self.record.patches})
        change_phase(location, MIXED, DONE)
        self.is_done = True
        progress.note_written(location.name)

    def _require_unchanged(self, names: Iterable[str]) -> None:
        for name in names:
            if file_mark(path := self.location.path(name)) != self.record.marks[name]:
                raise overtaken(path)

    def _settle_after(self, error: BaseException) -> None:
        """Roll back, or finish if the commit point has passed. Raises unless the commit is whole and was wanted."""
        location = self.location
        self.is_done |= os.path.lexists(saved_bytes_path(location, DONE))
        if self.is_done:
            progress.note_written(location.name)
        try:
            recover_locked(location)
        except (OSError, CkptfsError) as failure:
            cause = StorageError.of(failure, location.name) if isinstance(failure, OSError) else failure
            if self.has_begun:
                advice = NOT_CLEARED if self.is_done else NOT_ROLLED_BACK
                raise StorageError(cause, hint=advice, errno=getattr(failure, "errno", None)) from None
        self.is_settled = True
        if not (self.is_done and isinstance(error, OSError | CkptfsError)):
            raise error

    def _outcome(self, patch: PatchRecord, place: tuple[int, int]) -> Overwritten | None:
        """How this process's readers of a file now get its old bytes. A grown file that is halfway back has none."""
        if not self.is_done and (self.is_settled or patch.growth):
            return None
        # The marker's place is saved only if it is in a run.
        head = [] if patch.runs and not patch.runs[0][0] else [(0, MARKER_SIZE)]
        saved = Concatenation([Memory(bytes.fromhex(patch.old_head) if head else b""), Range(self.saved, *place)])
        return Overwritten(patch.split, patch.growth, [*head, *patch.runs], saved)


def _chunks(runs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, size in runs:
        for offset in range(start, start + size, CHUNK):
            yield offset, min(CHUNK, start + size - offset)


def _later_time(descriptor: int, old_time: int) -> int:
    """A time that the filesystem of this new file can store, and that is after `old_time` even if its clock is not."""
    for step in (1, 1000, 2 * 10**9):
        if os.fstat(descriptor).st_mtime_ns <= old_time:
            os.utime(descriptor, ns=(old_time, old_time + step))
    return os.fstat(descriptor).st_mtime_ns
