"""Taking back all staged edits, or those of some tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.errors import NotFound
from ckptfs.messages import phrase
from ckptfs.stage import revert
from ckptfs.stage.tree import is_marker
from ckptfs.tensors import patterns
from ckptfs.tensors.paths import SUFFIX, is_tensor_file, is_within
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import open_second, select_in_either
from ckptfs.workspace.selection import names_of
from ckptfs.workspace.sides import discard_sides


class Discarded(NamedTuple):
    paths: list[str]
    # The checkpoint had changed on disk, so the whole stage was dropped, with its history and snapshots.
    reopened: bool = False


def discard(workspace: Workspace, path: str | None, roles: Sequence[str]) -> Discarded:
    stage = workspace.stage
    stage.check_writable()
    if roles:
        return Discarded(revert.discard(stage, _files_of_roles(workspace, path, roles)))
    fingerprint = workspace.checkpoint.fingerprint
    if path is None and not workspace.is_current():
        workspace.reopen()  # if its files were only touched or copied back, the edits still apply and can be undone
    if path is None and (stage.stale or workspace.checkpoint.fingerprint != fingerprint):
        workspace.reopen(forget=True)
        revert.restore(stage, {})
        return Discarded([], reopened=True)
    if path is not None and (paths := discard_sides(workspace, path)) is not None:
        return Discarded(paths)
    paths = revert.restore(stage, {}) if path is None else revert.discard(stage, _files_named(workspace, path))
    return Discarded(paths)


def _files_of_roles(workspace: Workspace, pattern: str | None, roles: Sequence[str]) -> list[str]:
    """A deleted tensor has a role only in the checkpoint as it is stored."""
    with open_second(workspace.location.name, workspace.options.raw) as (stored, _):
        return [path + SUFFIX for path in select_in_either(workspace, stored, pattern, roles)]


def _files_named(workspace: Workspace, pattern: str) -> list[str]:
    stage, bare = workspace.stage, pattern.strip("/")
    if stage.is_file(bare) and not is_tensor_file(bare):
        return [bare]
    staged = (name[: -len(SUFFIX)] for name in stage.edited_names() if is_tensor_file(name))
    known = dict.fromkeys([*workspace.checkpoint.tensors, *staged])
    by_key = (path for path, tensor in workspace.checkpoint.tensors.items() if tensor.key == pattern)
    paths = patterns.matching(known, workspace.as_path(pattern)) or list(by_key)
    paths = paths or names_of(workspace, with_deleted=True).matching(pattern)
    markers = [name for name in stage.edited_names() if is_marker(name) and is_within(name[:-1], bare)]
    if not (paths or markers):
        raise NotFound(pattern, "matches nothing, staged or in the checkpoint", phrase("See: `status`"))
    return [*(path + SUFFIX for path in paths), *markers]
