"""An HDF5 file opened over a Source, and the names in it. No link is followed, so no other file is ever opened."""

import atexit
import errno
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import h5py
from h5py import h5, h5g, h5l, h5o
from h5py._objects import phil

from ckptfs.errors import CkptfsError, Corrupt
from ckptfs.formats.keras.plain_objects import Contiguous, Links, PlainObjects
from ckptfs.messages import Message
from ckptfs.regexes import lazy_regex
from ckptfs.storage import Source
from ckptfs.storage.stream import Stream
from ckptfs.tensors import limits
from ckptfs.tensors.paths import decode, encode

# What h5py raises for a file that is not well-formed.
_FAILURES = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError, SystemError)
# Of the file that is being written meanwhile.
_DISK_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_TRUNCATED = lazy_regex(r"truncated file: eof = (\d+),.* stored_eof = (\d+)")
# The library's default of 32 MB counts bytes as they are on disk, and takes ten times that.
_METADATA_CACHE_SIZE = 1 << 20
_DATASETS, _GROUPS = (Contiguous, h5py.h5d.DatasetID), (list, h5g.GroupID)

# Files that nothing uses any more, and that are yet to be closed.
_retired: list[Any] = []


@dataclass
class Names:
    """By key, which is the HDF5 path without its first slash. The root group's is empty."""

    # With the address of each one's header. Parents come before their children.
    groups: dict[str, int] = field(default_factory=dict)
    # Soft and external links, further names of a group, and named datatypes.
    others: list[str] = field(default_factory=list)
    # Of those, the soft and external links.
    links: list[str] = field(default_factory=list)
    # For each later name of a group or dataset, its first.
    first_names: dict[str, str] = field(default_factory=dict)
    # Datasets that have more bytes than their shape uses.
    overlong: list[str] = field(default_factory=list)
    # As `groups`, without those that `PlainObjects` has read, and so found whole.
    unchecked: dict[str, int] = field(default_factory=dict)


class Hdf5File:
    def __init__(self, source: Source, path: str, probes: bool) -> None:
        self.path, self.names, self._probes = path, Names(), probes
        self._source = source
        with self.reading():
            self.file = h5py.File(Stream(source), "r")
            # Left to the library's own clean-up, it would call our stream after the interpreter has gone.
            weakref.finalize(self, _retire, [self.file])
            _close_retired(wait=True)
            bound_cache(self.file)

    @contextmanager
    def reading(self, kind: type[CkptfsError] = Corrupt, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            if isinstance(error, OSError) and error.errno in _DISK_FAILURES:
                raise
            raise _own_cause(error) or kind(self._explain(error, key)) from None

    def _explain(self, error: Exception, key: str | None) -> str:
        detail = " ".join(str(error).split())[:200]
        if key is not None:
            return Message(
                key, f"cannot be read from {self.path} ({detail})", "Copy it again, or replace or remove this tensor"
            )
        if sizes := _TRUNCATED.search(detail):
            return Message(
                self.path, f"truncated at {int(sizes[1]):,} of {int(sizes[2]):,} bytes", "Copy or download it again"
            )
        return Message(self.path, f"not well-formed HDF5 ({detail})", "Copy or download it again")

    def probe(self, part: Mapping[str, object]) -> None:
        if self._probes:
            from ckptfs.formats.keras.probe import probe

            probe(self.path, part)

    def open(self, key: str) -> Any:
        """The low-level identifier of a group or dataset that `datasets` has found."""
        return h5o.open(self.file.id, absolute(key))

    def datasets(self) -> Iterator[tuple[str, Any]]:
        """Each dataset's key, and its identifier or else a `Contiguous`, depth first. It also fills in `names`."""
        names, root, plain = self.names, self.open(""), PlainObjects(self._source)
        names.groups[""] = names.unchecked[""] = h5o.get_info(root).addr
        seen = {names.groups[""]: ""}
        # A plain group is not opened, and has None for its identifier.
        prefix, group, links = "", root, iter(_links_in(root))
        above: list[tuple[str, Any, Iterator[tuple[str, int | None]]]] = []
        while True:
            for name, address in links:
                key = prefix + name
                if name in ("", ".") or "/" in name:  # opening it would follow links
                    raise ValueError(f"the impossible name {key!r}")
                if len(key) > limits.KEY_BYTES or len(seen) > limits.TENSORS:
                    limits.check(f"{self.path}: the length of a name", len(key), limits.KEY_BYTES)
                    limits.check(f"{self.path}: the number of objects", len(seen), limits.TENSORS)
                if address is None:
                    names.others.append(key)
                    names.links.append(key)
                    continue
                found: Any = plain.at(address) or (self.open(key) if group is None else h5o.open(group, encode(name)))
                if (first := seen.setdefault(address, key)) != key:
                    names.first_names[key] = first
                if isinstance(found, _DATASETS):
                    yield key, found
                elif isinstance(found, _GROUPS) and first == key:
                    names.groups[key] = address
                    above.append((prefix, group, links))
                    if isinstance(found, list):
                        prefix, group, links = key + "/", None, iter(found)
                    else:
                        names.unchecked[key] = address
                        prefix, group, links = key + "/", found, iter(_links_in(found))
                    break
                else:
                    names.others.append(key)
            else:
                if not above:
                    return
                prefix, group, links = above.pop()


def absolute(key: str) -> bytes:
    return encode("/" + key)


def bound_cache(file: Any) -> None:
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_SIZE
    file.id.set_mdc_config(config)


def tracks_order(group: Any) -> bool:
    return bool(group.get_create_plist().get_link_creation_order())


def _links_in(group: Any) -> Links:
    links: Links = []
    group.links.iterate(
        lambda name, info: links.append((decode(name), info.u if info.type == h5l.TYPE_HARD else None)),
        info=True,
        idx_type=h5.INDEX_CRT_ORDER if tracks_order(group) else h5.INDEX_NAME,
    )
    return links


def _own_cause(error: BaseException | None) -> CkptfsError | None:
    """What our stream raised, if the library wrapped that."""
    while error is not None and not isinstance(error, CkptfsError):
        error = error.__cause__
    return error


def _retire(files: list[Any]) -> None:
    """The collector calls this in any thread, even the one whose download the holder of h5py's lock is waiting for."""
    _retired.append(files.pop())
    _close_retired(wait=False)


def _close_retired(wait: bool) -> None:
    if phil.acquire(wait):
        try:
            while _retired:
                with suppress(*_FAILURES):
                    _retired.pop().close()
        finally:
            phil.release()


atexit.register(_close_retired, wait=False)
