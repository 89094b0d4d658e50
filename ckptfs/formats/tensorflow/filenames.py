"""What TensorFlow calls its files.

bundle      PREFIX.index, PREFIX.data-00000-of-00002, PREFIX.meta
V1          PREFIX or PREFIX-00000-of-00002, PREFIX.meta
SavedModel  DIRECTORY/saved_model.pb, DIRECTORY/variables/variables (a bundle's prefix)
"""

import posixpath
import re

from ckptfs import storage
from ckptfs.formats.discovery.directory import is_file
from ckptfs.regexes import lazy_regex

INDEX_SUFFIX = ".index"
META_SUFFIX = ".meta"
SHARD_SUFFIX = lazy_regex(r"\.data-([0-9]{5})-of-([0-9]{5})\Z")
# The state file stands for all shards with question marks.
V1_SHARD_SUFFIX = lazy_regex(r"-([0-9]{5}|\?{5})-of-([0-9]{5})\Z")
STATE_FILE = "checkpoint"

PROGRAM_FILES = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
FINGERPRINT_FILE = "fingerprint.pb"
SAVED_MODEL_FILES = (*PROGRAM_FILES, FINGERPRINT_FILE, "keras_metadata.pb", "tfhub_module.pb")
VARIABLES_PREFIX = "variables/variables"


def shard_name(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def v1_shard_name(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}-{shard:05d}-of-{count:05d}"


def prefix_of(path: str) -> str:
    """The prefix, if `path` is named like one of a checkpoint's files."""
    for suffix in (SHARD_SUFFIX, V1_SHARD_SUFFIX):
        if match := suffix.search(path):
            return path[: match.start()]
    return path.rpartition(".")[0] if path.endswith((INDEX_SUFFIX, META_SUFFIX)) else path


def shards_on_disk(prefix: str, suffix: re.Pattern[str] = SHARD_SUFFIX) -> list[str]:
    """The names, within their directory, of a prefix's data files of any count."""
    directory, stem = posixpath.split(prefix)
    names = storage.list_directory(directory or ".")
    return sorted(name for name in names if name.startswith(stem) and suffix.match(name, len(stem)))


def program_in(directory: str) -> str | None:
    """The file that makes `directory` a SavedModel."""
    return next(filter(is_file, (posixpath.join(directory, name) for name in PROGRAM_FILES)), None)
