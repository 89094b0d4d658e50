"""Whatever a file holds, the outcome is a checkpoint or one of our own errors."""

import contextlib
import tracemalloc

import cramjam
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError, FormatError
from ckptfs.formats.tensorflow import checksum
from ckptfs.formats.tensorflow.objects.graph import CLASSES
from ckptfs.formats.tensorflow.state_file import parse_state
from ckptfs.formats.tensorflow.table import build_table, varint
from ckptfs.storage import Sink
from ckptfs.tensors import limits, npy
from tests.support import tf_oracle
from tests.support.direct import arrays, changes_for, opened
from tests.support.mutations import MUTATIONS, mutated
from tests.support.tf_objects import GRAPH_KEY, attach, program, slot_optimizer
from tests.support.tf_tables import block_of, records_of, rewrite_table, save_v1, table_of

EXAMPLES = settings(max_examples=60)


class Discard(Sink):
    def write(self, data):
        self.position += len(data)


def exercise(path):
    """Read all that is there and rehearse some commits, without touching the disk."""
    try:
        checkpoint = opened(path)
    except CkptfsError:
        return
    checkpoint.findings()
    checkpoint.dead_bytes()
    for name, tensor in checkpoint.tensors.items():
        checkpoint.structure.role(name)
        with contextlib.suppress(CkptfsError):
            npy.view(tensor).read(0, 1 << 16)
    names, target = list(checkpoint.tensors), checkpoint.location.format.successor.target(f"{path}-copy")
    for edits in ({"move": {name: f"x/{name}" for name in names[::2]}}, {"delete": names[1::2], "put": {"y": 1}}):
        for destination in (None, target):
            with contextlib.suppress(CkptfsError):
                review = checkpoint.review(changes_for(checkpoint, **edits))
                if not review.refusals:
                    publication = checkpoint.write(review.changes, destination, False)
                    for output in (*publication.appends, *publication.outputs):
                        output.write(Discard())


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    tf, directory = tf_oracle.tensorflow(), tmp_path_factory.mktemp("originals")
    grid, text = np.ones((2, 2), np.float32), np.array([[b"a"], [b"bc"]], object)
    tensors = [("w", "2 3 -:0,1", grid[:, :1]), ("w", "2 3 -:1,2", grid), ("n", "", np.int64([-1, 300]))]
    tensors += [("s", "2 2 -:0,1", text), ("s", "2 2 -:1,1", text), ("t", "", text)]
    names, slices, values = zip(*tensors, strict=True)
    values = [tf.constant(value) for value in values]
    tf.raw_ops.SaveV2(prefix=f"{directory}/named", tensor_names=names, shape_and_slices=slices, tensors=values)
    save_v1(directory / "v1", tensors)
    root, variables = program({"a/w": np.float32(1), "b": np.float32(2)})
    attach(root, "opt", slot_optimizer(variables.values()))
    attach(root, "a/tied", variables["b"])
    attach(root, "it", iter(tf.data.Dataset.range(2)))
    root.write(f"{directory}/objects")
    return directory


@contextlib.contextmanager
def altered(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


TABLES = st.sampled_from(["named.index", "objects.index", "v1"])


@EXAMPLES
@given(TABLES | st.sampled_from(["named.data-00000-of-00001", "objects.data-00000-of-00001"]), MUTATIONS)
def test_a_file_with_changed_bytes(originals, name, mutations):
    with altered(originals / name, mutated((originals / name).read_bytes(), mutations)):
        exercise(originals / name)


@EXAMPLES
@given(TABLES, MUTATIONS, st.sampled_from(["plain", "before snappy", "after snappy"]))
def test_a_changed_block_behind_a_valid_checksum(originals, name, mutations, when):
    block = block_of(records_of(originals / name))
    steps = [lambda data: mutated(data, mutations), lambda data: bytes(cramjam.snappy.compress_raw(data))]
    for step in {"plain": steps[:1], "before snappy": steps, "after snappy": steps[::-1]}[when]:
        block = step(block)
    with altered(originals / name, table_of(block, when != "plain")):
        exercise(originals / name)


@EXAMPLES
@given(TABLES, st.integers(0, 99), MUTATIONS)
def test_a_changed_record_in_a_valid_table(originals, name, pick, mutations):
    records = records_of(originals / name)
    key, value = records[pick % len(records)]
    with altered(originals / name, build_table((dict(records) | {key: mutated(value, mutations)}).items())):
        exercise(originals / name)


def with_graph(originals, change):
    """The graph is stored again, at the end of the data and with a valid checksum."""
    data, index = originals / "objects.data-00000-of-00001", originals / "objects.index"
    graph = change(opened(index).bundle.read_graph())
    crc = checksum.extend(0, len(graph).to_bytes(4, "little"))
    checked = checksum.mask(crc).to_bytes(4, "little") + graph
    stored, crc = varint(len(graph)) + checked, checksum.mask(checksum.extend(crc, checked))
    fields = b"\x20" + varint(data.stat().st_size) + b"\x28" + varint(len(stored)) + b"\x35" + crc.to_bytes(4, "little")
    with altered(data, data.read_bytes() + stored), altered(index, index.read_bytes()):
        rewrite_table(index, lambda key, value: value + fields if key == GRAPH_KEY.encode() else value)
        exercise(index)
        return opened(index)


@EXAMPLES
@given(MUTATIONS)
def test_a_changed_graph_hides_no_tensor(originals, mutations):
    count = len(opened(originals / "objects").tensors)
    assert len(with_graph(originals, lambda graph: mutated(graph, mutations)).tensors) == count


@EXAMPLES
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=4))
def test_a_rewired_graph_hides_no_tensor(originals, rewirings):
    def rewire(encoded):
        graph = CLASSES["Graph"].FromString(encoded)
        fields = [(edge, "node_id") for node in graph.nodes for edge in node.children]
        slots = [slot for node in graph.nodes for slot in node.slot_variables]
        fields += [(slot, name) for slot in slots for name in ("original_variable_node_id", "slot_variable_node_id")]
        for pick, node in rewirings:
            setattr(*fields[pick % len(fields)], node % len(graph.nodes))
        return graph.SerializeToString()

    checkpoint = with_graph(originals, rewire)
    assert len(checkpoint.tensors) == len(opened(originals / "objects").tensors) and not checkpoint.damage


def test_a_graph_deeper_than_the_limit_is_damage(originals):
    def deepen(encoded):
        graph = CLASSES["Graph"].FromString(encoded)
        graph.nodes.add().CopyFrom(graph.nodes[0])
        for _ in range(limits.DEPTH):
            graph.nodes.add().children.add(local_name=b"d", node_id=len(graph.nodes) - 2)
        graph.nodes[0].Clear()
        graph.nodes[0].children.add(local_name=b"d", node_id=len(graph.nodes) - 1)
        return graph.SerializeToString()

    assert "over the limit" in with_graph(originals, deepen).damage[0]


@EXAMPLES
@given(MUTATIONS)
def test_a_changed_state_file(mutations):
    text = b'model_checkpoint_path: "C:\\\\a\\303\\251-1"\nother { a: [1] }\nlast_preserved_timestamp: 1.5e9\n'
    with contextlib.suppress(FormatError):
        assert isinstance(parse_state(mutated(text, mutations)).latest, str)


def entry(dtype, *lengths, size=0):
    shape = b"".join(b"\x12" + varint(len(varint(n)) + 1) + b"\x08" + varint(n) for n in lengths)
    return b"\x08" + varint(dtype) + b"\x12" + varint(len(shape)) + shape + b"\x28" + varint(size)


HEADER = (b"", b"\x08\x01")
CLAIMS = {
    "shards": build_table([(b"", b"\x08" + varint(limits.SHARDS + 1))]),
    "rank": build_table([HEADER, (b"w", entry(1, *[1] * (limits.RANK + 1)))]),
    "shape": build_table([HEADER, (b"w", entry(1, 1 << 40, 1 << 40))]),
    "negative length": build_table([HEADER, (b"w", entry(1, 2**64 - 1))]),
    "bytes": build_table([HEADER, (b"w", entry(1, 1 << 46, size=1 << 48))]),
    "strings": build_table([HEADER, (b"w", entry(7, 1 << 46, size=4))]),
    "variant": build_table([HEADER, (b"w", entry(21, size=1 << 48))]),
    "key": build_table([HEADER, (b"k" * (limits.KEY_BYTES + 1), entry(1, 0))]),
    "depth": build_table([HEADER, (b"k/" * limits.DEPTH, entry(1, 0))]),
    "snappy": table_of(varint(limits.BLOCK_BYTES - 1) + b"\0x", compression=1),
    "record": table_of(b"\0" + varint(1 << 40) + varint(1 << 40) + block_of([])),
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_huge_claim_is_refused_without_making_room_for_it(tmp_path, claim):
    (tmp_path / "m.index").write_bytes(CLAIMS[claim])
    (tmp_path / "m.data-00000-of-00001").write_bytes(bytes(8))
    tracemalloc.start()
    with pytest.raises(CkptfsError):
        arrays(tmp_path / "m")
    retained, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - retained < 2 << 20


@pytest.mark.parametrize(("name", "limit"), [("m.index", limits.INDEX_BYTES), ("checkpoint", limits.STATE_FILE_BYTES)])
def test_a_huge_file_is_refused_unread(tmp_path, name, limit):
    with (tmp_path / name).open("wb") as file:
        file.write(b"model_checkpoint_path")
        file.truncate(limit + 1)
    with pytest.raises(FormatError, match="over the limit"):
        opened(tmp_path / name)
