"""The short ways through an object graph give what the general ones do."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import FormatError
from ckptfs.formats.tensorflow.bundle import write_graph
from ckptfs.formats.tensorflow.objects.graph import CLASSES, Graph, position_of
from ckptfs.formats.tensorflow.objects.layout import Layout
from ckptfs.formats.tensorflow.objects.names import Address, ObjectNaming
from ckptfs.formats.tensorflow.objects.plan import GraphPlan
from ckptfs.formats.tensorflow.objects.renamed_edge import RenamedEdge
from ckptfs.formats.tensorflow.objects.rewrite import rewrite
from ckptfs.formats.tensorflow.strings import write_strings
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.ranges import Collector, Concatenation, Zeros
from ckptfs.tensors.strings import ListedStrings
from ckptfs.tensors.tensor import Tensor

SLOT = "net/a/w/.OPTIMIZER_SLOT/opt/m"
VARIABLES = {4: "net/a/w", 6: "net/list/0/w", 7: "net/a/" + "b" * 120, 9: SLOT}
EDGES = {
    0: {"net": 1, "opt": 8, "head": 10},
    1: {"a": 2, "list": 3},
    2: {"w": 4, "b" * 120: 7},
    3: {"0": 5},
    5: {"w": 6},
    10: {"tied": 4},
}
KEYS = {node: f"{path}/.ATTRIBUTES/VARIABLE_VALUE" for node, path in VARIABLES.items()}
TENSORS = {path: Tensor(DTYPES["float32"], (), Zeros(4), KEYS[node]) for node, path in VARIABLES.items()}


def encoded_graph():
    graph = CLASSES["Graph"]()
    for number in range(11):
        node = graph.nodes.add(has_checkpoint_values={"value": True})
        for name, child in EDGES.get(number, {}).items():
            node.children.add(node_id=child, local_name=name.encode())
        if number in KEYS:
            node.attributes.add(name=b"VARIABLE_VALUE", full_name=b"w", checkpoint_key=KEYS[number].encode())
    graph.nodes[8].slot_variables.add(original_variable_node_id=4, slot_name=b"m", slot_variable_node_id=9)
    return graph.SerializeToString()


GRAPH = encoded_graph()
LAYOUT = Layout(Graph.parse(GRAPH), list(KEYS.values()), ObjectNaming())


def moved(old, new):
    inside = (path for path in TENSORS if path.startswith(f"{old}/"))
    return [Change("renamed", new + path[len(old) :], path, TENSORS[path]) for path in inside]


@pytest.mark.parametrize(("old", "new"), [("net", "trunk"), ("net/a", "net/c"), ("net/list", "net/items")])
@pytest.mark.parametrize("batch_bytes", [1, 100, 10_000])
def test_a_renamed_edge_gives_the_graph_and_the_notes_of_a_full_plan(old, new, batch_bytes, monkeypatch):
    monkeypatch.setattr("ckptfs.formats.tensorflow.objects.graph._BATCH_BYTES", batch_bytes)
    changes = moved(old, new)
    edge, plan = RenamedEdge.find(LAYOUT, TENSORS, changes), GraphPlan(LAYOUT, TENSORS, changes)
    short, full = Graph.parse(renamed := edge.rewrite(GRAPH)), Graph.parse(rewrite(plan, GRAPH))
    assert (short.children, short.attributes, short.slots) == (full.children, full.attributes, full.slots)
    assert (edge.with_notes(), [], []) == (plan.changes, plan.warnings, plan.refusals)
    assert edge.lost(renamed) == []
    assert edge.lost(GRAPH) == [change.path for change in changes]


@pytest.mark.parametrize(
    "changes",
    [moved("net", "trunk")[:-1], moved("net", "head"), moved("net/list/0", "net/list/1"), moved("net/a", "top/a")],
    ids=["a slot stays", "the name is taken", "an item of a list", "another parent"],
)
def test_other_moves_get_a_full_plan(changes):
    assert RenamedEdge.find(LAYOUT, TENSORS, changes) is None


@pytest.mark.parametrize(("old", "new"), [("net", "trunk"), ("net/list", "net/items")])
def test_a_graph_of_plain_variables_is_renamed_without_finding_their_places(old, new):
    message = CLASSES["Graph"].FromString(GRAPH)
    message.nodes[8].Clear(), message.nodes[9].Clear(), message.nodes[10].Clear()
    encoded, tensors = message.SerializeToString(), {path: TENSORS[path] for path in TENSORS if path != SLOT}
    layout = Layout(Graph.parse(encoded), [tensor.key for tensor in tensors.values()], ObjectNaming())
    changes = [change for change in moved(old, new) if change.origin != SLOT]
    edge = RenamedEdge.find(layout, tensors, changes)
    renamed = edge.rewrite(encoded)
    assert (layout.paths, edge.lost(renamed), edge.with_notes()) == (list(tensors), [], changes)
    assert not any(map(layout.role, tensors)) and "places" not in vars(layout)
    assert edge.lost(encoded) == [change.path for change in changes]
    short, full = Graph.parse(renamed), Graph.parse(rewrite(GraphPlan(layout, tensors, changes), encoded))
    assert (short.children, short.attributes) == (full.children, full.attributes)


def test_a_key_that_spells_the_new_name_gets_a_full_plan():
    stray = Tensor(DTYPES["float32"], (), Zeros(4), "trunk/x/.ATTRIBUTES/VARIABLE_VALUE")
    layout = Layout(Graph.parse(GRAPH), [*KEYS.values(), stray.key], ObjectNaming())
    assert RenamedEdge.find(layout, {**TENSORS, "trunk/x": stray}, moved("net", "trunk")) is None


def test_a_renamed_edge_keeps_the_fields_that_are_not_known():
    unknown = b"\x7a\x03abc"
    edge = RenamedEdge.find(LAYOUT, TENSORS, moved("net", "trunk"))
    assert edge.rewrite(GRAPH + unknown) == edge.rewrite(GRAPH) + unknown


@pytest.mark.parametrize("big_endian", [False, True])
def test_a_graph_is_written_as_any_other_string(big_endian):
    short, full = Collector(), Collector()
    assert write_graph(short, GRAPH, big_endian) == write_strings(full, ListedStrings([GRAPH]), big_endian)
    assert Concatenation(short.parts).read() == Concatenation(full.parts).read()


def parsed(encoded):
    try:
        return Graph.parse(encoded)
    except FormatError as error:
        return str(error)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, len(GRAPH) - 1), st.integers(0, 255), max_size=2))
def test_usual_nodes_are_read_as_protobuf_reads_them(mutations):
    encoded = bytes(mutations.get(index, byte) for index, byte in enumerate(GRAPH))
    at_once = mock.patch("ckptfs.formats.tensorflow.objects.graph.batches", lambda whole: [whole])
    with at_once, mock.patch.object(Graph, "_add_usual", return_value=False):
        expected = parsed(encoded)
    with mock.patch("ckptfs.formats.tensorflow.objects.graph._BATCH_BYTES", 50):
        assert parsed(encoded) == expected


NAMES = st.sampled_from(["a", "b", "a.b", "a/b", "", "é", "c" * 125, "c" * 251, "iter", "decay"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(NAMES, st.integers(0, 5), max_size=3), min_size=6, max_size=6), st.data())
def test_plain_paths_are_where_following_the_keys_leads(children, data):
    message = CLASSES["Graph"]()
    for edges in children:
        message.nodes.add(children=[{"node_id": node, "local_name": name.encode()} for name, node in edges.items()])
    routes = Graph.parse(message.SerializeToString()).routes
    for number in data.draw(st.sets(st.integers(0, 5), min_size=1)):
        node = message.nodes[number]
        position = data.draw(st.none() | st.lists(NAMES, max_size=2)) or position_of(number, routes) or ()
        node.attributes.add(name=b"VARIABLE_VALUE", checkpoint_key=Address(tuple(position)).key().encode())
    graph = Graph.parse(message.SerializeToString())

    def places():
        layout = Layout(graph, sorted({attribute.key for attribute in graph.attributes}), ObjectNaming())
        roles = [layout.role(path) for path in layout.paths]
        return layout.paths, layout.untracked, roles, [(p.address, p.attribute) for p in layout.places.values()]

    with mock.patch("ckptfs.formats.tensorflow.objects.layout._plain_paths", return_value=[None] * len(children)):
        expected = places()
    assert places() == expected
