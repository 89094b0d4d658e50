import ml_dtypes
import numpy as np
import pytest

from tests.support import cli, tf_objects, tf_oracle
from tests.support.kinds import every_kind
from tests.support.reports import noise, npz


@every_kind
def test_floats_are_cast_and_integers_left_alone(tmp_path, kind):
    tensors = {"a/w": noise(300, 500), "a/v": noise(300, 400), "step": np.array(2**40 + 1)}
    path = kind.save(tmp_path, tensors)
    data = cli.data("cast", path, "**", "float16")
    assert (data["skipped"], data["bytes"]) == (["step"], 540_000)
    assert data["cast"][1]["rounded"] == np.count_nonzero(tensors["a/w"] != tensors["a/w"].astype("f2"))
    cli.ok("commit", path)
    assert kind.bits(path) == tf_oracle.bits(tensors | {name: tensors[name].astype("f2") for name in ("a/w", "a/v")})


def test_ties_go_to_even_and_the_result_restores(tmp_path):
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-40, -np.inf])
    path = tf_objects.save(tmp_path / "c", {"w": values})
    cli.ok("cast", path, "w", "bfloat16")
    cli.ok("commit", path)
    tf_objects.assert_restores(path, {"w": np.array([1, 1 + 2**-6, 1 + 2**-7, -np.inf], ml_dtypes.bfloat16)})


@pytest.mark.parametrize(
    ("value", "dtype"), [(70000.0, "float16"), (500.0, "float8_e4m3fn"), (0.5, "int32"), (300, "int8"), (1j, "float32")]
)
def test_one_value_that_does_not_fit_stops_the_whole_cast(tmp_path, value, dtype):
    path = tf_oracle.save(tmp_path / "c", {"a": np.ones(2), "b": np.array([1, value])})
    assert "b: 1 value" in cli.fails("cast", path, "**", dtype)
    assert cli.changes(path) == set()


def test_a_dtype_that_the_format_lacks_is_refused_at_once(tmp_path):
    path = tf_oracle.save(tmp_path / "c", {"w": np.ones(2)})
    assert "cannot hold float6_e2m3fn" in cli.fails("cast", path, "w", "float6_e2m3fn")
    assert "only numbers" in cli.fails("cast", path, "w", "string")
    assert "not a dtype" in cli.fails("cast", path, "w", "quarter")
    assert cli.changes(path) == set()


def test_a_cast_consents_to_a_dtype_that_was_written(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": noise(2)})
    np.save(tmp_path / "w.npy", np.ones(2))
    cli.ok("load", path, "w", tmp_path / "w.npy")
    cli.ok("cast", path, "w", "float64")
    cli.ok("commit", path)
    assert np.load(path)["w"].dtype == np.float64


def test_it_is_one_undo_step_and_names_the_slots_that_it_leaves(tmp_path):
    path = npz(tmp_path / "c.npz", {"v": noise(2), "w": noise(2), "w/Adam": noise(2)})
    assert "may not restore: w/Adam" in cli.ok("cast", path, "**", "float16", "--role", "weight", "-n")
    assert cli.changes(path) == set()
    cli.ok("cast", path, "**", "float16")
    cli.ok("undo", path)
    assert cli.changes(path) == set()


def test_values_that_become_zero_are_warned_of(tmp_path):
    tensors = {"w": np.float32([1, 1e-9, 0]), "w/Adam_1": np.float32([1e-10, 1e-12, 1e-3]), "b": np.float32([0.1, 0])}
    path = npz(tmp_path / "c.npz", tensors)
    reference = npz(tmp_path / "r.npz", {name: value.astype("f2") for name, value in tensors.items()})
    for words in (["cast", path, "**", "float16"], ["fit", path, "--to", reference, "--init"]):
        state, weights = cli.data(*words, "-n")["warnings"]
        assert state.startswith("w/Adam_1: underflow turns 2 values into zero") and "may diverge" in state
        assert weights == "w: underflow turns 1 value into zero"
    assert cli.data("cast", path, "**", "float64")["warnings"] == []


def test_underflow_is_said_of_typed_and_written_values_too(tmp_path):
    path = npz(tmp_path / "c.npz", {"eps": np.ones(2, "f2")})
    assert "turns 1 value into zero" in cli.ok("set", path, "eps", "[1e-8, 0]")
    np.save(tmp_path / "eps.npy", np.float32([1e-8, 0.1]))
    cli.ok("load", path, "eps", tmp_path / "eps.npy")
    assert "1 of them to zero" in cli.ok("commit", path, "--keep-dtypes", "-n")
