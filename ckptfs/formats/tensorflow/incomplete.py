"""Saying what is wrong with a path that has some of a TensorFlow checkpoint, but not enough to open."""

import posixpath
from contextlib import suppress

from ckptfs import storage
from ckptfs.errors import CkptfsError, Corrupt, FormatError, NotFound, StorageError
from ckptfs.formats.discovery.directory import first_members, is_directory, is_file
from ckptfs.formats.tensorflow import filenames
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, META_SUFFIX, SHARD_SUFFIX, STATE_FILE
from ckptfs.formats.tensorflow.state_file import is_state_file, read_state
from ckptfs.formats.tensorflow.steps import step_at, steps_in
from ckptfs.messages import phrase
from ckptfs.regexes import lazy_regex
from ckptfs.text import some

# A first record with an empty key, whose value begins with the list of tensors.
_V1_START = lazy_regex(rb"\0\0[\x80-\xff]{0,4}[\x01-\x7f]\n")


def explain(path: str) -> CkptfsError | None:
    status = storage.stat(path)
    if status is None:
        return _explain_absent(path)
    return _explain_directory(path) if status.is_directory else _explain_file(path)


def _explain_file(path: str) -> CkptfsError | None:
    directory, name = posixpath.split(path)
    if name in filenames.SAVED_MODEL_FILES and (error := _explain_saved_model(directory)):
        return error
    if is_state_file(path):
        return _explain_state(path)
    if _V1_START.match(storage.open_file(path).read(0, 8)):
        return Corrupt(path, "a TensorFlow V1 checkpoint that is cut short", "Copy or download it again")
    if name.endswith(".pb"):
        return FormatError(path, "a TensorFlow graph, not a checkpoint", "Name the checkpoint that it was made from")
    return _explain_prefix(filenames.prefix_of(path))


def _explain_absent(path: str) -> CkptfsError | None:
    if error := _explain_prefix(filenames.prefix_of(path)):
        return error
    if names := [step.name for step in reversed(steps_in(posixpath.dirname(path)))]:
        return NotFound(path, "no such checkpoint", f"That directory has {some(names)}")
    return None


def _explain_directory(path: str) -> CkptfsError | None:
    inner = []
    for member in first_members(path):
        with suppress(StorageError):
            if is_directory(member) and (step_at(member) or steps_in(member)):
                inner.append(member)
    if inner:
        return NotFound(path, "no checkpoint directly in this directory", f"Name one below it: {some(inner)}")
    if error := _explain_saved_model(path):
        return error
    for name in sorted(storage.list_directory(path)):
        member = posixpath.join(path, name)
        if name.endswith(META_SUFFIX) or SHARD_SUFFIX.search(name):
            prefix = filenames.prefix_of(member)
            if error := _explain_file(prefix) if is_file(prefix) else _explain_prefix(prefix):
                return error
    state = posixpath.join(path, STATE_FILE)
    return _explain_state(state) if is_state_file(state) else None


def _explain_prefix(prefix: str) -> CkptfsError | None:
    if filenames.shards_on_disk(prefix):
        return NotFound(
            f"{prefix}{INDEX_SUFFIX}", "missing, and the data files cannot be read without it", "Copy it too"
        )
    if is_file(prefix + META_SUFFIX) and not is_file(prefix):
        return NotFound(f"{prefix}{META_SUFFIX}", "holds only a graph", "Copy its .index and .data files too")
    return None


def _explain_saved_model(directory: str) -> CkptfsError | None:
    if not filenames.program_in(directory):
        return None
    prefix = posixpath.join(directory, filenames.VARIABLES_PREFIX)
    return _explain_prefix(prefix) or NotFound(
        directory,
        f"a SavedModel without {filenames.VARIABLES_PREFIX}{INDEX_SUFFIX}",
        "Unless its weights were frozen into its graph, copy its variables directory too",
    )


def _explain_state(path: str) -> CkptfsError:
    try:
        latest = read_state(path).latest
    except FormatError as error:
        return FormatError(
            phrase("{}, and none is beside it", error), hint="Name the directory that holds the checkpoint's files"
        )
    return NotFound(path, f"names {latest}, which is not in this directory", "Copy its files here, or name it itself")
