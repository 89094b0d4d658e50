"""Writing a new checkpoint behind a URL.

A store has no rename, but each file appears whole or not at all. The anchor is last, so until all is there no loader
finds a checkpoint. By the same token, only a checkpoint of one file can safely take the place of another.
"""

from ckptfs.errors import AlreadyExists, CkptfsError, StorageError
from ckptfs.formats.interface import Location
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.storage import progress
from ckptfs.storage.remote import lookup
from ckptfs.storage.remote.calls import Denied
from ckptfs.storage.remote.schemes import store_for
from ckptfs.storage.remote.upload import RemoteSink, remove
from ckptfs.text import some


def check_upload(target: Location, publication: Publication, overwrite: bool) -> None:
    anchor = target.path(target.anchor)
    store_for(anchor).upload(anchor)  # a store that is only read refuses
    if overwrite and len(publication.final_outputs()) == 1:
        return
    try:
        is_taken = lookup.find(anchor) is not None
    except Denied as error:
        raise Denied(error, "without the right to list, there is no telling whether the name is free") from None
    if is_taken:
        reason = ", and behind a URL several files cannot be replaced at one stroke" if overwrite else ""
        raise AlreadyExists(target.name, f"already exists{reason}", "Choose another name, or delete it first")


def upload(target: Location, publication: Publication, overwrite: bool) -> None:
    check_upload(target, publication, overwrite)
    progress.start("Uploading", publication.size)
    sent: list[str] = []
    for output in sorted(publication.final_outputs(), key=lambda output: output.name == target.anchor):
        sink, is_anchor = RemoteSink(target.path(output.name), output.size), output.name == target.anchor
        is_in_doubt = False
        try:
            output.write(sink)
            sink.flush()
            progress.advance(0)
            if is_anchor and sink.is_hidden:
                lookup.forget()
                check_upload(target, publication, overwrite)  # someone else may have taken the name meanwhile
            is_in_doubt = is_anchor
            sink.finish()
        except BaseException as error:
            outcome = _take_back(target, sink, sent, is_in_doubt)
            if isinstance(error, CkptfsError) and outcome:
                raise type(error)(error, hint=outcome) from None
            raise
        sent.append(sink.name)
    if left := [
        name for name in (*publication.obsolete, *publication.obsolete_side_files) if not remove(target.path(name))
    ]:
        raise StorageError(target.name, f"was written, but what it replaces could not be deleted: {some(left)}")


def _take_back(target: Location, sink: RemoteSink, sent: list[str], is_in_doubt: bool) -> str | None:
    """Returns what the user must know about what is left."""
    is_aborted = sink.abort()
    if is_in_doubt:  # only the answer may have been lost, and an anchor must never stand without its data
        return phrase("Everything was sent, so see whether it arrived: `ckptfs check {}`", target.name)
    if is_aborted and (not sent or _is_absent(target)) and all(map(remove, sent)):
        return None
    return f"Parts of this upload may be left in {target.directory}"


def _is_absent(target: Location) -> bool:
    """If not, someone else has written these names meanwhile, and the files may be theirs."""
    try:
        return lookup.find(target.path(target.anchor)) is None
    except StorageError:
        return False
