import numpy as np
import pytest

from tests.support import cli, mounting, servers, tf_objects, tf_oracle
from tests.support.kinds import KINDS, every_kind
from tests.support.reports import noise, npz, report


@pytest.fixture
def diff(tmp_path):
    def run(old, new, *flags):
        status, data = report("diff", npz(tmp_path / "old.npz", old), npz(tmp_path / "new.npz", new), *flags)
        assert status == bool(data["differences"])
        return {row["path"]: row for row in data["differences"]}

    return run


def ops(data):
    return {row["path"]: (row["op"], row.get("from")) for row in data["differences"]}


@every_kind
def test_any_two_formats_are_compared_by_path(tmp_path, kind):
    old = {name: noise(2, 3, seed=seed) for seed, name in enumerate(["a/same", "a/new", "a/gone", "b/x", "b/y", "c/w"])}
    new = {"a/same": old["a/same"], "a/new": old["a/new"] + 1, "a/come": noise(4), "d/w": old["c/w"]}
    new |= {"b/x": old["b/x"].T.copy(), "b/y": old["b/y"].astype("f8")}
    status, data = report("diff", KINDS["safetensors"].save(tmp_path / "old", old), kind.save(tmp_path / "new", new))
    assert (status, data["same"]) == (1, 1)
    assert ops(data) == {
        "a/come": ("added", None),
        "a/gone": ("removed", None),
        "a/new": ("changed", None),
        "b/x": ("reshaped", None),
        "b/y": ("retyped", None),
        "d/w": ("renamed", "c/w"),
    }


@pytest.mark.parametrize("changed", [slice(None), slice(3), slice(200_000, 200_003), slice(-1, None)])
@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f2", "f8"), ("c8", "c8")])
def test_the_sizes_of_a_change_are_numpys_wherever_it_is(diff, changed, dtypes):
    old = noise(400_000, dtype=dtypes[0])
    new = old.astype(dtypes[1])
    new[changed] *= 1.5j if new.dtype.kind == "c" else 1.5
    row, apart = diff({"w": old}, {"w": new})["w"], np.abs(new.astype("c16") - old)
    assert (row["values"], row["largest"]) == (np.count_nonzero(apart), pytest.approx(apart.max()))
    assert row["relative"] == pytest.approx(np.linalg.norm(apart) / np.linalg.norm(old.astype("c16")))


@pytest.mark.parametrize(("atol", "rtol"), [(0.01, 0), (0, 0.02), (0.005, 0.01), (1, 0)])
def test_tolerances_are_those_of_isclose(diff, atol, rtol):
    old = noise(5000, dtype="f8")
    new = old + noise(5000, seed=1) / 100
    found = diff({"w": old}, {"w": new}, "--atol", atol, "--rtol", rtol)
    assert found.get("w", {"values": 0})["values"] == np.count_nonzero(~np.isclose(new, old, rtol, atol))


def test_nans_of_any_bits_are_equal_and_so_are_signed_zeros(diff):
    assert diff({"w": np.array([np.nan, np.inf, 0.0])}, {"w": np.array([-np.nan, np.inf, -0.0])}) == {}


def test_no_tolerance_excuses_a_new_nan(diff):
    old, new = np.array([1, np.inf, np.nan, 4.0]), np.array([np.nan, -np.inf, np.nan, 5.0])
    row = diff({"w": old}, {"w": new}, "--atol", 9)["w"]
    assert (row["values"], row["not_finite"], row["largest"], row["relative"]) == (2, 2, 1, 0.25)


def test_large_integers_zeros_extremes_and_strings_are_told_apart(diff):
    old = {"n": np.int64(2**62), "z": np.zeros(2), "big": np.array([1e308]), "tiny": np.array([1e-300]), "s": "a"}
    new = {"n": np.int64(2**62 + 1), "z": np.ones(2), "big": -old["big"], "tiny": np.array([2e-300]), "s": "b"}
    found = diff(old, new)
    assert {path: row["op"] for path, row in found.items()} == dict.fromkeys(old, "changed")
    assert (found["n"]["largest"], found["z"]["relative"], found["big"]["largest"]) == (1, None, None)
    assert found["tiny"]["relative"] == pytest.approx(1)


def test_equal_tensors_that_moved_are_paired_by_their_names(diff):
    names = ["l2/bias", "l10/bias", "l10/beta"]
    found = diff({f"old/{name}": np.zeros(2) for name in names}, {f"new/{name}": np.zeros(2) for name in names[::-1]})
    assert {path: row["from"] for path, row in found.items()} == {f"new/{name}": f"old/{name}" for name in names}


def test_only_and_role_look_at_both_sides(diff):
    old, new = {"a/w": noise(2), "a/w/Adam": noise(2), "b": noise(1)}, {"a/v": noise(3), "c": noise(4)}
    assert list(diff(old, new, "--only", "a", "--role", "weight")) == ["a/v", "a/w"]
    assert list(diff(old, new, "--only", "c")) == ["c"]


def test_bad_arguments_are_errors_rather_than_differences(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": noise(2)})
    assert "matches no tensor" in cli.fails("diff", path, path, "--only", "v")
    assert "not negative" in cli.fails("diff", path, "--atol", "nan")
    assert "no such checkpoint" in cli.fails("diff", path, tmp_path / "absent")


def test_alone_it_shows_what_a_commit_would_change(tmp_path):
    root, variables = tf_objects.program({"a/w": noise(2), "v": noise(3)})
    root.optimizer = tf_objects.slot_optimizer([variables["a/w"]], start=1)
    path = root.write(str(tmp_path / "c"))
    assert report("diff", path)[0] == 0
    cli.ok("mv", path, "a", "b")
    cli.ok("zero", path, "b/w.npy")
    slot = "/w/.OPTIMIZER_SLOT/optimizer/m"
    assert ops(report("diff", path)[1]) == {"b/w": ("changed", "a/w"), f"b{slot}": ("renamed", f"a{slot}")}
    assert ops(report("diff", path, "--only", "a", "--role", "weight")[1]) == {"b/w": ("changed", "a/w")}


def test_the_target_is_as_staged_and_the_other_as_stored_and_it_says_so(tmp_path):
    for step in (1, 2):
        tf_oracle.save(tmp_path / f"c-{step}", {"w": np.float32(step)})
    cli.ok("zero", tmp_path / "c-2", "w")
    status, data = report("diff", tmp_path / "c-2", tmp_path)
    assert (status, data["old"], data["new"]) == (1, f"{tmp_path}/c-2 (staged)", f"{tmp_path}/c-2")
    assert "latest step, c-2" in data["notes"][0]
    assert "without the edits" in data["notes"][-1]


def test_the_other_may_be_a_url(tmp_path):
    npz(tmp_path / "new.npz", {"w": np.ones(2)})
    with servers.Server(servers.files_in(tmp_path)) as server:
        _, data = report("diff", npz(tmp_path / "old.npz", {"w": np.zeros(2)}), f"{server.url}/new.npz")
    assert ops(data) == {"w": ("changed", None)}


def test_mounts_can_be_compared_with_each_other_and_with_their_own_files(tmp_path, mount):
    paths = [npz(tmp_path / f"{n}.npz", {"w": np.full(2, n)}) for n in (1, 2)]
    first, second = map(mount, paths)
    assert report("diff", first, second)[1]["new"] == str(paths[1])
    np.save(first / "w.npy", np.full(2, 2))
    assert report("diff", first, second)[0] == 0
    assert "1 changed" in mounting.control(first, f"diff {paths[0]}")
