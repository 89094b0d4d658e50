"""`ckptfs.create`: write a new checkpoint from arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

from ckptfs import storage
from ckptfs.api.access import PathLike, on_disk, python_errors
from ckptfs.api.scope import tensor_from
from ckptfs.commit.destination import target_in
from ckptfs.commit.export import export
from ckptfs.errors import AlreadyExists, InvalidName
from ckptfs.formats import for_output
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import parse_size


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
                raise AlreadyExists(name, "is given twice", "Keep one")
        place, shard_size = on_disk(path), None if max_shard_size is None else parse_size(str(max_shard_size))
        storage.require_writable(place)
        chosen = for_output(place, format)
        target = target_in(chosen, place, shard_size)
        export(target, lambda: chosen.create(target, contents, shard_size), overwrite)
        return target.name


def _flattened(tensors: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tensors.items():
        if not isinstance(name, str) or not name:
            raise InvalidName(f"{name!r} is not a name for a tensor", hint="Give one such as dense/kernel")
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value
