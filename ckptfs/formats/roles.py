"""What a format can tell about the purpose of its tensors. Where it tells nothing, `role_names` goes by the name."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ckptfs.formats.optimizer_state import Part

Role = Literal["weight", "optimizer", "ema", "counter", "other"]


class Layer(NamedTuple):
    """One layer of a model, as the checkpoint stores it."""

    # The path that its tensors are under, if it has any.
    scope: str
    # The scope of the list that it is in, such as `layers`. A nested model has a list of its own.
    within: str
    # These three are None where the file does not tell.
    name: str | None
    class_name: str | None
    # It grows along the list, perhaps with gaps. Without it, only layers of one class are in the model's order.
    number: int | None


class Structure:
    """What a checkpoint's object graph, nesting or layout says of its stored tensors. This base says nothing."""

    # Whether `names` is worth asking.
    has_names = False

    def role(self, path: str) -> Role | None:
        return None

    def is_in_model(self, path: str) -> bool:
        """Whether it is certain that no optimizer holds the tensor, whatever its name suggests."""
        return False

    def owners(self) -> Mapping[str, str]:
        """For optimizer state that is not named after its variable, that variable. A weight maps to itself."""
        return {}

    def names(self) -> Mapping[str, str]:
        """The program's own name for each tensor that has one besides its path, such as `head/kernel`. May be slow."""
        return {}

    def model_name(self) -> str | None:
        """What the program may put in front of those names."""
        return None

    def layers(self) -> list[Layer]:
        """The layers of the model and of the models in it, list by list and in order. May be slow."""
        return []

    def optimizer_state(self) -> Mapping[str, Part]:
        """What the optimizers' tensors are, where it tells more than their names do. May be slow."""
        return {}

    def untrained(self) -> set[str]:
        """The weights that the model does not train, whatever their names: their paths, or their layers' scopes."""
        return set()

    def ties(self) -> list[list[str]]:
        """Each group of paths that name one and the same tensor."""
        return []
