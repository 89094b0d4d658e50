import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs import formats
from ckptfs.commit.publish import publish
from ckptfs.errors import InvalidName, Refused
from ckptfs.formats.interface import Options
from ckptfs.tensors.arrays import to_array
from ckptfs.tensors.changes import Change
from tests.support import tf_oracle
from tests.support.direct import changes_for, commit, opened, review
from tests.support.tf_objects import GRAPH_KEY, VALUE, assert_restores, attach, moving, program, read_graph, save, under
from tests.support.tf_oracle import tensorflow

ONE, TWO, THREE = np.float32([1, 1]), np.float32([2, 2]), np.float32([3, 3])


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "ckpt")


def shown(prefix):
    return {path: to_array(tensor).tolist() for path, tensor in opened(prefix).tensors.items()}


def test_the_tree_has_the_programs_names_and_neither_the_suffix_nor_the_graph(prefix):
    names = [("a", "w"), ("a.b", "c/d"), (".", ""), ("x", ".ATTRIBUTES"), (".OPTIMIZER_SLOT", "o", "m"), ("a.S",)]
    save(prefix, dict.fromkeys(names, ONE))
    checkpoint = opened(prefix)
    assert set(checkpoint.tensors) == {"a/w", "a.b/c%2Fd", "%2E/%", "x/%2E.ATTRIBUTES", "..OPTIMIZER_SLOT/o/m", "a.S"}
    assert {tensor.key for tensor in checkpoint.tensors.values()} == set(tf_oracle.load(prefix)) - {GRAPH_KEY}
    assert all(checkpoint.naming.key_of(path) == tensor.key for path, tensor in checkpoint.tensors.items())


def test_a_rename_appends_a_graph_and_leaves_the_tensors_where_they_are(prefix, tmp_path):
    save(prefix, {"a/w": ONE, "b": TWO})
    data = tmp_path / "ckpt.data-00000-of-00001"
    before, inode = data.read_bytes(), data.stat().st_ino
    for old, new in [("a/w", "c/d/v"), ("c/d/v", "e"), ("e", "f/g")]:
        assert commit(prefix, move={old: new}).method == "appended"
        assert_restores(prefix, {new: ONE, "b": TWO})
    assert data.read_bytes().startswith(before) and data.stat().st_ino == inode
    assert set(tf_oracle.load(prefix)) == {"f/g" + VALUE, "b" + VALUE, GRAPH_KEY}


@pytest.mark.parametrize("edit", [{"move": {"a/w": "a/v"}}, {"delete": ["a/w"]}])
def test_the_old_program_fails_loudly_after_an_edit(prefix, edit):
    save(prefix, {"a/w": ONE, "a/b": TWO})
    commit(prefix, **edit)
    with pytest.raises(AssertionError):
        program({"a/w": ONE, "a/b": TWO})[0].read(prefix).expect_partial().assert_existing_objects_matched()


def test_a_new_value_leaves_the_graph_alone(prefix):
    save(prefix, {"w": ONE, "v": TWO})
    before = read_graph(prefix)
    commit(prefix, put={"w": np.int64([[5]])})
    assert read_graph(prefix) == before
    assert_restores(prefix, {"w": np.int64([[5]]), "v": TWO})


NAMES = st.sampled_from(["a", "b", "a.b", "c/d"])
POSITIONS = st.lists(NAMES, min_size=1, max_size=3).map(tuple)
EDITS = st.lists(st.tuples(st.sampled_from(["mv", "mv -r", "cp", "rm -r", "add"]), st.integers(0, 99), POSITIONS))


def edited(tree, edits):
    """`tree` maps positions to (origin, value), as a stage does."""
    for number, (op, pick, new) in enumerate(edits):
        choices = sorted({old[:length] for old in tree for length in range(1, len(old) + 1)} if "-r" in op else tree)
        old = choices[pick % len(choices)] if choices else ()
        inside = {at: tree[at] for at in tree if (at[: len(old)] == old if "-r" in op else at == old)}
        if op == "add":
            tree = tree | {new: (None, np.float32(100 + number))}
        elif op == "cp":
            tree = tree | ({new: (None, tree[old][1])} if inside else {})
        else:
            tree = {at: found for at, found in tree.items() if at not in inside}
            tree |= {} if op == "rm -r" else {new + at[len(old) :]: found for at, found in inside.items()}
    return tree


@settings(max_examples=40)
@given(st.sets(POSITIONS, min_size=1, max_size=6), st.lists(st.tuples(POSITIONS, st.integers(0, 99))), EDITS, EDITS)
def test_the_changed_program_restores_after_random_edits(tmp_path_factory, positions, ties, first, second):
    prefix = str(tmp_path_factory.mktemp("random") / "ckpt")
    values = {position: np.float32(number) for number, position in enumerate(sorted(positions))}
    root, variables = program(values)
    for number, (position, pick) in enumerate(ties[:3]):
        target = sorted(variables)[pick % len(variables)]
        shared = variables[target] if pick % 2 else root._lookup_dependency(target[0])
        attach(root, ("tied", str(number), "deep", "er", *position), shared)
    root.write(prefix)
    for edits in (first[:5], second[:5]):
        path = opened(prefix).naming.path
        tree = edited({position: (position, value) for position, value in values.items()}, edits)
        moves = {old: new for new, (old, _) in tree.items() if old and old not in tree and new not in values}
        commit(
            prefix,
            put={path(at): v for at, (old, v) in tree.items() if old != at and at not in moves.values()},
            move={path(old): path(new) for old, new in moves.items()},
            delete=[path(at) for at in values if at not in tree and at not in moves],
        )
        values = {position: value for position, (_, value) in tree.items()}
        assert shown(prefix) == {path(position): value for position, value in values.items()}
        assert_restores(prefix, values)


class TestTiedWeights:
    @pytest.fixture
    def prefix(self, prefix):
        root, variables = program({"enc/emb": ONE, "out/bias": TWO})
        attach(root, "out/kernel", variables["enc/emb"])
        return root.write(prefix)

    def test_the_variable_is_shown_once_and_status_names_its_other_edge(self, prefix):
        assert set(shown(prefix)) == {"enc/emb", "out/bias"}
        assert review(prefix, put={"enc/emb": THREE}).changes[0].notes == ("the same variable as out/kernel",)

    def test_a_rename_moves_only_the_edge_shown(self, prefix):
        commit(prefix, move={"enc/emb": "table"})
        assert_restores(prefix, {"table": ONE, "out/bias": TWO})
        assert_restores(prefix, {"out/kernel": ONE, "out/bias": TWO})

    def test_a_renamed_scope_takes_the_edge_that_is_not_shown(self, prefix):
        commit(prefix, move={"out/bias": "head/bias"})
        assert_restores(prefix, {"head/kernel": ONE, "head/bias": TWO})

    def test_a_deletion_cuts_every_edge(self, prefix):
        commit(prefix, delete=["enc/emb"])
        assert {edge.local_name for node in read_graph(prefix).nodes for edge in node.children} == {"out", "bias"}
        assert_restores(prefix, {"out/bias": TWO})

    def test_removing_a_scope_keeps_what_is_shown_elsewhere(self, prefix):
        commit(prefix, delete=["out/bias"])
        assert_restores(prefix, {"enc/emb": ONE})

    def test_a_new_tensor_at_the_other_edge_unties_them(self, prefix):
        commit(prefix, put={"out/kernel": THREE})
        assert_restores(prefix, {"enc/emb": ONE, "out/kernel": THREE, "out/bias": TWO})

    def test_it_stays_tied_when_it_moves_onto_a_scope(self, prefix):
        commit(prefix, move={"enc/emb": "out"})
        root, variables = program({"out": THREE, "out/bias": THREE})
        root.read(prefix).assert_consumed()
        assert variables["out"].numpy().tolist() == [1, 1]
        (out,) = [edge.node_id for edge in read_graph(prefix).nodes[0].children]
        assert {edge.local_name: edge.node_id for edge in read_graph(prefix).nodes[out].children}["kernel"] == out


def test_copying_a_shared_layer_to_its_other_name_makes_two_layers(prefix):
    root, _ = program({"a/w": ONE})
    root.b = root._lookup_dependency("a")
    root.write(prefix)
    commit(prefix, put={"b/w": TWO})
    assert_restores(prefix, {"a/w": ONE, "b/w": TWO})


def test_lists_and_dictionaries_are_scopes(prefix):
    tf = tensorflow()
    tf.train.Checkpoint(items=[tf.Variable(ONE), tf.Variable(TWO)], by={"a.b/c": tf.Variable(THREE)}).write(prefix)
    commit(prefix, move={"items/1": "by/x.y", "by/a.b%2Fc": "more/0"})
    items, by, more = [tf.Variable(ONE * 0)], {"x.y": tf.Variable(ONE * 0)}, (tf.Variable(ONE * 0),)
    tf.train.Checkpoint(items=items, by=by, more=more).read(prefix).assert_consumed()
    assert [variable.numpy()[0] for variable in (items[0], by["x.y"], more[0])] == [1, 2, 3]


def test_a_variable_that_is_made_after_the_restore_gets_its_value_even_in_a_once_empty_scope(prefix):
    tf = tensorflow()
    tf.train.Checkpoint(w=tf.Variable(ONE), empty=tf.Module()).write(prefix)
    commit(prefix, move={"w": "empty/new/w"})
    root, empty = tf.train.Checkpoint(), tf.Module()
    status = root.read(prefix)
    root.empty = empty
    empty.new = tf.Module()
    empty.new.w = tf.Variable(ONE * 0)
    status.assert_consumed()
    assert empty.new.w.numpy().tolist() == [1, 1]


def test_a_variable_that_is_the_root_can_be_given_a_name(prefix):
    tf = tensorflow()
    tf.train.Checkpoint(root=tf.Variable(1.0)).write(prefix)
    assert list(shown(prefix)) == [".ATTRIBUTES/VARIABLE_VALUE"]
    commit(prefix, move={".ATTRIBUTES/VARIABLE_VALUE": "w"})
    assert_restores(prefix, {"w": np.float32(1)})


class TestOtherState:
    @staticmethod
    def table():
        tf = tensorflow()
        return tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    @pytest.fixture
    def prefix(self, prefix):
        tf, table = tensorflow(), self.table()
        table.insert(["x"], tf.constant([5], tf.int64))
        iterator = iter(tf.data.Dataset.range(9))
        next(iterator)
        return tf.train.Checkpoint(t=table, it=iterator).write(prefix)

    def test_a_table_and_an_iterator_can_be_moved_and_copied(self, prefix):
        tf = tensorflow()
        copies = {new: old for old, new in moving(prefix, "t", "copy").items()}
        commit(prefix, move=moving(prefix, "t", "in/words") | moving(prefix, "it", "data"), put=copies, compact=True)
        root, tables, iterator = tf.train.Checkpoint(), [self.table(), self.table()], iter(tf.data.Dataset.range(9))
        for path, trackable in {"in/words": tables[0], "copy": tables[1], "data": iterator}.items():
            attach(root, path, trackable)
        root.read(prefix).assert_consumed()
        assert [int(table.lookup(tf.constant("x"))) for table in tables] == [5, 5]
        assert int(next(iterator)) == 1

    def test_they_can_be_brought_into_a_checkpoint_that_has_none(self, prefix, tmp_path):
        tf, other = tensorflow(), save(tmp_path / "other", {})
        checkpoint = opened(other)
        changes = [Change("added", path, None, tensor) for path, tensor in opened(prefix).tensors.items()]
        publish(checkpoint.location, checkpoint.write(checkpoint.review(changes).changes, None, False))
        table, iterator = self.table(), iter(tf.data.Dataset.range(9))
        tf.train.Checkpoint(t=table, it=iterator).read(other).assert_consumed()
        assert (int(table.lookup(tf.constant("x"))), int(next(iterator))) == (5, 1)

    def test_they_can_be_removed(self, prefix):
        commit(prefix, delete=under(prefix, "t") + under(prefix, "it"), put={"w": ONE})
        assert_restores(prefix, {"w": ONE})

    @pytest.mark.parametrize(
        "edit",
        [
            {"delete": ["t/.ATTRIBUTES/table-keys"]},
            {"move": {"t/.ATTRIBUTES/table-values": "u/.ATTRIBUTES/table-values"}},
            {"move": {"it/.ATTRIBUTES/ITERATOR_STATE": "state"}},
        ],
    )
    def test_they_cannot_be_taken_apart(self, prefix, edit):
        with pytest.raises(Refused, match=r"Move or remove all of i?t$"):
            commit(prefix, **edit)


def test_a_partitioned_variable_is_one_tensor_and_can_be_renamed(prefix):
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    tf = tensorflow()
    tf.train.Checkpoint(w=ShardedVariable([tf.Variable(ONE), tf.Variable(TWO)])).write(prefix)
    commit(prefix, move={"w": "a/v"})
    assert_restores(prefix, {"a/v": np.float32([1, 1, 2, 2])})


@pytest.mark.parametrize("path", ["a/.ATTRIBUTES/VARIABLE_VALUE", "a/.ATTRIBUTES/b/c", "%2EOPTIMIZER_SLOT", "a%2Eb"])
def test_a_name_that_would_be_shown_elsewhere_is_refused(prefix, path):
    save(prefix, {"w": ONE})
    with pytest.raises(InvalidName):
        opened(prefix).naming.check(path)


def resave(prefix, change):
    tensors = tf_oracle.load(prefix)
    change(tensors)
    tf_oracle.save(prefix, tensors)


def test_unknown_fields_and_variable_names_survive(prefix):
    tf = tensorflow()
    tf.train.Checkpoint(a=tf.train.Checkpoint(w=tf.Variable(ONE, name="my/kernel")), b=tf.Variable(TWO)).write(prefix)
    graph = read_graph(prefix)
    messages = [graph, *(part for node in graph.nodes for part in (node, *node.children, *node.attributes))]
    fields = [b"\xfa\x07\x06field" + bytes([65 + number]) for number in range(len(messages))]
    for message, field in zip(messages, fields, strict=True):
        message.MergeFromString(field)
    resave(prefix, lambda tensors: tensors.update({GRAPH_KEY: graph.SerializeToString()}))
    commit(prefix, move={"a/w": "c/w", "b": "d"})
    assert [field for field in [*fields, b"my/kernel"] if field not in read_graph(prefix).SerializeToString()] == []


class TestInconsistentGraphs:
    @pytest.fixture
    def prefix(self, prefix):
        save(prefix, {"a": ONE, "b": TWO})
        resave(prefix, lambda tensors: tensors.update({"c" + VALUE: tensors.pop("b" + VALUE), "a": THREE}))
        return prefix

    def test_keys_that_the_graph_lacks_are_shown_and_reported(self, prefix):
        assert shown(prefix) == {"a": [1, 1], "c": [2, 2], "untracked/a": [3, 3]}
        missing, ignored = opened(prefix).findings()
        assert "restore will fail: b/" in missing and ignored.endswith("ignore them: untracked/a, c")

    def test_a_copy_repairs_it(self, prefix):
        commit(prefix, put={"b": "c"}, delete=["c", "untracked/a"])
        assert_restores(prefix, {"a": ONE, "b": TWO})

    def test_a_renamed_stray_key_stays_out_of_the_graph(self, prefix):
        assert "restore ignores it" in review(prefix, move={"untracked/a": "x/y"}).changes[0].notes[0]
        commit(prefix, move={"untracked/a": "x/y"})
        assert tf_oracle.load(prefix)["x/y"].tolist() == [3, 3]


def test_the_keys_of_a_registered_saver_are_kept_and_cannot_be_renamed(prefix):
    save(prefix, {"w": ONE})
    graph = read_graph(prefix)
    graph.nodes[0].children.add(local_name="own", node_id=len(graph.nodes))
    graph.nodes.add().registered_saver.name = "Custom.Saver"
    resave(prefix, lambda tensors: tensors.update({GRAPH_KEY: graph.SerializeToString(), "own/table": TWO}))
    with pytest.raises(Refused, match="program's own saver"):
        commit(prefix, move={"own/table": "other"})
    commit(prefix, delete=["w"])
    (edge,) = read_graph(prefix).nodes[0].children
    assert read_graph(prefix).nodes[edge.node_id].registered_saver.name == "Custom.Saver"
    assert shown(prefix) == {"own/table": [2, 2]} and opened(prefix).findings() == []


def test_a_damaged_graph_leaves_values_readable_and_replaceable(prefix, tmp_path):
    save(prefix, {"a/w": ONE})
    data = tmp_path / "ckpt.data-00000-of-00001"
    data.write_bytes(data.read_bytes().replace(b"VARIABLE", b"VARIABLF"))
    assert "object graph cannot be read" in opened(prefix).damage[0]
    commit(prefix, put={"a/w": TWO})
    assert shown(prefix) == {"a/w": [2, 2]} and opened(prefix).damage
    with pytest.raises(Refused, match="--raw"):
        commit(prefix, move={"a/w": "b"})


def test_raw_shows_literal_keys_and_warns_that_the_graph_is_not_kept_up(prefix):
    save(prefix, {"w": ONE})
    raw = formats.open_checkpoint(formats.locate(prefix), Options(raw=True))
    assert set(raw.tensors) == {"w" + VALUE, GRAPH_KEY}
    assert "not kept up" in raw.review(changes_for(raw, move={"w" + VALUE: "v"})).warnings[0]
    assert not raw.review(changes_for(raw, put={GRAPH_KEY: b""})).refusals


def test_a_name_based_checkpoint_refuses_the_graphs_key(prefix):
    tf_oracle.save(prefix, {"w": ONE})
    with pytest.raises(Refused, match="object-based"):
        commit(prefix, move={"w": GRAPH_KEY})
