"""Taking tensors from another checkpoint. The stage keeps its own copy of them, or else a link."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from posixpath import commonpath

from ckptfs.commit.wholeness import untied
from ckptfs.errors import AlreadyExists, Refused
from ckptfs.messages import phrase
from ckptfs.tensors.paths import SUFFIX, Naming, is_within
from ckptfs.tensors.patterns import is_glob
from ckptfs.text import some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import linked
from ckptfs.workspace.selection import scope_named


@dataclass(frozen=True)
class Graft:
    # From each path here to the one in the source.
    sources: dict[str, str]
    replaced: set[str]
    warnings: list[str]


def translated(path: str, source: Naming, target: Naming, prefix: str = "") -> str:
    """Where a tensor of another checkpoint goes. A name that holds this one's separator becomes several."""
    names = [*(target.components(prefix) if prefix else ()), *source.components(path)]
    return target.path_of(target.separator.join(names)) if target.separator else target.path(names)


def root_of(source: Workspace, pattern: str | None, paths: Sequence[str]) -> str:
    """The tensor or scope that a pattern names, or the scope before its first wildcard. It matched `paths`."""
    fixed = "/".join(takewhile(lambda name: not is_glob(name), source.as_path(pattern or "").split("/"))).strip("/")
    root = fixed and (source.find(fixed) or scope_named(source, fixed))
    return root if all(is_within(path, root) for path in paths) else commonpath(paths)


def graft(
    workspace: Workspace,
    source: Workspace,
    paths: Iterable[str],
    prefix: str,
    overwrite: bool,
    dry_run: bool,
    link: bool = False,
    root: str = "",
) -> Graft:
    """`prefix` takes the place of `root`, which all of `paths` are within."""
    sources: dict[str, str] = {}
    for path in paths:
        rest, place = path.removeprefix(root).lstrip("/"), prefix.strip("/")
        if not (rest or place):
            raise Refused(path, "is a tensor, and cannot be the root", phrase("Give it a name with `--as`"))
        target = translated(rest, source.checkpoint.naming, workspace.checkpoint.naming, place) if rest else place
        if sources.setdefault(target, path) != path:
            raise AlreadyExists(target, f"both {sources[target]} and {path} would get this name", "Take one at a time")
    if not sources:
        raise Refused(source.location.name, "has no tensors to take", phrase("See: `info`"))
    taken = [path for path in sources if workspace.stage.is_file(path + SUFFIX)]
    if taken and not overwrite:
        verb = "exists" if len(taken) == 1 else "exist"
        raise AlreadyExists(
            some(taken), f"already {verb}", phrase("Add `--overwrite`, or `--prefix` to put the new ones elsewhere")
        )
    writes = {target: source.tensors[path] for target, path in sources.items()}
    old = {path: workspace.tensors[path] for path in taken if path in workspace.tensors}
    warnings = []
    if reshaped := [path for path in old if writes[path].shape != old[path].shape]:
        warnings.append(f"these get another shape: {some(reshaped)}")
    if retyped := [path for path in old if writes[path].dtype not in (old[path].dtype, old[path].dtype.shown)]:
        warnings.append(
            phrase("these come in another dtype, so commit needs `--keep-dtypes` or `--new-dtypes`: {}", some(retyped))
        )
    if wider := [path for path in old if writes[path].dtype is old[path].dtype.shown is not old[path].dtype]:
        warnings.append(
            phrase("these come in a wider dtype, and commit rounds them unless given `--new-dtypes`: {}", some(wider))
        )
    warnings += _lost_ties(workspace, source, {path: target for target, path in sources.items()})
    label = f"linked from {source.location.name}"
    links = {target: linked(source, path, label) for target, path in sources.items()} if link else None
    return Graft(sources, set(taken), warnings + Batch(workspace, writes=links or writes).stage(dry_run))


def _lost_ties(workspace: Workspace, source: Workspace, targets: dict[str, str]) -> list[str]:
    """Warnings about tensors that were tied in the source. A tie lasts only where it replaces one here."""
    here = {path: set(tie) for tie in workspace.checkpoint.structure.ties() for path in tie}
    lost = []
    for tie in source.checkpoint.structure.ties():
        origins = {workspace.origin_of(targets[path]) or "" for path in tie if path in targets}
        if origins and not origins <= here.get(min(origins), set()):
            lost.append(tie)
    return untied(lost, targets)
