"""The files of a view, beside those that `commit --to` and `convert` then write."""

from pathlib import Path

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import Damaged
from ckptfs.operations.view_formats import VIEW_FORMATS
from ckptfs.operations.views import ViewFiles
from ckptfs.storage.local import LocalFile
from tests.support import cli, staging, tf_oracle
from tests.support.kinds import KINDS, every_kind, kinds

BIG = np.arange(300_000, dtype="f4")
VALUES = {"enc/w": np.arange(6, dtype="f4").reshape(2, 3), "enc/b": np.ones(3, "f4"), "big": BIG}


def files_of(target, format_name=None):
    with staging.workspace(target) as workspace:
        return ViewFiles(workspace.fork(), format_name, str(Path(target).parent.parent))


def read_all(files):
    return {name: files.source(name).read() for name in files.outputs}


def on_disk(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], LocalFile.read_into

    def counting(self, offset, buffer):
        counts.append(len(buffer))
        read_into(self, offset, buffer)

    monkeypatch.setattr(LocalFile, "read_into", counting)
    return counts


@every_kind
def test_each_view_has_the_bytes_that_are_then_written(tmp_path, kind):
    target = kind.save(tmp_path / "in", VALUES)
    for words in (["zero", "enc/b"], ["cp", "enc/w", "enc/copy"], ["mv", "big", "enc/big"]):
        cli.ok(words[0], target, *words[1:])
    expected = {"enc/w": VALUES["enc/w"], "enc/copy": VALUES["enc/w"], "enc/b": np.zeros(3, "f4"), "enc/big": BIG}

    cli.ok("commit", target, "--to", f"{tmp_path}/preview/")
    assert read_all(files_of(target)) == on_disk(tmp_path / "preview")
    for name, file in VIEW_FORMATS.items():
        cli.ok("convert", target, tmp_path / name / file, "--format", name)
        assert read_all(files_of(target, name)) == on_disk(tmp_path / name)
        is_graph = (kind, name) == (KINDS["tensorflow-objects"], "tensorflow")
        assert (kind if is_graph else KINDS[name]).bits(tmp_path / name / file) == tf_oracle.bits(expected)


def test_tensorflows_strings_and_slices_are_served(tmp_path):
    tf = tf_oracle.tensorflow()
    prefix = str(tmp_path / "in/model.ckpt")
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=["words", "cut", "cut", "empty"],
        shape_and_slices=["", "4 0,2", "4 2,2", ""],
        tensors=[tf.constant([b"a", b"bc"]), tf.constant([1.0, 2]), tf.constant([3.0, 4]), tf.zeros(0)],
    )
    with ckptfs.open(prefix) as checkpoint:
        checkpoint["more"] = np.array([b"def"])
        checkpoint.commit(to=f"{tmp_path}/out/")
    cli.ok("mv", tmp_path / "out/model.ckpt", "cut", "moved")
    cli.ok("convert", tmp_path / "out/model.ckpt", tmp_path / "npz/words.npz")
    for source in ("out/model.ckpt", "npz/words.npz"):
        cli.ok("convert", tmp_path / source, (written := tmp_path / f"{source[:3]}-tf") / "model.ckpt")
        assert read_all(files_of(str(tmp_path / source), "tensorflow")) == on_disk(written)
        assert tf_oracle.load(written / "model.ckpt")["moved"].tolist() == [1, 2, 3, 4]


@kinds("tensorflow", "pytorch", "safetensors", "npz")
@pytest.mark.parametrize("format_name", [None, *VIEW_FORMATS])
def test_listing_reads_no_tensor(tmp_path, kind, format_name, bytes_read):
    files = files_of(kind.save(tmp_path / "in", VALUES), format_name)
    assert all(files.is_ready(name) and files.size(name) for name in files.outputs)
    assert sum(bytes_read) < BIG.nbytes / 4


@pytest.mark.parametrize(("source", "passes"), [("tensorflow", 0), ("safetensors", 1)])
def test_a_checksum_is_the_sources_or_is_computed_once(tmp_path, source, passes, bytes_read):
    with staging.workspace(KINDS[source].save(tmp_path / "in", VALUES)) as workspace:
        for _ in range(2):
            ViewFiles(workspace.fork(), "tensorflow", str(tmp_path)).source("model.ckpt.index").read()
    assert sum(bytes_read) // BIG.nbytes == passes


@kinds("tensorflow", "pytorch", "npz")
@pytest.mark.parametrize("format_name", [None, *VIEW_FORMATS])
def test_damage_fails_the_read(tmp_path, kind, format_name):
    target = kind.save(tmp_path / "in", VALUES)
    file = max((tmp_path / "in").iterdir(), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes().replace(BIG[1000:1004].tobytes(), bytes(16)))
    with pytest.raises(Damaged, match="big"):
        read_all(files_of(target, format_name))
