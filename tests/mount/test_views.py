"""`.ckptfs/preview/`, `.ckptfs/as/`, `mount --as` and `try`, judged by each format's own loader."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckptfs
from ckptfs.mount import mounts
from tests.support import cli, safetensors_oracle, tf_oracle, torch_oracle
from tests.support.kinds import KINDS, SAVED_MODEL
from tests.support.mounting import control, daemon_pid, refused, shell, status, wait_until
from tests.support.tf_oracle import bits

# What does not depend on the binding is tried with one.
once = pytest.mark.parametrize("mount", ["mfusepy"], indirect=True)
VALUES = {"enc/w": np.arange(6, dtype="f4").reshape(2, 3), "enc/b": np.ones(3, "f4"), "big": np.ones(100_000, "f4")}


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()
    }


@once
def test_tensorflow_restores_the_latest_checkpoint_of_the_preview(mount, tmp_path):
    tf = tf_oracle.tensorflow()
    tf.train.Checkpoint(a=tf.Variable([1.0, 2.0]), b=tf.Variable([3.0])).save(str(tmp_path / "run/ckpt"))
    mnt = mount(tmp_path / "run")
    for value in (5.0, 6.0):
        np.save(mnt / "a.npy", np.float32([value, value]))
        model = tf.train.Checkpoint(a=tf.Variable([0.0, 0.0]), b=tf.Variable([0.0]))
        model.restore(tf.train.latest_checkpoint(str(mnt / ".ckptfs/preview"))).assert_consumed()
        assert (model.a.numpy().tolist(), model.b.numpy().tolist()) == ([value, value], [3.0])


@once
def test_the_preview_of_a_saved_model_is_one_for_as_long_as_its_program_fits(mount, tmp_path):
    tf = tf_oracle.tensorflow()
    mnt = mount(SAVED_MODEL.save(tmp_path / "in", {"a": np.float32([1, 2]), "b": np.float32([3])}))
    preview = mnt / ".ckptfs/preview"
    assert tf.saved_model.load(str(preview)).a.numpy().tolist() == [1, 2]
    np.save(mnt / "a.npy", np.float32([7, 8]))
    assert tf.saved_model.load(str(preview)).a.numpy().tolist() == [7, 8]
    cli.ok("commit", mnt, "--to", f"{tmp_path}/out/")
    assert contents(preview) == contents(tmp_path / "out")
    assert tf.saved_model.experimental.read_fingerprint(str(preview)).checkpoint_hash
    assert "fingerprint" not in cli.ok("check", tmp_path / "out")
    (tmp_path / "taken").mkdir()
    assert "new directory" in cli.fails("commit", mnt, "--to", f"{tmp_path}/taken/")

    os.rename(mnt / "a.npy", mnt / "c.npy")
    assert not (preview / "saved_model.pb").exists()
    assert KINDS["tensorflow-objects"].load(tf.train.latest_checkpoint(str(preview)))["c"].tolist() == [7, 8]


@once
def test_transformers_runs_each_edit_and_a_model_that_is_loaded_stays_as_it_was(mount, tmp_path):
    import transformers

    torch = torch_oracle.pytorch()
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model", max_shard_size="10KB")
    mnt, tokens = mount(tmp_path / "model"), torch.tensor([[1, 2, 3]])
    load = transformers.AutoModelForCausalLM.from_pretrained

    first = load(mnt / ".ckptfs/preview")
    cli.ok("layers", mnt, "--drop", "1")
    cli.ok("convert", mnt, f"{tmp_path}/out/")
    expected = load(tmp_path / "out")(tokens).logits
    for view in ("preview", "as/safetensors", "as/pytorch"):
        assert torch.equal(load(mnt / ".ckptfs" / view)(tokens).logits, expected)
    before = load(tmp_path / "model")(tokens).logits
    control(mnt, "commit")
    assert torch.equal(first(tokens).logits, before) and not torch.equal(before, expected)


@once
def test_torch_loads_and_maps_the_preview(mount, tmp_path):
    torch = torch_oracle.pytorch()
    torch.save({"model": {"w": torch.ones(3), "b": torch.ones(2)}, "epoch": 7}, tmp_path / "last.pt")
    mnt = mount(tmp_path / "last.pt")
    np.save(mnt / "model/w.npy", np.float32([4, 5, 6]))
    for is_mapped in (False, True):
        loaded = torch.load(mnt / ".ckptfs/preview/last.pt", mmap=is_mapped)
        assert (loaded["epoch"], loaded["model"]["w"].tolist(), loaded["model"]["b"].tolist()) == (7, [4, 5, 6], [1, 1])


def test_a_file_that_must_be_written_is_read_whole_at_its_first_open(mount, tmp_path):
    mnt = mount(KINDS["hdf5"].save(tmp_path / "in", VALUES))
    np.save(mnt / "enc/new.npy", np.arange(5000.0))
    file = mnt / ".ckptfs/preview/model.weights.h5"
    assert file.stat().st_size
    assert KINDS["hdf5"].bits(file) == bits(VALUES | {"enc/new": np.arange(5000.0)})
    assert file.stat().st_size == len(file.read_bytes())


@pytest.mark.parametrize("edit", ["save", "unlink", "rename", "command"])
def test_what_is_open_or_mapped_keeps_its_bytes_and_a_fresh_open_sees_the_edit(mount, tmp_path, edit):
    kind = KINDS["safetensors"]
    mnt = mount(kind.save(tmp_path / "in", VALUES))
    path, others = mnt / ".ckptfs/preview/model.safetensors", {name: VALUES[name] for name in ("enc/w", "enc/b")}
    old = path.read_bytes()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        action, expected = {
            "save": (lambda: np.save(mnt / "big.npy", np.zeros(9, "f4")), {"big": np.zeros(9, "f4")}),
            "unlink": (lambda: os.unlink(mnt / "big.npy"), {}),
            "rename": (lambda: os.rename(mnt / "big.npy", mnt / "enc/big.npy"), {"enc/big": VALUES["big"]}),
            "command": (lambda: control(mnt, "zero big"), {"big": VALUES["big"] * 0}),
        }[edit]
        action()
        assert kind.bits(path) == bits(others | expected)
        control(mnt, "commit")
        assert kind.bits(path) == bits(others | expected)
        assert (mapped[:], file.read(), os.fstat(file.fileno()).st_size) == (old, old, len(old))


@once
def test_an_old_version_is_freed_once_it_is_closed(mount, tmp_path):
    mnt = mount(KINDS["safetensors"].save(tmp_path / "in", VALUES))
    blobs, descriptors = Path(mounts.mount_at(str(mnt)).home, "blobs"), Path(f"/proc/{daemon_pid(mnt)}/fd")

    def holds_the_old_file():
        return "model.safetensors (deleted)" in shell(f"ls -l {descriptors} 2>&1 || true", tmp_path)

    np.save(mnt / "big.npy", VALUES["big"] * 2)
    with open(mnt / ".ckptfs/preview/model.safetensors", "rb") as file:
        control(mnt, "zero big")
        control(mnt, "commit")
        assert os.listdir(blobs) and holds_the_old_file()
        assert (VALUES["big"] * 2).tobytes() in file.read()
    wait_until(lambda: not os.listdir(blobs) and not holds_the_old_file())


@once
def test_a_loader_that_an_edit_overtakes_gets_an_error_and_then_the_new_model(mount, tmp_path):
    kind = KINDS["safetensors-shards"]
    mnt = mount(kind.save(tmp_path / "in", VALUES))
    preview = mnt / ".ckptfs/preview"
    first, second, *_ = sorted(preview.glob("*.safetensors"))
    first.read_bytes()
    control(mnt, "zero .")
    with refused(errno.EBUSY):
        second.read_bytes()
    assert f"had opened {first.name}" in status(mnt)["refused"]["reason"]
    assert kind.bits(preview / kind.file_name) == bits({name: value * 0 for name, value in VALUES.items()})
    control(mnt, "undo")
    assert kind.bits(preview / kind.file_name) == bits(VALUES)


@once
def test_a_draft_fails_the_view_and_status_says_why(mnt):
    assert "checkpoint" in os.listdir(mnt / ".ckptfs/preview")
    (mnt / "enc/b.npy").write_bytes((mnt / "enc/b.npy").read_bytes()[:-4])
    with refused(errno.EINVAL):
        (mnt / ".ckptfs/preview/checkpoint").read_bytes()
    assert "enc/b: is a draft" in status(mnt)["refused"]["reason"]
    assert "enc/b: is a draft" in cli.fails("try", mnt, "--", "ls", "{}")
    control(mnt, "discard")
    assert (mnt / ".ckptfs/preview/checkpoint").read_bytes()


@once
def test_a_view_cannot_be_changed_and_copying_it_converts(mnt, tensors, tmp_path):
    view = mnt / ".ckptfs/as/safetensors"
    file = view / "model.safetensors"
    for change in (
        file.unlink,
        (view / "new").touch,
        lambda: os.open(file, os.O_RDWR),
        lambda: view.rename(f"{view}@1"),
    ):
        with refused(errno.EROFS):
            change()
    shell(f"cp -r {view} out", tmp_path)
    assert KINDS["safetensors"].bits(tmp_path / "out/model.safetensors") == bits(tensors)


@once
def test_umount_names_the_program_that_has_a_view_open(mnt):
    with open(mnt / ".ckptfs/preview/checkpoint") as file:
        user = subprocess.Popen(["sleep", "60"], stdin=file)
    try:
        assert f"is in use by sleep (pid {user.pid})" in cli.fails("umount", mnt)
    finally:
        user.kill()
        user.wait()


@once
def test_mount_as_puts_the_staged_model_at_the_root(mount, prefix, tensors):
    cli.ok("rm", prefix, "step")
    mnt = mount(prefix, "--as", "pytorch")
    assert os.listdir(mnt) == ["pytorch_model.bin"]
    assert KINDS["pytorch"].bits(mnt / "pytorch_model.bin") == bits({k: v for k, v in tensors.items() if k != "step"})
    with refused(errno.EROFS):
        (mnt / "pytorch_model.bin").unlink()


@once
def test_mount_as_refuses_what_convert_would(mount, tmp_path):
    prefix = tf_oracle.save(tmp_path / "model.ckpt", {"words": np.array([b"a"], object)})
    assert "words" in cli.fails("mount", prefix, tmp_path / "mnt", "--as", "safetensors")
    assert not mounts.mount_at(str(tmp_path / "mnt"))


@once
def test_an_evaluator_follows_a_run_and_never_mixes_two_steps(mount, tmp_path):
    def save(step, value):
        KINDS["npz"].save(tmp_path / "new", {"w": np.float32([value])})
        shutil.move(tmp_path / "new/model.npz", tmp_path / f"run/step-{step}.npz")

    (tmp_path / "run").mkdir()
    save(1, 1)
    with ckptfs.mounted(tmp_path / "run", as_format="tensorflow", all_steps=True) as mnt:
        (first,) = set(os.listdir(mnt)) - {"latest"}
        assert tf_oracle.load(mnt / "latest/model.ckpt")["w"] == 1
        (mnt / "latest/model.ckpt.index").read_bytes()
        save(2, 2)
        wait_until(lambda: len(os.listdir(mnt)) == 3 and os.readlink(mnt / "latest") != first)
        with refused(errno.EBUSY):
            (mnt / "latest/model.ckpt.data-00000-of-00001").read_bytes()
        assert tf_oracle.load(mnt / "latest/model.ckpt")["w"] == 2

        with open(mnt / first / "model.ckpt.data-00000-of-00001", "rb") as file:
            save(1, 3)
            os.listdir(mnt)
            assert tf_oracle.load(mnt / first / "model.ckpt")["w"] == 1
            assert file.read() == np.float32(1).tobytes()
        wait_until(lambda: (mnt / first / "model.ckpt.data-00000-of-00001").read_bytes() == np.float32(3).tobytes())


@once
def test_try_mounts_runs_unmounts_and_returns_the_status(mount, prefix, tensors, tmp_path):
    cli.ok("zero", prefix, "enc/b")
    before = mounts.mounts()
    script = f"cp {{}}/model.safetensors {tmp_path}; exit 7"
    words = [sys.executable, "-m", "ckptfs", "try", prefix, "--as", "safetensors", "--", "sh", "-c", script]
    assert subprocess.run(words, check=False).returncode == 7
    assert not [new for new in mounts.mounts() if new not in before and str(tmp_path.parent) in (new.home or "")]
    assert safetensors_oracle.load(str(tmp_path / "model.safetensors"))["enc.b"].tolist() == [0] * 4
    assert "has no {}" in cli.fails("try", prefix, "--", "ls")

    mnt = mount(prefix)
    assert shell(f"ckptfs try {prefix} -- echo {{}}", tmp_path) == f"{mnt}/.ckptfs/preview\n"
