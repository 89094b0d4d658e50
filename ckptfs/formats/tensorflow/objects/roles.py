"""What the object graph says of each tensor: its role, and the weight that a piece of optimizer state is kept for."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from ckptfs.formats.optimizer_state import Part
from ckptfs.formats.roles import Layer, Role, Structure
from ckptfs.formats.tensorflow.objects.full_names import full_names, keras_layers
from ckptfs.formats.tensorflow.objects.graph import STATE_LIST, WEIGHT_LIST, Graph
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.names import VARIABLE
from ckptfs.formats.tensorflow.objects.optimizer_state import optimizer_state
from ckptfs.tensors.tensor import Tensor


class GraphStructure(Structure):
    has_names = True

    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor]) -> None:
        self._layout, self._tensors = layout, tensors

    def role(self, path: str) -> Role | None:
        return self._layout.role(path)

    def names(self) -> Mapping[str, str]:
        return self._names

    @cached_property
    def _names(self) -> dict[str, str]:
        return full_names(self._layout)

    def model_name(self) -> str | None:
        """Keras 3 begins the name of each weight of a Sequential with the model's."""
        own = (name for path, name in self._names.items() if self.role(path) in (None, "weight"))
        weights = [name.split("/") for name in own if not name.endswith("seed_generator_state")]
        return weights[0][0] if weights and all(name[2:] and name[0] == weights[0][0] for name in weights) else None

    def layers(self) -> list[Layer]:
        return keras_layers(self._layout, self._names)

    def is_in_model(self, path: str) -> bool:
        """An optimizer that has no slots is not recognised in the graph, so a scalar may still be one's."""
        tensor, ending = self._tensors[path], f"/{VARIABLE}"
        is_variable = (tensor.key or "").endswith(ending) and not path.endswith(ending)
        return is_variable and bool(tensor.shape) and self.role(path) != "optimizer"

    def optimizer_state(self) -> dict[str, Part]:
        return optimizer_state(self._layout, self.owners())

    def owners(self) -> dict[str, str]:
        """A newer Keras optimizer's state has keys that are only numbers in a list."""
        graph = self._layout.graph
        if not graph.optimizers:
            return {}
        paths = {place.attribute.node: path for path, place in self._layout.places.items()}
        pairs: list[tuple[int, int]] = []
        for edges in (graph.children[node] for node in graph.optimizers):
            if WEIGHT_LIST in edges:
                pairs += _by_position(graph, edges)
            elif STATE_LIST in edges:
                pairs += _by_full_name(graph, edges)
        return {paths[state]: paths[weight] for state, weight in pairs if state in paths and weight in paths}


def _by_position(graph: Graph, edges: dict[str, int]) -> Iterator[tuple[int, int]]:
    """Keras 3 lists the weights, and each kind of state in the same order."""
    weights = graph.children[edges[WEIGHT_LIST]]
    for name, node in edges.items():
        if name != STATE_LIST:
            yield from ((member, weights[index]) for index, member in graph.children[node].items() if index in weights)


def _by_full_name(graph: Graph, edges: dict[str, int]) -> Iterator[tuple[int, int]]:
    """Keras 2 calls the state of `dense/kernel` `Adam/m/dense/kernel`."""
    weights: dict[str, list[int]] = {}
    full_names_of: dict[int, list[str]] = {}
    for attribute in graph.attributes:
        full_names_of.setdefault(attribute.node, []).append(attribute.full_name)
        if attribute.node in graph.model_routes:
            weights.setdefault(attribute.full_name, []).append(attribute.node)
    for state in graph.children[edges[STATE_LIST]].values():
        for full_name in full_names_of.get(state, ()):
            names = full_name.split("/")
            endings = ("/".join(names[start:]) for start in range(1, len(names)))
            if len(found := next(filter(None, map(weights.get, endings)), [])) == 1:
                yield state, found[0]
