"""What every kind of staged value provides. The kinds are in nodes.py and computed.py."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar, cast

from ckptfs.stage.content import Content
from ckptfs.stage.links import Link
from ckptfs.tensors.tensor import Tensor

_Shared = TypeVar("_Shared")
_lately = lru_cache(maxsize=256)(lambda value: value)


def shared(value: _Shared) -> _Shared:
    """An equal one that was seen lately, or else itself. So a path, a shape or a label is not held many times over."""
    return cast(_Shared, _lately(value))


class Value(ABC):
    """Where a staged tensor's elements come from. It never changes, so undo steps, snapshots and forks share it."""

    __slots__ = ()
    # Whether status and undo may read its elements, to see if it equals another value.
    is_compared = True

    @abstractmethod
    def tensor(self, base: Mapping[str, Tensor]) -> Tensor:
        """`base` is the checkpoint's tensors. Raises if the value is not to be had."""

    @abstractmethod
    def encode(self) -> str | dict[str, Any]:
        """Its JSON. An object names its entry in `nodes._DECODERS` as "kind"; one without that field is written."""

    @property
    def stored_path(self) -> str | None:
        """The checkpoint's tensor that it simply is, if any."""
        return None

    @property
    def file(self) -> Content | None:
        """The .npy file in the stage that it simply is, if any."""
        return None

    @property
    def paths_read(self) -> tuple[str, ...]:
        """All the checkpoint's tensors that it depends on."""
        return () if self.stored_path is None else (self.stored_path,)

    @property
    def contents(self) -> tuple[Content, ...]:
        """All the staged bytes that it depends on."""
        return () if self.file is None else (self.file,)

    @property
    def links(self) -> tuple[Link, ...]:
        """All the other checkpoints that it depends on."""
        return ()

    @property
    def labels(self) -> tuple[str, ...]:
        """How it was made, step by step, for status."""
        return ()

    @property
    def memo(self) -> dict[Any, Any]:
        """A place to remember what took a pass over its elements to find out."""
        return {} if self.file is None else self.file.memo
