"""Which checkpoint a path is a name of, and which checkpoints a directory holds."""

import posixpath
import re
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from ckptfs import storage
from ckptfs.errors import Cancelled, CkptfsError, Unreachable
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.discovery.numbering import Number, Numbering
from ckptfs.formats.tensorflow import filenames
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, SHARD_SUFFIX, V1_SHARD_SUFFIX, VARIABLES_PREFIX
from ckptfs.formats.tensorflow.magic import is_table
from ckptfs.regexes import lazy_regex
from ckptfs.text import natural_order

Kind = Literal["bundle", "SavedModel", "V1"]

# A V1 file can have any name, so it takes a read to know one. These are not worth it, or are tables of other kinds.
_NOT_V1 = lazy_regex(
    r"\A\.|\.index|\.data-|tempstate|tfevents"
    r"|\.(bak|csv|h5|jpe?g|json|keras|ldb|log|md|meta|np[yz]|pb|pbtxt|png|pth?|py|safetensors|sst|txt|ya?ml)\Z"
)
_SAMPLES = 3


class Step(NamedTuple):
    kind: Kind
    # Absolute. For a SavedModel, its directory.
    prefix: str
    # The absolute path of the file that a loader opens first.
    anchor: str

    @property
    def name(self) -> str:
        """Saving to `run/` gives an empty prefix, whose index is `run/.index`."""
        return posixpath.basename(self.prefix) or posixpath.basename(self.anchor)

    @property
    def number(self) -> Number | None:
        return Numbering().of_file(self.name)

    @property
    def order(self) -> tuple[int, ...]:
        return number.order if (number := self.number) else ()

    @property
    def series(self) -> str:
        return number.series if (number := self.number) else self.name


def step_at(path: str) -> Step | None:
    """The checkpoint that has `path` as its prefix, as one of its files, or as its SavedModel directory."""
    directory, name = posixpath.split(path)
    if is_file(path + INDEX_SUFFIX) and (not is_file(path) or _is_index(path)):
        return _bundle(path)
    prefix = filenames.prefix_of(path)
    if prefix != path and not V1_SHARD_SUFFIX.fullmatch(path, len(prefix)) and is_file(prefix + INDEX_SUFFIX):
        return _bundle(prefix)
    if name in (*filenames.SAVED_MODEL_FILES, "variables") and storage.stat(path):
        return _saved_model(path) or _saved_model(directory)
    if is_directory(path):
        return _saved_model(path)
    if storage.is_remote(path) and not is_file(path) and (step := _saved_model(path)):  # a web server has only files
        return step
    return None if path.endswith(INDEX_SUFFIX) else _v1_at(path)


def steps_in(directory: str) -> list[Step]:
    """The prefixes in `directory`, or failing that its SavedModel versions, by number and then by name.

    It goes by the files, not by the state file. Other subdirectories, such as backups, are never steps.
    """
    names = sorted(storage.list_directory(directory or "."))
    with_data = {SHARD_SUFFIX.sub("", name) for name in names if SHARD_SUFFIX.search(name)}
    found: dict[str, Step] = {}
    for name in names:
        path = posixpath.join(directory, name)
        stem = name.removesuffix(INDEX_SUFFIX)
        if name.endswith(INDEX_SUFFIX) and is_file(path) and (stem in with_data or _is_table(path)):
            found[stem] = _bundle(path.removesuffix(INDEX_SUFFIX))
    is_v1 = _Sampler().is_table if storage.is_remote(directory) else _is_table
    for name in names:
        path, stem = posixpath.join(directory, name), V1_SHARD_SUFFIX.sub("", name)
        if stem not in found and not _NOT_V1.search(name) and is_v1(path):
            found[stem] = Step("V1", posixpath.join(directory, stem), path)
    versions = (_saved_model(posixpath.join(directory, name)) for name in names if name.isascii() and name.isdigit())
    steps = found.values() or filter(None, versions)
    return sorted(steps, key=lambda step: (step.order, natural_order(step.name)))


class _Sampler:
    """On a server each read is a request, so a few files speak for those whose names differ only in their digits."""

    def __init__(self) -> None:
        self._table_sizes: dict[str, set[int]] = defaultdict(set)
        self._others: Counter[str] = Counter()

    def is_table(self, path: str) -> bool:
        series, status = re.sub("[0-9]+", "0", path), storage.stat(path)
        sizes = self._table_sizes[series]
        if not status or status.is_directory or (not sizes and self._others[series] >= _SAMPLES):
            return False
        if status.size in sizes or _is_table(path):
            sizes.add(status.size)
            return True
        self._others[series] += 1
        return False


def _bundle(prefix: str) -> Step:
    in_saved_model = prefix.endswith("/" + VARIABLES_PREFIX) and _saved_model(prefix[: -len(VARIABLES_PREFIX) - 1])
    return in_saved_model or Step("bundle", prefix, prefix + INDEX_SUFFIX)


def _saved_model(directory: str) -> Step | None:
    anchor = posixpath.join(directory, VARIABLES_PREFIX + INDEX_SUFFIX)
    return Step("SavedModel", directory, anchor) if is_file(anchor) and filenames.program_in(directory) else None


def _v1_at(path: str) -> Step | None:
    if not V1_SHARD_SUFFIX.search(path):
        if _is_table(path):
            return Step("V1", path, path)
        if is_file(path) and not path.endswith(filenames.META_SUFFIX):
            return None
    prefix = filenames.prefix_of(path)
    shards = filenames.shards_on_disk(prefix, V1_SHARD_SUFFIX)
    candidates = (prefix, *(posixpath.join(posixpath.dirname(prefix), name) for name in shards), path)
    anchor = next(filter(_is_table, candidates), None)
    return Step("V1", prefix, anchor) if anchor else None


def _is_index(prefix: str) -> bool:
    """Other programs write `.index` files too. One that is cut short is known by its data files."""
    return _is_table(prefix + INDEX_SUFFIX) or bool(filenames.shards_on_disk(prefix))


def _is_table(path: str) -> bool:
    try:
        return is_file(path) and is_table(storage.open_file(path))
    except (Cancelled, Unreachable):
        raise
    except CkptfsError:  # a stranger's unreadable file must not stop the search
        return False
