"""What a format can tell about the purpose of its tensors. Where it tells nothing, `role_names` goes by the name."""

from collections.abc import Mapping
from typing import Literal

Role = Literal["weight", "optimizer", "ema", "counter", "other"]


class Structure:
    """What a checkpoint's object graph, nesting or layout says of its stored tensors. This base says nothing."""

    def role(self, path: str) -> Role | None:
        return None

    def is_in_model(self, path: str) -> bool:
        """Whether it is certain that no optimizer holds the tensor, whatever its name suggests."""
        return False

    def owners(self) -> Mapping[str, str]:
        """For optimizer state that is not named after its variable, that variable. A weight maps to itself."""
        return {}

    def ties(self) -> list[list[str]]:
        """Each group of paths that name one and the same tensor."""
        return []
