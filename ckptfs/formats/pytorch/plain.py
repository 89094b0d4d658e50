"""A large file that is one state dict of ordinary tensors. It is listed, and a module is renamed, without nodes.

For any other edit the pickle is interpreted in full, as that of any file is at once.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from ckptfs.errors import FormatError
from ckptfs.formats.interface import Location, Options, Review
from ckptfs.formats.publication import Publication
from ckptfs.formats.pytorch.checkpoint import ZIPPED, TorchCheckpoint
from ckptfs.formats.pytorch.contents import Contents, Packing, Saved
from ckptfs.formats.pytorch.nodes import Call
from ckptfs.formats.pytorch.plain_pickle import PlainPickle, read_plain_pickle
from ckptfs.formats.pytorch.rebuild import interpret
from ckptfs.formats.pytorch.scope_rename import renamed_module
from ckptfs.formats.pytorch.views import View
from ckptfs.formats.pytorch.zipped import PICKLE, STORAGES, Copied, packing_of, read_zipped, write_with_pickle
from ckptfs.formats.roles import Structure
from ckptfs.formats.zip.archive import Archive
from ckptfs.formats.zip.member import Member
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.ranges import Memory
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

# The pickle is held in memory. With more bytes than this for each member, it has more than a state dict.
_MOST_PICKLE_PER_MEMBER = 1024


def open_plain(location: Location, options: Options, archive: Archive) -> TorchCheckpoint | None:
    """None for any other file, and for one with any fault."""
    try:
        packing = packing_of(archive)
        stored = (packing.records or {})[PICKLE]
        if packing.is_big_endian or stored.size > min(
            _MOST_PICKLE_PER_MEMBER * len(archive.members), limits.BLOCK_BYTES
        ):
            return None
        pickle = read_plain_pickle(stored.data().read())
        return pickle and _PlainCheckpoint(location, options, archive, packing, pickle)
    except (FormatError, _NotPlain):
        return None


class _NotPlain(Exception):
    pass


class _PlainStructure(Structure):
    def __init__(self, tensors: Mapping[str, Tensor], is_from_module: bool, ties: list[list[str]]) -> None:
        self._tensors, self._is_from_module, self._ties = tensors, is_from_module, ties

    def is_in_model(self, path: str) -> bool:
        return self._is_from_module and path in self._tensors

    def ties(self) -> list[list[str]]:
        return self._ties


class _PlainCheckpoint(TorchCheckpoint):
    """Each tensor is all of its storage, and each storage all of its member."""

    # The last changes that were found to rename a module, and its two names.
    _renamed_module: tuple[Sequence[Change], tuple[str, str]] | None = None

    def __init__(
        self, location: Location, options: Options, archive: Archive, packing: Packing, pickle: PlainPickle
    ) -> None:
        self.location, self.kind, self._is_legacy, self._options = location, ZIPPED, False, options
        self.files, self.fingerprint = [archive.file], archive.fingerprint
        self._archive, self._packing, keys = archive, packing, pickle.keys
        self._read = partial(read_zipped, archive, packing)
        self.naming = Naming("/") if options.raw else Naming.for_dotted(keys)
        self._names_length, paths = sum(map(len, keys)), list(self.naming.paths_of(keys))
        inside = f"{packing.root}/{STORAGES}"
        # The member of each tensor.
        self._members = members = [
            member for key in pickle.storage_keys if (member := archive.members.get(inside + key))
        ]
        if len(members) < len(keys) or len(keys) > limits.TENSORS or self._names_length > limits.BLOCK_BYTES:
            raise _NotPlain
        used = len(set(members))
        if used + len(packing.records or ()) != len(archive.members):
            raise _NotPlain
        tied = _tied(members, paths) if used < len(members) else {}
        sources = {member: member.data(some(group)) for member, group in tied.items()}
        views = {like: _whole_view(like) for like in set(pickle.likes)}
        sizes = {like: view.storage.size for like, view in views.items()}
        self.tensors = tensors = dict[str, Tensor]()
        for path, key, like, member in zip(paths, keys, pickle.likes, members, strict=True):
            if member.size != sizes[like]:
                raise _NotPlain
            view = views[like]
            tensors[path] = Tensor(view.dtype, view.shape, sources.get(member) or member.data(path), key)
        if len(tensors) < len(keys) or any(len({tensors[path].dtype for path in tie}) > 1 for tie in tied.values()):
            raise _NotPlain
        self.structure = _PlainStructure(tensors, bool(pickle.module_starts), list(tied.values()))
        self._pickle: PlainPickle | None = pickle._replace(storage_keys=[], likes=[])

    @cached_property
    def _saved(self) -> Saved:  # type: ignore[override]
        """Nodes serve every edit, and need the room that the pickle's bytes took."""
        pickle, self._pickle = self._pickle, None
        return read_zipped(self._archive, self._packing, pickle and Memory(pickle.data))

    @cached_property
    def _contents(self) -> Contents:  # type: ignore[override]
        return Contents(self._saved.document, self._options.raw, self._options.first_listing, self.tensors)

    def _module_in(self, changes: Sequence[Change]) -> tuple[str, str] | None:
        """The old and new name of a module, if to rename that is all that there is to do."""
        if (pickle := self._pickle) is None or self._is_flat or self._stored or not changes:
            return None
        if self._renamed_module and self._renamed_module[0] == changes:
            return self._renamed_module[1]
        tensors = self.tensors
        if not all(change.op == "renamed" and change.value is tensors[change.origin or ""] for change in changes):
            return None
        moving = [tensors[change.origin or ""].key or "" for change in changes]
        names = renamed_module(self.naming, "", pickle.keys, pickle.modules(), moving, changes, self._names_length)
        self._renamed_module = names and (list(changes), names)
        return names

    def review(self, changes: Sequence[Change]) -> Review:
        return Review(changes) if self._module_in(changes) else super().review(changes)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        """There is nothing to drop for `compact`."""
        if (old := self._pickle) is None or (names := self._module_in(changes)) is None:
            return super().write(changes, target, compact)

        def storages() -> Iterable[Copied]:
            written: set[Member] = set()
            for member, (path, tensor) in zip(self._members, self.tensors.items(), strict=True):
                if member not in written:
                    written.add(member)
                    yield Copied(member, path, tensor.data)

        pickle = Memory(old.renamed(*names))
        return write_with_pickle(
            target or self.location, pickle, storages, self._packing, "written" if target else "rewritten"
        )

    def unaccounted(self) -> list[str]:
        return list(self._archive.unaccounted)

    # A file of this kind has none of the following, unless metadata has been staged for it.

    def metadata(self) -> Mapping[str, Any]:
        return super().metadata() if self._stored else {}

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        return {}

    def former_paths(self) -> Mapping[str, str]:
        return {}

    def findings(self) -> list[str]:
        return []

    def why_not_dtype(self, path: str, dtype: DType) -> str | None:
        return None

    def partial_tensors(self) -> list[str]:
        return []

    def left_behind(self, target: Location | None) -> list[str]:
        return super().left_behind(target) if self._stored else []

    def dead_bytes(self) -> int:
        return 0


def _whole_view(like: Call) -> View:
    view = interpret(like, "")
    if not (isinstance(view, View) and view.is_whole_storage):
        raise _NotPlain
    return view


def _tied(members: Sequence[Member], paths: Sequence[str]) -> dict[Member, list[str]]:
    users = defaultdict(list)
    for member, path in zip(members, paths, strict=True):
        users[member].append(path)
    return {member: group for member, group in users.items() if len(group) > 1}
