"""`ck.meta`: the values that are not tensors, as a mapping."""

import copy
import warnings
from collections.abc import ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any

from ckptfs.api.access import Access
from ckptfs.formats.metadata import REMOVED, shown
from ckptfs.messages import for_python
from ckptfs.workspace.sides import no_such_value


class Meta(MutableMapping[str, Any]):
    """Metadata by path, such as `config.json/vocab_size`. Assigning or deleting stages an edit; values are copies."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def _listed(self) -> dict[str, Any]:
        with self._access() as workspace:
            return {path: copy.deepcopy(shown(value)) for path, value in workspace.sides().values().items()}

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def items(self) -> ItemsView[str, Any]:
        return self._listed().items()

    def values(self) -> ValuesView[Any]:
        return self._listed().values()

    def __getitem__(self, path: str) -> Any:
        with self._access() as workspace:
            sides = workspace.sides()
            if (value := sides.value(path)) is REMOVED:
                raise no_such_value(sides, path)
            return copy.deepcopy(shown(value))

    def __setitem__(self, path: str, value: Any) -> None:
        self._stage(path, value)

    def __delitem__(self, path: str) -> None:
        self._stage(path, REMOVED)

    def _stage(self, path: str, value: Any) -> None:
        from ckptfs.operations.meta import set_value

        with self._access() as workspace:
            remarks = set_value(workspace, path, value)
        for remark in remarks:
            warnings.warn(for_python(remark), stacklevel=3)

    def __repr__(self) -> str:
        return f"Meta({self._listed()!r})"
