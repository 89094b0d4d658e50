import gc
import os
import subprocess
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckptfs
from tests.support import cli, explorer, npz_oracle, safetensors_oracle, tf_oracle, torch_oracle
from tests.support.tf_oracle import bits

MODEL = explorer.model()


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path)


@pytest.fixture
def ck(path):
    with ckptfs.open(path) as checkpoint:
        yield checkpoint
        checkpoint.discard()


def test_importing_the_package_imports_nothing_else():
    code = "import ckptfs, sys; print([name for name in sys.modules if name.startswith(('ckptfs.', 'numpy', 'click'))])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_public_name_exists_and_no_other_is_made_up():
    assert all(hasattr(ckptfs, name) for name in ckptfs.__all__)
    assert not hasattr(ckptfs, "Workspace")


def test_it_is_a_mapping_of_read_only_arrays_in_their_stored_dtypes(tmp_path):
    tensors = {"half": np.array([1.5], ml_dtypes.bfloat16), "s/text": np.array([b"a\0"], object), "n": np.int64(3)}
    with ckptfs.open(tf_oracle.save(tmp_path / "model", tensors)) as ck:
        assert bits(ck) == bits(tensors)
        assert (len(ck), "half.npy" in ck, "s" in ck, 3 in ck, ck.get("no")) == (3, True, False, False, None)
        with pytest.raises(ValueError, match="read-only"):
            ck["half"][0] = 0
        ck["half"] = ck["half"] * 2
        ck["n"], ck["s/text"] = 0, ["é"]
        ck.commit()
        expected = {"half": tensors["half"] + tensors["half"], "s/text": np.array(["é".encode()]), "n": np.int64(0)}
        assert bits(ck) == bits(tf_oracle.load(ck.path)) == bits(expected)


def test_an_assigned_array_is_not_aliased(ck):
    array = np.float32([1, 2])
    ck["head/bias"] = array
    array[:] = 9
    assert ck["head/bias"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda ck: ck["missing"],
        lambda ck: ck["enc"],
        lambda ck: ck[3],
        lambda ck: ck.pop("missing"),
        lambda ck: ck.__delitem__("enc"),
        lambda ck: ck.move("missing", "x"),
        lambda ck: ck.scope("notes"),
        lambda ck: ck.describe("missing"),
    ],
)
def test_a_missing_path_is_both_kinds_of_error(ck, call):
    with pytest.raises(KeyError) as caught:
        call(ck)
    assert isinstance(caught.value, ckptfs.CkptfsError)
    assert not str(caught.value).startswith(("'", '"'))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda ck: ck.update(x=object()), "x: "),
        (lambda ck: ck.update(global_step=0.5), "cannot hold"),
        (lambda ck: ck.update({"": 1}), "not a name"),
        (lambda ck: ck.select(role="weights"), "not a role"),
        (lambda ck: ck.rename("enc"), "replacement"),
        (lambda ck: ck.commit(to=ck.path + "/inside.npz"), "inside.npz"),
        (lambda ck: ck.copy("notes", "global_step"), "overwrite=True"),
        (lambda ck: ckptfs.open(ck.path + "x"), "npzx"),
        (lambda ck: ckptfs.create(ck.path, {"w": 1}), "overwrite=True"),
    ],
)
def test_a_bad_call_is_a_ckptfs_error(ck, call, cause):
    with pytest.raises(ckptfs.CkptfsError, match=cause):
        call(ck)
    assert ck.changes() == []


def test_another_dtype_needs_a_choice(ck, path):
    ck["head/bias"] = np.float64([1, 2])
    with pytest.raises(ckptfs.CkptfsError, match="keep_dtypes=True"):
        ck.commit()
    ck.commit(keep_dtypes=True)
    assert bits(npz_oracle.load(path)) == bits(MODEL | {"head/bias": np.float32([1, 2])})


def test_a_scope_is_a_live_view(ck):
    enc = ck.scope("enc")
    enc["layer_2/bias"] = np.float32([1])
    del enc["layer_1/kernel"]
    assert list(enc.scope("layer_2")) == ["bias", "kernel"]
    assert enc.select("*/bias", role="weight") == ["layer_1/bias", "layer_2/bias"]
    assert enc.select(role="counter") == enc.select("missing") == []
    enc.clear()
    assert list(ck) == ["global_step", "head/bias", "notes"]


def test_the_stage_is_private_and_ends_with_the_checkpoint(path, state_dir):
    cli.ok("rm", path, "notes")
    stages = os.listdir(state_dir)
    with pytest.warns(UserWarning, match="written nowhere") as said, ckptfs.open(path) as ck:
        ck["notes"] = ck["notes"].item() + b"!"
    assert said[0].filename == __file__
    assert (cli.changes(path), os.listdir(state_dir)) == ({("deleted", "notes")}, stages)
    with pytest.raises(ckptfs.CkptfsError, match="closed"):
        ck["notes"]


def test_only_edits_that_went_nowhere_warn(path, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ckptfs.open(path) as ck:
            del ck["notes"]
            ck.commit(to=tmp_path / "new.npz")
        with pytest.raises(ZeroDivisionError), ckptfs.open(path) as ck:
            del ck["notes"]
            raise ZeroDivisionError
    with pytest.warns(UserWarning, match="written nowhere"):
        ckptfs.open(path).move("enc", "net")
        gc.collect()


@pytest.mark.parametrize("outlives_modules", [False, True])
@pytest.mark.parametrize("edit", ["pass", "ck['new'] = ck['notes']"])
def test_a_script_that_never_closes_hears_only_of_lost_edits(path, state_dir, edit, outlives_modules):
    script = f"import ckptfs, os, sys; ck = ckptfs.open(sys.argv[1]); {edit}"
    if outlives_modules:  # as when a framework is loaded
        script += "; os.kept = ck, list(sys.modules.values())"
    said = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stderr
    assert (said.count("written nowhere"), "Traceback" in said) == (edit != "pass", False)
    if outlives_modules:
        with ckptfs.open(path) as ck:
            ck["other"] = np.ones(2)
            ck.discard()
    assert not list(Path(state_dir).glob("private-*"))


def test_an_exit_handler_can_still_commit(path):
    script = "import atexit, sys; atexit.register(lambda: ck.commit()); import ckptfs; ck = ckptfs.open(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script + "; del ck['notes']", path], capture_output=True, check=True)
    with ckptfs.open(path) as ck:
        assert "notes" not in ck


def test_a_guard_puts_frozen_scopes_back_and_reports_the_rest(ck):
    ck["enc/layer_2/kernel"] = before = MODEL["enc/layer_2/kernel"] * 2
    with ck.guard(freeze=["enc"], ignore="global_step") as report:
        ck.move("enc/layer_2", "out")
        ck.update({"enc/new": 1, "global_step": 0, "head/bias": [3, 4], "enc/layer_1/bias": ck["enc/layer_1/bias"]})
        del ck["notes"]
    assert report == ckptfs.Report(["out/kernel"], ["notes"], ["head/bias"], ["enc/layer_2/kernel", "enc/new"])
    ck.commit()
    edits = {"enc/layer_2/kernel": before, "out/kernel": before, "head/bias": np.float32([3, 4])}
    expected = {key: value for key, value in MODEL.items() if key != "notes"} | edits | {"global_step": np.int32(0)}
    assert bits(npz_oracle.load(ck.path)) == bits(expected)


def test_an_exception_rolls_back_its_own_guard_only(ck):
    with ck.guard() as report:
        del ck["notes"]
        with pytest.raises(ckptfs.CkptfsError, match="Leave the guard"), ck.guard():
            ck.clear()
            ck.commit()
    assert (ck.changes(), report.removed) == ([ckptfs.Change("deleted", "notes")], ["notes"])


@pytest.mark.parametrize(
    ("name", "oracle", "key"),
    [
        ("new/model.ckpt", tf_oracle, "a/w"),
        ("new.safetensors", safetensors_oracle, "a.w"),
        ("new.pt", torch_oracle, "a.w"),
        ("new.npz", npz_oracle, "a/w"),
    ],
)
def test_create_and_convert_write_what_the_formats_own_library_reads(ck, tmp_path, name, oracle, key):
    weight = np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert bits(oracle.load(ckptfs.create(tmp_path / name, {"a": {"w": weight}}))) == bits({key: weight})
    ck.move("head/bias", "a/w")
    ck.convert(tmp_path / name, "a", role="weight", overwrite=True)
    assert bits(oracle.load(tmp_path / name)) == bits({key: MODEL["head/bias"]})


def test_mounted_unmounts_and_commits_nothing(path, mount):
    with pytest.warns(UserWarning, match="1 edit remains staged") as said, ckptfs.mounted(path) as directory:
        (directory / "notes.npy").unlink()
    assert said[0].filename == __file__
    assert not directory.exists()
    assert cli.changes(path) == {("deleted", "notes")}


def test_a_map_may_outlive_the_mounted_block(path, mount):
    with ckptfs.mounted(path, read_only=True) as directory:
        array = np.load(directory / "head/bias.npy", mmap_mode="r")
    assert (array.tolist(), directory.exists()) == ([0.5, -1], False)
