"""What torch.distributed.checkpoint notes in a file's metadata: {key: {"saved_offsets": its corner in the whole}}.

It notes that of whole tensors too, and its reader fails on a tensor that is not in the note.
"""

import json
import posixpath
import re
from collections.abc import Iterable

from ckptfs.formats.safetensors.header import Entry, Metadata

_NOTE, _CORNER = "DCP_SHARDING_INFO", "saved_offsets"
# The first rank's slices all start at 0, so only its name tells.
_RANK_FILE = re.compile(r"shard-\d+-")


def has_slices(path: str, metadata: Metadata) -> bool:
    """A note that cannot be read counts as one of slices."""
    if not metadata or _NOTE not in metadata:
        return False
    try:
        is_offset = any(any(entry[_CORNER] or ()) for entry in json.loads(metadata[_NOTE]).values())
    except (ValueError, RecursionError, AttributeError, TypeError, KeyError):
        return True
    return is_offset or bool(_RANK_FILE.match(posixpath.basename(path)))


def renoted(metadata: Metadata, entries: Iterable[tuple[str, Entry]]) -> Metadata:
    """For a file of whole tensors that is to hold `entries`."""
    if not metadata or _NOTE not in metadata:
        return metadata
    return {**metadata, _NOTE: json.dumps({key: {_CORNER: [0] * len(entry.shape)} for key, entry in entries})}
