"""What gc and repair share: changing a directory that a trainer may be writing to."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptfs import storage
from ckptfs.commit.record import temporary_prefix
from ckptfs.commit.recover import leftovers
from ckptfs.errors import Busy, Refused, StorageError
from ckptfs.formats.interface import Mention
from ckptfs.runs.discovery import Survey
from ckptfs.runs.model import Run, Step
from ckptfs.storage import disk

Result = TypeVar("Result")

# Every name that gc and repair make in a run's directory starts with this.
OWN_PREFIX = ".ckptfs-"
NEW_STATE = OWN_PREFIX + "state"
_ATTEMPTS = 5


class _Overtaken(Exception):
    """The trainer has rewritten the state file since it was read."""


def maintain(verb: str, path: str, step_pattern: str | None, apply: bool, act: Callable[[Run], Result]) -> Result:
    """Call `act` with the run as it is now: to `apply`, under the directory's lock."""
    path = storage.name_of(path)
    if storage.is_remote(path):
        raise Refused(f"{path}: {verb} never changes a URL. Run it where the files are local, or on a copy of them")
    survey = Survey(path, step_pattern)
    if not apply:
        return act(survey.find())
    try:
        with disk.locked(survey.directory):
            for _ in range(_ATTEMPTS):
                try:
                    return act(survey.find())
                except _Overtaken:
                    continue
    except OSError as error:
        raise StorageError.of(error, path, f"No step that stays is harmed. Mend that, and run {verb} again") from None
    raise Busy(f"{path}: a trainer keeps saving here, so nothing was changed. Run {verb} between two saves")


def write_state(run: Run, mentions: Sequence[Mention]) -> None:
    """Atomically. A trainer takes no lock, so the old file is checked at the last possible moment."""
    assert run.state
    old, temporary = run.state.file, run.path(NEW_STATE)
    disk.unlink(temporary)
    try:
        with disk.create(temporary, like=old.path) as sink:
            sink.write(run.state.listing(mentions))
        if not old.is_current():
            raise _Overtaken
        disk.rename(temporary, old.path)
    except BaseException:
        disk.unlink(temporary)
        raise
    disk.sync_path(run.directory)


def unsettled(run: Run, step: Step) -> str | None:
    """Says so if some writer has yet to finish with the step, or never did."""
    if step.save.unfinished:
        return f"unfinished save in {step.save.unfinished[0]}"
    if step.location is None:
        return None
    if step.is_directory:
        is_committing = bool(leftovers(step.location))
    else:
        is_committing = any(name.startswith(temporary_prefix(step.location)) for name in run.hidden_names)
    return "interrupted commit" if is_committing else None
