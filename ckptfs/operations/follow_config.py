"""Having a transformers `config.json` follow `layers`, `resize` and `cast`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ckptfs.commit.model_config import configurations
from ckptfs.formats.stacks import Stack, StackedLayer
from ckptfs.formats.transformers_config import OF_THE_STACK, Changes, Configuration
from ckptfs.messages import phrase
from ckptfs.operations.layers_following import Following
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.paths import leaf
from ckptfs.tensors.tensor import Shape
from ckptfs.text import some
from ckptfs.workspace import Workspace


def _concerned(workspace: Workspace, paths: Collection[str]) -> list[Configuration]:
    found = configurations(workspace.sides(), workspace.tensors)
    return [config for config in found if not config.shapes.keys().isdisjoint(paths)]


def _together(parts: Iterable[Changes], following: Following) -> Following:
    for changes in parts:
        following.metadata |= changes.values
        following.warnings += changes.warnings
        if changes.values:
            following.notes.append(f"the configuration follows: {some(changes.values)}")
    return following


def follow_layers(workspace: Workspace, stack: Stack, order: Sequence[StackedLayer], following: Following) -> None:
    paths = [path for path in workspace.tensors if path.startswith(stack.prefix)]
    if configs := _concerned(workspace, paths):
        _together((config.with_layers(stack, [layer.number for layer in order]) for config in configs), following)
        shared = [path for path in paths if path.endswith(OF_THE_STACK)]
        following.staying = shared if len(shared) == 1 and shared[0].startswith(stack.scope_at(0) + "/") else ()


def follow_resize(workspace: Workspace, shapes: Mapping[str, Shape], axis: int) -> Following:
    following = Following()
    for config in _concerned(workspace, shapes):
        changes = config.with_shapes(shapes)
        if unknown := shapes.keys() & config.shapes.keys() - {size.tensor for size in config.sizes(True)}:
            path = min(unknown)
            length = config.shapes[path][axis]
            keys = [f"{s.path}/{key}" for s in config.sections_of(path) for key in s.values if s.number(key) == length]
            if keys := [key for key in keys if key not in changes.values]:
                changes.warnings.append(phrase("{}: is still {}. If it must follow, use: `meta`", some(keys), length))
        is_cut = any(
            size.key == "vocab_size" and size.tensor in shapes and shapes[size.tensor][size.axis] < size.value
            for size in config.sizes()
        )
        if is_cut and any(leaf(name).startswith(("tokenizer", "vocab")) for name in workspace.sides().names()):
            changes.warnings.append("the tokenizer is left as it is, and may give tokens past the end")
        _together([changes], following)
    return following


def follow_cast(workspace: Workspace, paths: Collection[str], dtype: DType) -> Following:
    dtypes = {path: dtype if path in paths else tensor.dtype for path, tensor in workspace.tensors.items()}
    return _together(
        (
            config.with_dtypes({path: dtypes[path].name for path in config.shapes if dtypes[path].kind == "float"})
            for config in _concerned(workspace, paths)
        ),
        Following(),
    )
