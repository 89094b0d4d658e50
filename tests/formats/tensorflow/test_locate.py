import gzip
import os
import shutil

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.commit.backup import back_up
from ckptfs.errors import CkptfsError
from ckptfs.formats.publication import Publication
from ckptfs.formats.tensorflow.state_file import State, read_state
from ckptfs.formats.tensorflow.steps import Step, steps_in
from tests.support import tf_oracle
from tests.support.direct import arrays, commit, opened


def steps(directory, *names, state=None):
    """TensorFlow cannot write under every directory name, so they are moved in."""
    scratch = directory.parent / "scratch"
    scratch.mkdir(parents=True)
    for name in names:
        tf_oracle.save(scratch / name, {"w": np.float32(1)})
    shutil.copytree(scratch, directory, dirs_exist_ok=True)
    shutil.rmtree(scratch)
    if state is not None:
        (directory / "checkpoint").write_bytes(state)
    return directory


def saved_model(directory):
    steps(directory / "variables", "variables")
    (directory / "saved_model.pb").write_bytes(b"\x08\x01")
    return directory


def locate(path):
    location = formats.locate(str(path))
    assert formats.locate(location.name) == location
    return location


@pytest.mark.parametrize("name", ["m-9", "m-9.index", "m-9.data-00000-of-00001", "m-9.meta", "checkpoint", "", "."])
def test_every_name_of_a_checkpoint_leads_to_it(tmp_path, name):
    run = steps(tmp_path / "my run [1]*", "m-9", "m-8", state=b'model_checkpoint_path: "m-9"')
    (run / "m-9.meta").touch()
    location = locate(f"{run}/{name}")
    assert (location.name, location.remark) == (f"{run}/m-9", None)
    assert location.picked_from == (None if name.startswith("m") else str(run))
    assert list(arrays(location.name)) == ["w"]


@pytest.mark.parametrize(
    "state",
    [
        b'\xef\xbb\xbfmodel_checkpoint_path: "m\xc3\xa9-1"\r\n',
        'model_checkpoint_path: "mé-1"\r\n'.encode("utf-16"),
        b"# a comment\nmodel_checkpoint_path: 'm\\303\\251-1'\nunknown_field: 5",
        'model_checkpoint_path: "mé-2"\nmodel_checkpoint_path: "./mé-1"'.encode(),
        'model_checkpoint_path: "/elsewhere/run/mé-1"'.encode(),
        'model_checkpoint_path: "gs://bucket/run/mé-1"'.encode(),
        'model_checkpoint_path: "C:\\\\runs\\\\new\\\\mé-1"'.encode(),
        'model_checkpoint_path: "C:\\Users\\new\\mé-1"'.encode(),
        'model_checkpoint_path: "../other/mé-1.index"'.encode(),
        'all_model_checkpoint_paths: "mé-1"'.encode(),
    ],
)
def test_the_state_file_is_obeyed_however_it_is_written(tmp_path, state):
    location = locate(steps(tmp_path / "run", "mé-1", "mé-2", state=state))
    assert location.name.endswith("/run/mé-1") and "though mé-2 is here too" in location.remark


@pytest.mark.parametrize(
    ("state", "chosen", "remark"),
    [
        (None, "m-1000", "has no `checkpoint` file; took m-1000, the highest step"),
        (b"", "m-1000", "names no checkpoint"),
        (b"{ not this", "m-1000", "not a list of TensorFlow checkpoints"),
        (b'model_checkpoint_path: "m-2000"', "m-1000", "names m-2000, which is not in this directory"),
        (b'model_checkpoint_path: "\\000"', "m-1000", "not in this directory"),
        (b'model_checkpoint_path: "gone" all_model_checkpoint_paths: ["m-999", "gone"]', "m-999", "last that it lists"),
    ],
)
def test_without_a_usable_state_file_the_choice_is_explained(tmp_path, state, chosen, remark):
    location = locate(steps(tmp_path / "run", "m-1000", "m-999", state=state))
    assert location.name.endswith(chosen) and remark in location.remark


def test_of_unrelated_prefixes_the_last_written_is_taken(tmp_path):
    run = steps(tmp_path / "run", "best", "m-5")
    os.utime(run / "m-5.index", (0, 0))
    assert locate(run).remark.endswith("took best, written after m-5")


@pytest.mark.parametrize("written", ["{}/m-1", "../run/m-1"])
def test_a_copied_directory_never_leads_to_the_original(tmp_path, written):
    run = tmp_path / "run"
    steps(run, "m-1", state=f'model_checkpoint_path: "{written.format(run)}"'.encode())
    copy = shutil.copytree(run, tmp_path / "copy")
    assert locate(run).remark is None
    assert locate(copy).name == f"{copy}/m-1" and "TensorFlow would follow that path" in locate(copy).remark
    (copy / "m-1.index").unlink()
    with pytest.raises(CkptfsError):
        locate(copy)


def test_a_state_file_may_have_another_name_and_lead_into_a_subdirectory(tmp_path):
    run = steps(tmp_path / "run", "m-1", "best/m-1")
    (run / "checkpoint_best").write_text('model_checkpoint_path: "best/m-1"')
    assert locate(run / "checkpoint_best").name == f"{run}/best/m-1"


def test_a_checkpoint_that_was_saved_to_a_directory_with_an_empty_prefix_can_be_edited(tmp_path):
    import tf_keras

    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    model.save_weights(f"{tmp_path}/")
    assert (locate(tmp_path).anchor, locate(tmp_path).remark) == (".index", None)
    commit(tmp_path, put={"layer_with_weights-0/bias": np.float32([7])}, compact=True)
    model.load_weights(f"{tmp_path}/").assert_consumed()
    assert model.weights[1].numpy().tolist() == [7]


def test_every_field_of_a_managers_state_file_is_read(tmp_path):
    tf = tf_oracle.tensorflow()
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path), max_to_keep=2)
    for _ in range(3):
        manager.save()
    theirs = tf.train.get_checkpoint_state(str(tmp_path))
    times = tuple(theirs.all_model_checkpoint_timestamps), theirs.last_preserved_timestamp
    assert read_state(f"{tmp_path}/checkpoint") == State("ckpt-3", ("ckpt-2", "ckpt-3"), *times)
    assert locate(tmp_path).name == tf.train.latest_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "series", "number"),
    [
        ("model.ckpt-1000", "model.ckpt-*", 1000),
        ("resnet_50-7", "resnet_50-*", 7),
        ("cp-0005.ckpt", "cp-*.ckpt", 5),
        ("weights.05-0.23.ckpt", "weights.*-#.##.ckpt", 5),
        ("net_2_epoch12.ckpt", "net_2_epoch*.ckpt", 12),
        ("00000123", "*", 123),
        ("inception_v3.ckpt", "inception_v3.ckpt", None),
    ],
)
def test_a_steps_number_is_found_in_its_name(name, series, number):
    step = Step("bundle", f"/run-5/{name}", "")
    assert (step.series, step.number and step.number.value) == (series, number)


def test_steps_are_listed_by_number_without_backups_or_strangers(tmp_path):
    run = steps(tmp_path / "run", "m-10", "m-9")
    (run / "m-10.meta").write_bytes(b"graph")
    backup = back_up(opened(run), Publication("rewritten", []))
    (run / "search.index").write_bytes(b"another program's")
    shutil.copy(run / "m-9.index", run / "m-9.index.old")
    assert [step.name for step in steps_in(str(run))] == ["m-9", "m-10"]
    assert locate(backup).name == f"{backup}/m-10" and opened(backup).companions() == ["m-10.meta"]


@pytest.mark.parametrize(
    "name", ["", "saved_model.pb", "variables", "variables/variables", "variables/variables.data-00000-of-00001"]
)
def test_every_name_of_a_saved_model_leads_to_its_directory(tmp_path, name):
    location = locate(saved_model(tmp_path / "export") / name)
    assert (location.directory, location.anchor) == (f"{tmp_path}/export", "variables/variables.index")
    assert location.picked_from is None


def test_a_directory_of_versions_means_the_highest(tmp_path):
    for version in ("9", "10", "temp-11"):
        saved_model(tmp_path / version)
    backup = back_up(opened(tmp_path), Publication("rewritten", []))
    assert (locate(tmp_path).name, locate(tmp_path).picked_from) == (f"{tmp_path}/10", str(tmp_path))
    assert locate(backup).anchor == "variables/variables.index"


def test_a_prefix_and_a_saved_model_of_one_name_can_both_be_named(tmp_path):
    run = steps(tmp_path / "run", "m")
    saved_model(run / "m")
    assert locate(run / "m").anchor == "m.index" and "m/saved_model.pb" in locate(run / "m").remark
    assert locate(run / "m/saved_model.pb").directory == f"{run}/m"


def test_a_linked_checkpoint_keeps_the_links_names(tmp_path):
    run = steps(tmp_path / "run", "m")
    for number, path in enumerate(list(run.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert list(arrays(run)) == ["w"]


def test_what_is_not_tensorflows_is_left_to_other_formats(tmp_path):
    for name, content in {
        "model.pt": b"PK\3\4",
        "model.pt.index": b"x",
        "checkpoint": b"\x80\2\0",
        "n" * 255: b"",
    }.items():
        (tmp_path / name).write_bytes(content)
    tensorflow = next(formats.every_format())
    assert [tensorflow.locate(f"{tmp_path}/{name}") for name in ("model.pt", "checkpoint", "n" * 255)] == [None] * 3
    assert tensorflow.locate(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({"m.data-00000-of-00001": b"x"}, "", "m.index: missing"),
        ({"m.data-00000-of-00001": b"x"}, "m", "m.index: missing"),
        ({"m.meta": b"x"}, "m.meta", "holds only a graph"),
        ({"m.index": b""}, "m", "is empty"),
        ({"m.index": b"<!DOCTYPE html>"}, "m", "a web page"),
        ({"m.index": b"\0" * 99, "m.data-00000-of-00001": b"x"}, "", "cut short"),
        ({"m.ckpt": b"version https://git-lfs.github.com/spec/v1"}, "", "git lfs pull"),
        ({"checkpoint": b'model_checkpoint_path: "/far/m-1"'}, "", "names /far/m-1"),
        ({"saved_model.pb": b"x"}, "", "a SavedModel without variables/variables.index"),
        ({"frozen.pb": b"x"}, "frozen.pb", "a TensorFlow graph"),
        ({"m.tar.gz": gzip.compress(b"x")}, "m.tar.gz", "Unpack it"),
        ({"_CHECKPOINT_METADATA": b"{}"}, "", "Orbax"),
    ],
)
def test_a_path_that_cannot_be_opened_says_why(tmp_path, files, name, message):
    for file, content in files.items():
        (tmp_path / file).write_bytes(content)
    with pytest.raises(CkptfsError, match=message):
        opened(tmp_path / name)


def test_a_near_miss_names_the_checkpoints_that_are_there(tmp_path):
    run = steps(tmp_path / "run", "m-1", "m-2")
    with pytest.raises(CkptfsError, match="That directory has m-2, m-1"):
        locate(run / "m")
    with pytest.raises(CkptfsError, match=f"Name one below it: {run}"):
        locate(tmp_path)
