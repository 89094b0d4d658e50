"""Reading staged tensors: the dtype that each will be stored in, its value in that dtype, and its file's bytes."""

from collections.abc import ItemsView, Iterator, Mapping

from ckptfs.errors import CkptfsError, Stale
from ckptfs.stage.nodes import Node, unedited_path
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


def as_given(stage: Stage, node: Node) -> Tensor:
    """The value as it was given, before any conversion to the tensor's own dtype."""
    try:
        return node.value.tensor(stage.base)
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
    """The origin that a tensor has once it is moved away from `name`.

    A tensor at one of the checkpoint's paths has taken that path over, unless the path that it came from is vacant.
    """
    has_own_place = node.origin is not None and stage.node(node.origin + SUFFIX) is None
    return name[: -len(SUFFIX)] if not has_own_place and stage.in_base(name) else node.origin


def is_plain_move(stage: Stage, old: str, new: str) -> bool:
    """Whether the file `old` is an unedited tensor, and `new` a tensor's name that nothing has or had.

    The tensor then keeps its node. Nearly all of a large move is of this kind, and skips the rules for the rest.
    """
    base, overlay, loose = stage.base, stage.overlay, stage.loose
    if old in overlay or new in overlay or old in loose or new in loose or not old.endswith(SUFFIX):
        return False
    return old[: -len(SUFFIX)] in base and new[: -len(SUFFIX)] not in base and is_tensor_file(new)


def value_of(stage: Stage, name: str, node: Node) -> Tensor:
    """The value in the dtype that it will be stored in, unless the user has yet to choose that."""
    tensor, own = as_given(stage, node), own_dtype(stage, name, node)
    if stage.stale and node.value.paths_read and name in stage.overlay:
        path, source = name.removesuffix(SUFFIX), node.value.paths_read[0]
        how = "moved or copied" if node.value.stored_path is not None else "computed"
        return _unknown(Stale(path, f"was {how} from {source}, whose value the stage does not hold", stage.stale))
    if own and tensor.dtype is UNNAMED_BYTE and own.is_widened and own.itemsize == 1:
        return Tensor(own, tensor.shape, tensor.data)
    file = node.value.file
    marked = None if file is None or file.flaw else file.header.marked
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
    if own and own.is_widened and not node.as_written and (tensor := as_given(stage, node)).dtype is own.shown:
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
        if node.value.file is not None and node.as_written:
            return node.value.file
        tensor = value_of(stage, name, node) if stage.stale else as_given(stage, node)
    # Not even a header is served for an unknown value: every read fails.
    return tensor.data if tensor.dtype is UNKNOWN else npy.view(tensor, raw)


def is_opaque(stage: Stage, name: str) -> bool:
    """Whether the file `name` is one of the checkpoint's tensors whose bytes cannot be read as an array."""
    with stage.lock:
        node = stage.node(name)
        return node is not None and node.value.file is None and as_given(stage, node).dtype.kind == "opaque"


def origins(stage: Stage) -> dict[str, str]:
    """For each staged tensor that is one of the checkpoint's, moved or not and whatever its value, its path there."""
    edited = {name[: -len(SUFFIX)]: stage.node(name) for name in stage.edited_names() if is_tensor_file(name)}
    moved = {
        path: node.origin
        for path, node in edited.items()
        if node and node.origin and node.origin != path and node.origin in stage.base
    }
    gone = {*moved.values(), *(path for path, node in edited.items() if node is None)}
    return {path: path for path in stage.base if path not in gone} | moved


def unknown_paths(stage: Stage) -> list[str]:
    """The staged tensors whose values are not to be had."""
    with stage.lock:
        edited = _edited(stage)
    return [
        name[: -len(SUFFIX)]
        for name, node in edited.items()
        if (stage.stale or node.value.links) and value_of(stage, name, node).dtype is UNKNOWN
    ]


def _unedited(stage: Stage) -> dict[str, Tensor]:
    overlay = stage.overlay
    return {path: tensor for path, tensor in stage.base.items() if path + SUFFIX not in overlay}


def _edited(stage: Stage) -> dict[str, Node]:
    """By file name, without those under scratch names."""
    return {name: node for name, node in stage.overlay.items() if node and is_tensor_file(name)}


def stored_sources(stage: Stage) -> dict[str, str | None]:
    """For each staged tensor, the stored one that it is, or was made from."""
    with stage.lock:
        sources: dict[str, str | None] = {path: path for path in _unedited(stage)}
        for name, node in _edited(stage).items():
            read = node.value.paths_read
            source = read[0] if len(read) == 1 else node.origin
            sources[name[: -len(SUFFIX)]] = source if source in stage.base else None
    return sources


class StagedTensors(Mapping[str, Tensor]):
    """The staged state by path, as it changes. A draft leaves its last whole value here."""

    def __init__(self, stage: Stage, shows_unknown: bool = False) -> None:
        """With `shows_unknown`, a value that is not to be had has the dtype UNKNOWN. Otherwise looking it up raises."""
        self._stage, self._value_of = stage, value_of if shows_unknown else known_value_of

    def __getitem__(self, path: str) -> Tensor:
        stage, name = self._stage, path + SUFFIX
        if name not in stage.overlay:
            return stage.base[path]
        node = stage.overlay[name]
        if node is None or not is_tensor_file(name):
            raise KeyError(path)
        return self._value(path, name, node)

    def _value(self, path: str, name: str, node: Node) -> Tensor:
        stage, moved = self._stage, unedited_path(node)
        if moved is not None and path not in stage.base and (tensor := stage.base.get(moved)) and not stage.stale:
            return tensor
        return self._value_of(stage, name, node)

    def items(self) -> ItemsView[str, Tensor]:
        """As they now are. It is several times quicker than looking each path up."""
        with self._stage.lock:
            if not self._stage.overlay:
                return self._stage.base.items()
            tensors, edited = _unedited(self._stage), _edited(self._stage)
        for name, node in edited.items():
            path = name[: -len(SUFFIX)]
            tensors[path] = self._value(path, name, node)
        return tensors.items()

    def __contains__(self, path: object) -> bool:
        overlay, name = self._stage.overlay, f"{path}{SUFFIX}"
        return overlay[name] is not None and is_tensor_file(name) if name in overlay else str(path) in self._stage.base

    def __iter__(self) -> Iterator[str]:
        with self._stage.lock:
            if not self._stage.overlay:
                return iter(self._stage.base)
            return iter([name[: -len(SUFFIX)] for name in self._stage.tensor_names() if is_tensor_file(name)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
