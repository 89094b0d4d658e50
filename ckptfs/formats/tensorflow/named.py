"""Checkpoints in which a tensor's key is all that a program finds it by."""

import posixpath
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptfs import storage
from ckptfs.errors import CkptfsError, FormatError, Refused
from ckptfs.formats.discovery.directory import is_file
from ckptfs.formats.interface import Checkpoint, Contents, Location, Review
from ckptfs.formats.keyed import by_key, lacks_dtype
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.tensorflow import table
from ckptfs.formats.tensorflow.bundle import GRAPH_KEY, Bundle
from ckptfs.formats.tensorflow.dtypes import NUMBERS
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, META_SUFFIX, shards_on_disk
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import RESOURCE, STRING, VARIANT
from ckptfs.tensors.paths import Naming, parent, unusual
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

if TYPE_CHECKING:
    from ckptfs.formats.tensorflow.meta_graph import MetaGraph
    from ckptfs.formats.tensorflow.writer import Item

_RESERVED = "this key would make TensorFlow take the checkpoint for an object-based one. Rename it"


def create(target: Location, contents: Contents) -> Publication:
    from ckptfs.formats.tensorflow.writer import Item, write_new

    def unstorable(key: str, value: Tensor) -> str | None:
        return _unnameable(key, may_be_graph=value.dtype is STRING and not value.shape) or _unstorable(value)

    return write_new(target, [Item(key, value) for key, value in by_key(contents, "/", unstorable).items()])


def _unnameable(key: str, may_be_graph: bool) -> str | None:
    if not key:
        return "the empty key is the bundle's header. Rename it"
    return _RESERVED if key == GRAPH_KEY and not may_be_graph else None


def _unstorable(value: Tensor) -> str | None:
    return None if value.dtype in NUMBERS and value.dtype is not RESOURCE else lacks_dtype("TensorFlow", value)


def keeps_signature(change: Change, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a stored program that fitted the checkpoint still does."""
    if change.op != "modified" or change.value is None:
        return False
    return change.value.describe() == tensors[change.path].describe()


class KeyedCheckpoint(Checkpoint):
    """What bundles and V1 files have in common. Both are written as a bundle."""

    # Absolute.
    prefix: str
    # What `companions` gave on opening. Status must not depend on a server that may be down by then.
    metas: list[str]
    # Whether the graph's key is a key like any other.
    is_raw = False

    def review(self, changes: Sequence[Change]) -> Review:
        return Review(changes, refusals=list(self._refusals(changes)))

    def graphs(self) -> list[str]:
        return self.metas

    def stale_graphs(self, changes: Sequence[Change]) -> list[str]:
        if not self.metas or all(c.op == "added" or keeps_signature(c, self.tensors) for c in changes):
            return []
        with suppress(CkptfsError):  # a graph that cannot be read is taken to be stale
            if not self._meta_graph().misfits(self._by_key(changes)):
                return []
        return self.metas

    def updated_graph(self, changes: Sequence[Change]) -> tuple[str, bytes | None, list[str]]:
        from ckptfs.formats.tensorflow.meta_update import updated

        if not self.metas:
            return super().updated_graph(changes)
        moved = (change for change in changes if change.op == "renamed" and change.origin)
        renames = {self.tensors[change.origin or ""].key or "": self._new_key(change) for change in moved}
        return self.metas[0], *updated(self._meta_graph(), self._by_key([]), self._by_key(changes), renames)

    def findings(self) -> list[str]:
        """That the `.meta` cannot restore. In an object-based bundle TensorFlow also looks for other keys."""
        if not self.metas or self.damage or GRAPH_KEY in self._by_key([]):
            return []
        try:
            graph = self._meta_graph()
        except Refused:
            return []
        except FormatError as error:
            return [Message(error, hint="Copy or download it again")]
        if graph.reads_only_v1 and self.location.format.commits_in_place:
            return [f"{self.metas[0]}: cannot restore, because its saver reads only the V1 format"]
        if not (misfits := graph.misfits(self._by_key([]))):
            return []
        problem = f"cannot restore, because {some(f'{key} {why}' for key, why in misfits.items())}"
        way_out = phrase("See: `fit --to {}`. After a deletion, run: `commit --update-meta`", graph.path)
        return [Message(self.metas[0], problem, way_out)]

    def _meta_graph(self) -> "MetaGraph":
        from ckptfs.formats.tensorflow.meta_graph import MetaGraph

        return MetaGraph(self.prefix + META_SUFFIX)

    def _by_key(self, changes: Sequence[Change]) -> dict[str, Tensor]:
        return {item.key: item.value for item in self._items(changes)}

    def tensorflow_prefix(self) -> str:
        return self.prefix

    def companions(self) -> list[str]:
        meta = self.prefix + META_SUFFIX
        return [meta[len(self.location.directory) :].lstrip("/")] if is_file(meta) else []

    def left_behind(self, target: Location | None) -> list[str]:
        return [] if target else [f"the graph in {meta}" for meta in self.metas]

    def _refusals(self, changes: Sequence[Change]) -> Iterator[str]:
        for change in changes:
            if change.value:
                reason = _unnameable(self._new_key(change), self.is_raw) or self._cannot_hold(change.value)
                if reason:
                    yield Message(change.path, reason)

    def _cannot_hold(self, value: Tensor) -> str | None:
        return _unstorable(value)

    def _new_key(self, change: Change) -> str:
        return self.key_for(change.path)

    def _items(self, changes: Sequence[Change]) -> "Iterator[Item]":
        from ckptfs.formats.tensorflow.writer import Item

        touched = {change.origin for change in changes}
        yield from (Item(tensor.key or "", tensor) for path, tensor in self.tensors.items() if path not in touched)
        del touched
        for change in changes:
            if change.value:
                replaces = None if change.origin is None else self.tensors[change.origin].key
                yield Item(self._new_key(change), change.value, replaces)

    def _export(self, changes: Sequence[Change], target: Location, source: Bundle | None) -> Publication:
        """The new checkpoint gets the `.meta` too, if that still describes it."""
        from ckptfs.formats.tensorflow.writer import write_new

        publication = write_new(target, self._items(changes), source)
        if self.stale_graphs(changes) or not self.companions():
            return publication
        meta = storage.open_file(self.prefix + META_SUFFIX)
        copy = Output.of(target.anchor.removesuffix(INDEX_SUFFIX) + META_SUFFIX, meta)
        return replace(
            publication, side_files=[copy], obsolete=[name for name in publication.obsolete if name != copy.name]
        )


class BundleCheckpoint(KeyedCheckpoint):
    def __init__(self, location: Location, bundle: Bundle, naming: Naming, tensors: Mapping[str, Tensor]) -> None:
        self.location, self.bundle, self.naming, self.tensors = location, bundle, naming, tensors
        self.prefix, self.files, self.fingerprint = bundle.prefix, bundle.files, bundle.fingerprint
        self.metas, self.damage = self.companions(), list(bundle.damage.values())
        self.is_wrecked = bool(bundle.damage) and len(bundle.damage) == sum(map(bool, bundle.by_shard()))

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if target:
            return self._export(changes, target, self.bundle)
        from ckptfs.formats.tensorflow.writer import write_in_place

        erase = any(change.op == "deleted" for change in changes)
        return write_in_place(self.location, self.bundle, self._items(changes), erase, compact)

    def dead_bytes(self) -> int:
        return sum(self.bundle.dead_bytes(*shard) for shard in enumerate(self.bundle.by_shard()))

    def unaccounted(self) -> list[str]:
        """The index has checksums, so what it leaves out of a shard is dead: a replaced value, or padding."""
        return table.unaccounted(self.bundle.index_file)

    def findings(self) -> list[str]:
        count = len(self.bundle.shards)
        own = {posixpath.basename(self.bundle.shard_path(shard)) for shard in range(count)}
        return super().findings() + [
            f"{name}: not one of the index's {count}, so probably left by an earlier save. Nothing reads it"
            for name in shards_on_disk(self.prefix)
            if name not in own
        ]

    def _cannot_hold(self, value: Tensor) -> str | None:
        if self.bundle.holds(value):
            return None
        dtype = value.dtype
        is_tiny = dtype.is_widened and dtype.itemsize == 1 and not dtype.name.startswith("q")
        if self.bundle.header.big_endian and (is_tiny or dtype is VARIANT):
            return f"TensorFlow cannot read {dtype.name} from a big-endian checkpoint. Cast or remove it"
        return _unstorable(value)


class NamedCheckpoint(BundleCheckpoint):
    kind = "TensorFlow bundle, name-based"

    def __init__(self, location: Location, bundle: Bundle, raw: bool) -> None:
        naming = Naming("/")
        tensors = bundle.tensors  # where every key is its own path, one table does
        if bundle.has_graph or unusual(tensors):
            tensors = {naming.path_of(key): tensor for key, tensor in tensors.items()}
        if bundle.has_graph:
            self.kind, tensors[GRAPH_KEY] = "TensorFlow bundle, object-based, literal keys", bundle.graph
        super().__init__(location, bundle, naming, tensors)
        self.is_raw = raw

    def review(self, changes: Sequence[Change]) -> Review:
        review = super().review(changes)
        return replace(review, warnings=[*review.warnings, *self._warnings(changes)])

    def _warnings(self, changes: Sequence[Change]) -> Iterator[str]:
        leaving = {change.origin for change in changes if change.op in ("renamed", "deleted")}
        if self.bundle.has_graph and any(change.op != "modified" for change in changes):
            yield "the object graph is not kept up with literal keys, and restore goes by the graph"
        elif slots := [path for path in (self.tensors if leaving else ()) if self._is_left_slot(path, leaving)]:
            yield f"these look like optimizer slots of moved or deleted variables, and stay as they are: {some(slots)}"

    def _is_left_slot(self, path: str, leaving: Container[str | None]) -> bool:
        """Whether it stays, and looks like `w/Adam` or `train/w/Adam` of a `w` that leaves."""
        if path in leaving:
            return False
        if (variable := parent(path)) in leaving:
            return self.tensors[path].shape == self.tensors[variable].shape
        while variable and variable not in self.tensors:
            variable = variable.partition("/")[2]
        if variable not in leaving:
            return False
        from ckptfs.formats.role_names import may_be_state

        return may_be_state(path)
