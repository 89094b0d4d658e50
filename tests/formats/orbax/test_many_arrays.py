"""What spares work in a tree of many arrays gives what the general code, and Orbax, give."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ckptfs
from ckptfs import CkptfsError, formats, storage
from ckptfs.formats.orbax import checkpoint, folder, listing, switch, tree
from ckptfs.formats.orbax.folder import Folder
from ckptfs.formats.orbax.layout import METADATA
from ckptfs.formats.orbax.ocdbt import Stored
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.tensors.ranges import Memory
from tests.support import cli, staging
from tests.support.jax_oracle import flat, load_orbax, orbax, save_tree
from tests.support.mutations import MUTATIONS, mutated
from tests.support.tf_oracle import bits


def sample():
    """With names that sort between another's keys, and that need escapes."""
    names = ["a", "a-b", "a0", "é'\"\\", "z"]
    model = {name: np.arange(3) + number for number, name in enumerate(names)}
    large = np.random.default_rng(0).random(300)
    return {"model": model, "list": [np.ones(2), None, {"w": large}], "step": 7, "text": "kept"}


@pytest.fixture
def small_batches(monkeypatch):
    for module, name, size in [(tree, "_BATCH", 2), (listing, "_BATCH", 2), (listing, "_BLOCK_BYTES", 400)]:
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(folder, "_LARGEST_PLAIN", 0)


def read(text):
    try:
        entries, lists, head, fields = listing.read_listing(Folder("ck", {METADATA: Memory(text)}))
    except (CkptfsError, KeyError, TypeError, ValueError, AttributeError) as error:
        return type(error)
    return repr((entries, lists, fields, json.loads(listing.metadata_file(head, fields).read())))


def test_a_list_of_leaves_means_the_same_with_and_without_the_shortcut(tmp_path, small_batches):
    whole = Path(save_tree(tmp_path / "ck", sample()), METADATA).read_bytes()
    assert listing._read_as_usually_spelled(Memory(whole))
    assert read(json.dumps(json.loads(whole), indent=1).encode()) == read(whole)

    @settings(max_examples=400, deadline=None, derandomize=True)
    @given(MUTATIONS.map(lambda mutations: mutated(whole, mutations)))
    @example(whole.replace(b"('step',)", b"('te\\u0078t',)"))
    @example(whole.replace(b'"key": "step"', b'"key": "text"'))
    @example(whole.replace(b'"key": "step"', b'"key": "}, {"'))
    @example(whole[:-1] + b', "tree_metadata": {}}')
    @example(whole[: whole.index(b', "use_ocdbt"')] + b"}")
    @example(whole[: whole.index(b'"use_ocdbt"')] + b"}")
    def check(text):
        found = read(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(listing, "_read_as_usually_spelled", lambda file: None)
            assert read(text) == found

    check()


def test_the_json_files_are_written_as_orbax_writes_them(tmp_path, small_batches):
    orbax()
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    on_mesh = jax.device_put(np.ones((2, 2)), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
    model = jax.device_put(sample()["model"]) | {"zz_key": jax.random.key(0), "zz_mesh": on_mesh}
    path = Path(save_tree(tmp_path / "ck", sample() | {"model": model}))

    def contents():
        notes = json.loads((path / "array_metadatas/process_0").read_text())["array_metadatas"]
        return (path / METADATA).read_text(), json.loads((path / "_sharding").read_text()), sorted(map(repr, notes))

    before = contents()
    for names in (("model", "trunk"), ("trunk", "model")):
        cli.ok("mv", path, *names)
        cli.ok("commit", path)
    assert contents() == before


def test_the_fingerprint_of_plain_zarr_is_the_one_that_stages_have_stored(tmp_path):
    orbax()
    import jax

    path = Path(save_tree(tmp_path / "ck", {"w": jax.device_put(np.ones(2)), "text": "kept"}, use_ocdbt=False))
    names = [METADATA, "_sharding", "_strings.json", "array_metadatas/process_0", "w/.zarray", "w/0"]
    versions = [storage.open_file(str(path / name)).version for name in names]
    expected = hashlib.sha256(ascii(versions).encode() + (path / METADATA).read_bytes()).hexdigest()
    assert formats.open_checkpoint(formats.locate(str(path))).fingerprint == expected


def facts(found):
    """All that decides the steps of a commit."""

    def place(value):
        return (value.name, value.start, value.read()) if isinstance(value, Stored) else value

    leaves = {name: (dict(leaf.entry), leaf.value, leaf.sharding) for name, leaf in found.by_name.items()}
    arrays = {name: (array.form.keys, list(map(place, array.stored))) for name, array in found.arrays.items()}
    others = {key: place(value) for key, value in found.values.others.items()}
    store = found.store.version, found.store.used_bytes(), found.store.only_node, found.own_files()
    return set(found.pytree.leaves), found.pytree.containers, leaves, arrays, others, store, found.fields


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_commit_knows_its_new_tree_as_reading_it_would(tmp_path, monkeypatch, small_batches, zarr3):
    path, expected = save_tree(tmp_path / "ck", sample(), use_zarr3=zarr3), flat(sample())
    real, compared = checkpoint.switch, []

    def comparing(place, old, new, *rest):
        reread = tree.Tree(Folder(place.directory, {name: new.folder[name] for name in new.folder.names}), METADATA)
        compared.append(facts(new.trees[""]) == facts(reread))
        return real(place, old, new, *rest)

    monkeypatch.setattr(checkpoint, "switch", comparing)
    monkeypatch.setattr(checkpoint, "Tree", None)  # with which it would read its own output
    for edits, flags in [
        ({"move": {"model/a": "b", "model/z": "0"}, "put": {"new": np.arange(500)}}, []),
        ({"move": {"b": "0", "0": "y"}, "delete": ["model/a0"]}, ["--compact"]),
    ]:
        staging.stage(path, **edits)
        cli.ok("commit", path, *flags)
        expected = staging.edited(expected, **edits)
    assert compared == [True, True] and bits(load_orbax(path)) == bits(expected)


def stored(path):
    import tensorstore

    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()
    return {key: store.read(key).result().value for key in store.list().result()}


def test_the_passing_store_has_the_old_and_the_new_keys_also_as_two_nodes(tmp_path, monkeypatch):
    path = save_tree(tmp_path / "ck", {"m": sample()})
    real, built = switch.index_of, []
    monkeypatch.setattr(switch, "index_of", lambda *arguments: built.append(1) or real(*arguments))
    for old, new, is_built in [("m", "z", False), ("z", "a", False), ("a/model", "a/trunk", True)]:
        opened, before = formats.open_checkpoint(formats.locate(path)), stored(path)
        moved = (key for key in opened.tensors if key.startswith(old))
        changes = [Change("renamed", new + key.removeprefix(old), key, opened.tensors[key]) for key in moved]
        publication, passing = opened.write(changes, None, False), shutil.copytree(path, tmp_path / f"before {new[-1]}")
        assert bool(built) == is_built
        for output in (*publication.before, *(output for output in publication.outputs if output.name != METADATA)):
            (passing / output.name).parent.mkdir(exist_ok=True)
            (passing / output.name).write_bytes(output.source.read())
        with ckptfs.open(path) as first, ckptfs.open(passing) as second:
            assert bits(dict(first)) == bits(dict(second))
        cli.ok("mv", path, old, new)
        cli.ok("commit", path)
        assert stored(passing) == before | stored(path)


def test_batches_of_keys_are_in_order_and_a_later_layer_counts(small_batches):
    class Array:
        def __init__(self, stored):
            self.form, self.stored, self.endings = self, stored, [b"/.z", b"/c/0"]

    names = st.text("a/.0é\udc80", min_size=1, max_size=3).filter(lambda name: "/." not in name)
    arrays = st.dictionaries(names, st.tuples(st.binary(max_size=1), st.none() | st.binary(max_size=1)).map(Array))
    others = st.dictionaries(names | names.map("{}/c/0".format), st.binary(max_size=1))

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.lists(st.builds(tree.Values, arrays, others), min_size=1, max_size=2))
    def check(layers):
        whole = {}
        for layer in layers:
            whole |= layer.others
            for name, array in layer.arrays.items():
                whole[f"{name}/.z"], whole[f"{name}/c/0"] = array.stored
        expected = sorted((key.encode(errors="surrogateescape"), v) for key, v in whole.items() if v is not None)
        assert [pair for batch in tree.in_batches(*layers) for pair in sorted(batch.items())] == expected

    check()


def test_an_array_is_kept_beside_a_none_of_the_same_stored_name(tmp_path):
    path = save_tree(tmp_path / "ck", {"a": {"b": np.ones(2)}, "a.b": None, "c": np.zeros(2)})
    for old, new in (("c", "d"), ("a/b", "e")):
        cli.ok("mv", path, old, new)
        cli.ok("commit", path)
    assert bits(load_orbax(path)) == bits({"e": np.ones(2), "d": np.zeros(2)})


@pytest.mark.parametrize("limit", [(folder, "_LARGEST_JSON"), (limits, "BLOCK_BYTES")], ids=["list", "store"])
def test_an_index_that_could_not_be_read_again_is_not_written(tmp_path, monkeypatch, limit):
    path = save_tree(tmp_path / "ck", {"a": np.ones(2)})
    with ckptfs.open(path) as opened:
        opened.move("a", "/".join(["long" * 50] * 6))
        monkeypatch.setattr(*limit, 1000)
        with pytest.raises(CkptfsError, match="over the limit"):
            opened.commit()
        opened.discard()
    assert list(load_orbax(path)) == ["a"]
