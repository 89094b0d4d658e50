"""What a staged tensor's value is, and what its file shows."""

from collections.abc import Iterator, Mapping

from ckptfs.errors import CkptfsError, Stale
from ckptfs.stage.content import Content
from ckptfs.stage.nodes import Node
from ckptfs.stage.stage import Stage
from ckptfs.storage import Source
from ckptfs.tensors import npy
from ckptfs.tensors.dtypes import DTYPES, UNNAMED_BYTE, DType
from ckptfs.tensors.paths import SUFFIX, is_tensor_file
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

# The dtype of a staged tensor whose value is not to be had. Only the stage's own bookkeeping sees such a tensor.
UNKNOWN = DType("unknown", "opaque", 0, "|V")


def _unknown(error: CkptfsError) -> Tensor:
    return Tensor(UNKNOWN, (), Unreadable(1, error), stored_size=0)


def written(stage: Stage, node: Node) -> Tensor:
    """The value as it was given, before any conversion to the tensor's own dtype."""
    try:
        if isinstance(node.value, Content):
            return node.value.tensor
        if node.value not in stage.base:
            raise Stale(node.value, "is no longer in the checkpoint")
        return stage.base[node.value]
    except CkptfsError as error:
        return _unknown(error)


def default_dtype(stage: Stage, name: str, origin: str | None) -> DType | None:
    """The dtype of the checkpoint's tensor that this one is: the one at its path, or else its origin."""
    own = stage.base.get(name[: -len(SUFFIX)]) if name.endswith(SUFFIX) else None
    own = own or (None if origin is None else stage.base.get(origin))
    return own.dtype if own and not stage.stale else None


def own_dtype(stage: Stage, name: str, node: Node) -> DType | None:
    """The dtype that a write must not change without consent. A new tensor has none."""
    return DTYPES.get(node.dtype or "") or default_dtype(stage, name, node.origin)


def kept_dtype(stage: Stage, path: str) -> DType:
    """The dtype that the tensor at `path` is stored in, even while a value of another is staged."""
    name = path + SUFFIX
    node = stage.node(name)
    assert node
    return own_dtype(stage, name, node) or value_of(stage, name, node).dtype


def origin_on_leaving(stage: Stage, name: str, node: Node) -> str | None:
    """Whatever fills one of the checkpoint's paths is that tensor, unless its own place is still waiting for it."""
    has_own_place = node.origin is not None and stage.node(node.origin + SUFFIX) is None
    return name[: -len(SUFFIX)] if stage.in_base(name) and not has_own_place else node.origin


def value_of(stage: Stage, name: str, node: Node) -> Tensor:
    """The value in the dtype that it will be stored in, unless the user has yet to choose that."""
    tensor, own = written(stage, node), own_dtype(stage, name, node)
    if stage.stale and isinstance(node.value, str) and name in stage.overlay:
        path = name.removesuffix(SUFFIX)
        return _unknown(
            Stale(path, f"was moved or copied from {node.value}, whose value the stage does not hold", stage.stale)
        )
    if own and tensor.dtype is UNNAMED_BYTE and own.is_widened and own.itemsize == 1:
        return Tensor(own, tensor.shape, tensor.data)
    marked = node.value.header.marked if isinstance(node.value, Content) and not node.value.flaw else None
    dtype = own if own and own.shown is tensor.dtype else marked
    if dtype is None or dtype is tensor.dtype:
        return tensor
    from ckptfs.tensors.convert import converted

    return converted(tensor, dtype)


def unrounded(stage: Stage, name: str, node: Node) -> Tensor | None:
    """The value, if a command gave it in the wider dtype that the tensor is shown as, such as float32 for bfloat16.

    A file on the mount has no other way to spell such a dtype, so for one of those it is no new dtype.
    """
    own = own_dtype(stage, name, node)
    if own and own.is_widened and not node.as_written and (tensor := written(stage, node)).dtype is own.shown:
        return tensor
    return None


def known_value_of(stage: Stage, name: str, node: Node) -> Tensor:
    """As `value_of`, but raises why the value is not to be had, if it is not."""
    tensor = value_of(stage, name, node)
    if tensor.dtype is UNKNOWN:
        tensor.data.verify()
    return tensor


def file_of(stage: Stage, name: str, raw: bool = False) -> Source | None:
    """The bytes of the file `name`."""
    with stage.lock:
        node = stage.node(name)
        if name in stage.loose or node is None:
            return stage.loose.get(name)
        if isinstance(node.value, Content) and node.as_written:
            return node.value
        tensor = value_of(stage, name, node) if stage.stale else written(stage, node)
    # Not even a header is served for an unknown value: every read fails.
    return tensor.data if tensor.dtype is UNKNOWN else npy.view(tensor, raw)


class StagedTensors(Mapping[str, Tensor]):
    """The staged state by path, as it changes. A draft leaves its last whole value here."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __getitem__(self, path: str) -> Tensor:
        stage, name = self._stage, path + SUFFIX
        if name not in stage.overlay:
            return stage.base[path]
        node = stage.overlay[name]
        if node is None or not is_tensor_file(name):
            raise KeyError(path)
        return known_value_of(stage, name, node)

    def __contains__(self, path: object) -> bool:
        name = f"{path}{SUFFIX}"
        return is_tensor_file(name) and self._stage.node(name) is not None

    def __iter__(self) -> Iterator[str]:
        with self._stage.lock:
            if not self._stage.overlay:
                return iter(self._stage.base)
            return iter([name[: -len(SUFFIX)] for name in self._stage.tensor_names() if is_tensor_file(name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
