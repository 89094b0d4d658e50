import errno
import os
import subprocess

import numpy as np

from tests.support import cli
from tests.support.mounting import control, refused
from tests.support.tf_oracle import bits, load


def test_a_failed_command_fails_its_write_and_stops_the_rest_of_the_script(mnt, prefix, tensors):
    os.unlink(mnt / "step.npy")
    script = "{ echo 'discard nothing-such'; echo commit; } > .ckptfs/control"
    result = subprocess.run(["bash", "-c", script], cwd=mnt, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert (mnt / ".ckptfs/control").read_text().startswith("error: nothing-such: matches nothing")
    assert bits(load(prefix)) == bits(tensors)


def test_a_script_may_have_quotes_comments_crlf_and_a_bom(mnt, tmp_path):
    os.unlink(mnt / "step.npy")
    script = f"\ufeff# a copy\r\n\r\ncommit --to '{tmp_path}/a b#1'  # first\r\nundo\r\n"
    (mnt / ".ckptfs/control").write_bytes(script.encode())
    assert "step" not in load(tmp_path / "a b#1")
    assert cli.changes(mnt) == set()


def test_a_long_script_is_not_cut_where_its_writes_are(mnt):
    os.unlink(mnt / "step.npy")
    with open(mnt / ".ckptfs/control", "wb", buffering=0) as file:
        file.write(b"#" * 600 + b"\nun")
        file.write(b"do")
    assert cli.changes(mnt) == set()


def test_a_read_write_handle_reads_its_own_reply_and_others_the_latest(mnt):
    descriptor = os.open(mnt / ".ckptfs/control", os.O_RDWR)
    try:
        os.write(descriptor, b"tensors step")
        assert control(mnt, "commit") == "Nothing to commit.\n"
        assert os.read(descriptor, 999) == b"step\tint64\t[]\t8\n"
        assert os.read(descriptor, 999) == b""
    finally:
        os.close(descriptor)
    assert (mnt / ".ckptfs/control").read_text() == "Nothing to commit.\n"
    assert "--dry-run" in control(mnt, "commit --help")


def test_bad_commands_are_einval_with_the_reason_in_the_reply(mnt, tmp_path):
    os.symlink(mnt, tmp_path / "link")
    for command, reason in {
        "frobnicate": "no such command",
        "commit --frob": "No such option",
        "commit --to 'x": "no closing quotation",
        "commit --to relative": "must be an absolute path",
        f"commit --to {tmp_path}/link/x": "is inside this mount",
        "stages": "command line",
    }.items():
        with refused(errno.EINVAL):
            control(mnt, command)
        assert reason in (mnt / ".ckptfs/control").read_text()


def test_commands_on_the_checkpoint_go_to_its_mount(mnt, prefix):
    np.save(mnt / "step.npy", np.array(3))
    assert cli.changes(prefix) == {("modified", "step")}
    cli.ok("undo", os.path.dirname(prefix))
    assert np.load(mnt / "step.npy") == 9000
    assert "is inside a mount" in cli.fails("status", mnt / "enc")
