import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from tests.support import cli, tf_objects, tf_oracle
from tests.support.kinds import every_kind, kinds
from tests.support.reports import noise, npz, report


def findings(*words):
    status, data = report("check", *words)
    assert status == bool(data["findings"])
    return data["findings"]


def flip_a_bit(directory, array):
    (file,) = (file for file in Path(directory).iterdir() if array.tobytes() in file.read_bytes())
    data, before = bytearray(file.read_bytes()), file.stat()
    data[data.index(array.tobytes()) + array.nbytes - 4] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@every_kind
def test_a_sound_checkpoint_passes_and_a_truncated_one_is_a_finding(tmp_path, kind):
    path = kind.save(tmp_path, {"a/w": noise(100, 100), "b/w": noise(9)})
    assert findings(path) == []
    largest = max(tmp_path.rglob("*"), key=lambda file: file.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    assert {finding["kind"] for finding in findings(path)} in ({"damage"}, {"unreadable"})


@kinds("tensorflow", "tensorflow-objects", "pytorch", "npz")
def test_a_flipped_bit_is_found_in_its_tensor_alone(tmp_path, kind):
    tensors = {"a/w": noise(200_000), "b/w": noise(200_000, seed=1), "c/n": np.arange(77)}
    path = kind.save(tmp_path, tensors)
    flip_a_bit(tmp_path, tensors["b/w"])
    flip_a_bit(tmp_path, tensors["c/n"])
    assert [(row["kind"], row["paths"]) for row in findings(path)] == [("damage", ["b/w"]), ("damage", ["c/n"])]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_nan_and_inf_come_with_their_counts_and_first_indices(tmp_path, dtype):
    array = noise(600, 1000).astype(dtype)
    array[580, 7] = array[599, 999] = np.nan
    array[0, 3] = -np.inf
    found = findings(tf_oracle.save(tmp_path / "c", {"w": array, "s": b"text"}))
    assert [(row["kind"], row["paths"], row["count"], row["first"]) for row in found] == [
        ("nan", ["w"], 2, [580, 7]),
        ("inf", ["w"], 1, [0, 3]),
    ]


def test_missing_shards_are_one_finding_each(tmp_path):
    path = tf_oracle.save(tmp_path / "c", {name: noise(2) for name in "abcd"}, shards=2)
    for shard in tmp_path.glob("c.data*"):
        shard.unlink()
    assert [(row["kind"], row["paths"]) for row in findings(path)] == [("damage", ["a", "c"]), ("damage", ["b", "d"])]
    assert cli.run("check", path).err == ""


def test_a_key_that_the_graph_lacks_and_a_stray_shard_are_findings(tmp_path):
    stored = tf_oracle.load(tf_objects.save(tmp_path / "old", {"w": noise(2)}))
    path = tf_oracle.save(tmp_path / "c", stored | {f"v{tf_objects.VALUE}": noise(2)})
    (tmp_path / "c.data-00000-of-00007").touch()
    graph, stray = findings(path)
    assert (graph["kind"], stray["kind"]) == ("structure", "structure")
    assert "restore will ignore them: v" in graph["message"]
    assert "c.data-00000-of-00007" in stray["message"]


def test_a_staged_repair_passes(tmp_path):
    path = npz(tmp_path / "c.npz", {"w": np.array([np.nan])})
    cli.ok("zero", path, "w")
    assert "No findings in 1 tensor (8 B), as staged" in cli.ok("check", path)


@pytest.mark.parametrize("verify", [True, False])
def test_it_trusts_neither_an_earlier_verification_nor_an_order_to_skip_it(tmp_path, verify):
    with ckptfs.open(tf_oracle.save(tmp_path / "c", {"w": noise(9)}), verify=verify) as checkpoint:
        flip_a_bit(tmp_path, checkpoint["w"])
        assert [row["paths"] for row in checkpoint.check()["findings"]] == [["w"]]


def test_no_checkpoint_at_all_is_an_error(tmp_path):
    assert "no such checkpoint" in cli.fails("check", tmp_path / "absent")


def test_tensorflow_objects_to_what_is_damaged_and_to_nothing_else(tmp_path, monkeypatch):
    tf = tf_oracle.tensorflow()
    root, _ = tf_objects.program({"good": noise(5), "bad": noise(5, seed=1), "text": b"abc"})
    root.iterator = iter(tf.data.Dataset.range(3))
    path = root.write(str(tmp_path / "c"))
    flip_a_bit(tmp_path, noise(5, seed=1))
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('a file beside a checkpoint was run')")
    monkeypatch.chdir(tmp_path)
    with ckptfs.open(path) as checkpoint:
        found = checkpoint.check(tensorflow=True)["findings"]
    assert [(row["kind"], row["paths"]) for row in found] == [("damage", ["bad"]), ("tensorflow", ["bad"])]


@pytest.mark.parametrize(
    ("program", "status", "said"),
    [
        ("raise ImportError('no such library')", 2, "cannot be imported (ImportError: no such library)"),
        (
            "import os\ndef __getattr__(name): os._exit(9) if name == 'compat' else getattr(os, name)",
            1,
            "with status 9",
        ),
    ],
)
def test_a_tensorflow_that_dies_is_reported(tmp_path, monkeypatch, program, status, said):
    path = tf_oracle.save(tmp_path / "c", {"w": noise(2)})
    (tmp_path / "tensorflow.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = cli.run("check", path, "--tensorflow")
    assert (result.status, said in result.out + result.err) == (status, True), result


def test_tensorflow_is_asked_only_if_it_is_there_and_knows_the_format(tmp_path, monkeypatch):
    path = tf_oracle.save(tmp_path / "c", {"w": noise(2)})
    assert "does not read this format" in cli.fails("check", npz(tmp_path / "c.npz", {"w": 1}), "--tensorflow")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "[tensorflow]" in cli.fails("check", path, "--tensorflow")


def test_tensorflow_finds_a_sharded_v1_checkpoint(corpus):
    assert "No findings" in cli.ok("check", corpus("tfv1-sharded-name"), "--tensorflow")
