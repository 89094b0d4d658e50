"""Several tensors in one `resize`, and a checkpoint with no verb."""

import subprocess
import sys

import numpy as np

import ckptfs
from tests.support import cli, tf_oracle


def test_several_tensors_are_resized_as_one_edit(tmp_path):
    tensors = {"kernel": np.ones((3, 2)), "kernel/Adam": np.ones((3, 2)), "bias": np.ones(2), "step": np.int64(1)}
    path = ckptfs.create(tmp_path / "m.ckpt", tensors)
    words = ["--axis", "-1", "--size", "3", "--fill", "mean"]
    cli.fails("resize", path, "kernel", "step", *words)
    assert not cli.changes(path)
    assert "from [2] to [3]" in cli.ok("resize", path, "kernel/Adam", "kernel", "bias", *words)
    cli.ok("commit", path)
    stored = tf_oracle.load(path)
    assert [stored[key].sum() for key in ("kernel", "kernel/Adam", "bias")] == [9, 6, 3]


def test_a_checkpoint_alone_opens_the_shell(tmp_path):
    path = ckptfs.create(tmp_path / "model", {"w": np.ones(2)}, format="tensorflow")
    shell = subprocess.run([sys.executable, "-m", "ckptfs", path], input="shape w", capture_output=True, text=True)
    assert (shell.returncode, shell.stdout) == (0, "[2]\n")
    assert "Did you mean status?" in cli.fails("statuss")
