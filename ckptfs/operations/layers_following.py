"""What a model's configuration adds to an edit, such as a new order of its layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptfs.storage import Source


@dataclass
class Following:
    # As in a `Batch`.
    side_files: dict[str, Source | bytes | None] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The new scope of each layer, where the configuration decides that and not the layer's number.
    scopes: Sequence[str] = ()
    # Whether the configuration says how the layers differ, so that no code needs to change for it.
    tells_layers_apart: bool = False
    # Tensors that lie in a layer but serve the whole stack, and so keep their paths.
    staying: Sequence[str] = ()
