import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import Damaged
from ckptfs.formats.pytorch.latin1 import FromText
from ckptfs.storage import CHUNK
from ckptfs.tensors.ranges import Memory
from tests.support import cli, safetensors_oracle
from tests.support.direct import arrays, commit, mutants, opened, review, survives
from tests.support.torch_oracle import load_object

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * -1.5
ARRAYS = {
    "plain": GRID,
    "fortran": np.asfortranarray(GRID),
    "turned": GRID.transpose(1, 0, 2),
    "big_endian": GRID.astype(">f8"),
    "complex": GRID.astype(">c8") * 1j,
    "mask": GRID < -3,
    "seeds": np.arange(250, 260, dtype=np.uint32),
    "bfloat": GRID.astype(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int16),
    "large": np.random.default_rng(0).random(200_000),
}
SPELLINGS = [{}, {"legacy": True}, {"pickle_protocol": 4}, {"pickle_protocol": 5}]


def load(path):
    return load_object(path, weights_only=False)


def listed(values):
    return {key: (value.dtype.name, value.shape, value.tolist()) for key, value in values.items()}


@pytest.mark.parametrize("options", SPELLINGS)
def test_arrays_are_read_and_come_back_as_writable_arrays(saved, tmp_path, options):
    others = {"names": np.array(["a", "b"]), "best": np.float64(0.5)}
    path = saved(ARRAYS | others, **options)
    assert listed(arrays(path)) == listed(ARRAYS)
    new = {key: np.array(np.flip(value), value.dtype.name) for key, value in ARRAYS.items()}
    new |= {"plain": np.arange(5, dtype=np.int8), "empty": np.full(3, 200, np.uint8)}
    commit(path, to=tmp_path / "new.pt", put=new | {"copy": "fortran"})
    loaded = load(tmp_path / "new.pt")
    assert (loaded.pop("names").tolist(), loaded.pop("best")) == (["a", "b"], 0.5)
    assert all(type(value) is np.ndarray and value.flags.writeable for value in loaded.values())
    assert listed(loaded) == listed(new | {"copy": GRID}) == listed(arrays(tmp_path / "new.pt"))


def test_arrays_are_moved_removed_and_swapped_with_tensors(torch, saved):
    path = saved({"a": GRID, "secret": np.full(9, ord("#"), np.uint8), "b": ARRAYS["fortran"], "t": torch.ones(2)})
    commit(path, move={"a": "stats/a"}, delete=["secret"], put={"b": "t", "t": "b"})
    loaded = load(path)
    assert listed({key: loaded[key] for key in ("stats.a", "b")}) == listed({"stats.a": GRID, "b": np.ones(2, "f4")})
    assert loaded["t"].equal(torch.from_numpy(GRID)) and b"####" not in path.read_bytes()


def test_an_edited_array_loads_with_weights_only_where_numpy_is_allowed(torch, saved):
    path = saved({"a": GRID})
    commit(path, put={"a": GRID * 2})
    with torch.serialization.safe_globals([GRID.__reduce__()[0], np.ndarray, np.dtype, np.dtypes.Float32DType]):
        assert np.array_equal(load_object(path)["a"], GRID * 2)


def test_check_diff_and_convert_see_arrays(torch, saved, tmp_path):
    good, bad = saved({"w": GRID}), saved({"w": GRID * np.nan}, "bad.pt")
    assert cli.run("check", good).status == 0
    assert cli.run("check", bad).status == cli.run("diff", good, bad).status == 1
    cli.ok("convert", good, tmp_path / "out.safetensors")
    assert listed(safetensors_oracle.load(tmp_path / "out.safetensors")) == listed({"w": GRID})
    cli.ok("convert", good, tmp_path / "out.pt")
    assert load_object(tmp_path / "out.pt")["w"].equal(torch.from_numpy(GRID))


def test_a_cast_leaves_out_the_arrays_that_numpy_has_no_such_dtype_for(torch, saved):
    path = saved({"w": torch.ones(2), "history": GRID})
    assert "NumPy has no bfloat16" in review(path, put={"history": ARRAYS["bfloat"]}).refusals[0]
    assert "NumPy has no bfloat16" in cli.fails("cast", path, "history", "bfloat16")
    assert "history" in cli.data("cast", path, "/", "bfloat16")["warnings"][0]
    cli.ok("commit", path)
    assert (load(path)["w"].dtype, load(path)["history"].dtype) == (torch.bfloat16, np.float32)


def test_an_array_does_not_change_the_paths_of_tensors(torch, saved):
    assert list(opened(saved({"a/w": torch.ones(1), "lr.log": GRID})).tensors) == ["a/w", "lr.log"]
    assert opened(saved({"1": GRID, 1: torch.ones(1)})).tensors["1"].shape == (1,)


def test_a_large_array_is_read_without_being_held_and_can_be_copied(saved):
    large = np.arange(3_000_000) * 129
    path = saved({"a": large, "b": large[:1].copy()})
    tracemalloc.start()
    tail = opened(path).tensors["a"].data.read(large.nbytes - 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 4 and tail == large[-1:].tobytes()
    commit(path, put={"b": "a"})
    assert np.array_equal(load(path)["b"], large)


def test_an_array_from_python_2_is_read(torch, saved):
    path = saved({"a": GRID}, legacy=True, pickle_protocol=3)
    spelled = bytes([GRID.nbytes]) + GRID.tobytes()
    path.write_bytes(path.read_bytes().replace(pickle.SHORT_BINBYTES + spelled, pickle.SHORT_BINSTRING + spelled))
    assert np.array_equal(load_object(path, weights_only=False, encoding="latin1")["a"], arrays(path)["a"])


@settings(max_examples=40)
@given(text=st.binary(max_size=6), padding=st.sampled_from([0, CHUNK - 3]), size=st.integers(1, 6))
def test_text_gives_the_bytes_that_it_spells_or_is_called_damaged(text, padding, size):
    for spelled in (text, text.decode("latin1").encode()):
        source = FromText(Memory(bytes(padding) + spelled), padding + size, Damaged("bad"))
        characters = spelled.decode(errors="replace")
        if len(characters) == size and max(characters) <= "\xff":
            assert source.read(padding) == characters.encode("latin1")
        else:
            with pytest.raises(Damaged):
                source.read(padding)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_mutated_array_is_read_or_gets_a_clear_error(saved, protocol):
    path = saved({"a": GRID[0, :1].copy(), "b": ARRAYS["turned"][:1]}, legacy=True, pickle_protocol=protocol)
    outcomes = set()
    for mutant in mutants(path.read_bytes(), 200):
        path.write_bytes(mutant)
        outcomes.add(survives(path))
    assert outcomes == {True, False}
