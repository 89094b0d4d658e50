import shutil

import numpy as np
import pytest

from tests.support import cli
from tests.support.tf_oracle import bits
from tests.support.torch_oracle import load, load_object


def test_a_copy_with_the_same_extension_stays_a_pytorch_file(saved, training, tmp_path):
    cli.ok("commit", saved(training, "last.ckpt"), "--to", tmp_path / "copy.ckpt")
    assert load_object(tmp_path / "copy.ckpt")["epoch"] == 7


def test_a_pytorch_file_is_not_sharded(saved, training, tmp_path):
    for name in ("new.pt", "new.npz", "new.ckpt"):
        assert "one file" in cli.fails("convert", saved(training), tmp_path / name, "--max-shard-size", "1kB")


def test_a_module_named_like_an_optimizer_is_still_part_of_the_model(saved, training, network, tmp_path):
    model = network(head="optimizer")
    path = saved({"model": model.state_dict(), "opt": training["opt"]})
    cli.ok("convert", path, tmp_path / "new.pt", "--role", "weight", "--role", "counter")
    state = load_object(tmp_path / "new.pt")
    model.load_state_dict({key.removeprefix("model."): value for key, value in state.items()}, strict=True)


@pytest.mark.mount
def test_edits_through_a_mount_load_into_the_changed_model(mount, saved, training, network):
    path = saved(training)
    before, point = load(path), mount(path)
    (point / "model/body").rename(point / "model/trunk")
    np.save(point / "model/head/bias.npy", np.zeros(2, np.float32))
    shutil.rmtree(point / "opt")
    cli.ok("commit", point)
    network(body="trunk").load_state_dict(load_object(path, mmap=True)["model"], strict=True)
    expected = {key.replace("body", "trunk"): value for key, value in before.items() if key.startswith("model")}
    assert bits(load(path)) == bits(expected | {"model.head.bias": np.zeros(2, np.float32)})
