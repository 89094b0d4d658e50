"""Every read of a checkpoint and every durable write. A path is a string."""

from ckptfs.storage.files import absolute, is_remote, list_directory, open_file, read_small, stat
from ckptfs.storage.source import CHUNK, File, Sink, Source, Stat

__all__ = [
    "CHUNK",
    "File",
    "Sink",
    "Source",
    "Stat",
    "absolute",
    "is_remote",
    "list_directory",
    "open_file",
    "read_small",
    "stat",
]
