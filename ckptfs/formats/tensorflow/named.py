"""Name-based bundles: a tensor's key is all that a program finds it by."""

from collections.abc import Iterable, Iterator, Sequence

from ckptfs import storage
from ckptfs.errors import Refused
from ckptfs.formats.interface import Checkpoint, Contents, Location, Publication, Review
from ckptfs.formats.tensorflow.bundle import Bundle
from ckptfs.formats.tensorflow.dtypes import NUMBERS
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX
from ckptfs.formats.tensorflow.writer import Item, write_in_place, write_new
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def unstorable(key: str, value: Tensor) -> str | None:
    """Why a bundle cannot hold a new tensor."""
    if not key:
        return "the empty key is the bundle's header. Rename it"
    if value.dtype not in NUMBERS and value.dtype.itemsize:
        return f"TensorFlow has no {value.dtype.name}. Cast it to another dtype"
    return None


def create(target: Location, contents: Contents) -> Publication:
    items: dict[str, Item] = {}
    for components, value in contents.items():
        key = "/".join(components)
        if reason := "two tensors would have this key" if key in items else unstorable(key, value):
            raise Refused(f"{key}: {reason}")
        items[key] = Item(key, value)
    return write_new(target, items.values())


class NamedCheckpoint(Checkpoint):
    kind = "TensorFlow bundle, name-based"

    def __init__(self, location: Location, bundle: Bundle) -> None:
        self.location, self.bundle, self.naming = location, bundle, Naming("/")
        self.files, self.fingerprint = bundle.files, bundle.fingerprint
        self.damage = list(bundle.damage.values())
        self.is_wrecked = bool(bundle.damage) and len(bundle.damage) == sum(map(bool, bundle.by_shard()))
        self.tensors = {self.naming.path_of(key): tensor for key, tensor in bundle.tensors.items()}

    def review(self, changes: Sequence[Change]) -> Review:
        refusals = [
            f"{change.path}: {reason}"
            for change in changes
            if change.value and (reason := unstorable(self.key_for(change.path), change.value))
        ]
        return Review(changes, list(self._stale_graph_warnings(changes)), refusals)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        items = list(self._items(changes))
        if target:
            return write_new(target, items, self.bundle)
        erase = any(change.op == "deleted" for change in changes)
        return write_in_place(self.location, self.bundle, items, erase, compact)

    def companions(self) -> list[str]:
        meta = self.location.anchor.removesuffix(INDEX_SUFFIX) + ".meta"
        return [meta] if storage.stat(self.location.path(meta)) else []

    def dead_bytes(self) -> int:
        return sum(self.bundle.dead_bytes(*shard) for shard in enumerate(self.bundle.by_shard()))

    def _items(self, changes: Sequence[Change]) -> Iterator[Item]:
        touched = {change.origin for change in changes}
        for path, tensor in self.tensors.items():
            if path not in touched and tensor.key is not None:
                yield Item(tensor.key, tensor)
        for change in changes:
            if change.value:
                replaces = None if change.origin is None else self.tensors[change.origin].key
                yield Item(self.key_for(change.path), change.value, replaces)

    def _stale_graph_warnings(self, changes: Iterable[Change]) -> Iterator[str]:
        if any(self._outdates_graph(change) for change in changes):
            for meta in self.companions():
                yield (
                    f"{meta} is never edited and will describe the old names, shapes or dtypes: "
                    "restore into a graph built by your code, not by import_meta_graph"
                )

    def _outdates_graph(self, change: Change) -> bool:
        if change.origin is None:
            return False
        return (
            change.op != "modified"
            or not change.value
            or (change.value.describe() != self.tensors[change.origin].describe())
        )
