import ml_dtypes
import numpy as np
import pytest

from tests.support import cli, tf_objects, tf_oracle
from tests.support.kinds import every_kind
from tests.support.reports import noise, npz


def resized(tmp_path, tensors, *flags):
    path = tf_oracle.save(tmp_path / "c", tensors)
    cli.ok("resize", path, "w", *flags)
    cli.ok("commit", path)
    return tf_oracle.load(path)


@every_kind
def test_every_format_is_grown_and_cut(tmp_path, kind):
    path = kind.save(tmp_path, {"a/w": noise(3, 4), "a/b": noise(4)})
    cli.ok("resize", path, "a/w", "--axis", 0, "--size", 5)
    assert [row["path"] for row in cli.data("resize", path, "a/w", "--axis", 1, "--size", 2)["others"]] == ["a/b"]
    cli.ok("commit", path)
    assert kind.bits(path) == tf_oracle.bits({"a/w": np.pad(noise(3, 4)[:, :2], [(0, 2), (0, 0)]), "a/b": noise(4)})


@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((3, 4, 5), 1), ((2000, 300), 0), ((2000, 300), 1), ((3, 200_000), 0), ((1, 1), 1)]
)
def test_new_rows_can_be_the_mean_of_the_old(tmp_path, shape, axis):
    old = noise(*shape)
    new = resized(tmp_path, {"w": old}, "--axis", axis, "--size", shape[axis] + 2, "--fill", "mean")["w"]
    kept, added = np.split(new, [shape[axis]], axis)
    np.testing.assert_array_equal(kept, old)
    np.testing.assert_allclose(added, np.repeat(old.mean(axis, "f8", keepdims=True), 2, axis), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_random_rows_resemble_the_old_and_averages_get_them_but_slots_do_not(tmp_path, dtype):
    old = (noise(100, 100) / 4 + 3).astype(dtype)
    tensors = dict.fromkeys(["w", "w/Adam", "w/Adagrad", "w/ExponentialMovingAverage"], old)
    new = resized(tmp_path, tensors, "--axis", 0, "--size", 2000, "--fill", "normal")
    added = {name: value[100:].astype("f8") for name, value in new.items()}
    assert (added["w"].mean(), added["w"].std()) == pytest.approx((3, 0.25), abs=0.01)
    assert len(np.unique(added["w"], axis=0)) == 1900
    np.testing.assert_array_equal(added["w/ExponentialMovingAverage"], added["w"])
    assert (np.unique(added["w/Adam"]), np.unique(added["w/Adagrad"])) == (0, float(old.min()))


def test_slots_in_an_object_graph_restore_at_the_new_size(tmp_path):
    def program(rows, start):
        root, variables = tf_objects.program({"w": noise(rows, 2), "twin": noise(3, 2)})
        root.optimizer = tf_objects.slot_optimizer(variables.values(), start=start)
        return root, variables

    path = program(3, 1)[0].write(str(tmp_path / "c"))
    cli.ok("resize", path, "w", "--axis", 0, "--size", 4)
    cli.ok("commit", path)
    root, variables = program(4, None)
    root.read(path).assert_consumed()
    assert root.optimizer.get_slot(variables["w"], "m").numpy()[:, 0].tolist() == [1, 1, 1, 0]


def test_what_makes_no_sense_stages_nothing(tmp_path):
    path = npz(tmp_path / "c.npz", {"n": np.arange(3), "s": np.array(["a"]), "w": noise(2), "w/Adam": noise(2)})
    assert "no axis 1" in cli.fails("resize", path, "n", "--axis", 1, "--size", 4)
    assert "needs floats" in cli.fails("resize", path, "n", "--axis", 0, "--size", 4, "--fill", "mean")
    assert "only numbers" in cli.fails("resize", path, "s", "--axis", 0, "--size", 4)
    assert "impossible shape" in cli.fails("resize", path, "n", "--axis", 0, "--size", 10**18)
    assert "too large" in cli.fails("resize", path, "n", "--axis", 0, "--size", 10**14)
    assert "already" in cli.ok("resize", path, "n", "--axis", 0, "--size", 3)
    cli.ok("freeze", path, "w/Adam")
    assert "frozen" in cli.fails("resize", path, "w", "--axis", 0, "--size", 4)
    assert cli.changes(path) == set()
