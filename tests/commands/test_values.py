import shlex
import sys
import tempfile

import ml_dtypes
import numpy as np
import pytest

from tests.support import cli, explorer, npz_oracle, tf_oracle
from tests.support.tf_oracle import bits

MODEL = explorer.model()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return explorer.saved(tmp_path)


def test_save_gives_the_staged_value(path):
    cli.ok("shell", path, "-c", "mv enc/layer_1/kernel w; save w moved.npy; zero w; save w new/zeroed.npy")
    assert bits({"": np.load("moved.npy")}) == bits({"": MODEL["enc/layer_1/kernel"]})
    assert not np.load("new/zeroed.npy").any()
    assert explorer.values(path, "w/Adam") == MODEL["enc/layer_1/kernel/Adam"].tolist()


def test_a_scope_is_saved_as_files_that_numpy_reads(path, tmp_path):
    inside = {key.removeprefix("enc/"): value for key, value in MODEL.items() if key.startswith("enc/")}
    cli.ok("save", path, "enc", "out.npz")
    cli.ok("save", path, "enc", "out")
    files = {str(file.relative_to(tmp_path / "out"))[:-4]: np.load(file) for file in (tmp_path / "out").rglob("*.npy")}
    assert bits(npz_oracle.load("out.npz")) == bits(files) == bits(inside)


@pytest.mark.parametrize(("source", "file"), [("s/half", "x.npy"), ("s", "x.npz"), ("s", "x")])
def test_save_and_load_keep_a_dtype_that_numpy_lacks(tmp_path, source, file):
    half = np.array([1.5, -3], ml_dtypes.bfloat16)
    prefix = tf_oracle.save(tmp_path / "model", {"s/half": half})
    cli.ok("save", prefix, source, tmp_path / file)
    cli.ok("load", prefix, source.replace("s", "t"), tmp_path / file)
    cli.ok("commit", prefix)
    assert bits(tf_oracle.load(prefix)) == bits({"s/half": half, "t/half": half})


def test_save_replaces_only_what_it_safely_can(path, tmp_path):
    other = explorer.saved(tmp_path, name="other.npz")
    before = path.read_bytes(), other.read_bytes()
    assert "belongs to the checkpoint" in cli.fails("save", path, "enc", path, "--overwrite")
    assert "--overwrite" in cli.fails("save", path, "enc", other)
    assert "not one tensor" in cli.fails("save", path, "enc", "x.npy")
    assert (path.read_bytes(), other.read_bytes()) == before
    cli.ok("shell", path, "-c", "save notes x.npy; save global_step x.npy; save head other.npz --overwrite")
    assert (np.load("x.npy"), list(np.load(other))) == (7, ["bias"])


def test_a_loaded_value_does_not_follow_its_file(path):
    value = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.save("x.npy", value)
    cli.ok("load", path, "head/bias", "x.npy")
    np.save("x.npy", value * 0)
    assert explorer.committed(path)["head/bias"].tolist() == value.tolist()


def test_loading_another_dtype_warns_and_set_goes_back_to_the_stored_one(path):
    np.save("x.npy", np.float64([1, 2]))
    assert "--keep-dtypes" in cli.ok("load", path, "head/bias", "x.npy")
    cli.fails("commit", path)
    cli.ok("set", path, "head/bias", "3")
    assert bits(explorer.committed(path)) == bits(MODEL | {"head/bias": np.float32([3, 3])})


def test_load_refuses_what_is_no_array(path, tmp_path):
    np.save("pickled.npy", np.array([{}], object))
    np.save("x.npy", np.ones(100))
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    (tmp_path / "empty").mkdir()
    for file, cause in [("pickled.npy", "pickled"), ("short.npy", "200 of"), ("empty", "no .npy"), ("no", "no such")]:
        error = cli.fails("load", path, "new", file)
        assert f"{file}: " in error
        assert cause in error
    assert "is a scope" in cli.fails("load", path, "enc", "x.npy")
    assert not cli.changes(path)


def test_zero_leaves_strings_unless_one_is_named(path):
    assert cli.data("zero", path, "notes")["paths"] == ["notes"]
    assert cli.data("cat", path, "notes")["values"] == ""
    cli.ok("undo", path)
    assert cli.data("zero", path, "/")["skipped"] == ["notes"]
    assert bits(explorer.committed(path)) == bits(
        {k: v if k == "notes" else np.zeros_like(v) for k, v in MODEL.items()}
    )


@pytest.mark.parametrize(
    ("old", "text", "new"),
    [
        (np.int32(7), "0", 0),
        (np.int64(7), "1e3", 1000),
        (np.int64(7), "-9007199254740993", -9007199254740993),
        (np.uint64(7), str(2**64 - 1), 2**64 - 1),
        (np.float32([1, 2]), "0.1", [0.1, 0.1]),
        (np.float32(1), "16777217", 16777216),
        (np.float16(1), "-inf", -np.inf),
        (np.zeros((2, 2), np.int8), "[1, 2]", [[1, 2], [1, 2]]),
        (np.zeros((2, 2), np.int8), "[[1 2] [3 4]]", [[1, 2], [3, 4]]),
        (np.zeros((0, 2), np.int8), "1", np.zeros((0, 2))),
        (np.bool_(False), "true", True),
        (np.complex64(0), "1+2j", 1 + 2j),
        (np.array(b"other"), "1 two", b"1 two"),
    ],
)
def test_set_keeps_the_dtype_and_shape(tmp_path, old, text, new):
    path = explorer.saved(tmp_path, {"x": old})
    cli.ok("set", path, "x", text)
    assert bits(explorer.committed(path)) == bits({"x": np.array(new, old.dtype)})


@pytest.mark.parametrize("text", ["1.5", "3000000000", str(2**70), "nan", "seven", "1,000", "[1, 2]", "", "1e999"])
def test_set_refuses_what_an_integer_cannot_hold(path, text):
    assert "global_step: " in cli.fails("set", path, "global_step", text)
    assert not cli.changes(path)


@pytest.mark.parametrize(
    ("editor", "text"),
    [
        ("sed -i s/first/second/", "second"),
        ("printf 'a\\nb\\n' >", "a\nb"),
        ("""sh -c 'echo renamed > "$0.new" && mv "$0.new" "$0"'""", "renamed"),
        ("true", "first"),
    ],
)
def test_edit_takes_what_the_editor_saved(path, monkeypatch, editor, text):
    monkeypatch.setenv("EDITOR", editor)
    cli.ok("edit", path, "notes")
    assert explorer.committed(path)["notes"] == text.encode()


def test_a_failing_editor_changes_nothing(path, monkeypatch):
    monkeypatch.setenv("EDITOR", """sh -c 'echo new > "$0"; exit 3'""")
    assert "status 3" in cli.fails("edit", path, "notes")
    assert "not one string" in cli.fails("edit", path, "head/bias")
    assert not cli.changes(path)


def test_text_that_cannot_be_staged_is_kept(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    meddle = shlex.join([sys.executable, "-m", "ckptfs", "set", str(path), "notes", "theirs"])
    monkeypatch.setenv("EDITOR", f"{meddle} && echo mine >")
    error = cli.fails("edit", path, "notes")
    assert "changed while the editor was open" in error
    assert (tmp_path / error.split()[-1]).read_text() == "mine"
    assert explorer.values(path, "notes") == "theirs"
