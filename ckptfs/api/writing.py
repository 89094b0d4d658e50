"""Writing checkpoints: Checkpoint's `commit` and `convert`, and `create`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ckptfs import formats, storage
from ckptfs.analysis.roles import select
from ckptfs.api.access import Names, PathLike, listed, python_errors
from ckptfs.api.scope import tensor_from
from ckptfs.commit.destination import target_in
from ckptfs.commit.export import export
from ckptfs.errors import AlreadyExists, InvalidName, Refused, UsageError
from ckptfs.surgery import committing
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import parse_size
from ckptfs.workspace import Workspace

if TYPE_CHECKING:
    from ckptfs.api.checkpoint import Checkpoint


def commit(
    self: "Checkpoint",
    to: PathLike | None = None,
    *,
    format: str | None = None,
    overwrite: bool = False,
    backup: bool = False,
    compact: bool = False,
    repair: bool = False,
    keep_dtypes: bool = False,
    new_dtypes: bool = False,
) -> str:
    """Write the staged edits, all or none: in place, or as a new checkpoint at `to`. Returns its path."""
    with _writing(self) as workspace:
        dtypes = committing.dtype_choice(keep_dtypes, new_dtypes)
        if to is None:
            if format or overwrite:
                raise UsageError("format and overwrite are about a new checkpoint. Add to=PATH")
            return committing.commit(workspace, dtypes, compact, backup, repair=repair).checkpoint
        if backup:
            raise UsageError("to= leaves the checkpoint as it is, so there is nothing for backup to keep")
        return committing.commit_to(workspace, os.fspath(to), format, dtypes, overwrite, repair=repair).checkpoint


def convert(
    self: "Checkpoint",
    dest: PathLike,
    pattern: str | None = None,
    *,
    role: Names | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> str:
    """Write the staged tensors, or those that match, as a new checkpoint of any format. Returns its path."""
    with _writing(self) as workspace:
        only = select(workspace, pattern, listed(role)) if pattern is not None or role else None
        return committing.commit_to(
            workspace, os.fspath(dest), format, overwrite=overwrite, only=only, max_shard_size=_size(max_shard_size)
        ).checkpoint


@contextmanager
def _writing(checkpoint: "Checkpoint") -> Iterator[Workspace]:
    access = checkpoint._access
    with access() as workspace:
        if access.guards:
            raise Refused(f"{access.name}: a guard could not take back what is written. Leave the guard first")
        yield workspace
        access.exported = dict(workspace.stage.overlay)
        workspace.stage.collect_garbage()


def create(
    path: PathLike,
    tensors: Mapping[str, Any],
    *,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> str:
    """Write a new checkpoint from arrays by path. A value that is a mapping is a scope. Returns its path."""
    with python_errors():
        contents: dict[tuple[str, ...], Tensor] = {}
        for name, value in _flattened(tensors, ""):
            tensor = tensor_from(name, value)
            if contents.setdefault(tuple(Naming().components(name)), tensor) is not tensor:
                raise AlreadyExists(f"{name}: is given twice. Keep one")
        if not os.fspath(path):
            raise UsageError("the checkpoint's path is empty")
        chosen, shard_size = formats.for_output(os.fspath(path), format), _size(max_shard_size)
        target = target_in(chosen, storage.name_of(os.fspath(path)), shard_size)
        export(target, lambda: chosen.create(target, contents, shard_size), overwrite)
        return target.name


def _flattened(tensors: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tensors.items():
        if not isinstance(name, str) or not name:
            raise InvalidName(f"{name!r} is not a name for a tensor. Give one such as dense/kernel")
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _size(size: int | str | None) -> int | None:
    return None if size is None else parse_size(str(size))
