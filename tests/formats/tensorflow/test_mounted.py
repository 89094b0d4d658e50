import ml_dtypes
import numpy as np

from tests.support import cli, tf_oracle
from tests.support.mounting import control, shell
from tests.support.tf_objects import GRAPH_KEY, VALUE, assert_restores, attach, program, save, slot_optimizer
from tests.support.tf_oracle import bits, tensorflow

ONE, TWO, THREE = np.float32([1, 1]), np.float32([2, 2]), np.float32([3, 3])


def test_shell_commands_edit_an_object_graph(mount, tmp_path):
    root, variables = program({"enc/w": ONE, "enc/b": TWO, "old/w": THREE})
    attach(root, "opt", slot_optimizer(variables.values(), start=10))
    prefix = root.write(f"{tmp_path}/ckpt")
    point = mount(prefix)
    shell("mkdir net; mv enc net/en.coder; cp -r old head; mv old/w.npy v.npy; rm -r opt", point)
    assert ("deleted", "old/w/.OPTIMIZER_SLOT/opt/m") in cli.changes(point)
    shell("rm -r head/w", point)
    control(point, "commit")
    expected = {"net/en.coder/w": ONE, "net/en.coder/b": TWO, "head/w": THREE, "v": THREE}
    assert_restores(prefix, expected)
    assert set(shell("find * -type f", point).split()) == {f"{path}.npy" for path in expected}


def test_narrow_floats_keep_every_bit_through_numpy_and_their_dtype_through_cp(mount, tmp_path):
    tensors = {
        "b": np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16),
        "e": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e5m2),
    }
    prefix = tf_oracle.save(tmp_path / "m", tensors)
    point = mount(prefix)
    for name in tensors:
        shell(f"cp {name}.npy ../{name}.npy; cp ../{name}.npy copy_{name}.npy", point)
        np.save(point / f"{name}.npy", np.load(point / f"{name}.npy")[::-1])
    control(point, "commit")
    expected = {name: value[::-1] for name, value in tensors.items()} | {f"copy_{n}": v for n, v in tensors.items()}
    found = tensorflow().raw_ops.RestoreV2(
        prefix=prefix,
        tensor_names=list(expected),
        shape_and_slices=[""] * 4,
        dtypes=[value.dtype for value in expected.values()],
    )
    assert bits(dict(zip(expected, found, strict=True))) == bits(expected)


def test_raw_shows_literal_keys_and_stored_bytes_and_leaves_the_graph_alone(mount, tmp_path):
    value = ONE.astype(ml_dtypes.bfloat16)
    prefix = save(tmp_path / "ckpt", {"w": value})
    graph, point = tf_oracle.load(prefix)[GRAPH_KEY], mount(prefix, "--raw")
    assert np.load(point / f"w{VALUE}.npy").tobytes() == value.tobytes()
    assert np.load(point / f"{GRAPH_KEY}.npy").dtype.itemsize >= len(graph.item())
    shell(f"mv w{VALUE}.npy v.npy", point)
    control(point, "commit")
    assert bits(tf_oracle.load(prefix)) == bits({"v": value, GRAPH_KEY: graph})


def test_a_saved_model_takes_values_in_place_and_a_rename_only_elsewhere(mount, tmp_path):
    tf = tensorflow()
    module = tf.Module()
    module.w = tf.Variable(ONE)
    tf.saved_model.save(module, tmp_path / "model")
    point = mount(tmp_path / "model")
    np.save(point / "w.npy", TWO)
    control(point, "commit")
    assert tf.saved_model.load(tmp_path / "model").w.numpy().tolist() == [2, 2]
    shell("mv w.npy v.npy", point)
    assert "commit --to" in cli.fails("commit", point)
    cli.ok("commit", point, "--to", tmp_path / "plain")
    assert_restores(tmp_path / "plain", {"v": TWO})
