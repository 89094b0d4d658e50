import shutil

import numpy as np
import pytest

from ckptfs.commit.backup import back_up
from ckptfs.errors import Refused, UsageError
from ckptfs.formats.publication import Publication
from tests.support.direct import commit, names_in, opened
from tests.support.tf_objects import assert_restores
from tests.support.tf_oracle import tensorflow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tf, directory = tensorflow(), tmp_path_factory.mktemp("saved")
    (directory / "words.txt").write_text("one")
    module = tf.Module()
    module.w, module.words = tf.Variable([1.0, 2.0]), tf.saved_model.Asset(directory / "words.txt")
    module.scale = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, directory / "model", signatures=module.scale)
    return directory / "model"


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def output(model):
    loaded = tensorflow().saved_model.load(str(model))
    return loaded.scale(2.0).numpy().tolist()


@pytest.mark.parametrize("compact", [False, True])
def test_a_new_value_changes_the_output_and_the_fingerprint(model, compact):
    tf, names = tensorflow(), names_in(model) + names_in(model / "variables")
    before, program = tf.saved_model.experimental.read_fingerprint(str(model)), (model / "saved_model.pb").read_bytes()
    commit(model, put={"w": np.float32([5, 6])}, compact=compact)
    assert output(model) == [10, 12]
    after = tf.saved_model.experimental.read_fingerprint(str(model))
    expected = tf.fingerprint([(model / "variables/variables.index").read_bytes()]).numpy().view("<u8").item()
    assert after.checkpoint_hash == expected != before.checkpoint_hash
    assert after.saved_model_checksum == before.saved_model_checksum and opened(model).findings() == []
    assert (model / "saved_model.pb").read_bytes() == program
    assert names_in(model) + names_in(model / "variables") == names


@pytest.mark.parametrize(
    "edit",
    [
        {"move": {"w": "v"}},
        {"delete": ["w"]},
        {"put": {"v": "w"}},
        {"put": {"w": np.float32([1])}},
        {"put": {"w": np.float64([1, 2])}},
    ],
)
def test_any_other_edit_is_refused_with_the_way_out(model, edit):
    with pytest.raises(Refused, match="commit --to"):
        commit(model, **edit)


def test_to_writes_a_plain_checkpoint(model, tmp_path):
    commit(model, to=tmp_path / "out/ckpt", move={"w": "v"})
    assert names_in(tmp_path / "out") == ["ckpt.data-00000-of-00001", "ckpt.index"]
    assert_restores(tmp_path / "out/ckpt", {"v": np.float32([1, 2])})


def test_to_cannot_get_round_the_refusal(model):
    with pytest.raises(UsageError, match="belongs to a SavedModel"):
        commit(model, to=model / "variables/variables", overwrite=True, move={"w": "v"})


def test_a_backup_is_a_whole_saved_model(model):
    backup = back_up(opened(model), Publication("rewritten", []))
    commit(model, put={"w": np.float32([5, 6])})
    assert output(backup) == [2, 4] and names_in(f"{backup}/assets") == ["words.txt"]
    assert opened(backup).findings() == []


def test_a_stale_fingerprint_is_reported(model, original):
    commit(model, put={"w": np.float32([5, 6])})
    shutil.copy(original / "fingerprint.pb", model)
    assert "describes other variables" in opened(model).findings()[0]


@pytest.mark.parametrize("content", [None, b"", b"\xff"])
def test_a_fingerprint_that_says_nothing_is_left_as_it_is(model, content):
    path = model / "fingerprint.pb"
    path.unlink() if content is None else path.write_bytes(content)
    commit(model, put={"w": np.float32([5, 6])})
    assert (path.read_bytes() if path.exists() else None) == content
