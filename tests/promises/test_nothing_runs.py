"""Promise 8. Unpickling the object below would make a directory, which is how we would know."""

import io
import os

import numpy as np
import pytest

from ckptfs.errors import InvalidArray
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging, torch_oracle
from tests.support.kinds import KINDS


class Telltale:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def telltale(tmp_path):
    yield Telltale(tmp_path / "was run")
    assert not (tmp_path / "was run").exists()


def use(target, copy):
    """Look at it, edit it and write it in every way."""
    for verb, *words in [("tensors",), ("info",), ("check",), ("stats",), ("commit", "--to", copy)]:
        cli.run(verb, target, *words)
    cli.ok("zero", target, "w")
    return cli.run("commit", target)


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
def test_a_pytorch_pickle_is_never_run(tmp_path, telltale, is_zip):
    torch, target = torch_oracle.pytorch(), tmp_path / "model.pt"
    torch.save({"w": torch.ones(2), "other": telltale}, target, _use_new_zipfile_serialization=is_zip)
    assert use(target, tmp_path / "copy.pt").status == (0 if is_zip else 2)


def test_an_object_array_in_an_npz_is_never_unpickled(tmp_path, telltale):
    np.savez(tmp_path / "model.npz", w=np.ones(2), other=np.array([telltale]))
    assert use(tmp_path / "model.npz", tmp_path / "copy.npz").status == 0


def test_an_object_array_is_refused_as_a_value(tmp_path, telltale):
    target, data = KINDS["npz"].save(tmp_path, staging.values()), staging.npy(np.array([telltale]))
    (tmp_path / "objects.npy").write_bytes(data)
    assert "object" in cli.fails("load", target, "a", tmp_path / "objects.npy")
    with staging.workspace(target) as workspace, pytest.raises(InvalidArray):
        staging.write_file(MountedCheckpoint(workspace), "a.npy", data)
    assert "draft" in cli.fails("commit", target)


def test_a_header_is_never_evaluated(tmp_path, telltale):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': __import__('os').mkdir('{telltale.path}')}}\n"
    (tmp_path / "code.npy").write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode())
    assert "code.npy" in cli.fails("load", KINDS["npz"].save(tmp_path, staging.values()), "a", tmp_path / "code.npy")


def test_the_telltale_does_tell(tmp_path):
    np.load(io.BytesIO(staging.npy(np.array([Telltale(tmp_path / "was run")]))), allow_pickle=True)
    assert (tmp_path / "was run").is_dir()
