"""Staging edits of side files and metadata."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ckptfs.commit.record import may_replace
from ckptfs.commit.sides import Sides, as_source, is_json, read_json, version_of
from ckptfs.errors import NoSuchTensor, NotFound, Refused, UsageError
from ckptfs.formats import json_text, metadata
from ckptfs.formats.discovery.side_files import may_be_side_file
from ckptfs.formats.metadata import REMOVED, Unshown
from ckptfs.messages import phrase
from ckptfs.stage import revert
from ckptfs.stage.edit import Edit
from ckptfs.stage.nodes import Side, SideKind, side_name
from ckptfs.storage import Source
from ckptfs.tensors.paths import CONTROL_DIRECTORY, ancestors, is_within
from ckptfs.tensors.ranges import Memory
from ckptfs.workspace import Workspace

_MOST_COMPARED = 2_000


def add_to_edit(
    edit: Edit, workspace: Workspace, files: Mapping[str, Source | bytes | None], values: Mapping[str, Any]
) -> None:
    """Write side `files` (None removes one), then set `values` of metadata by path (REMOVED deletes one)."""
    editor = _Editor(workspace.sides(), edit)
    for name, data in files.items():
        editor.put_file(name, Memory(data) if isinstance(data, bytes) else data)
    for path, value in values.items():
        editor.put_value(metadata.path_of(metadata.keys_of(path)), value)
    editor.require_acceptable()


def discard_sides(workspace: Workspace, name: str) -> list[str] | None:
    """Take back the edits of the side files or metadata at or under `name`. None if it names a tensor, or no edit."""
    path = re.sub(rf"^{re.escape(CONTROL_DIRECTORY)}/(files|meta)(/|$)", "", name := name.strip("/"))
    if path == name and any(is_within(other, path) for other in (*workspace.tensors, *workspace.checkpoint.tensors)):
        return None
    sides, stored = workspace.sides(), Sides(workspace.checkpoint)
    names = [side_name("file", file) for file in sides.file_edits if is_within(file, path)]
    names += [side_name("meta", root) for root in sides.value_edits if is_within(root, path)]
    if names:
        return revert.discard(workspace.stage, names)
    if not any(is_within(path, root) for root in (*sides.file_edits, *sides.value_edits)):
        return None
    old, new = stored.value(path), sides.value(path)
    if old is REMOVED and new is REMOVED:
        raise no_such_value(sides, path)
    edit = workspace.edit()
    add_to_edit(edit, workspace, {}, {path: old})
    edit.apply()
    return [path]


def no_such_value(sides: Sides, path: str) -> NoSuchTensor:
    import difflib

    close = difflib.get_close_matches(path, list(sides.values())[:_MOST_COMPARED], 1, 0.7)
    hint = f"Did you mean {close[0]}?" if close else phrase("List it with: `meta`", python="See list(ck.meta)")
    return NoSuchTensor(path, "no such metadata", hint)


def why_no_side_file(sides: Sides, name: str) -> str | None:
    """Why no side file of this name can be written."""
    if name in sides.stored_names or name in sides.file_edits:
        return None if sides.members or may_replace(sides.checkpoint.location, name) else "ckptfs only reads this file"
    if {"", ".", ".."} & {*name.split("/")} or not name.isprintable():
        return "is not the name of a file within the model"
    if any(is_within(other, name) or is_within(name, other) for other in sides.names()):
        return "another side file is in the way"
    if not sides.members and not may_be_side_file(sides.checkpoint.location, name):
        return "a file of this name would not be part of the model"
    if sides.stored_file(name) is not None:
        return "is a file that is not part of the model"
    return None


class _Editor:
    """Adds to an edit, and keeps `sides` as they will be after it."""

    def __init__(self, sides: Sides, edit: Edit) -> None:
        self._sides, self._edit = sides, edit
        self._has_values = False

    def put_file(self, name: str, data: Source | None) -> None:
        if data is None and self._sides.file(name) is None:
            raise NotFound(name, "no such side file", phrase("List them with: `info`"))
        if reason := why_no_side_file(self._sides, name):
            raise Refused(name, reason)
        self._put("file", name, data, self._sides.stored_file(name))

    def _put(self, kind: SideKind, path: str, data: Source | None, stored: Source | None) -> None:
        edits = self._sides.file_edits if kind == "file" else self._sides.value_edits
        version, current = version_of(data), version_of(stored)
        # An edit of an edit still rests on what the first one saw.
        earlier = edits.pop(path, None)
        if version != current:
            edits[path] = Side(data, version, earlier.original if earlier else current)
        self._edit.put_side(kind, path, edits.get(path))

    def put_value(self, path: str, value: Any) -> None:
        sides = self._sides
        if not path:
            raise UsageError("name the value to change")
        if value is not REMOVED:
            value = _plain(path, value)
        elif not sides.values(path):
            raise no_such_value(sides, path)
        if found := sides.json_file_at(path):
            self._put_in_file(path, *found, value)
            return
        if is_json(first := metadata.keys_of(path)[0]) and not sides.values(path):
            raise NotFound(first, "no such side file", phrase("List them with: `info`"))
        values = sides.format_values()
        if path not in values and path in sides.checkpoint.tensors:
            raise Refused(path, "names a tensor, not metadata", phrase("Give it a value with: `set`"))
        if root := next((scope for scope in (path, *ancestors(path)) if scope in values), None):
            changes = {root: self._changed(path, root, values[root], value)}
        elif within := [other for other in values if is_within(other, path)]:
            if value is not REMOVED:
                raise Refused(path, "holds several values", f"Set one at a time, such as {within[0]}")
            changes = {other: self._changed(other, other, values[other], REMOVED) for other in within}
        else:
            changes = {path: value}
        for root, new in changes.items():
            if sides.checkpoint.metadata_is_text and not (new is REMOVED or isinstance(new, str)):
                new = json.dumps(new)
            self._put("meta", root, as_source(new), as_source(sides.stored_values.get(root, REMOVED)))
        self._has_values = True

    def _put_in_file(self, path: str, name: str, keys: list[str], value: Any) -> None:
        data = self._sides.file(name)
        assert data is not None
        if value is REMOVED and not keys:
            self.put_file(name, None)
        else:
            self.put_file(name, Memory(_with_value(path, read_json(name, data)[0], keys, value).encode()))

    def _changed(self, path: str, root: str, old: Any, value: Any) -> Any:
        """The format's value at `root`, once `value` is at `path` within it."""
        if isinstance(old, Unshown):
            raise Refused(root, f"cannot be shown or changed without running code ({old.class_name})")
        if path == root:
            return value
        return json.loads(_with_value(path, json.dumps(old), metadata.keys_of(path[len(root) :]), value))

    def require_acceptable(self) -> None:
        """Raise now if the format would refuse its new metadata or members at commit."""
        if self._sides.members and (edits := self._sides.file_edits):
            self._sides.checkpoint.with_members({name: side.data for name, side in edits.items()})
        if self._has_values:
            values = self._sides.format_values()
            self._sides.checkpoint.with_metadata({path: values.get(path, REMOVED) for path in self._sides.value_edits})


def _with_value(path: str, text: str, keys: list[str], value: Any) -> str:
    old = metadata.look_up(json.loads(text.removeprefix("\ufeff")), keys)
    if REMOVED not in (old, value) and json.dumps(old) == json.dumps(value):
        return text
    try:
        return json_text.with_value(text, keys, value)
    except Refused as error:
        raise Refused(path, error) from None


def _plain(path: str, value: Any) -> Any:
    """`value` as JSON gives it back. NumPy's numbers count as numbers."""
    try:
        text = json.dumps(value, ensure_ascii=False, default=lambda other: other.tolist())
        return json.loads(text.encode())
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise UsageError(path, "its value must be what JSON can hold, with text in UTF-8") from None
