"""A file from `torch.save`, of either format, as a Checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ckptfs.errors import FormatError, Refused
from ckptfs.formats.interface import Checkpoint, Location, Options, Review
from ckptfs.formats.metadata import LAYOUT
from ckptfs.formats.optimizer_state import Part
from ckptfs.formats.publication import Publication
from ckptfs.formats.pytorch import dtensors, numpy_arrays
from ckptfs.formats.pytorch.contents import Contents, other_values
from ckptfs.formats.pytorch.dtypes import unstorable
from ckptfs.formats.pytorch.edit import Edit
from ckptfs.formats.pytorch.extra_state import extra_state
from ckptfs.formats.pytorch.flat import KEPT_WHOLE, flat_document
from ckptfs.formats.pytorch.legacy import read_legacy
from ckptfs.formats.pytorch.metadata import PickleMetadata
from ckptfs.formats.pytorch.nodes import Document
from ckptfs.formats.pytorch.optimizer_state import optimizer_state
from ckptfs.formats.pytorch.rebuild import layers
from ckptfs.formats.pytorch.scope_rename import with_scope_renamed
from ckptfs.formats.pytorch.sharing import Sharing, cut_down
from ckptfs.formats.pytorch.styles import metadata_of
from ckptfs.formats.pytorch.tree import Leaf, Tree, lineage
from ckptfs.formats.pytorch.zipped import read_zipped, write_zipped
from ckptfs.formats.roles import Role, Structure
from ckptfs.formats.zip.archive import Archive
from ckptfs.messages import Message, phrase
from ckptfs.storage import File
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some

ZIPPED = "PyTorch zip"
# Ends the fingerprint of a file that shows other tensors than it does in the first listing.
_SECOND_LISTING = ":listing-2"


class _PickleStructure(Structure):
    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def role(self, path: str) -> Role | None:
        if not self._contents.tree.has_optimizer:
            return None
        leaf = self._contents.tree.leaves.get(path)
        # A model may be kept in the same dict as an optimizer's two parts, which is why they are named.
        parts = {up.label for up in (lineage(leaf) if leaf else ()) if up.parent and up.parent.is_optimizer}
        # `param_groups` has settings, such as a learning rate, and in a pickled optimizer the model's own parameters.
        return "other" if "param_groups" in parts else "optimizer" if "state" in parts else None

    def is_in_model(self, path: str) -> bool:
        leaf = self._contents.tree.leaves.get(path)
        return leaf is not None and metadata_of(leaf.parent) is not None

    def optimizer_state(self) -> dict[str, Part]:
        return optimizer_state(self._contents.tree.leaves)

    def ties(self) -> list[list[str]]:
        groups: dict[object, list[str]] = {}
        for path, view in self._contents.views.items() if self._contents.shares_storages else ():
            if count := self._contents.tensors[path].count:
                groups.setdefault((view.storage, view.span, count), []).append(path)
        return [paths for paths in groups.values() if len(paths) > 1]


class TorchCheckpoint(Checkpoint):
    _is_flat = False
    # Of a copy with other metadata: the contents that `tensors` are from, and what to warn of.
    _stored: Contents | None = None
    _metadata_warnings: Sequence[str] = ()
    # The last changes that were reviewed, if they only rename, and their result, which a write would make again.
    _renamed: tuple[Sequence[Change], Document] | None = None

    def __init__(self, location: Location, options: Options, file: File, archive: Archive | None) -> None:
        """A file of the legacy format has no `archive`."""
        self.location, self._is_legacy = location, (is_legacy := archive is None)
        self.kind = "legacy PyTorch" if is_legacy else ZIPPED
        self._read = partial(read_zipped, archive) if archive else partial(read_legacy, file)
        try:
            self._saved = self._read()
            self._contents = Contents(self._saved.document, options.raw, options.first_listing)
        except FormatError as error:
            raise type(error)(file.path, error, "Copy or download it again") from None
        self.files, self.fingerprint = [file], self._saved.fingerprint
        if self._contents.tree.has_two_listings and not options.first_listing:
            self.fingerprint += _SECOND_LISTING
        self.structure: Structure = _PickleStructure(self._contents)
        self.naming, self.tensors = self._contents.tree.naming, self._contents.tensors
        if lost := [found for found in self._saved.storages if isinstance(found.origin, str)]:
            cause = f"truncated at {file.size:,} bytes" if is_legacy else "incomplete"
            self.damage = [
                Message(file.path, f"{cause}, with {counted(len(lost), 'storage')} lost", "Copy or download it again")
            ]
            self.is_wrecked = len(lost) == len(self._saved.storages)

    @cached_property
    def _metadata(self) -> Mapping[str, Any]:
        tree = self._contents.tree
        return PickleMetadata(tree.document, tree.is_tensor).values

    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    def with_metadata(self, changes: Mapping[str, Any]) -> Checkpoint:
        """The pickle is read again and changed in place, so that values which are one object stay so."""
        if changes.get(LAYOUT) == "flat":
            others = {path: value for path, value in changes.items() if path != LAYOUT}
            return (self.with_metadata(others) if others else self).flat_form() or self
        changed, tree = copy(self), self._contents.tree
        changed._saved, changed._stored, changed._renamed = self._read(), self._contents, None
        changed._metadata_warnings = PickleMetadata(changed._saved.document, tree.is_tensor).change(changes)
        changed._contents = Contents(changed._saved.document, tree.raw, tree.first_listing)
        if changed._contents.tensors.keys() != self.tensors.keys():
            raise Refused(some(changes), "this would change which tensors the file has, or what they are called")
        return changed

    def _own(self, changes: Sequence[Change]) -> Sequence[Change]:
        """In a copy with other metadata, the same changes in terms of its own reading of the pickle."""
        if self._stored is None:
            return changes
        paths = (self._stored.path_of(change.value) if change.value else None for change in changes)
        return [
            replace(change, value=self._contents.tensors[path]) if path else change
            for change, path in zip(changes, paths, strict=True)
        ]

    def review(self, changes: Sequence[Change]) -> Review:
        review = self._review(self._own(changes))
        return replace(review, changes=changes, warnings=[*review.warnings, *self._metadata_warnings])

    def _review(self, changes: Sequence[Change]) -> Review:
        refusals = list(self._unstorable(changes))
        if refusals or not changes:
            return Review(changes, (), refusals)
        sharing = Sharing(self._contents, changes, compact=False, may_read=False)
        if self._is_flat:  # no container has to find room for a name
            return Review(changes, [*sharing.warnings(), *self.findings()])
        self._renamed = None
        if sharing.only_moves and (document := with_scope_renamed(self._contents.tree, changes)):
            self._renamed = list(changes), document
            return Review(changes, self.findings())
        edit = Edit(self._contents, changes, sharing)
        if sharing.only_moves and not edit.refusals:
            self._renamed = list(changes), edit.document
        try:
            edit.check_paths()
        except FormatError as error:
            edit.refusals.append(
                Message(self.location.name, phrase("after these edits, {}", error), "Undo some of them")
            )
        return Review(changes, [*sharing.warnings(), *edit.warnings, *self.findings()], edit.refusals)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if self._is_legacy and target is None:
            raise Refused(self.location.name, "the legacy format is only read", phrase("Use: `commit --to PATH`"))
        document, changes = self._saved.document, self._own(changes)
        if self._is_flat:
            document = flat_document(self._contents, changes)
        elif (renamed := self._renamed) and not compact and renamed[0] == changes:
            document = renamed[1]
        elif changes or compact:
            edit = Edit(self._contents, changes, Sharing(self._contents, changes, compact, may_read=True))
            if edit.refusals:
                raise Refused(edit.refusals[0])
            document = edit.document
        return write_zipped(
            target or self.location, document, self._saved.packing, "written" if target else "rewritten"
        )

    def has_extra_state(self) -> bool:
        return self._has_extra_state

    @cached_property
    def _has_extra_state(self) -> bool:
        return bool(self.extra_state(()))

    def extra_state(self, changes: Sequence[Change]) -> Mapping[str, object]:
        tree = self._contents.tree
        if changes := self._own(changes):
            edit = Edit(self._contents, changes, Sharing(self._contents, changes, compact=False, may_read=False))
            tree = Tree(edit.document, tree.raw, tree.first_listing)
        return extra_state(tree)

    def flat_form(self) -> Checkpoint:
        flat = copy(self)
        flat._is_flat = True
        return flat

    def needs_first_listing(self, fingerprint: str) -> bool:
        return self.fingerprint.endswith(_SECOND_LISTING) and not fingerprint.endswith(_SECOND_LISTING)

    def former_paths(self) -> Mapping[str, str]:
        return self._contents.former_paths

    def findings(self) -> list[str]:
        if not (self._contents.tree.first_listing and self._contents.tree.has_two_listings):
            return []
        return [
            f"{self.location.name}: an earlier ckptfs staged edits on it. Until a commit it is shown as it was then, "
            "without NumPy arrays, and with DTensors and old Parameters as directories"
        ]

    def why_not_dtype(self, path: str, dtype: DType) -> str | None:
        value = self._contents.tree.leaves[path].value
        if numpy_arrays.is_array(value) and not numpy_arrays.can_hold(value, dtype):
            return f"stored as a NumPy array, and NumPy has no {dtype.name}"
        return None

    def partial_tensors(self) -> list[str]:
        tree = self._contents.tree
        if not tree.has_two_listings:  # and so no DTensor
            return []
        return [path for path, leaf in tree.leaves.items() if _is_shard(leaf, self.tensors[path])]

    def left_behind(self, target: Location | None) -> list[str]:
        if target and not self._is_flat:
            return []
        tree, parts = self._contents.tree, []
        kept = KEPT_WHOLE if self._is_flat and tree.separator == "." else ()
        if names := [name for name in other_values(tree.root) if set(kept).isdisjoint(name.split("."))]:
            parts.append(f"the values that are not tensors ({some(names, most=6)})")
        if shards := self.partial_tensors():
            parts.append(f"the rest of each DTensor, of which this file has only one rank's part ({some(shards)})")
        return parts

    def unaccounted(self) -> list[str]:
        return self._saved.unaccounted()

    def dead_bytes(self) -> int:
        dead = 0
        for found, paths in self._contents.users.items():
            if cut := cut_down(self._contents, found, paths):
                dead += max(found.size - sum(piece.size for piece in {view.storage for view in cut.values()}), 0)
        return dead

    def _unstorable(self, changes: Sequence[Change]) -> Iterator[str]:
        for change in changes:
            if change.value is None or self._contents.is_moved(change):
                continue
            is_new = self._contents.path_of(change.value) is None
            reason = unstorable(change.value) if is_new else None
            if reason is None and change.origin is not None:
                reason = self._why_not_replaced(change.origin, change.value)
            if reason:
                yield Message(change.path, reason)

    def _why_not_replaced(self, path: str, new: Tensor) -> str | None:
        """Why what holds the tensor at `path` cannot follow it to another dtype or shape."""
        old, leaf = self.tensors[path], self._contents.tree.leaves[path]
        if (old.dtype, old.shape) == (new.dtype, new.shape):
            return None
        if new.dtype.itemsize and (reason := self.why_not_dtype(path, new.dtype)):
            return f"{reason}. Choose another dtype"
        own = layers(leaf.value)
        for wrapper in (*own, *(branch.value for branch in lineage(leaf))):
            if kind := dtensors.wrapper_class(wrapper):
                if dtensors.local_tensor(wrapper) in own:
                    reason = dtensors.why_fixed(wrapper, old, new)
                else:
                    reason = f"it is part of a {kind.name}, which describes it in a way that ckptfs cannot update"
                if reason:
                    return f"must stay {old.describe()}: {reason}. Change it in PyTorch"
        return None


def _is_shard(leaf: Leaf, tensor: Tensor) -> bool:
    wrappers = filter(dtensors.wrapper_class, layers(leaf.value))
    return any(dtensors.whole_shape(wrapper) != tensor.shape for wrapper in wrappers)
