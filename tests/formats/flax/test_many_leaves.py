"""What spares work in a Flax file of many arrays gives what the general code, and Flax, give."""

import numpy as np
import pytest
from hypothesis import example, given, settings

from ckptfs import CkptfsError, storage
from ckptfs.formats.flax import msgpack
from ckptfs.formats.flax.pytree import PyTree
from ckptfs.tensors.ranges import Memory
from tests.support import cli
from tests.support.mutations import MUTATIONS, mutated


def sample(scope="model", second="b"):
    """Arrays of one size in several shapes, keys that are numbers or long, and values that are not arrays."""
    values = np.arange(6, dtype=np.float32)
    layers = {n: {"up": values.reshape(2, 3) + n, "down": values.reshape(3, 2), "n": np.int32(n)} for n in range(3)}
    wide = {f"a{n}": n for n in range(17)}
    return {scope: {"a": layers, second: {"k" * 40: values, "none": {}, "list": [values, values]}, "wide": wide}}


def packed(tree):
    from flax import serialization

    return serialization.msgpack_serialize(tree, in_place=True)


def read(data):
    try:
        tree, end = msgpack.read_tree(Memory(data), "file")
    except CkptfsError as error:
        return str(error)
    tensors = {keys: (t.describe(), t.key, t.data.read()) for keys, leaf in tree.leaves.items() if (t := leaf.tensor)}
    leaves = [(keys, repr(leaf.value), leaf.packed.read()) for keys, leaf in tree.leaves.items()]
    return tensors, leaves, tree.containers, end


def test_a_file_means_the_same_with_and_without_the_shortcut():
    whole, piece = packed(sample()), np.ones(2, np.float32)
    in_pieces = {"shape": {"0": 4}, "chunks": {0: piece, 1: piece}, "__msgpack_chunked_array__": True}

    @settings(max_examples=400, deadline=None, derandomize=True)
    @given(MUTATIONS.map(lambda mutations: mutated(whole, mutations)))
    @example(whole)
    @example(whole.replace(b"\xa4down", b"\xa2up"))
    @example(packed({"a": piece, "large": in_pieces, "z": piece}))
    @example(packed({"a": 1, "mixed": {0: 1, "a": 2}}))
    @example(b"\x81\xa1a" * 130 + b"\1")
    @example(b"\x81\xa1a" * 2000 + b"\1")
    def check(data):
        found = read(data)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(msgpack._Parser, "_add_map", lambda *arguments: False)
            assert read(data) == found

    check()


def test_a_scope_that_only_moves_is_copied_as_one_range(tmp_path):
    (path := tmp_path / "m.msgpack").write_bytes(packed(sample()))
    tree, _ = msgpack.read_tree(storage.open_file(str(path)), str(path))
    parts = tree.leaves, tree.containers
    leaves, containers = ({("trunk", *keys[1:]): v for keys, v in part.items()} for part in parts)
    assert len(msgpack.tree_bytes(PyTree(leaves, containers)).parts) == 2
    cli.ok("mv", path, "model/b", "model/c")  # which changes a name between two arrays, but not its length
    cli.ok("commit", path)
    assert path.read_bytes() == packed(sample(second="c"))


def test_the_warnings_of_many_lists_come_in_one_order(tmp_path):
    names = [f"list_{letter}" for letter in "abcdefgh"]
    (path := tmp_path / "m.msgpack").write_bytes(packed({name: [{"w": np.ones(1)}] * 2 for name in names}))
    cli.ok("rm", path, "*/0/w")
    warnings = [line for line in cli.ok("status", path).splitlines() if "becomes None" in line]
    assert [line.split()[1].rstrip(":") for line in warnings] == names
