"""Listing a new checkpoint in the file by which its trainer finds the step to resume from: TensorFlow's `checkpoint`.

That file is written after the checkpoint, so it never names one that is not whole.
"""

import posixpath
import time

from ckptfs import storage
from ckptfs.errors import Busy, CkptfsError, Stale, StorageError, UsageError
from ckptfs.formats.discovery.interface import DiscoverableFormat
from ckptfs.formats.interface import Location
from ckptfs.messages import Message, phrase
from ckptfs.storage import File, disk

NEW_STATE = ".ckptfs-state"


class Overtaken(Exception):
    """The trainer has written the state file since it was read."""


def replace_state(path: str, listing: bytes, old: File | None) -> None:
    """Atomically, with the directory locked. A trainer takes no lock, so `old` is checked at the last moment."""
    directory = posixpath.dirname(path)
    temporary = posixpath.join(directory, NEW_STATE)
    disk.unlink(temporary)
    try:
        with disk.create(temporary, like=old.path if old else None) as sink:
            sink.write(listing)
        if not (old.is_current() if old else storage.stat(path) is None):
            raise Overtaken
        disk.rename(temporary, path)
    except BaseException:
        disk.unlink(temporary)
        raise
    disk.sync_path(directory)


def require_state_file(target: Location) -> None:
    """Refuse `--latest`, before anything is written, for a format that has no such file."""
    if not (isinstance(target.format, DiscoverableFormat) and target.format.state_name):
        raise UsageError(target.name, phrase("`--latest` is only for a TensorFlow checkpoint"), "Leave it out")


def list_new_step(target: Location, make_latest: bool) -> tuple[list[str], list[str]]:
    """Write a state file where there is none, or with `make_latest` update it. Returns notes and warnings."""
    owner = target.format
    if not (isinstance(owner, DiscoverableFormat) and owner.state_name):
        return [], []
    directory = posixpath.dirname(target.name)
    path = posixpath.join(directory, owner.state_name)
    try:
        if storage.is_remote(path):
            storage.look_afresh(directory)
            return _list(owner, target, path, make_latest), []
        with disk.locked(directory):
            return _list(owner, target, path, make_latest), []
    except (OSError, CkptfsError) as error:
        failure = StorageError.of(error) if isinstance(error, OSError) else error
        problem = Message(target.name, phrase("is written, but is not listed as the latest step: {}", failure))
        if make_latest:
            raise StorageError(problem) from None
        return [], [problem]


def _list(owner: DiscoverableFormat, target: Location, path: str, make_latest: bool) -> list[str]:
    directory, name = posixpath.split(target.name)
    names = storage.list_directory(directory)
    saves = owner.saves_in(directory, names)
    new = next((save for save in saves if save.name == name), None)
    if new is None:  # a SavedModel, which no trainer resumes from
        return []
    state = owner.state_in(directory, names, saves)
    if state is None and owner.state_name in names:
        raise StorageError(path, "is not a list of checkpoints, and is left as it is")
    if state is None:
        # Only the new step: a trainer deletes the older ones that it finds listed.
        _write(path, owner.new_state([new]), None)
        return [f"wrote {path}, so training in that directory resumes from {name}"]
    last, mention = state.mentions[-1] if state.mentions else None, state.mention_of(name)
    if mention is None or (last and last.step == name and not last.corrected and not state.flaw):
        return []
    if not make_latest:
        instead = f"{path} names {last.written}" if last else f"{path} cannot be read"
        return [Message(name, f"is not the latest step, as {instead}", phrase("To resume from it, add `--latest`"))]
    others = [other for other in state.mentions if other.step != name]
    is_timed = bool(others) and all(other.time is not None for other in others)
    _write(path, state.listing([*others, mention._replace(time=time.time() if is_timed else None)]), state.file)
    return [f"{path} now names {name} as the latest step"]


def _write(path: str, listing: bytes, old: File | None) -> None:
    if storage.is_remote(path):
        from ckptfs.storage.remote.file import RemoteFile
        from ckptfs.storage.remote.upload import write_small

        try:
            write_small(path, listing, old.entry if isinstance(old, RemoteFile) else None)
        except Stale:
            raise Busy(path, "a trainer wrote it meanwhile") from None
        return
    try:
        replace_state(path, listing, old)
    except Overtaken:
        raise Busy(path, "a trainer wrote it meanwhile") from None
