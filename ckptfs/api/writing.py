"""Writing checkpoints: Checkpoint's `commit`, `rollback` and `convert`, and `create`."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ckptfs.api.access import Names, PathLike, listed, on_disk, python_errors
from ckptfs.api.scope import tensor_from
from ckptfs.commit.destination import output_format, target_in
from ckptfs.commit.export import export
from ckptfs.errors import AlreadyExists, InvalidName, Refused
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import parse_size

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
    allow_partial: bool = False,
) -> str:
    """Write the staged edits, all or none: in place, or as a new checkpoint at `to`. Returns its path."""
    place = {"to": None if to is None else on_disk(to), "format_name": format, "overwrite": overwrite}
    dtypes = {"keep_dtypes": keep_dtypes, "new_dtypes": new_dtypes}
    return _write(
        self, "commit", **place, **dtypes, backup=backup, compact=compact, repair=repair, allow_partial=allow_partial
    )


def rollback(self: "Checkpoint", backup: PathLike | None = None, *, no_backup: bool = False) -> str:
    """Put back what `commit(backup=True)` kept: the directory `backup`, or the latest. Returns its own path."""
    return _write(self, "rollback", backup=None if backup is None else on_disk(backup), no_backup=no_backup)


def convert(
    self: "Checkpoint",
    dest: PathLike,
    pattern: str | None = None,
    *,
    role: Names | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    allow_partial: bool = False,
) -> str:
    """Write the staged tensors, or those that match, as a new checkpoint of any format. Returns its path."""
    place = {"dest": on_disk(dest), "format_name": format, "overwrite": overwrite}
    size = None if max_shard_size is None else str(max_shard_size)
    return _write(
        self, "convert", **place, pattern=pattern, roles=listed(role), max_shard_size=size, allow_partial=allow_partial
    )


def _write(checkpoint: "Checkpoint", verb: str, **arguments: Any) -> str:
    access = checkpoint._access
    with access() as workspace:
        if access.guards:
            raise Refused(f"{access.name}: a guard could not take back what is written. Leave the guard first")
        result = access.run(verb, **arguments)
        access.exported = dict(workspace.stage.overlay)
        workspace.stage.collect_garbage()
    if not result.get("in_place"):  # only a path is returned, and what a copy lacks must not go unsaid
        for warning in result["warnings"]:
            warnings.warn(warning, stacklevel=3)
    return str(result["checkpoint"])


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
        place, shard_size = on_disk(path), None if max_shard_size is None else parse_size(str(max_shard_size))
        chosen = output_format(place, format)
        target = target_in(chosen, place, shard_size)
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
