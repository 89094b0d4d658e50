"""The compact forms of the staged tree, against plain sets and dicts."""

import itertools
import random

from ckptfs.stage.nodes import Node, Stored, unedited
from ckptfs.stage.table import NodeTable
from ckptfs.stage.tree import Tree
from ckptfs.tensors.paths import ancestors, is_ordinary, leaf, parent, unusual

SCOPES = ["/".join(parts) for depth in (1, 2, 3) for parts in itertools.product("ab", repeat=depth)]


def test_a_tree_has_the_directories_of_its_files():
    rng, tree, files = random.Random(0), Tree([]), set()
    names = ["w.npy", *(f"{scope}/{file}" for scope in SCOPES for file in ("w.npy", "notes", ""))]
    for _ in range(600):
        if rng.random() < 0.4:
            files.add(name := rng.choice(names))
            tree.add(name)
        else:
            files.discard(name := rng.choice([*files, *files, *rng.sample(names + SCOPES, 3)]))
            tree.remove(name)
        directories = {"", *(scope for name in files for scope in ancestors(name))}
        assert set(filter(tree.is_directory, ["", *SCOPES, *names])) == directories
        for scope in directories:
            inside = {leaf(name): name in directories for name in files | directories if parent(name) == scope}
            inside.pop("", None)
            assert tree.children(scope) == inside and tree.is_empty(scope) == (not inside)
            assert sorted(tree.files_under(scope)) == sorted(n for n in files if n.startswith(scope and scope + "/"))


def test_a_table_of_nodes_works_like_a_dict():
    rng, table, expected = random.Random(0), NodeTable(), {}
    names = ["a.npy", "a", "a.npz", "a/b.npy", "a/.b.npy", "a.npy.npy", "\0meta/a\0"]
    nodes = [None, unedited("a"), unedited("b"), Node(Stored("a")), Node(Stored("a"), "a", "float16")]
    for _ in range(500):
        some = {name: rng.choice(nodes) for name in rng.sample(names, 2)}
        table.drop(NodeTable.of(some))
        expected = {name: node for name, node in expected.items() if name not in some}
        if rng.random() < 0.5:
            table.add(NodeTable.of(some))
            expected |= some
        name = rng.choice(names)
        table[name] = expected[name] = rng.choice(nodes)
        assert dict(table.items()) == {name: table[name] for name in table} == expected
        assert len(table) == len(expected) and {name for name in names if name in table} == set(expected)


def test_unusual_paths_are_those_that_are_not_ordinary():
    paths = ["a", "a/b:0", "", "/a", "a/", "a//b", "a.b", "é", "a\n", "a" * 250, "a" * 251]
    for some in itertools.chain([()], itertools.product(paths, repeat=2)):
        assert unusual(some) == [path for path in some if not is_ordinary(path)]
