"""Every read of a checkpoint and every durable write. A path is a string."""

from ckptfs.storage.files import (
    absolute,
    argument_of,
    is_remote,
    list_directory,
    listed_once,
    look_afresh,
    name_of,
    open_file,
    read_small,
    require_writable,
    resolved,
    stat,
    stood_together,
    why_unseen,
    with_secrets,
)
from ckptfs.storage.source import CHUNK, File, Sink, Source, Stat

__all__ = [
    "CHUNK",
    "File",
    "Sink",
    "Source",
    "Stat",
    "absolute",
    "argument_of",
    "is_remote",
    "list_directory",
    "listed_once",
    "look_afresh",
    "name_of",
    "open_file",
    "read_small",
    "require_writable",
    "resolved",
    "stat",
    "stood_together",
    "why_unseen",
    "with_secrets",
]
