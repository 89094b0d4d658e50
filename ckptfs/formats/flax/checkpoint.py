"""One msgpack file, as `flax.serialization.to_bytes` and transformers' `flax_model.msgpack` have it."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from ckptfs import storage
from ckptfs.errors import Refused
from ckptfs.formats import accounting
from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.optax import OptaxStructure
from ckptfs.formats.flax.pytree import Leaf, PyTree, Reviewed, edited, settled
from ckptfs.formats.interface import Checkpoint, Contents, Location, Review
from ckptfs.formats.keyed import by_key
from ckptfs.formats.metadata import path_of
from ckptfs.formats.publication import Output, Publication
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import Naming
from ckptfs.text import some


class FlaxCheckpoint(Checkpoint):
    kind = "Flax msgpack"
    structure: OptaxStructure

    def __init__(self, location: Location) -> None:
        file = storage.open_file(location.name)
        self.location, self.files, self.naming = location, [file], Naming(None)
        self._tree, self._end = msgpack.read_tree(file, file.path)
        self.tensors = self._tree.tensors(self.naming)
        self.structure = OptaxStructure(self.tensors)
        forms = {(tensor.dtype, tensor.shape): tensor for tensor in self.tensors.values()}
        described = {form: tensor.describe() for form, tensor in forms.items()}
        listing = [(path, described[tensor.dtype, tensor.shape]) for path, tensor in self.tensors.items()]
        self.fingerprint = hashlib.sha256(ascii((file.version, listing)).encode()).hexdigest()

    def review(self, changes: Sequence[Change]) -> Review:
        changes, warnings = self.structure.with_followers(changes)
        result = edited(self._tree, self.naming, self.tensors, changes, msgpack.leaf_for)
        reasons = ((change.path, change.value and msgpack.unstorable(change.value)) for change in changes)
        refusals = [Message(path, reason) for path, reason in reasons if reason]
        return Review(
            Reviewed(changes, self._tree, result), [*warnings, *result.warnings], [*refusals, *result.refusals]
        )

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        tree = edited(self._tree, self.naming, self.tensors, changes, msgpack.leaf_for).tree
        return _publication(target or self.location, tree, "written" if target else "rewritten")

    def metadata(self) -> Mapping[str, Any]:
        return self._tree.values()

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        changed = copy.copy(self)
        changed._tree = self._tree.with_values(
            changes, lambda keys, value: Leaf(None, value, msgpack.value_bytes(keys, value))
        )
        return changed

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        tree = edited(self._tree, self.naming, self.tensors, changes, msgpack.leaf_for).tree if changes else self._tree
        return tree.plain_values(self.naming)

    def left_behind(self, target: Location | None) -> list[str]:
        paths = [path_of(keys) for keys, leaf in self._tree.leaves.items() if not (leaf.tensor or leaf.is_empty)]
        return [f"the values that are not tensors ({some(paths)})"] if paths and not target else []

    def unaccounted(self) -> list[str]:
        return accounting.unexplained(self.location.name, self.files[0], [(0, self._end)], "its tree")


def create(target: Location, contents: Contents) -> Publication:
    by_key(contents, "\0", lambda _, value: msgpack.unstorable(value))
    result = settled([(keys, Leaf(value)) for keys, value in contents.items()], {}, Naming(None), Leaf())
    if result.refusals:
        raise Refused(result.refusals[0])
    return _publication(target, result.tree, "written")


def _publication(location: Location, tree: PyTree[Leaf], method: str) -> Publication:
    return Publication(method, [Output.of(location.anchor, *msgpack.tree_bytes(tree).parts)])
