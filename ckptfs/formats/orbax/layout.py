"""The names of Orbax's files, and telling from them whether a directory is a tree, a step of items, or neither."""

import posixpath
import re

from ckptfs import storage
from ckptfs.formats.discovery.directory import file_at, is_directory, is_file
from ckptfs.formats.discovery.foreign import is_t5x_array
from ckptfs.formats.discovery.numbering import Numbering
from ckptfs.formats.flax.format import MAP_START
from ckptfs.formats.publication import BLOCKER
from ckptfs.regexes import lazy_regex

METADATA, AGGREGATE, MANIFEST = "_METADATA", "checkpoint", "manifest.ocdbt"
SHARDING, STRINGS, ARRAY_NOTES = "_sharding", "_strings.json", "array_metadatas"
STEP_METADATA, SUCCESS = "_CHECKPOINT_METADATA", "commit_success.txt"
PLACEHOLDER = "PLACEHOLDER://"
UNFINISHED = ".orbax-checkpoint-tmp"
STORE_FILE = lazy_regex(r"(ocdbt\.process_[^/]+/)*(d/[0-9a-f]{32}|manifest\.ocdbt)")

_NO_ITEM = lazy_regex(r"\..*|ocdbt\.process_.*|.*(\.bak[0-9]*|\.orbax-checkpoint-tmp.*)", re.DOTALL)
_USUAL_ITEMS = ("default", "items")
_MOST_ITEMS = 64


def tree_anchor(directory: str) -> str | None:
    """The file that says what the tree in this directory holds. None if there is no tree."""
    if is_file(posixpath.join(directory, METADATA)):
        return METADATA
    if (file := file_at(posixpath.join(directory, AGGREGATE))) and (
        MAP_START.match(start := file.read(0, 6)) or start == BLOCKER[:6]
    ):
        # T5X has a file of this name too, which describes each array where Orbax has a placeholder.
        is_t5x = start != BLOCKER[:6] and any(map(is_t5x_array, storage.list_directory(directory)))
        return None if is_t5x and PLACEHOLDER.encode() not in file.read(0, 1 << 20) else AGGREGATE
    return MANIFEST if is_file(posixpath.join(directory, MANIFEST)) else None


def items_of(directory: str) -> dict[str, str]:
    """The anchor of each tree, by its subdirectory. A tree that is the directory itself has the empty name."""
    if anchor := tree_anchor(directory):
        return {"": anchor}
    names = sorted(name for name in storage.list_directory(directory) if not _NO_ITEM.fullmatch(name))
    if not is_file(posixpath.join(directory, STEP_METADATA)):
        # Only its name then tells a step from a run, or from a folder of models.
        own = re.sub(r"\.bak[0-9]*\Z", "", posixpath.basename(directory))
        is_step = Numbering().of_directory(own) or any(name in names for name in _USUAL_ITEMS)
        if not is_step or len(names) > _MOST_ITEMS or any(map(Numbering().of_directory, names)):
            return {}
    paths = {name: path for name in names if is_directory(path := posixpath.join(directory, name))}
    return {name: anchor for name, path in paths.items() if (anchor := tree_anchor(path))}
