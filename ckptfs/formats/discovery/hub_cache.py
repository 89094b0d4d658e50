"""Models in the local Hugging Face cache. Nothing is ever downloaded.

CACHE/models--org--name/refs/main           the name of a snapshot
CACHE/models--org--name/snapshots/HASH/     links to blobs
"""

import os

from ckptfs.errors import NotFound, UsageError
from ckptfs.formats.discovery.series import read_note
from ckptfs.formats.interface import Location
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.text import some

_PREFIX = "models--"
_REPOSITORY = lazy_regex(r"\w[\w.-]*/\w[\w.-]*")
_BLOB = lazy_regex(rf"/{_PREFIX}[^/]+/blobs/")
_IN_SNAPSHOT = lazy_regex(rf"/{_PREFIX}([^/]+)/snapshots/[^/]+(?:/|\Z)")


def snapshot_of(path: str) -> str | None:
    """The directory that `org/name`, `models--org--name` or the path of that directory stands for, if any."""
    path = path.rstrip("/")
    if os.path.basename(path).startswith(_PREFIX) and os.path.isdir(path):
        repository = path
    elif os.path.lexists(path):
        return None
    else:
        name = path.removeprefix(os.path.join(_working_directory(), ""))  # the command line makes paths absolute
        if _REPOSITORY.fullmatch(name):
            name = _PREFIX + name.replace("/", "--")
        if "/" in name or not name.startswith(_PREFIX):
            return None
        repository = os.path.join(_cache_directory(), name)
    snapshots = os.path.join(repository, "snapshots")
    if not os.path.isdir(snapshots):
        return None
    names, main = sorted(os.listdir(snapshots)), read_note(os.path.join(repository, "refs", "main"), 256).strip()
    if main in names or len(names) == 1:
        return os.path.join(snapshots, main if main in names else names[0])
    if not names:
        raise NotFound(repository, "has no snapshot", "Download the model again")
    raise UsageError(snapshots, "has no snapshot of the revision main", f"Name one of: {some(names)}")


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return "/"


def _cache_directory() -> str:
    """As huggingface_hub finds it."""
    setting = os.environ.get
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expandvars(os.path.expanduser(cache))


def is_in_cache(path: str) -> bool:
    return bool(_IN_SNAPSHOT.search(path) or _BLOB.search(path))


def cache_warnings(location: Location) -> list[str]:
    """What to know before committing in place, if the checkpoint is in a cache."""
    if not (match := _IN_SNAPSHOT.search(location.directory)):
        return []
    name = match[1].replace("--", "/")
    return [
        Message(
            name,
            "is in the Hugging Face cache, so a commit in place changes what every program gets under that name",
            phrase("To write a model of your own, use: `commit --to DIR/`"),
        )
    ]
