"""What the formats share in which a tensor is found by one flat key."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ckptfs.errors import Refused
from ckptfs.formats.interface import Checkpoint, Contents
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import is_ordinary
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

# Why a format cannot hold this tensor under this key, and the way out.
Unstorable = Callable[[str, Tensor], str | None]


def by_key(contents: Contents, separator: str, unstorable: Unstorable) -> dict[str, Tensor]:
    """The tensors of a new checkpoint. Raises Refused for the first that it cannot hold."""
    tensors: dict[str, Tensor] = {}
    for components, value in contents.items():
        if isinstance(value.data, Unreadable):
            value.data.verify()  # a loss must show before anything is written
        key = separator.join(components)
        if reason := "two tensors would have this key. Rename one" if key in tensors else unstorable(key, value):
            raise Refused("/".join(components), reason)
        tensors[key] = value
    return tensors


def refusals(checkpoint: Checkpoint, changes: Iterable[Change], unstorable: Unstorable) -> list[str]:
    return [
        Message(change.path, reason)
        for change in changes
        if change.value and (reason := unstorable(checkpoint.key_for(change.path), change.value))
    ]


def key_at(checkpoint: Checkpoint, path: str) -> str:
    """A tensor that is already at `path` keeps its key, even one that is not valid text."""
    tensor = checkpoint.tensors.get(path)
    return tensor.key if tensor and tensor.key is not None else checkpoint.key_for(path)


def after(checkpoint: Checkpoint, changes: Iterable[Change]) -> dict[str, Tensor]:
    """The tensors by key once the changes are made, in their order."""
    return {key_at(checkpoint, path): tensor for path, tensor in apply(checkpoint.tensors, changes).items()}


def arrivals(checkpoint: Checkpoint, changes: Sequence[Change]) -> dict[str, str]:
    """For each stored value that has left its path for another, from the new path to the old."""
    changed = (change.origin for change in changes if change.origin is not None)
    left = {id(checkpoint.tensors[path]): path for path in changed}
    return {change.path: left[id(change.value)] for change in changes if id(change.value) in left}


def renamed_scope(tensors: Mapping[str, Tensor], changes: Sequence[Change]) -> tuple[str, str] | None:
    """The old and the new path, if `changes` only give all of one scope another last name, and neither has escapes."""
    if not changes:
        return None
    before, after = (changes[0].origin or "").split("/"), changes[0].path.split("/")
    depth = next((depth for depth, names in enumerate(zip(before, after, strict=False), 1) if names[0] != names[1]), 0)
    old, new = "/".join(before[:depth]), "/".join(after[:depth])
    if not (is_ordinary(old) and is_ordinary(new)) or old in tensors:
        return None
    inside, cut = f"{old}/", len(old)
    for change in changes:
        origin = change.origin or ""
        if not origin.startswith(inside) or change.path != new + origin[cut:] or change.value is not tensors[origin]:
            return None
    is_whole = len(changes) == len(tensors) or len(changes) == sum(path.startswith(inside) for path in tensors)
    return (old, new) if is_whole else None


def is_own(tensors: Mapping[str, Tensor], value: Tensor) -> bool:
    """Whether `value` is one of `tensors`, which are by key, so that its stored bytes can be copied as they are."""
    return value.key is not None and tensors.get(value.key) is value


def lacks_dtype(holder: str, value: Tensor) -> str:
    way_out = "Cast it to another dtype" if value.dtype.itemsize else "Remove it, or leave it out"
    if value.dtype.name.startswith("torch_"):
        way_out = "Make it a plain tensor in PyTorch, as with dequantize() or to_dense(), or leave it out"
    return Message(f"{holder} cannot hold {value.dtype.name} values", hint=way_out)
