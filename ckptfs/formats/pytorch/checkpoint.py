"""A file from `torch.save`, of either format, as a Checkpoint."""

from collections.abc import Sequence

from ckptfs import storage
from ckptfs.errors import FormatError, Refused
from ckptfs.formats.interface import Checkpoint, Location, Options, Publication, Review, Role
from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.dtypes import unstorable
from ckptfs.formats.pytorch.edit import Edit
from ckptfs.formats.pytorch.legacy import read_legacy
from ckptfs.formats.pytorch.other_values import other_values
from ckptfs.formats.pytorch.sharing import Sharing, cut_down
from ckptfs.formats.pytorch.styles import metadata_of
from ckptfs.formats.pytorch.tree import Branch, lineage
from ckptfs.formats.pytorch.zipped import read_zipped, write_zipped
from ckptfs.formats.zip.archive import Archive
from ckptfs.tensors.changes import Change
from ckptfs.text import counted, some


class TorchCheckpoint(Checkpoint):
    def __init__(self, location: Location, options: Options, is_legacy: bool) -> None:
        self.location, self._is_legacy = location, is_legacy
        self.kind = "legacy PyTorch" if is_legacy else "PyTorch zip"
        file = storage.open_file(location.name)
        archive = None if is_legacy else Archive(file, options.verify)
        try:
            self._saved = read_zipped(archive) if archive else read_legacy(file)
            self._contents = Contents(self._saved.document, options.raw)
        except FormatError as error:
            raise FormatError(f"{file.path}: {error}. Copy or download it again") from None
        self.files, self.fingerprint = [file], self._saved.fingerprint
        self.naming, self.tensors = self._contents.tree.naming, self._contents.tensors
        if lost := [found for found in self._saved.storages if isinstance(found.origin, str)]:
            cause = f"truncated at {file.size:,} bytes" if is_legacy else "incomplete"
            self.damage = [
                f"{file.path}: {cause}, with {counted(len(lost), 'storage')} lost. Copy or download it again"
            ]
            self.is_wrecked = len(lost) == len(self._saved.storages)

    def review(self, changes: Sequence[Change]) -> Review:
        refusals = self._unstorable(changes)
        if refusals or not changes:
            return Review(changes, (), refusals)
        sharing = Sharing(self._contents, changes, compact=False, may_read=False)
        edit = Edit(self._contents, changes, sharing)
        try:
            edit.check_paths()
        except FormatError as error:
            edit.refusals.append(f"{self.location.name}: after these edits, {error}. Undo some of them")
        return Review(changes, [*sharing.warnings(), *edit.warnings], edit.refusals)

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if self._is_legacy and target is None:
            raise Refused(f"{self.location.name}: the legacy format is only read. Use: commit --to PATH")
        document = self._saved.document
        if changes or compact:
            edit = Edit(self._contents, changes, Sharing(self._contents, changes, compact, may_read=True))
            if edit.refusals:
                raise Refused(edit.refusals[0])
            document = edit.document
        return write_zipped(
            target or self.location, document, self._saved.packing, "written" if target else "rewritten"
        )

    def role(self, path: str) -> Role | None:
        leaf = self._contents.tree.leaves.get(path)
        branches = lineage(leaf) if leaf else ()
        return "optimizer" if any(map(_is_part_of_optimizer, branches)) else None

    def is_in_model(self, path: str) -> bool:
        leaf = self._contents.tree.leaves.get(path)
        return leaf is not None and metadata_of(leaf.parent) is not None

    def ties(self) -> list[list[str]]:
        groups: dict[object, list[str]] = {}
        for path, view in self._contents.views.items():
            if count := self.tensors[path].count:
                groups.setdefault((view.storage, view.span, count), []).append(path)
        return [paths for paths in groups.values() if len(paths) > 1]

    def left_behind(self, target: Location | None) -> list[str]:
        names = [] if target else list(other_values(self._contents.tree.root))
        return [f"the values that are not tensors ({some(names, most=6)})"] if names else []

    def unaccounted(self) -> list[str]:
        return self._saved.unaccounted()

    def dead_bytes(self) -> int:
        dead = 0
        for found, paths in self._contents.users.items():
            if cut := cut_down(self._contents, found, paths):
                dead += max(found.size - sum(piece.size for piece in {view.storage for view in cut.values()}), 0)
        return dead

    def _unstorable(self, changes: Sequence[Change]) -> list[str]:
        return [
            f"{change.path}: {reason}"
            for change in changes
            if change.value and (reason := unstorable(change.value))
            if self._contents.path_of(change.value) is None
        ]


def _is_part_of_optimizer(branch: Branch) -> bool:
    """A model may be kept in the same dict, beside these two."""
    return branch.label in ("state", "param_groups") and branch.parent is not None and branch.parent.is_optimizer
