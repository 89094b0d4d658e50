"""Tied embeddings. Keras saves the table again with each layer that holds it, and loads whichever it meets last.

No mark says so, and equal values may be two weights that began as one. But those part once they are trained, so
equal values count as a tie unless both are embedding layers, or an optimizer has yet to take its first step.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptfs.errors import Damaged
from ckptfs.formats.interface import Copies
from ckptfs.formats.roles import Structure
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.tensor import Tensor

_STEP_COUNTER = "optimizer/vars/0"
# model_weights/LAYER/NAME, where NAME has the layer that made the variable.
_LEGACY_TABLE = lazy_regex(r"(?:model_weights/)?([^/]+)/(.*?([^/]+)/embeddings(?::0)?)")


def tied_embeddings(tensors: Mapping[str, Tensor], structure: Structure) -> Iterator[Copies]:
    """Values are read only where an embedding has the shape of another kind of layer's weight."""
    by_type: dict[str, list[str]] = {}
    for path, tensor in tensors.items():
        if len(tensor.shape) == 2 and tensor.count and tensor.dtype.kind == "float":
            by_type.setdefault(tensor.describe(), []).append(path)
    for paths in by_type.values():
        weights = [path for path in paths if structure.role(path) != "optimizer"]
        for table in filter(_is_table, weights):
            with suppress(Damaged):
                others = [p for p in weights if _may_hold(p, table) and tensors[p].same_as(tensors[table])]
                if others and not _is_uniform(tensors[table]):
                    # Two weights would have parted at the first step of the optimizer that has state of their shape.
                    is_trained = len(paths) == len(weights) or (
                        len(weights) == len(others) + 1 and _has_stepped(tensors)
                    )
                    is_named = all(_legacy_name(path) == _legacy_name(table) for path in others)
                    is_certain = is_named if _legacy_name(table) else is_trained and not any(map(_is_table, others))
                    yield Copies([table, *others], is_certain)


def _layer(path: str) -> str:
    """In Keras 3's layout, the class or the attribute that a weight's layer is saved under."""
    return re.sub(r"_\d+$", "", path.rpartition("/vars/")[0].rpartition("/")[2])


def _is_table(path: str) -> bool:
    match = _LEGACY_TABLE.fullmatch(path)
    return match[1] == match[3] if match else "emb" in _layer(path).lower()


def _may_hold(path: str, table: str) -> bool:
    if _legacy_name(table):
        return not _is_table(path)
    is_reported = _is_table(path) and path < table  # as the table of the same pair
    return _layer(path) != _layer(table) and not is_reported


def _legacy_name(path: str) -> str | None:
    match = _LEGACY_TABLE.fullmatch(path)
    return match[2] if match else None


def _is_uniform(tensor: Tensor) -> bool:
    first = tensor.data.read(0, tensor.dtype.itemsize)
    return all(bytes(chunk) == first * (len(chunk) // len(first)) for chunk in tensor.data.chunks())


def _has_stepped(tensors: Mapping[str, Tensor]) -> bool:
    counter = tensors.get(_STEP_COUNTER)
    return counter is not None and not counter.shape and counter.dtype.kind == "int" and any(counter.data.read())
