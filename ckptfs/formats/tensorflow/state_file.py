"""The `checkpoint` file, in which a training run lists its steps. It is a protobuf message in text form."""

import codecs
import posixpath
import re
from functools import cache
from typing import Any, NamedTuple

from ckptfs import storage
from ckptfs.errors import FormatError
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.tensorflow.filenames import STATE_FILE
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode

_ESCAPE = lazy_regex(rb"\\([0-3][0-7]{2}|[0-7]{1,2}(?![0-7])|x[0-9a-fA-F]{1,2}|[abfnrtv\\'\"])")


class State(NamedTuple):
    """Paths are as written: relative to the file's directory, or absolute on the machine that trained."""

    latest: str
    # Oldest first.
    paths: tuple[str, ...]
    # Seconds since the epoch, one for each of `paths`. Only CheckpointManager writes these two.
    timestamps: tuple[float, ...]
    last_preserved_timestamp: float | None


def read_state(path: str) -> State:
    data = storage.read_small(path, limits.STATE_FILE_BYTES)
    try:
        return parse_state(data)
    except FormatError as error:
        raise FormatError(path, error) from None


def parse_state(data: bytes) -> State:
    from google.protobuf import text_format

    message = _state_class()()
    try:
        text_format.MergeLines(map(_in_ascii, _in_utf8(data).splitlines()), message, allow_unknown_field=True)
    except (text_format.Error, ValueError, RecursionError):
        raise FormatError("not a list of TensorFlow checkpoints") from None
    paths = tuple(map(decode, message.all_model_checkpoint_paths))
    if not message.model_checkpoint_path and not paths:
        raise FormatError("names no checkpoint")
    return State(
        decode(message.model_checkpoint_path) or paths[-1],
        paths,
        tuple(message.all_model_checkpoint_timestamps),
        message.last_preserved_timestamp if message.HasField("last_preserved_timestamp") else None,
    )


def is_state_file(path: str) -> bool:
    """By its content, whatever it is called, or by its name unless it is binary: other programs use that name."""
    if not is_file(path):
        return False
    start = _in_utf8(storage.open_file(path).read(0, 512))
    if re.match(rb"(\s|#.*\n)*(all_)?model_checkpoint_path", start):
        return True
    return posixpath.basename(path) == STATE_FILE and b"\0" not in start and start[:1].isascii()


def _in_utf8(data: bytes) -> bytes:
    """Editors on Windows add a byte order mark, and its shell writes UTF-16."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _in_ascii(line: bytes) -> str:
    if b"\\" in _ESCAPE.sub(b"", line):  # a Windows path that was pasted in, so none of its backslashes escapes
        line = line.replace(b"\\", b"\\\\")
    return re.sub(rb"[\x80-\xff]", lambda match: b"\\%o" % match[0][0], line).decode()


@cache
def _state_class() -> Any:
    from ckptfs.formats.tensorflow import protos

    fields = [
        "bytes model_checkpoint_path = 1",
        "repeated bytes all_model_checkpoint_paths = 2",
        "repeated double all_model_checkpoint_timestamps = 3",
        "double last_preserved_timestamp = 4",
    ]
    return protos.declare({"State": fields})["State"]
