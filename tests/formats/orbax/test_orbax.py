"""Orbax writes, ckptfs reads and edits, and Orbax restores."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from ckptfs.formats import compressed
from ckptfs.formats.orbax import zarr
from tests.support import cli, jax_oracle, staging
from tests.support.jax_oracle import flat, load_orbax, orbax, restore, save_tree
from tests.support.tf_oracle import bits

LAYOUTS = {
    "ocdbt-2": {},
    "ocdbt-3": {"use_zarr3": True},
    "files-2": {"use_ocdbt": False},
    "files-3": {"use_ocdbt": False, "use_zarr3": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
every_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


def sharded(value, *axes):
    orbax()
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    return jax.device_put(value, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))


def mixed_tree():
    chance = np.random.default_rng(0)
    return {
        "grid": sharded(chance.random((40, 60), np.float32), "x", "y"),
        "rows": sharded(chance.random((8, 300), np.float32), "x"),
        "half": chance.random((3, 5)).astype(ml_dtypes.bfloat16),
        "layers": [{"w": np.arange(4) + n} for n in range(3)],
        "flags": np.array([True, False]),
        "step": 7,
        "note": "first",
        "nothing": None,
    }


def shown(path):
    with ckptfs.open(path) as checkpoint:
        return bits(dict(checkpoint))


def commit(path, *edits, flags=()):
    for verb, *words in edits:
        cli.ok(verb, path, *words)
    return cli.data("commit", path, *flags)


@every_layout
def test_every_edit_restores_in_orbax_and_can_be_rolled_back(tmp_path, options):
    expected = flat(tree := mixed_tree())
    path = save_tree(tmp_path / "ck", tree, **options)
    assert shown(path) == bits(expected) and cli.data("check", path)["findings"] == []
    for edits in [
        {"move": {"grid": "moved/grid"}},
        {"put": {"rows": np.ones((3, 7), np.float32), "step": np.int64(9)}},
        {"move": {"moved/grid": "rows", "rows": "moved/grid"}, "put": {"new": np.complex64([1j])}},
        {"delete": ["half", "layers/2/w"]},
    ]:
        staging.stage(path, **edits)
        cli.ok("commit", path, "--backup")
        after = staging.edited(expected, **edits)
        assert bits(load_orbax(path)) == shown(path) == bits(after)
        cli.ok("rollback", path, "--no-backup")
        assert bits(load_orbax(path)) == bits(expected)
        staging.stage(path, **edits)
        cli.ok("commit", path)
        expected = after
    cli.ok("commit", path, "--to", tmp_path / "copy")
    cli.ok("commit", path, "--compact")
    for place in (path, tmp_path / "copy"):
        restored = restore(place)
        assert bits(flat(restored)) == bits(expected) and cli.data("check", place)["findings"] == []
        assert (restored["step"], restored["note"], restored["nothing"]) == (9, "first", None)
        assert isinstance(restored["layers"], list) and restored["rows"].sharding == tree["grid"].sharding
    commit(path, ("zero", "rows"), flags=("--to", tmp_path / "copy", "--overwrite"))
    assert not load_orbax(tmp_path / "copy")["rows"].any()


def test_a_rename_moves_no_data_and_compact_frees_what_was_deleted(tmp_path):
    big = np.random.default_rng(0).random((2, 100_000), np.float32)
    path = save_tree(tmp_path / "ck", {"a": big[0], "b": big[1]})

    def size():
        return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())

    assert commit(path, ("mv", "a", "c"), ("cp", "b", "e"))["bytes"] < 10_000
    commit(path, ("rm", "c"), flags=["--compact"])
    assert size() < big[0].nbytes + 10_000 and bits(load_orbax(path)) == bits({"b": big[1], "e": big[1]})


@pytest.mark.parametrize("zarr3", [False, True])
def test_small_chunks_with_ragged_edges_and_large_new_values(tmp_path, monkeypatch, zarr3):
    value = np.arange(5 * 12 * 7, dtype=np.int16).reshape(5, 12, 7)
    path = save_tree(tmp_path / "ck", {"w": value}, {"w": orbax().SaveArgs(chunk_byte_size=64)}, use_zarr3=zarr3)
    assert shown(path) == bits({"w": value})
    monkeypatch.setattr(zarr, "NEW_CHUNK_BYTES", 70)
    staging.stage(path, put={"w": -value})
    cli.ok("commit", path)
    assert shown(path) == bits(load_orbax(path)) == bits({"w": -value})


def test_a_store_of_many_levels_is_read(tmp_path):
    import tensorstore

    store = {"driver": "ocdbt", "base": f"file://{tmp_path}/ck/", "config": {"max_decoded_node_bytes": 200}}
    values = {f"layer{number}/w": np.full(3, number, np.int32) for number in range(20)}
    for path, value in values.items():
        spec = {"driver": "zarr", "kvstore": store | {"path": path.replace("/", ".")}, "metadata": {"compressor": None}}
        tensorstore.open(spec, create=True, dtype="int32", shape=[3]).result().write(value).result()
    assert shown(tmp_path / "ck") == bits(values)


@pytest.mark.parametrize(("waiting", "most"), [(32, 4), (1, 16)], ids=["decoders wait", "too many chunks"])
def test_a_sequential_read_does_not_decode_a_chunk_for_every_block(tmp_path, monkeypatch, waiting, most):
    value = np.arange(1 << 23, dtype=np.int32).reshape(2048, -1)
    path = save_tree(tmp_path / "ck", {"w": sharded(value, None, ("x", "y"))})
    data, started, decoder = (
        ckptfs.formats.open_checkpoint(ckptfs.formats.locate(path)).tensors["w"].data,
        [],
        compressed._decoder,
    )
    monkeypatch.setattr(compressed, "_MOST_WAITING", waiting)
    monkeypatch.setattr(compressed, "_decoder", lambda *given: started.append(1) or decoder(*given))
    assert b"".join(data.read(start, 1 << 17) for start in range(0, data.size, 1 << 17)) == value.tobytes()
    assert len(started) <= most


@pytest.mark.parametrize("name", ["opt_state", "optimizer"])
def test_state_in_another_item_follows_if_the_step_is_named_and_is_warned_of_if_not(tmp_path, name):
    state, step = trained_state()[0], tmp_path / "7"
    save_tree(item := step / "params", state["params"])
    save_tree(step / name, state["opt_state"])
    cli.ok("zero", item, "fc/kernel")
    assert not cli.data("status", item)["warnings"]
    cli.ok("mv", item, "head", "top")
    assert f"head/kernel: the optimizer state is in another item of the step ({name})" in cli.ok("status", item)
    cli.ok("discard", item)
    cli.ok("shell", step, "-c", "mv params/head params/top; commit")
    assert {"1/0/mu/top/kernel", "1/0/nu/top/kernel"} <= {key.replace(".", "/") for key in load_orbax(step / name)}


def trained_state():
    orbax()
    import jax
    import optax

    params = {"fc": {"kernel": jax.numpy.ones((2, 3))}, "head": {"kernel": jax.numpy.ones((3, 1))}}
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(0.1))
    _, state = optimizer.update(params, optimizer.init(params), params)
    return {"params": params, "opt_state": state, "key": jax.random.key(3)}, optimizer


def test_optax_state_has_its_role_follows_its_weight_and_is_reset_or_stripped(tmp_path):
    tree, optimizer = trained_state()
    path = save_tree(tmp_path / "ck", tree)
    commit(path, ("mv", "params/head", "params/out"), ("mv", "key", "rng"), ("reset-optimizer",))
    params = {"fc": tree["params"]["fc"], "out": tree["params"]["head"]}
    wanted = {"params": params, "opt_state": optimizer.init(params), "rng": tree["key"]}
    restored = orbax().StandardCheckpointer().restore(path, wanted)
    assert restored["rng"] == tree["key"]
    adam = restored["opt_state"][1][0]
    assert adam.count == 0 and not adam.mu["out"]["kernel"].any() and not adam.nu["fc"]["kernel"].any()
    commit(path, ("strip",))
    assert "opt_state" not in restore(path) and "params" in restore(path)


@pytest.mark.parametrize(
    ("commands", "kept"),
    [
        ("rm -r params/l0; mv params/l1 params/l0; mv params/l2 params/l1", {"l0": 1, "l1": 2}),
        ("mv params/l2 params/l3; mv params/l1 params/l2", {"l0": 0, "l2": 1, "l3": 2}),
        ("rm -r params/l0; mv params/l2 params/l0", {"l0": 2, "l1": 1}),
    ],
)
def test_optax_state_follows_a_weight_that_takes_another_ones_name(tmp_path, commands, kept):
    def state(numbers):
        layers = [{name: {"kernel": np.full(2, n + start)} for name, n in numbers.items()} for start in (0.0, 10.0)]
        return {"params": layers[0], "opt_state": {"mu": layers[1]}}

    path = save_tree(tmp_path / "ck", state({"l0": 0, "l1": 1, "l2": 2}))
    commit(path, *(command.split() for command in commands.split(";")))
    np.testing.assert_equal(restore(path), state(kept))


def test_state_that_went_another_way_than_its_weight_is_warned_of(tmp_path):
    layers = [{f"layers_{n}": {"kernel": np.full(2, n + start)} for n in range(3)} for start in (0.0, 10.0)]
    path = save_tree(tmp_path / "ck", {"params": layers[0], "opt_state": {"mu": layers[1]}})
    cli.ok("layers", path, "--drop", 0)
    assert "warning" not in cli.ok("status", path)
    for old, new in (("layers_0", "x"), ("layers_1", "layers_0"), ("x", "layers_1")):
        cli.ok("mv", path, f"params/{old}", f"params/{new}")
    assert "would resume with other weights' state" in cli.ok("status", path)


def test_a_gap_in_a_list_restores_and_a_clash_of_names_is_refused(tmp_path):
    path = save_tree(tmp_path / "ck", {"l": [np.ones(1), np.ones(2)], "a": {"b": np.ones(3)}})
    cli.ok("rm", path, "l/0")
    assert "becomes None" in cli.ok("status", path)
    cli.ok("commit", path)
    assert restore(path)["l"][0] is None
    staging.stage(path, put={"a.b": np.ones(1)})
    assert "same stored name" in cli.fails("commit", path)


def manager_run(run, steps=(1, 2, 3)):
    args = orbax().args
    options = orbax().CheckpointManagerOptions(best_fn=lambda metrics: -metrics["loss"])
    with orbax().CheckpointManager(run, options=options) as manager:
        for step in steps:
            trees = {item: args.StandardSave({"w": np.full(3, step, np.float32)}) for item in ("params", "extra")}
            items = args.Composite(**trees, config=args.JsonSave({"rate": 0.5}))
            manager.save(step, args=items, metrics={"loss": abs(step - 2.0)})


def restore_step(run, step):
    with orbax().CheckpointManager(run) as manager:
        return manager.restore(step)


def test_a_managers_run_has_steps_that_are_edited_averaged_and_collected(tmp_path):
    manager_run(run := tmp_path / "run")
    shutil.copytree(run / "3", run / "4.orbax-checkpoint-tmp")
    assert [step["step"] for step in cli.data("steps", run)] == [1, 2, 3]
    assert shown(run) == bits({f"{item}/w": np.full(3, 3, np.float32) for item in ("extra", "params")})
    cli.ok("average", run, "--last", "3", "--to", run / "10")
    assert restore_step(run, 10)["params"]["w"].tolist() == [2, 2, 2]
    with ckptfs.open(run / "2") as checkpoint:
        checkpoint.meta["config/rate"] = 0.25
        checkpoint.move("extra/w", "params/v")
        checkpoint["extra/u"] = np.ones(2)
        checkpoint.commit(backup=True)
    restored = restore_step(run, 2)
    assert (restored["config"], set(restored["params"]), set(restored["extra"])) == ({"rate": 0.25}, {"v", "w"}, {"u"})
    cli.ok("rollback", run / "2")
    assert restore_step(run, 2)["config"] == {"rate": 0.5} and set(restore_step(run, 2)["extra"]) == {"w"}
    cli.ok("gc", run, "--keep-last", "1", "--keep-best", "1", "--apply")
    assert [name for name in ("1", "2", "3", "10") if (run / name).exists()] == ["2", "10"]


def test_strings_and_custom_metadata_are_edited(tmp_path):
    path = save_tree(tmp_path / "ck", {"w": np.ones(2), "note": "old"})
    with ckptfs.open(path) as checkpoint:
        checkpoint.meta["note"], checkpoint.meta["s/more"] = "new", "text"
        checkpoint.meta["_CHECKPOINT_METADATA/custom_metadata"] = {"by": "me"}
        checkpoint.commit()
    assert (restore(path)["note"], restore(path)["s"]) == ("new", {"more": "text"})
    assert orbax().PyTreeCheckpointer().metadata(path).custom_metadata == {"by": "me"}


def test_it_converts_to_and_from_other_formats(tmp_path):
    path = save_tree(tmp_path / "ck", jax_oracle.nested(values := staging.values()))
    cli.ok("convert", path, tmp_path / "m.safetensors")
    cli.ok("convert", tmp_path / "m.safetensors", tmp_path / "back", "--format", "orbax")
    assert bits(load_orbax(tmp_path / "back")) == bits(values)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert "other files" in cli.fails("commit", path, "--to", tmp_path / "mine", "--overwrite")


@pytest.mark.parametrize("name", ["orbax-ocdbt-direct", "orbax-v1-composite", "orbax-zarr2-aggregate-some"])
def test_real_checkpoints_are_read_and_edited(corpus, tmp_path, name):
    path = shutil.copytree(corpus(name), tmp_path / "ck", copy_function=shutil.copyfile)
    for directory in (path, *filter(Path.is_dir, path.rglob("*"))):
        directory.chmod(0o755)
    tree = path / "state" if "composite" in name else path
    old = load_orbax(tree)
    assert shown(path) == bits(old)
    last = sorted(old)[-1]
    staging.stage(path, **(edits := {"move": {"a": "z"}, "put": {last: old[last] + 1}}))
    cli.ok("commit", path, "--to", tmp_path / "copy")
    cli.ok("commit", path)
    assert bits(load_orbax(tree)) == shown(tmp_path / "copy") == bits(staging.edited(old, **edits))


def test_a_store_with_no_list_of_leaves_is_read_by_its_keys(corpus):
    assert shown(corpus("orbax-no-metadata")) == shown(corpus("orbax-ocdbt-direct"))


def test_what_is_missing_or_unlisted_is_found_and_never_dropped(tmp_path):
    path = Path(save_tree(tmp_path / "ck", {name: np.ones(3) for name in "abc"}, use_ocdbt=False))
    fields = json.loads((path / "_METADATA").read_text())
    del fields["tree_metadata"]["('c',)"]
    (path / "_METADATA").write_text(json.dumps(fields))
    assert "does not list" in cli.run("convert", path, tmp_path / "m.npz").out
    cli.ok("commit", path, "--to", tmp_path / "copy")
    assert (tmp_path / "copy/c/0").exists()
    (path / "a/0").unlink()
    (path / "b/0").write_bytes((path / "b/0").read_bytes()[:-3])
    report = cli.run("check", path).out
    assert all(words in report for words in ("chunk 0 is missing", "does not decompress", "not listed"))


def test_a_mount_serves_and_saves_arrays(tmp_path, mount):
    tree = mixed_tree()
    point = mount(path := save_tree(tmp_path / "ck", tree))
    np.save(point / "grid.npy", 2 * np.load(point / "grid.npy"))
    (point / "layers").rename(point / "blocks")
    cli.ok("commit", point)
    restored = restore(path)
    assert (restored["grid"] == 2 * tree["grid"]).all() and restored["blocks"][2]["w"].tolist() == [2, 3, 4, 5]
