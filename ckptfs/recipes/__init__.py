"""Recipes: the closed set of operations that make a tensor from other tensors, as it is read.

A recipe is stored as its name and its fields, so nothing in a stage is ever evaluated as code. A new one is a frozen
dataclass under `Recipe`, and a line in `_MODULES`.
"""

import importlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, ClassVar

from ckptfs.tensors.tensor import Tensor

# By the name of each recipe's class, its module in this package. Stages keep these names and the classes' fields.
_MODULES = {
    "Cast": "elements",
    "Constant": "elements",
    "Overwrite": "overwrite",
    "Reinterpret": "elements",
    "LowRank": "low_rank",
    "Dare": "merging",
    "Linear": "merging",
    "Slerp": "merging",
    "TaskSum": "merging",
    "Ties": "merging",
    "MeanRows": "new_rows",
    "Normal": "new_rows",
    "Quantize": "quantize",
    "Unpack": "quantize",
    "Concat": "rearranging",
    "Slice": "rearranging",
    "Transpose": "rearranging",
}


@dataclass(frozen=True)
class Recipe(ABC):
    """Its fields are JSON's numbers, strings, booleans and None, or tuples of those."""

    # Whether its first bytes cost little. Staging then compares it with the stored tensor, and drops an idle edit.
    is_quick: ClassVar[bool] = False

    @abstractmethod
    def tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result, of a numeric dtype. This reads no data: its source does, and gives the same bits every time."""


def encode(recipe: Recipe) -> str:
    """JSON: its name, and then its fields in order. So a later field of a released recipe needs a default."""
    assert type(recipe).__name__ in _MODULES
    described = [type(recipe).__name__, *(getattr(recipe, field.name) for field in fields(recipe))]
    return sys.intern(json.dumps(described, separators=(",", ":")))


@lru_cache(maxsize=16)
def decode(text: str) -> Recipe:
    """Raises ValueError, TypeError or KeyError if `text` is no recipe."""
    name, *arguments = _with_tuples(json.loads(text))
    recipe: Recipe = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)(*arguments)
    return recipe


def _with_tuples(data: Any) -> Any:
    return tuple(map(_with_tuples, data)) if isinstance(data, list) else data
