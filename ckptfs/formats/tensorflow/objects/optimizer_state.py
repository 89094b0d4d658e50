"""What the optimizers in an object graph keep in each of their variables, told by the edges that lead there."""

from collections.abc import Mapping

from ckptfs.formats.optimizer_state import AVERAGE, Part, part_named
from ckptfs.formats.tensorflow.objects.graph import STATE_LIST, WEIGHT_LIST
from ckptfs.formats.tensorflow.objects.layout import Layout


def optimizer_state(layout: Layout, owners: Mapping[str, str]) -> dict[str, Part]:
    graph = layout.graph
    paths = {place.attribute.node: path for path, place in layout.places.items()}
    parts: dict[str, Part] = {}
    for edges in (graph.children[node] for node in graph.optimizers):
        for name, child in edges.items():
            part = part_named(name)
            if child in paths:
                # An optimizer from before Keras 2.11 has its settings as variables, and one is called `momentum`.
                is_setting = "iter" in edges and name != "iter" and part.start != 1
                parts[paths[child]] = Part(name, is_setting=True) if is_setting else part
            elif name not in (STATE_LIST, WEIGHT_LIST):
                for path in (
                    paths[node] for at, node in graph.children[child].items() if node in paths and at.isdigit()
                ):
                    # Keras 3, which lists the weights, starts its averages at zero.
                    average = Part(AVERAGE, 0.0 if WEIGHT_LIST in edges else None, average_of=owners.get(path))
                    parts[path] = average if layout.role(path) == "ema" else part
    for slot in graph.slots:
        if slot.name == "rms" and slot.node in paths and "iter" not in graph.children[slot.optimizer]:
            parts[paths[slot.node]] = Part("rms", 1.0)  # TF1's RMSProp, unlike Keras's
    return parts
