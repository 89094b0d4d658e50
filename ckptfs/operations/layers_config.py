"""Where a model's configuration follows a new order of its layers.

Each kind of configuration is one function in `_FOLLOWERS`. What it returns is staged with the tensors, as one step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptfs.formats.stacks import Stack, StackedLayer
from ckptfs.storage import Source
from ckptfs.workspace import Workspace


@dataclass
class Following:
    # As in a `Batch`.
    side_files: dict[str, Source | bytes | None] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The new scope of each layer, where the configuration decides that and not the layer's number.
    scopes: Sequence[str] = ()
    # By a layer's new scope and a tensor's old path, a new path that differs by more than the scope.
    paths: Mapping[tuple[str, str], str] = field(default_factory=dict)


# Given the stack, and its old layers in their new order, each adds to a `Following`. It may raise Refused.
_FOLLOWERS: Sequence[Callable[[Workspace, Stack, Sequence[StackedLayer], Following], None]] = ()


def stacks(workspace: Workspace) -> list[Stack]:
    """Those that a configuration describes, and that paths alone would not show."""
    return []


def follow(workspace: Workspace, stack: Stack, order: Sequence[StackedLayer]) -> Following:
    following = Following()
    for follower in _FOLLOWERS:
        follower(workspace, stack, order, following)
    return following
