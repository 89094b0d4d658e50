"""Where a model's configuration follows a new order of its layers.

Each kind of configuration is one function in `_FOLLOWERS`. What it returns is staged with the tensors, as one step.
"""

from collections.abc import Callable, Sequence

from ckptfs.formats.stacks import Stack, StackedLayer
from ckptfs.operations import follow_config, gguf_config, keras_config
from ckptfs.operations.layers_following import Following
from ckptfs.workspace import Workspace

# Given the stack, and its old layers in their new order, each adds to a `Following`. It may raise Refused.
_FOLLOWERS: Sequence[Callable[[Workspace, Stack, Sequence[StackedLayer], Following], None]] = (
    keras_config.follow_layers,
    gguf_config.follow_layers,
    follow_config.follow_layers,
)


def stacks(workspace: Workspace) -> list[Stack]:
    """Those that a configuration describes, and that paths alone would not show."""
    return keras_config.stacks(workspace)


def follow(workspace: Workspace, stack: Stack, order: Sequence[StackedLayer]) -> Following:
    following = Following()
    for follower in _FOLLOWERS:
        follower(workspace, stack, order, following)
    return following
