"""Checkpoint's methods that stage edits, or take them back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptfs.api.access import Names, listed
from ckptfs.errors import UsageError
from ckptfs.operations import mv_cp_rm
from ckptfs.operations import rename as operation
from ckptfs.operations import snapshot as snapshots
from ckptfs.operations.guard import Guard, Report
from ckptfs.stage import revert

if TYPE_CHECKING:
    from ckptfs.api.checkpoint import Checkpoint


@dataclass(frozen=True)
class Change:
    # "added", "modified", "renamed" or "deleted".
    op: str
    path: str
    # For a renamed tensor, its path in the checkpoint.
    old_path: str | None = None


def move(self: "Checkpoint", source: str, dest: str) -> None:
    """Move a tensor or a scope, with its slots. A `dest` that ends in `/` is the scope to move it into."""
    with self._access() as workspace:
        mv_cp_rm.move(workspace, source, dest)


def copy(self: "Checkpoint", source: str, dest: str, *, overwrite: bool = False) -> None:
    """Copy a tensor or a scope. No data is read."""
    with self._access() as workspace:
        mv_cp_rm.copy(workspace, source, dest, overwrite)


def rename(self: "Checkpoint", names: str | Mapping[str, str], /, replacement: str | None = None) -> dict[str, str]:
    """Rename by a regular expression and its replacement, or by a mapping of old names to new, all or nothing.

    Returns the new path of each tensor that moved.
    """
    with self._access() as workspace:
        if isinstance(names, str) and replacement is not None:
            return operation.rename(workspace, operation.by_regex(workspace, names, replacement))
        if isinstance(names, Mapping) and replacement is None:
            return operation.rename(workspace, operation.MapNames(workspace).moves(names.items()))
    raise UsageError("rename takes a regular expression and its replacement, or one mapping of old names to new")


def changes(self: "Checkpoint") -> list[Change]:
    """What a commit would do, one change per tensor."""
    with self._access() as workspace:
        found = workspace.plan().changes
    return [Change(change.op, change.path, change.origin if change.op == "renamed" else None) for change in found]


def discard(self: "Checkpoint") -> None:
    """Take back every staged edit."""
    with self._access() as workspace:
        revert.restore(workspace.stage, {})


def snapshot(self: "Checkpoint", name: str, *, overwrite: bool = False) -> None:
    """Save the staged state under a name, until the next commit in place. No data is copied."""
    with self._access() as workspace:
        snapshots.take(workspace.stage, name, overwrite)


def restore(self: "Checkpoint", name: str) -> None:
    """Bring back the staged state of a snapshot."""
    with self._access() as workspace:
        snapshots.restore(workspace.stage, name)


@contextmanager
def guard(self: "Checkpoint", *, freeze: Names = (), ignore: Names = ()) -> Iterator[Report]:
    """On leaving, put back what `freeze` matches, and report the other edits unless `ignore` matches them.

    An exception takes back every edit made inside.
    """
    with self._access() as workspace:
        watch, report = Guard(workspace, listed(freeze), listed(ignore)), Report()
    self._access.guards += 1
    try:
        yield report
    except BaseException:
        with self._access():
            watch.roll_back()
        raise
    finally:
        self._access.guards -= 1
    with self._access():
        watch.settle(report)
