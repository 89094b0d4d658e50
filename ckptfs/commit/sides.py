"""What a checkpoint has besides tensors, side files and metadata: as staged, as a net difference, and in a commit."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ckptfs import storage
from ckptfs.errors import CkptfsError, FormatError, NotFound, Refused, Stale
from ckptfs.formats import metadata
from ckptfs.formats.discovery.side_files import may_be_side_file, side_files
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.metadata import REMOVED
from ckptfs.formats.publication import BLOCKER, Output, Publication
from ckptfs.messages import Message, phrase
from ckptfs.stage.nodes import Side
from ckptfs.stage.stage import Stage
from ckptfs.storage import File, Source
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import is_within
from ckptfs.tensors.ranges import Memory
from ckptfs.text import natural_order, some

# The keys of a larger JSON file, such as a tokenizer's vocabulary, are listed only when it is named.
_LARGEST_LISTED = 64 << 10
# A larger file is known by its size and time.
_LARGEST_HASHED = 64 << 20
_STALE_GRAPH = "has the old names, shapes or dtypes, so restoring after import_meta_graph will fail"


def version_of(data: Source | None) -> str | None:
    """Text that is equal only for equal bytes."""
    if data is None:
        return None
    if data.size > _LARGEST_HASHED:
        return data.version if isinstance(data, File) else os.urandom(16).hex()
    return data.sha256().hex()


def as_source(value: Any) -> Source | None:
    """A value of metadata as the stage keeps it."""
    return None if value is REMOVED else Memory(metadata.to_text(value).encode())


def is_json(name: str) -> bool:
    return name.endswith(".json")


def read_json(name: str, data: Source) -> tuple[str, Any]:
    """The text and the value of a JSON side file."""
    limits.check(f"{name}: its size", data.size, limits.JSON_SIDE_FILE_BYTES)
    try:
        text = data.read().decode()
        return text, json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise FormatError(name, f"is not valid JSON ({error})") from None


def _is_blocked(data: Source | None) -> bool:
    return data is not None and data.size == len(BLOCKER) and data.read() == BLOCKER


class Sides:
    """The side files and metadata of a checkpoint, with the edits of `stage` if one is given. Keep it only briefly."""

    def __init__(self, checkpoint: Checkpoint, stage: Stage | None = None) -> None:
        self.checkpoint = checkpoint
        self.file_edits = stage.side_edits("file") if stage else {}
        self.value_edits = stage.side_edits("meta") if stage else {}

    @cached_property
    def members(self) -> Mapping[str, Source]:
        return self.checkpoint.members()

    @cached_property
    def stored_names(self) -> list[str]:
        return list(self.members) or [*self.checkpoint.companions(), *side_files(self.checkpoint.location)]

    @cached_property
    def stored_values(self) -> Mapping[str, Any]:
        return self.checkpoint.metadata()

    def names(self) -> list[str]:
        """Those of the side files."""
        edits = self.file_edits
        names = (name for name in {*self.stored_names, *edits} if name not in edits or edits[name].data is not None)
        return sorted(names, key=natural_order)

    def sizes(self) -> dict[str, int]:
        """Of the side files, by name. None is opened."""
        sizes = {}
        for name in self.names():
            data = self.file_edits[name].data if name in self.file_edits else self.members.get(name)
            if found := data if data is not None else storage.stat(self.checkpoint.location.path(name)):
                sizes[name] = found.size
        return sizes

    def stored_file(self, name: str) -> Source | None:
        if self.members:
            return self.members.get(name)
        path = self.checkpoint.location.path(name)
        return storage.open_file(path) if (found := storage.stat(path)) and not found.is_directory else None

    def file(self, name: str) -> Source | None:
        """A side file's bytes, or None if there is no such side file."""
        if name in self.file_edits:
            return self.file_edits[name].data
        data = self.stored_file(name) if name in self.stored_names else None
        if _is_blocked(data):
            raise Stale(name, "a commit is running or was interrupted", phrase("Finish or roll it back with: `commit`"))
        return data

    def format_values(self) -> dict[str, Any]:
        """The metadata in the checkpoint's own files, by the paths that its format gives."""
        values = {**self.stored_values, **{path: _value_in(side) for path, side in self.value_edits.items()}}
        return {path: value for path, value in values.items() if value is not REMOVED}

    def json_file_at(self, path: str) -> tuple[str, list[str]] | None:
        """The JSON side file that a path of metadata leads into, and the keys within it."""
        keys = metadata.keys_of(path)
        for count in range(1, len(keys) + 1):
            if is_json(name := "/".join(keys[:count])) and self.file(name) is not None:
                return name, keys[count:]
        return None

    def document(self, name: str) -> Any:
        """The value of a JSON side file, or REMOVED if there is none."""
        data = self.file(name)
        return REMOVED if data is None else read_json(name, data)[1]

    def value(self, path: str) -> Any:
        """The metadata at `path`, or REMOVED. A scope of the format's values is no value."""
        if found := self.json_file_at(path):
            return metadata.look_up(self.document(found[0]), found[1])
        values, keys = self.format_values(), metadata.keys_of(path)
        for count in range(len(keys), 0, -1):
            if (root := metadata.path_of(keys[:count])) in values:
                return metadata.look_up(values[root], keys[count:])
        return REMOVED

    def values(self, scope: str = "") -> dict[str, Any]:
        """All metadata at or under `scope`, by path. JSON side files that are large or invalid must be named."""
        scope = metadata.path_of(metadata.keys_of(scope))
        if scope and (value := self.value(scope)) is not REMOVED:
            return dict(metadata.flatten(scope, value))
        roots = self.format_values()
        for name in filter(is_json, self.names()):
            with suppress(FormatError, NotFound):
                if (data := self.file(name)) is not None and data.size <= _LARGEST_LISTED:
                    roots[metadata.path_of(name.split("/"))] = read_json(name, data)[1]
        return {
            path: value
            for root in roots
            if is_within(root, scope)
            for path, value in metadata.flatten(root, roots[root])
        }


def _value_in(side: Side) -> Any:
    return REMOVED if side.data is None else json.loads(side.data.read())


class SideChange(NamedTuple):
    """A difference in one value of metadata, or in a side file whose keys do not tell the difference."""

    path: str
    # REMOVED where there is none. For a file, its size.
    old: Any
    new: Any
    is_file: bool = False

    @property
    def op(self) -> str:
        return "added" if self.old is REMOVED else "deleted" if self.new is REMOVED else "modified"


def value_changes(root: str, old: Any, new: Any) -> list[SideChange]:
    before, after = ({} if value is REMOVED else dict(metadata.flatten(root, value)) for value in (old, new))
    pairs = ((path, before.get(path, REMOVED), after.get(path, REMOVED)) for path in {**before, **after})
    return [
        SideChange(path, a, b)
        for path, a, b in pairs
        if a is REMOVED or b is REMOVED or metadata.to_text(a) != metadata.to_text(b)
    ]


def file_changes(name: str, old: Source | None, new: Source | None) -> list[SideChange]:
    """For two versions of a side file that differ."""
    if is_json(name) and old is not None and new is not None:
        with suppress(FormatError):
            root = metadata.path_of(name.split("/"))
            found = value_changes(root, read_json(name, old)[1], read_json(name, new)[1])
            if found and (len(found) <= 20 or max(old.size, new.size) <= _LARGEST_LISTED):
                return found
    before, after = (REMOVED if data is None else data.size for data in (old, new))
    return [SideChange(name, before, after, is_file=True)]


@dataclass
class SidePlan:
    """What a commit is to do besides writing tensors."""

    # The checkpoint whose `review` and `write` include the changes to its own metadata and members.
    checkpoint: Checkpoint
    changes: list[SideChange] = field(default_factory=list)
    # The new bytes of files beside the checkpoint. None removes one.
    files: dict[str, Source | None] = field(default_factory=dict)
    # The versions that those files replace.
    originals: dict[str, str | None] = field(default_factory=dict)
    # The changed paths and members that are within the checkpoint's own files.
    inner: list[str] = field(default_factory=list)
    # Side files that are written anew because the tensors change.
    following: list[Output] = field(default_factory=list)
    # Why one that should be cannot. It blocks a commit that would keep the file with the new tensors.
    stale: list[str] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)


def plan_sides(checkpoint: Checkpoint, stage: Stage) -> SidePlan:
    sides, plan = Sides(checkpoint, stage), SidePlan(checkpoint)
    members, values = {}, {}
    for name, side in sides.file_edits.items():
        stored = sides.stored_file(name)
        if _is_blocked(stored):  # by a commit of this very edit, which status tells of
            plan.changes += file_changes(name, stored, side.data)
        elif _is_to_be_written(name, side, stored, plan):
            plan.changes += file_changes(name, stored, side.data)
            plan.blockers += _invalid(name, stored, side.data)
        else:
            continue
        if sides.members:
            members[name] = side.data
        else:
            plan.files[name], plan.originals[name] = side.data, side.original
    for path, side in sides.value_edits.items():
        old = sides.stored_values.get(path, REMOVED)
        if _is_to_be_written(path, side, as_source(old), plan):
            values[path] = _value_in(side)
            plan.changes += value_changes(path, old, values[path]) or [SideChange(path, old, values[path])]
    plan.inner = [*values, *members]
    try:
        plan.checkpoint = checkpoint.with_metadata(values) if values else checkpoint
        plan.checkpoint = plan.checkpoint.with_members(members) if members else plan.checkpoint
    except Refused as error:
        plan.blockers.append(Message(error))
    return plan


def stale_graph_warnings(checkpoint: Checkpoint, changes: Sequence[Change], sides: SidePlan) -> list[str]:
    cure = phrase("To carry renames and deletions into it, use: `commit --update-meta`")
    return [Message(name, _STALE_GRAPH, cure) for name in checkpoint.stale_graphs(changes) if name not in sides.files]


def _is_to_be_written(path: str, side: Side, stored: Source | None, plan: SidePlan) -> bool:
    """Whether the edit is readable and makes a difference. What stands in its way is added to the plan."""
    if (version := version_of(stored)) == side.version:
        return False
    again = phrase("Make the edit again after: `discard {}`", path)
    try:
        is_lost = any(blob.is_suspect for content in side.contents for blob in content.blobs)
        if side.data is not None:
            side.data.read(0, 1)
    except CkptfsError:
        is_lost = True
    if is_lost:
        plan.blockers.append(Message(path, "the staged bytes are gone, or were not synced before a crash", again))
    elif version != side.original:
        plan.blockers.append(Message(path, "another program changed it after this edit was staged", again))
    return not is_lost


def _invalid(name: str, old: Source | None, new: Source | None) -> Iterator[str]:
    """A JSON side file that was valid must stay so."""
    if is_json(name) and new is not None and new.size <= limits.JSON_SIDE_FILE_BYTES:
        with suppress(FormatError):
            if old is not None:
                read_json(name, old)
            try:
                read_json(name, new)
            except FormatError as error:
                yield Message(error, hint=phrase("Mend it, or: `discard {}`", name))


def require_unchanged(plan: SidePlan) -> None:
    sides = Sides(plan.checkpoint)
    for name, original in plan.originals.items():
        if version_of(sides.stored_file(name)) != original:
            raise Stale(name, "another program changed it after this edit was staged", phrase("See: `status`"))


def write_in_place(plan: SidePlan, changes: Sequence[Change], compact: bool, patch: bool = False) -> Publication:
    """The tensors' `changes` together with the plan's. Where one file changes, its rename is the whole commit."""
    checkpoint = plan.checkpoint
    outputs = [Output.of(name, data) for name, data in plan.files.items() if data is not None]
    removed = [name for name, data in plan.files.items() if data is None]
    if changes or compact or plan.inner:
        publication = checkpoint.patch(changes) if patch else checkpoint.write(changes, None, compact)
    elif outputs:
        first = outputs.pop(0)
        publication = Publication("side files only", [first], commit_point=first.name)
    else:  # a removal cannot be the commit point, so a copy of the anchor is
        publication = Publication("side files only", [Output.of(checkpoint.location.anchor, checkpoint.files[0])])
    if (changes or compact or plan.inner) and (both := sorted(plan.files.keys() & {*publication.touched_names()})):
        raise Refused(both[0], "is edited, and the other edits rewrite it too", "Commit the two one after the other")
    return with_following(_with_side_files(publication, outputs, removed), plan.following)


def with_following(publication: Publication, following: Sequence[Output]) -> Publication:
    names = {output.name for output in following}
    return replace(publication, side_files=[*(o for o in publication.side_files if o.name not in names), *following])


def _with_side_files(publication: Publication, outputs: Sequence[Output], removed: Sequence[str]) -> Publication:
    return replace(
        publication,
        side_files=[*publication.side_files, *outputs],
        obsolete_side_files=[*publication.obsolete_side_files, *removed],
    )


def names_in_copy(plan: SidePlan, target: Location, overwrite: bool) -> dict[str, str]:
    """The name beside `target` of each edited side file that can go there without harm to a file of another's."""
    source, names = plan.checkpoint.location, {}
    companions = plan.checkpoint.companions() if plan.files and target.format is source.format.successor else []
    old_stem, new_stem = (posixpath.basename(location.name) for location in (source, target))
    for name in plan.files:
        if name in companions:  # such as model.ckpt.meta
            names[name] = new_stem + name.removeprefix(old_stem) if name.startswith(old_stem + ".") else name
        elif target.directory != source.directory and may_be_side_file(target, name):
            is_replacing = overwrite and storage.stat(target.path(target.anchor))
            if is_replacing or not storage.stat(target.path(name)):
                names[name] = name
    return names


def copy_with_sides(publication: Publication, plan: SidePlan, names: Mapping[str, str]) -> Publication:
    """A new checkpoint's publication, with the edited side files in `names` in place of any that it has."""
    files = {new: plan.files[name] for name, new in names.items()}
    if not files:
        return publication
    publication = replace(
        publication,
        outputs=[output for output in publication.outputs if output.name not in files],
        side_files=[output for output in publication.side_files if output.name not in files],
        obsolete=[name for name in publication.obsolete if name not in files],
    )
    outputs = [Output.of(name, data) for name, data in files.items() if data is not None]
    return _with_side_files(publication, outputs, [name for name, data in files.items() if data is None])


def not_carried(paths: Sequence[str]) -> list[str]:
    return [f"not carried over: the staged edits of {some(paths)}"] if paths else []
