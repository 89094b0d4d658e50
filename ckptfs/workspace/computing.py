"""Making computed values, to give to `Edit.write` or `Batch.writes` in place of tensors. Nothing here reads data."""

from collections.abc import Sequence

from ckptfs import recipes
from ckptfs.errors import NotFound
from ckptfs.recipes import Recipe
from ckptfs.recipes.elements import Cast, Reinterpret
from ckptfs.stage.computed import Computed, Linked
from ckptfs.stage.links import Link
from ckptfs.stage.nodes import Stored
from ckptfs.stage.value import Value
from ckptfs.tensors.dtypes import UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace


def captured(workspace: Workspace, path: str) -> Value:
    """The value of `workspace.tensors[path]` as it now is. Later edits of `path` do not change it."""
    node = workspace.stage.node(path + SUFFIX)
    if node is None:
        raise NotFound(path, "no such tensor")
    dtype = workspace.tensors[path].dtype
    if dtype is not UNNAMED_BYTE and tensor_of(workspace, node.value).dtype is UNNAMED_BYTE:
        return computed(workspace, Reinterpret(dtype.name), [node.value])
    value = Stored(path) if node.value.stored_path == path else node.value  # one string for both
    return as_dtype(workspace, value, dtype)


def linked(other: Workspace, path: str, label: str = "") -> Value:
    """A stored tensor of a checkpoint from `open_second`. It stays readable after that is closed."""
    tensor = other.checkpoint.tensors[path]
    link = Link.to(other.checkpoint, other.options.raw)
    return Linked(link, path, tensor.dtype, tensor.shape, label, tensor.quantization or "")


def computed(workspace: Workspace, recipe: Recipe, inputs: Sequence[Value] = (), label: str = "") -> Value:
    """Status shows `label`, after those of the first input."""
    result = recipe.tensor([tensor_of(workspace, value) for value in inputs])
    block_type = result.packing.name if result.packing else ""
    return Computed(recipes.encode(recipe), tuple(inputs), result.dtype, result.shape, label, block_type)


def as_dtype(workspace: Workspace, value: Value, dtype: DType, label: str = "") -> Value:
    """Nothing here checks that the dtype can hold the values."""
    is_so = tensor_of(workspace, value).dtype is dtype
    return value if is_so else computed(workspace, Cast(dtype.name), [value], label)


def tensor_of(workspace: Workspace, value: Value) -> Tensor:
    return value.tensor(workspace.checkpoint.tensors)
