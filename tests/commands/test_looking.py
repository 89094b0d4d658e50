import json
import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ckptfs.cli.target import run_on
from ckptfs.commands.request import output_lines, parse
from ckptfs.commands.verb import Place
from tests.support import cli, explorer, tf_oracle


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path)


def test_ls_is_in_natural_order_and_marks_scopes(path):
    assert cli.ok("ls", path).split() == ["enc/", "global_step", "head/", "notes"]
    assert cli.ok("ls", path, "enc").split() == ["layer_1/", "layer_2/", "layer_10/"]
    assert cli.ok("ls", path, "enc/layer_1/kernel").split() == ["kernel", "kernel/"]
    assert cli.ok("ls", path, "enc/layer_1", "-R").split() == ["bias", "kernel", "kernel/Adam"]
    assert cli.ok("ls", path, "**/bias").split() == ["enc/layer_1/bias", "head/bias"]
    assert cli.ok("ls", path, "head", "-l").split() == ["bias", "float32[2]", "8", "B", "weight"]
    assert "Did you mean" in cli.fails("ls", path, "head/bais")


def test_looking_creates_no_stage(path, state_dir):
    for words in (["ls"], ["info"], ["parameters"], ["cat", "notes"], ["snapshots"], ["shell", "-c", "cd enc; ls"]):
        cli.ok(words[0], path, *words[1:])
    assert not state_dir.exists()


def test_a_checkpoint_with_no_tensors_can_be_looked_at(tmp_path):
    path = explorer.saved(tmp_path, {})
    assert cli.data("ls", path) == cli.data("tensors", path) == []
    assert cli.data("info", path)["tensors"] == cli.data("parameters", path)["parameters"] == 0


def test_parameters_counts_weights_by_scope(path):
    scopes = [{"path": "enc/", "parameters": 40}, {"path": "head/", "parameters": 2}]
    assert cli.data("parameters", path) == {"parameters": 42, "scopes": scopes}
    assert [row["parameters"] for row in cli.data("parameters", path, "enc")["scopes"]] == [16, 12, 12]
    assert cli.data("parameters", path, "--role", "optimizer")["parameters"] == 12


def test_info_tells_the_step_and_the_dead_bytes(tmp_path):
    prefix = tf_oracle.save(tmp_path / "model.ckpt-50", {"w": np.ones(100, np.float32), "global_step": np.int64(51)})
    info = cli.data("info", prefix)
    assert (info["step"], info["dead_bytes"], info["parameters"]) == (51, 0, 100)
    assert info["dtypes"] == {"float32": {"tensors": 1, "bytes": 400}, "int64": {"tensors": 1, "bytes": 8}}
    assert {file["path"]: file["bytes"] for file in info["files"]} == {
        str(file): file.stat().st_size for file in tmp_path.iterdir()
    }
    cli.ok("shell", prefix, "-c", "set global_step 0; commit; rm global_step")
    assert re.search(r"step +50\n(.*\n)*dead bytes +8 B", cli.ok("info", prefix))


def spelled(index):
    if isinstance(index, slice):
        return ":".join("" if part is None else str(part) for part in (index.start, index.stop, index.step))
    return "..." if index is Ellipsis else str(index)


@settings(max_examples=60)
@given(data=st.data(), shape=arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
def test_a_slice_is_numpys(tmp_path_factory, data, shape):
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    index = data.draw(arrays.basic_indices(shape))
    text = ", ".join(map(spelled, index if isinstance(index, tuple) else [index]))
    path = explorer.saved(tmp_path_factory.mktemp("slice"), {"w": np.array(array, order="F")})
    found = cli.data("cat", path, f"w[{text}]")
    assert found["shape"] == list(array[index].shape)
    assert found["values"] == (array[index].tolist() if array[index].size else [])


@pytest.mark.parametrize("shape", [(), (5,), (2, 3), (2, 2, 2), (2000,), (50, 50), (20, 2, 30)])
def test_cat_lays_values_out_as_numpy_does(tmp_path, shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert cli.ok("cat", explorer.saved(tmp_path, {"w": array}), "w") == f"{array}\n"


def test_all_prints_every_value_exactly(tmp_path):
    array = np.random.default_rng(0).normal(size=(3, 7000)).astype(np.float32)
    path = explorer.saved(tmp_path, {"w": array})
    assert np.array_equal(np.float32(explorer.values(path, "w")), array)
    assert np.array_equal(np.float32(re.findall(r"[^][\s]+", cli.ok("cat", path, "w", "--all"))), array.ravel())
    abridged = cli.data("cat", path, "w")
    assert abridged["abridged"]
    assert np.array_equal(np.float32(abridged["values"]), array[:, [0, 1, 2, -3, -2, -1]])


def test_json_is_strict_for_every_kind_of_value(tmp_path):
    tensors = {
        "odd": np.float32([np.nan, np.inf, -np.inf, 1e-30]),
        "half": np.array([1.5], ml_dtypes.bfloat16),
        "flags": np.array([True, False]),
        "wave": np.complex64([1 + 2j]),
        "words": np.array([b"nan", b"a\0", b"\xff"], object),
        "big": np.uint64(2**64 - 1),
    }
    prefix = tf_oracle.save(tmp_path / "model", tensors)
    printed = {name: cli.ok("cat", prefix, name, "--json") for name in tensors}
    assert {name: json.loads(text, parse_constant=pytest.fail)["values"] for name, text in printed.items()} == {
        "odd": ["NaN", "Infinity", "-Infinity", 1e-30],
        "half": [1.5],
        "flags": [True, False],
        "wave": ["1+2j"],
        "words": ["nan", "a\0", "\udcff"],
        "big": 2**64 - 1,
    }


def test_a_string_is_text_that_the_terminal_does_not_obey(tmp_path):
    path = explorer.saved(tmp_path, {"a[0]": np.array("é\tb\n\x1b[2Jc\n"), "list": np.array(["x y", "z"])})
    assert cli.ok("cat", path, "a[0]") == "é\tb\n\\x1b[2Jc\n"
    assert cli.ok("cat", path, "list", "::-1").split() == ["[", '"z"', '"x', 'y"]']
    assert cli.ok("cat", path, "list", "-1") == "z\n"


@pytest.mark.parametrize(
    ("index", "cause"), [("2", "outside"), ("0, 0", "more indices"), ("x", "not a slice"), ("::0", "not a slice")]
)
def test_a_bad_slice_is_explained(path, index, cause):
    assert cause in cli.fails("cat", path, "head/bias", index)


def test_a_damaged_tensor_prints_nothing(tmp_path):
    prefix = tf_oracle.save(tmp_path / "model", {"w": np.ones(5000, np.float32)})
    with open(f"{prefix}.data-00000-of-00001", "r+b") as file:
        file.seek(10_000)
        file.write(b"\1")
    assert cli.run("cat", prefix, "w", "--all")[:2] == (2, "")


@pytest.mark.parametrize("words", [["w"], ["w[::-1, 5]"], ["w", "--all"], ["w", "--all", "--json"]])
def test_cat_holds_little_of_a_large_tensor(tmp_path, words):
    path = explorer.saved(tmp_path, {"w": np.zeros((4000, 2000), np.float32)})
    request = parse(["cat", *words], Place())
    tracemalloc.start()
    try:
        pieces = output_lines(request, run_on(str(path), request).data)
        text = "".join(piece for _, piece in zip(range(30), pieces, strict=False))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "0.0" in text
    assert peak < 12_000_000
