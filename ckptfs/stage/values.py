"""Reading staged tensors: the dtype that each will be stored in, its value in that dtype, and its file's bytes."""

from collections.abc import ItemsView, Iterator, Mapping
from itertools import chain

from ckptfs.errors import CkptfsError, Stale
from ckptfs.stage.nodes import Node, Nodes, unedited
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


def plain_moves(stage: Stage, moves: Mapping[str, str]) -> dict[str, str | None]:
    """Of moves by path, those whose tensors keep their nodes: for each new path, the path in the checkpoint.

    Such a tensor is as it was stored, and goes to a path that nothing has or had, or back to its own. Nearly all of
    a large move is of this kind, and skips the rules for the rest.
    """
    base, plain = stage.base, stage.overlay.plain
    landed: dict[str, str | None] = {}
    for old, new in moves.items():
        is_free = new not in base and new not in plain
        if old not in plain:
            if old in base and is_free:
                landed[new] = old
        elif (source := plain[old]) in base and old not in base:
            is_way_back = new == source and plain.get(new, new) is None
            if is_free or is_way_back:
                landed[new] = source
    for taken in (stage.overlay.others, stage.loose):
        for old, new in moves.items() if taken else ():
            if old + SUFFIX in taken or new + SUFFIX in taken:
                landed.pop(new, None)
    return landed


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
    names = filter(is_tensor_file, chain(stage.overlay.others, stage.loose))
    nodes = {name[: -len(SUFFIX)]: stage.node(name) for name in names}
    plain, base = stage.overlay.plain, stage.base
    sources = chain(plain.items(), ((path, node and node.origin) for path, node in nodes.items()))
    moved = {path: source for path, source in sources if source and source != path and source in base}
    gone = {*moved.values(), *(path for path, node in nodes.items() if node is None)}
    return {path: path for path in base if path not in gone and plain.get(path, path) is not None} | moved


def unknown_paths(stage: Stage) -> list[str]:
    """The staged tensors whose values are not to be had."""
    with stage.lock:
        edited = _edited(stage.overlay if stage.stale else stage.overlay.others)
    return [
        name[: -len(SUFFIX)]
        for name, node in edited.items()
        if (stage.stale or node.value.links) and value_of(stage, name, node).dtype is UNKNOWN
    ]


def _edited(nodes: Nodes) -> dict[str, Node]:
    """Without those that are gone, or under scratch names."""
    return {name: node for name, node in nodes.items() if node and is_tensor_file(name)}


def stored_sources(stage: Stage) -> dict[str, str | None]:
    """For each staged tensor, the stored one that it is, or was made from."""
    with stage.lock:
        base, plain = stage.base, stage.overlay.plain
        sources: dict[str, str | None] = {path: path for path in stage.unedited_paths()}
        sources.update((path, source if source in base else None) for path, source in plain.items() if source)
        for name, node in _edited(stage.overlay.others).items():
            read = node.value.paths_read
            source = read[0] if len(read) == 1 else node.origin
            sources[name[: -len(SUFFIX)]] = source if source in base else None
    return sources


class StagedTensors(Mapping[str, Tensor]):
    """The staged state by path, as it changes. A draft leaves its last whole value here."""

    def __init__(self, stage: Stage, shows_unknown: bool = False) -> None:
        """With `shows_unknown`, a value that is not to be had has the dtype UNKNOWN. Otherwise looking it up raises."""
        self._stage, self._value_of = stage, value_of if shows_unknown else known_value_of

    def __getitem__(self, path: str) -> Tensor:
        stage, overlay = self._stage, self._stage.overlay
        if path in overlay.plain:
            if (source := overlay.plain[path]) is None:
                raise KeyError(path)
            return self._moved(path, source)
        if not overlay.others or (name := path + SUFFIX) not in overlay.others:
            return stage.base[path]
        node = overlay.others[name]
        if node is None or not is_tensor_file(name):
            raise KeyError(path)
        return self._value_of(stage, name, node)

    def _moved(self, path: str, source: str) -> Tensor:
        stage = self._stage
        if path not in stage.base and (tensor := stage.base.get(source)) and not stage.stale:
            return tensor
        return self._value_of(stage, path + SUFFIX, unedited(source))

    def items(self) -> ItemsView[str, Tensor]:
        """As they now are. It is several times quicker than looking each path up."""
        stage = self._stage
        with stage.lock:
            if not stage.overlay:
                return stage.base.items()
            tensors = {path: stage.base[path] for path in stage.unedited_paths()}
            tensors.update((path, self._moved(path, source)) for path, source in stage.overlay.plain.items() if source)
            edited = _edited(stage.overlay.others)
        for name, node in edited.items():
            tensors[name[: -len(SUFFIX)]] = self._value_of(stage, name, node)
        return tensors.items()

    def __contains__(self, path: object) -> bool:
        overlay, path = self._stage.overlay, str(path)
        if path in overlay.plain:
            return overlay.plain[path] is not None
        if overlay.others and (name := path + SUFFIX) in overlay.others:
            return overlay.others[name] is not None and is_tensor_file(name)
        return path in self._stage.base

    def __iter__(self) -> Iterator[str]:
        stage = self._stage
        with stage.lock:
            if not stage.overlay:
                return iter(stage.base)
            edited = [name[: -len(SUFFIX)] for name in _edited(stage.overlay.others)]
            return chain(stage.unedited_paths(), stage.overlay.arriving(), edited)

    def __len__(self) -> int:
        return sum(1 for _ in self) if self._stage.overlay else len(self._stage.base)
