"""The second copies in a SavedModel that Keras 3 exported.

Up to at least Keras 3.12, `export` lists each weight under `variables`, and again as another object, in another order,
under `_all_variables`. `tf.saved_model.load` computes with one and the session loader with the other.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptfs.errors import Damaged
from ckptfs.formats.interface import Copies
from ckptfs.formats.tensorflow.objects.graph import ROOT
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.tensors.tensor import Tensor

_LISTS = ("variables", "_all_variables")


def exported_copies(layout: Layout, tensors: Mapping[str, Tensor]) -> Iterator[Copies]:
    """Copies have one `full_name`, dtype and shape. Values are read only where several weights have all three."""
    graph = layout.graph
    if not graph.edges_from(ROOT).keys() >= set(_LISTS):
        return
    first, second = (set(graph.children[graph.children[ROOT][name]].values()) for name in _LISTS)
    if second <= first:
        return
    names = {attribute.node: attribute.full_name for attribute in reversed(graph.attributes)}
    namesakes: dict[object, tuple[list[str], list[str]]] = {}
    for path, place in layout.places.items():
        node = place.attribute.node
        if (node in first or node in second) and (name := names[node]):
            namesakes.setdefault((name, tensors[path].describe()), ([], []))[node not in first].append(path)
    for originals, copies in namesakes.values():
        if len(originals) > 1 and copies:
            with suppress(Damaged):
                yield from _paired_by_value(originals, copies, tensors)
        if len(originals) == len(copies) == 1:
            yield Copies([*originals, *copies])
        elif originals and copies:
            yield Copies([*originals, *copies], is_certain=False)


def _paired_by_value(originals: list[str], copies: list[str], tensors: Mapping[str, Tensor]) -> Iterator[Copies]:
    """Takes the pairs that it finds out of the lists."""
    for copy in list(copies):
        equal = [path for path in (*originals, *copies) if path != copy and tensors[path].same_as(tensors[copy])]
        if len(equal) == 1 and equal[0] in originals:
            originals.remove(equal[0])
            copies.remove(copy)
            yield Copies([equal[0], copy])
