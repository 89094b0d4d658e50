"""Changing a directory that a trainer may be writing to, for gc and repair: its state file, and deleting steps.

No crash leaves a step that looks whole and is not, or one that gc will never touch again. A directory is renamed to a
hidden name, and then emptied. A step of files loses its anchor first, after which it looks half-written. So the files
are noted beforehand, each by its inode, size and time, and the next gc knows them. So are those of a
directory that cannot be renamed, as in an overlay's lower layer.
"""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from ckptfs import storage
from ckptfs.commit.latest import NEW_STATE, Overtaken, replace_state
from ckptfs.commit.record import file_mark, temporary_prefix
from ckptfs.commit.recover import leftovers
from ckptfs.errors import Busy, Refused, StorageError
from ckptfs.formats.discovery.interface import Mention
from ckptfs.runs.discovery import Survey, walk
from ckptfs.runs.run import Run, Step
from ckptfs.storage import disk
from ckptfs.tensors.paths import decode, encode

Result = TypeVar("Result")

# Every name that gc and repair make in a run's directory starts with this.
OWN_PREFIX = ".ckptfs-"
_NOTE = OWN_PREFIX + "gc"
_NEW_NOTE = _NOTE + "-new"
_TRASH = OWN_PREFIX + "trash-"
_LARGEST_NOTE = 256 << 20
_ATTEMPTS = 5


def maintain(verb: str, path: str, step_pattern: str | None, apply: bool, act: Callable[[Run], Result]) -> Result:
    """Call `act` with the run as it is now: to `apply`, under the directory's lock."""
    path = storage.name_of(path)
    if storage.is_remote(path):
        raise Refused(path, f"{verb} never changes a URL", "Run it where the files are local, or on a copy of them")
    survey = Survey(path, step_pattern)
    if not apply:
        return act(survey.find())
    try:
        with disk.locked(survey.directory):
            for _ in range(_ATTEMPTS):
                try:
                    return act(survey.find())
                except Overtaken:
                    continue
    except OSError as error:
        raise StorageError.of(error, path, f"No step that stays is harmed. Mend that, and run {verb} again") from None
    raise Busy(path, "a trainer keeps saving here, so nothing was changed", f"Run {verb} between two saves")


def write_state(run: Run, mentions: Sequence[Mention]) -> None:
    """Replace the state file atomically. A trainer takes no lock, so the old one is checked at the last moment."""
    assert run.state
    replace_state(run.state.file.path, run.state.listing(mentions), run.state.file)


def unsettled(run: Run, step: Step) -> str | None:
    """What shows that a save or a commit of the step is under way or was interrupted, if anything does."""
    if step.save.unfinished:
        return f"unfinished save in {step.save.unfinished[0]}"
    if step.location is None:
        return None
    if step.is_directory:
        is_committing = bool(leftovers(step.location))
    else:
        is_committing = any(name.startswith(temporary_prefix(step.location)) for name in run.hidden_names)
    return "interrupted commit" if is_committing else None


def _mark(run: Run, name: str) -> str:
    return f"{file_mark(run.path(name))} {name}"


def noted(run: Run) -> set[str]:
    """The files that an interrupted gc was to delete, and that nobody has written since."""
    if _NOTE not in run.hidden_names:
        return set()
    marks = set(_noted_marks(run))

    def is_noted(name: str) -> bool:
        if f"{name}/" in marks:  # a directory that is emptied where it lies
            return marks.issuperset(_marks_under(run, name))
        return _mark(run, name) in marks

    return set(filter(is_noted, run.names))


def _marks_under(run: Run, name: str) -> list[str]:
    return [_mark(run, inner) for inner, status in walk(run.directory, name) if not status.is_directory]


def may_delete(run: Run, step: Step) -> bool:
    """Whether this user may delete all that is inside the step, and its own names if the run's directory is sticky."""
    paths = [*map(run.path, step.save.files)]
    if step.is_directory and not os.path.islink(run.path(step.name)):
        paths += map(run.path, step.files)
    for path in paths:
        with suppress(FileNotFoundError):
            parent = os.path.dirname(path)
            status = os.stat(parent)
            if parent != run.directory and not os.access(parent, os.W_OK | os.X_OK):
                return False
            if status.st_mode & stat.S_ISVTX and os.geteuid() not in (0, status.st_uid, os.lstat(path).st_uid):
                return False
    return True


def trash(run: Run) -> list[str]:
    """The hidden names of deleted steps' directories that are still there."""
    return [name for name in sorted(storage.list_directory(run.directory)) if name.startswith(_TRASH)]


def _empty_trash(path: str) -> None:
    """What this user may not delete stays, and must not stop this gc or the next."""
    with suppress(PermissionError):
        disk.remove_tree(path)


def half_deleted(run: Run) -> set[Step]:
    doomed = noted(run)
    broken = (step for step in run.steps if step.problem and step.files and not step.save.unfinished)
    return {step for step in broken if doomed.issuperset(step.save.files)}


def _remains(run: Run) -> list[str]:
    """What an interrupted gc left that no longer looks like a step at all."""
    loose = noted(run) - {name for step in run.steps for name in step.save.files}
    return [*sorted(loose), *(name for name in run.hidden_names if name.startswith(_TRASH))]


def bytes_freed(run: Run, steps: Iterable[Step]) -> int:
    """The space that deleting `steps` gives back. A file that has other names, as in a backup, frees nothing."""
    return bytes_of(run, {*(name for step in steps for name in step.save.files), *_remains(run)})


def bytes_of(run: Run, entries: Iterable[str]) -> int:
    names = [name for entry in entries if not os.path.islink(run.path(entry)) for name, _ in walk(run.directory, entry)]
    statuses = [os.lstat(path) for path in map(run.path, names) if os.path.isfile(path) and not os.path.islink(path)]
    links = Counter((status.st_ino, status.st_nlink, status.st_size) for status in statuses)
    return sum(size for (_, count, size), going in links.items() if going >= count)


def begin(run: Run, steps: Sequence[Step]) -> None:
    if steps or any(name.startswith(OWN_PREFIX) for name in run.hidden_names):
        disk.sync_path(run.directory)  # what a killed gc did may not be durable yet
    if remains := _remains(run):
        for path in map(run.path, remains):
            if not os.path.isdir(path) or os.path.islink(path):
                disk.unlink(path)
            else:
                (_empty_trash if os.path.basename(path).startswith(_TRASH) else disk.remove_tree)(path)
        disk.sync_path(run.directory)
    marks = [_mark(run, name) for step in steps if not step.is_directory for name in step.save.files]
    if marks:
        _note(run, [*_noted_marks(run), *marks])


def _noted_marks(run: Run) -> list[str]:
    path = run.path(_NOTE)
    return decode(storage.read_small(path, _LARGEST_NOTE)).split("\0") if os.path.exists(path) else []


def _note(run: Run, marks: list[str]) -> None:
    disk.unlink(run.path(_NEW_NOTE))
    with disk.create(run.path(_NEW_NOTE)) as sink:
        sink.write(encode("\0".join(marks)))
    disk.rename(run.path(_NEW_NOTE), run.path(_NOTE))
    disk.sync_path(run.directory)


def is_unchanged(run: Run, step: Step) -> bool:
    """Whether the step's files are as they were seen. A restarted trainer may have saved over them."""
    now = {name: status for entry in step.save.files for name, status in walk(run.directory, entry)}
    return now.items() <= step.files.items()


def remove(run: Run, step: Step) -> None:
    path = run.path(step.name)
    if step.is_directory and not os.path.islink(path):
        hidden = run.path(_TRASH + os.urandom(4).hex())
        try:
            disk.rename(path, hidden)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _remove_in_place(run, step)
        else:
            disk.sync_path(run.directory)
            _empty_trash(hidden)
    else:
        for name in step.save.files:
            disk.unlink(run.path(name))


def _remove_in_place(run: Run, step: Step) -> None:
    _note(run, [*_noted_marks(run), f"{step.name}/", *_marks_under(run, step.name)])
    if step.location:
        disk.unlink(anchor := step.location.path(step.location.anchor))
        disk.sync_path(os.path.dirname(anchor))
    disk.remove_tree(run.path(step.name))


def finish(run: Run) -> None:
    notes = list(filter(os.path.lexists, map(run.path, (_NEW_NOTE, _NOTE, NEW_STATE))))
    if notes:
        disk.sync_path(run.directory)  # the note must outlast what it lists
    for path in notes:
        disk.unlink(path)
