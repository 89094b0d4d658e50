"""Writing a new checkpoint behind a URL.

A store has no rename, but each file appears whole or not at all. The anchor is last, so until all is there no loader
finds a checkpoint. Each write is on the condition that its name is still as it was found, and taking an upload back
deletes only the files that it made.

To replace several files, all the new ones are first sent as unfinished uploads, which nobody sees, and the store
copies the old ones aside. Then the old checkpoint's anchor and files go, and the new ones appear. So old and new never
stand together, and `storage/remote/overwrite.py` can put the old one back.
"""

import secrets
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from ckptfs.commit import signals
from ckptfs.errors import AlreadyExists, Busy, Cancelled, CkptfsError, Stale, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import phrase
from ckptfs.storage import progress, require_writable
from ckptfs.storage.remote import lookup
from ckptfs.storage.remote.calls import Denied
from ckptfs.storage.remote.overwrite import Overwrite
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.store import ANYTHING, Entry, is_same
from ckptfs.storage.remote.upload import INSISTING, RemoteSink, remove
from ckptfs.text import some


def check_upload(target: Location, publication: Publication, overwrite: bool) -> dict[str, Entry]:
    """Returns the files that it would replace or delete, by their relative names."""
    require_writable(target.name)
    if overwrite and len(publication.final_outputs()) == 1:
        return dict.fromkeys(publication.touched_names(), ANYTHING)
    try:
        found = {name: lookup.find(target.path(name)) for name in publication.touched_names()}
    except Denied as error:
        raise Denied(error, "without the right to list, there is no telling whether the name is free") from None
    old = {name: entry for name, entry in found.items() if entry and not entry.is_directory}
    if found.get(target.anchor) and not overwrite:
        raise AlreadyExists(target.name, "already exists", "Choose another name, or delete it first")
    if old and not overwrite:  # with no anchor yet, they may be a save that another program is making
        way_out = phrase("Choose another name, or if an interrupted upload left it, add `--overwrite`")
        raise AlreadyExists(target.path(next(iter(old))), "already exists", way_out)
    if _holds_checkpoint(target, publication, old) and not _hides_uploads(target):
        cause = "already exists, and this store cannot replace several files safely"
        raise AlreadyExists(target.name, cause, "Choose another name, or delete it first")
    return old


def _holds_checkpoint(target: Location, publication: Publication, old: Mapping[str, Entry]) -> bool:
    """As opposed to what an interrupted upload has left."""
    return not old.keys().isdisjoint([target.anchor, *publication.obsolete, *publication.obsolete_side_files])


def _hides_uploads(target: Location) -> bool:
    return store_for(target.name).can_copy


def upload(target: Location, publication: Publication, overwrite: bool) -> None:
    old = check_upload(target, publication, overwrite)
    side_files = {output.name for output in publication.side_files}
    # A loader may do without a side file, so those are there before any weights are, and go last.
    outputs = sorted(
        publication.final_outputs(), key=lambda out: (out.name == target.anchor, out.name not in side_files)
    )
    progress.start("Uploading", publication.size)
    if len(outputs) > 1 and _holds_checkpoint(target, publication, old):
        in_turn = sorted(old, key=lambda name: (name != target.anchor, name in side_files))
        with ExitStack() as last_phase:
            _replace(target, outputs, {name: old[name] for name in in_turn}, last_phase)
        return
    _create(target, outputs, old)
    progress.note_written(target.name)
    left = []
    for name in (name for name in (*publication.obsolete, *publication.obsolete_side_files) if name in old):
        try:
            remove(target.path(name), old[name])
        except CkptfsError:
            left.append(name)
    if left:
        raise StorageError(target.name, f"was written, but what it replaces could not be deleted: {some(left)}")


def _create(target: Location, outputs: list[Output], old: Mapping[str, Entry]) -> None:
    sent: list[RemoteSink] = []
    for output in outputs:
        sink, is_finishing = RemoteSink(target.path(output.name), output.size, old.get(output.name)), False
        try:
            _send(output, sink)
            if _hides_uploads(target):  # some servers ignore conditions
                _require_unchanged(target, {output.name: old.get(output.name)})
            if output is outputs[-1]:
                _require_ours(sent)
            is_finishing = True
            sink.finish()
        except BaseException as error:
            is_aborted, is_taken = sink.abort(), _is_about(error, [*sent, sink])
            outcome: str
            if is_finishing and not is_taken and output is outputs[-1]:
                # Only the answer may have been lost, and an anchor must never stand without its data.
                outcome = phrase("Everything was sent, so see whether it arrived: `ckptfs check {}`", target.name)
            elif _take_back(target, [*sent, sink] if is_finishing and not is_taken else sent) and is_aborted:
                outcome = ""
            else:
                outcome = f"Parts of this upload may be left in {target.directory}"
            if isinstance(error, CkptfsError) and is_taken:
                cause = "already exists: another program wrote it during the upload"
                raise AlreadyExists(error.subject, cause, outcome or "Choose another name") from None
            if isinstance(error, CkptfsError) and outcome:
                raise type(error)(error, hint=outcome) from None
            if isinstance(error, KeyboardInterrupt) and outcome:
                raise Cancelled("interrupted", hint=outcome) from None
            raise
        sent.append(sink)


def _replace(target: Location, outputs: list[Output], old: dict[str, Entry], last_phase: ExitStack) -> None:
    """`old` is in the order of deletion. From the first of those, Ctrl-C waits for the end of `last_phase`."""
    called = target.name.removeprefix(target.directory).lstrip("/")
    versions = {name: entry.version for name, entry in old.items()}
    overwrite = Overwrite(target.directory, called, target.anchor, versions, {}, secrets.token_hex(16))
    # GCS would test a condition already now, while the old files are there.
    sinks = [RemoteSink(target.path(output.name), output.size, ANYTHING, overwrite.mark) for output in outputs]
    finished, is_begun = 0, False
    try:
        for output, sink in zip(outputs, sinks, strict=True):
            _send(output, sink)
            overwrite.new[output.name] = sink.identity
        overwrite.keep(old)
        _require_unchanged(target, {**dict.fromkeys(overwrite.new), **old})
        last_phase.enter_context(_uninterrupted())
        for name, entry in old.items():
            overwrite.require_ours(INSISTING)
            is_begun = True
            remove(target.path(name), entry, INSISTING)
        for sink in sinks:
            if sink is sinks[-1]:
                _require_ours(sinks[:-1])
            overwrite.require_ours(INSISTING)
            sink.finish()
            finished += 1
    except BaseException as error:
        for sink in sinks[finished:]:
            sink.abort()
        is_hurried = is_begun and isinstance(error, KeyboardInterrupt)  # it is the second Ctrl-C
        outcome = overwrite.way_out if is_hurried else _give_up(overwrite, is_begun)
        if isinstance(error, CkptfsError) and _is_about(error, sinks):
            raise Busy(error.subject, "another program wrote it during the upload", outcome) from None
        if isinstance(error, CkptfsError):
            raise type(error)(error, hint=outcome) from None
        if is_hurried:
            raise Cancelled("interrupted", hint=outcome) from None
        raise
    progress.note_written(target.name)
    try:
        overwrite.clear()
    except CkptfsError:
        cause = "was written, but the copy of what it replaces could not be deleted"
        raise StorageError(target.name, cause, f"Delete {overwrite.copies} and {overwrite.record}") from None


def _give_up(overwrite: Overwrite, is_begun: bool) -> str:
    """Try to leave things as they were found. Returns what to tell of the outcome."""
    with suppress(CkptfsError), progress.watched_by(progress.Progress()):
        if overwrite.settle():
            return "The old checkpoint was put back"
        if is_begun and overwrite.has_changed():
            return phrase("See whether the new one arrived: `ckptfs check {}`", overwrite.checkpoint)
        return "The old checkpoint is as it was"
    if is_begun:
        return overwrite.way_out
    return f"The old checkpoint is as it was. The next overwrite deletes what may be left at {overwrite.copies}*"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off cancelling, and a first Ctrl-C or other signal, until the end. A failure is reported in their place."""
    received: list[int] = []

    def put_off(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    with progress.watched_by(progress.Progress()), signals.handled_by(put_off):
        yield
    if received:
        signal.raise_signal(received[0])


def _send(output: Output, sink: RemoteSink) -> None:
    output.write(sink)
    sink.flush()
    progress.advance(0)


def _is_about(error: BaseException, sinks: list[RemoteSink]) -> bool:
    """Whether it says that one of their names was taken, as opposed to a change of the source."""
    return isinstance(error, Stale) and any(error.subject == sink.name for sink in sinks)


def _require_unchanged(target: Location, expected: Mapping[str, Entry | None]) -> None:
    lookup.forget()
    for name, entry in expected.items():
        if entry is not ANYTHING and not is_same(lookup.find(target.path(name)), entry):
            raise Stale(target.path(name), "another program changed it during the upload")


def _require_ours(sent: list[RemoteSink]) -> None:
    for sink in sent:
        with suppress(Denied):  # someone may be allowed to write and not to read
            if not sink.arrived():
                raise Stale(sink.name, "another program changed it during the upload")


def _take_back(target: Location, sent: list[RemoteSink]) -> bool:
    """Whether all are gone. They stay if someone has written an anchor meanwhile, which may count on them."""
    try:
        return not sent or (lookup.find(target.path(target.anchor)) is None and all(sink.take_back() for sink in sent))
    except CkptfsError:
        return False
