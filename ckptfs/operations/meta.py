"""`meta`: staging values that are not tensors, and comparing them and the side files of two checkpoints."""

import json
import posixpath
from contextlib import suppress
from typing import Any

from ckptfs.commit.sides import SideChange, Sides, file_changes, value_changes
from ckptfs.errors import Refused
from ckptfs.formats.metadata import REMOVED
from ckptfs.storage import File, Source
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.second_checkpoint import open_second

_KINDS = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


def parse_value(sides: Sides, path: str, text: str) -> Any:
    """JSON, or else the text itself. Where only text can be stored, 1.10 stays as it was typed."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, str) or not sides.checkpoint.metadata_is_text or sides.json_file_at(path):
            return value
    return text


def set_value(workspace: Workspace, path: str, value: Any) -> list[str]:
    """Stage a value, or with REMOVED its deletion. Returns warnings."""
    name, _, inside = path.partition("/")
    if inside and name.endswith((".pt", ".pth", ".bin")) and name in workspace.sides().names():
        way_out = f"Open it as a checkpoint of its own, {workspace.location.path(name)}, where the path is {inside}"
        raise Refused(name, "only the values of a JSON side file have paths in the model", way_out)
    old = workspace.sides().value(path)
    warnings = Batch(workspace, metadata={path: value}).stage(dry_run=False)
    before, after = _KINDS.get(type(old)), _KINDS.get(type(workspace.sides().value(path)))
    if before and after and before != after:
        warnings.append(f"{path}: was {before}, and is now {after}")
    return warnings


def differences(workspace: Workspace, other: str | None) -> list[SideChange]:
    """What the staged edits change, or else how the checkpoint `other` differs from the staged state."""
    if other is None:
        return workspace.plan().sides.changes
    with open_second(other, workspace.options.raw) as (second, _):
        old, new = workspace.sides(), Sides(second.checkpoint)
        values = old.format_values(), new.format_values()
        found = [
            change
            for path in values[0] | values[1]
            for change in value_changes(path, *(side.get(path, REMOVED) for side in values))
        ]
        names = _by_common_name(old), _by_common_name(new)
        for common, name in (names[0] | names[1]).items():
            first = old.file(names[0][common]) if common in names[0] else None
            last = new.file(names[1][common]) if common in names[1] else None
            if not _is_same(first, last):
                found += file_changes(name, first, last)
        return found


def _by_common_name(sides: Sides) -> dict[str, str]:
    """The side files, under names in which model.ckpt-1.meta and model.ckpt-2.meta agree."""
    stem = posixpath.basename(sides.checkpoint.location.name)
    return {name.removeprefix(stem) if name.startswith(stem + ".") else name: name for name in sides.names()}


def _is_same(first: Source | None, second: Source | None) -> bool:
    if first is None or second is None or first.size != second.size:
        return False
    if isinstance(first, File) and isinstance(second, File) and first.path == second.path:
        return True
    return all(bytes(a) == bytes(b) for a, b in zip(first.chunks(), second.chunks(), strict=True))
