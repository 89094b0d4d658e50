"""Renaming groups and datasets where they are. The new file is the old one with a few pages changed or added.

Laying out a new file costs as much as saving it did. This costs what it moves: one link for a scope of any size.
"""

import io
from collections.abc import Mapping
from typing import Any

import h5py
from h5py import h5g, h5p

from ckptfs.formats.keras.attributes import LAYER_NAMES, WEIGHT_NAMES, parts_of_list
from ckptfs.formats.keras.hdf5 import Hdf5File, absolute, tracks_order
from ckptfs.formats.keras.rebuild import patched
from ckptfs.formats.keras.values import link_settings
from ckptfs.storage import Source
from ckptfs.storage.stream import Stream
from ckptfs.tensors.paths import ancestors, join, leaf, parent
from ckptfs.tensors.ranges import Concatenation, Memory, Range

_PAGE = 4096
# Changed pages are held in memory, a few for each link.
_MOST_LINKS = 1000


def links_to_move(old: Hdf5File, places: Mapping[str, str], fates: Mapping[str, str]) -> dict[str, str] | None:
    """From old key to new, the links whose moves bring each group to its place and each dataset to its fate.

    None unless they can be made in any order, and nothing else has to follow.
    """
    names = old.names
    if names.others or names.first_names or len(places) != len(names.groups):
        return None
    moves = {
        key: new
        for renames in (places, fates)
        for key, new in renames.items()
        if key and new != join(places[parent(key)], leaf(key))
    }
    if len(moves) > _MOST_LINKS:
        return None
    arriving = set(moves.values())
    for key, new in moves.items():
        above = {"", *ancestors(key), *ancestors(new)}
        if new in places or new in fates:
            return None
        if any(scope in fates or scope in arriving or places.get(scope, scope) != scope for scope in above):
            return None
        if key in fates and parent(key) != parent(new):
            return None
        if not is_only_a_link(old, key, new):
            return None
    return moves


def is_only_a_link(old: Hdf5File, key: str, new: str) -> bool:
    """Whether nothing has to follow the move of `key`: no order of the groups above, and no name of a layer."""
    if "vars" in (leaf(key), leaf(new)):  # that name goes with `vars`
        return False
    above = {"", *ancestors(key), *ancestors(new)}
    return not any(_has_order(old.open(scope)) for scope in above if scope in old.names.groups)


def _has_order(group: Any) -> bool:
    return tracks_order(group) or any(parts_of_list(group, name) for name in (LAYER_NAMES, WEIGHT_NAMES))


def relinked(old: Hdf5File, contents: Source, moves: Mapping[str, str]) -> Concatenation:
    """The file with `contents`, after `moves`."""
    settings = h5p.create(h5p.GROUP_CREATE)
    settings.set_obj_track_times(False)
    overlay = _Overlay(contents)
    with old.reading(), h5py.File(overlay, "r+") as file:
        for key, new in moves.items():
            for scope in reversed(list(ancestors(new))):
                if not file.id.links.exists(absolute(scope)):
                    h5g.create(file.id, absolute(scope), link_settings(scope), settings)
            file.id.links.move(absolute(key), file.id, absolute(new), lcpl=link_settings(new))
    return overlay.result()


class _Overlay(Stream):
    """A file object that starts out as `source`, and keeps the pages that are written in memory."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._size = source.size
        self._pages: dict[int, bytearray] = {}

    def _page(self, start: int) -> bytearray:
        if start in self._pages:
            return self._pages[start]
        return bytearray(self._source.read(start, _PAGE) if start < self._source.size else b"").ljust(_PAGE, b"\0")

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return super().seek(self._size + offset) if whence == io.SEEK_END else super().seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        rest = whole = memoryview(buffer).cast("B")
        while rest:
            inside = self._position % _PAGE
            part = self._page(self._position - inside)[inside : inside + len(rest)]
            rest[: len(part)] = part
            rest, self._position = rest[len(part) :], self._position + len(part)
        return len(whole)

    def write(self, buffer: Any) -> int:
        rest = whole = memoryview(buffer).cast("B")
        while rest:
            inside = self._position % _PAGE
            start, part = self._position - inside, rest[: _PAGE - inside]
            page = self._pages[start] = self._page(start)
            page[inside : inside + len(part)] = part
            rest, self._position = rest[len(part) :], self._position + len(part)
        self._size = max(self._size, self._position)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def result(self) -> Concatenation:
        pages, kept = self._pages, min(self._size, self._source.size)
        # The end is given as pages, so that all the rest is plain ranges of the old file.
        whole = kept - kept % _PAGE
        end = (Memory(self._page(start)[: self._size - start]) for start in range(whole, self._size, _PAGE))
        changed = ((start, Memory(page)) for start, page in pages.items() if start < whole)
        return Concatenation([*patched(Range(self._source, 0, whole), changed).parts, *end])
