"""Tensors as a mutable mapping."""

import operator
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal, SupportsIndex

from ckptfs.api.access import Access, Names, chosen, listed
from ckptfs.errors import InvalidArray, NoSuchTensor, Refused, UsageError
from ckptfs.operations import mv_cp_rm, set_zero
from ckptfs.stage.values import kept_dtype
from ckptfs.tensors import arrays, frameworks, patterns
from ckptfs.tensors.layout import Array
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order
from ckptfs.workspace import Workspace, selection
from ckptfs.workspace.roles import Roles
from ckptfs.workspace.selection import select

Pick = SupportsIndex | slice | EllipsisType


@dataclass(frozen=True)
class TensorInfo:
    path: str
    key: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    role: str
    # The program's own name for it, where the file has one besides the path.
    name: str | None = None


class Scope(MutableMapping[str, Array]):
    """The staged tensors under one scope, by their paths within it. Values are read-only arrays."""

    # Mapping's own would read every tensor, and then fail to compare arrays.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, access: Access, path: str = "") -> None:
        self._access, self._path = access, path

    def __getitem__(self, name: str) -> Array:
        with self._access() as workspace:
            array = arrays.to_array(workspace.tensors[workspace.resolve(self._full(name))])
        array.flags.writeable = False
        return array

    def __setitem__(self, name: str, value: Any) -> None:
        """The value is copied to the stage at once, so the caller may go on using its array."""
        with self._access() as workspace:
            path, edit = selection.path_for(workspace, self._full(name)), workspace.edit()
            edit.write(path, _new_value(workspace, path, value))
            edit.apply()
            workspace.stage.collect_garbage()

    def __delitem__(self, name: str) -> None:
        with self._access() as workspace:
            mv_cp_rm.remove(workspace, [workspace.resolve(self._full(name)) + SUFFIX])

    def __contains__(self, name: object) -> bool:
        with self._access() as workspace:
            return isinstance(name, str) and workspace.find(self._full(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._relative(self._members()))

    def __len__(self) -> int:
        return len(self._members())

    def __repr__(self) -> str:
        return f"<ckptfs.{type(self).__name__} {self._access.name!r}{f' {self._path!r}' if self._path else ''}>"

    def get(self, name: str, /, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (a miss would look for names to suggest)

    def clear(self) -> None:
        """Remove every tensor, without reading any."""
        with self._access() as workspace:
            if self:
                mv_cp_rm.remove(workspace, [self._path + "/"], recursive=True)

    def scope(self, name: str) -> "Scope":
        """A live view of one scope."""
        with self._access() as workspace:
            return Scope(self._access, selection.existing_scope(workspace, self._full(name)))

    def select(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
    ) -> list[str]:
        """The paths that match a name, scope or glob, and have the role or one of the roles. There may be none."""
        if unwanted := {path for each in listed(exclude) for path in self.select(each)}:
            return [path for path in self.select(pattern, role=role, trainable=trainable) if path not in unwanted]
        with self._access() as workspace:
            try:
                paths = select(workspace, None, chosen(role, trainable))
            except NoSuchTensor:
                return []
            inside = self._relative(patterns.under(paths, self._path))
            if pattern is None:
                return inside
            if self._path:
                return patterns.matching(inside, workspace.as_path(pattern))
            return self._relative(selection.names_of(workspace).among(set(inside), workspace.as_path(pattern)))

    def describe(self, path: str) -> TensorInfo:
        """What a tensor is, without reading it."""
        with self._access() as workspace:
            path = workspace.resolve(self._full(path))
            tensor, role = workspace.tensors[path], Roles(workspace).of(path)
            key, name = workspace.key_of(path), selection.names_of(workspace).by_path.get(path)
            return TensorInfo(path, key, tensor.dtype.name, tensor.shape, tensor.nbytes, role, name)

    def read(self, path: str, index: Pick | tuple[Pick, ...] | str = ...) -> Array:
        """`self[path][index]` without reading the rest. `index` is as `np.s_[:5, 0]` makes it, or that as text."""
        from ckptfs.analysis.slicing import Part

        with self._access() as workspace:
            path = workspace.resolve(self._full(path))
            text = index if isinstance(index, str) else _index_text(path, index)
            array = Part(path, workspace.tensors[path], text).array()
        array.flags.writeable = False
        return array

    def state_dict(self, framework: Literal["torch", "numpy"] = "torch") -> dict[str, Any]:
        """Every tensor by its stored key, less this scope's name, as `load_state_dict` takes them.

        Each is read once, into memory that is then the caller's. Only `"torch"` imports PyTorch.
        """
        if framework not in ("torch", "numpy"):
            raise UsageError(f"{framework!r} is not a framework", hint='Give "torch" or "numpy"')
        with self._access() as workspace:
            tensors: dict[str, Tensor] = {}
            for path in self._members():
                key, tensor = self._key(workspace, path), workspace.tensors[path]
                if key in tensors:
                    raise Refused(path, f"has the key {key}, as another tensor does", "Take the scope of one of them")
                if framework == "torch" and frameworks.torch_dtype(tensor.dtype) is None:
                    way_out = 'Take a scope without it, delete it first, or give framework="numpy"'
                    raise Refused(path, f"is {tensor.dtype.name}, which is no plain PyTorch tensor", way_out)
                tensors[key] = tensor
            if framework == "numpy":
                return {key: arrays.to_array(tensor) for key, tensor in tensors.items()}
            return {key: frameworks.as_torch(arrays.to_array(tensor), tensor.dtype) for key, tensor in tensors.items()}

    def _key(self, workspace: Workspace, path: str) -> str:
        if not self._path:
            return workspace.key_of(path)
        naming = workspace.checkpoint.naming
        return (naming.separator or "/").join(naming.components(path)[self._path.count("/") + 1 :])

    def _full(self, name: str) -> str:
        if not isinstance(name, str):
            raise NoSuchTensor(f"{name!r}", "a tensor's path is a str")
        return f"{self._path}/{name.lstrip('/')}" if self._path else name

    def _members(self) -> list[str]:
        with self._access() as workspace:
            return patterns.under(workspace.tensors, self._path)

    def _relative(self, paths: list[str]) -> list[str]:
        start = len(self._path) + 1 if self._path else 0
        return sorted((path[start:] for path in paths), key=natural_order)


def _index_text(path: str, index: Pick | tuple[Pick, ...]) -> str:
    def word(pick: Any) -> str:
        if isinstance(pick, slice):
            return ":".join("" if end is None else word(end) for end in (pick.start, pick.stop, pick.step))
        if isinstance(pick, bool):  # to NumPy it is a mask
            raise TypeError
        return "..." if pick is ... else str(operator.index(pick))

    try:
        return ",".join(map(word, index if isinstance(index, tuple) else (index,)))
    except TypeError:
        raise UsageError(path, "an index has only integers, slices and ...", "Write it like np.s_[:5, 0]") from None


def _new_value(workspace: Workspace, path: str, value: Any) -> Tensor:
    """Python's numbers have no dtype, so they take the tensor's."""
    is_plain = isinstance(value, int | float | complex | list | tuple) and not hasattr(value, "dtype")
    if is_plain and path in workspace.tensors and (dtype := kept_dtype(workspace.stage, path)).itemsize:
        return set_zero.in_dtype(path, value, dtype)
    return tensor_from(path, value)


def tensor_from(path: str, value: Any) -> Tensor:
    try:
        return arrays.from_array(value)
    except (
        InvalidArray,
        RuntimeError,
    ) as error:  # PyTorch raises the latter for a tensor that has no values, as on `meta`
        raise InvalidArray(path, error) from None
