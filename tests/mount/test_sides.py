"""`.ckptfs/files/` and `.ckptfs/meta/` under ordinary tools."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.support import cli
from tests.support.mounting import refused, shell, status

CONFIG = '{\n  "layers": 4,\n  "name": "tiny",\n  "rope": {\n    "theta": 1\n  }\n}\n'


@pytest.fixture
def model(tmp_path):
    (directory := tmp_path / "model").mkdir()
    save_file({"w": np.ones(2)}, directory / "model.safetensors")
    (directory / "config.json").write_text(CONFIG)
    (directory / "merges.txt").write_text("a b\n")
    return directory


def staged(mnt):
    data = status(mnt)
    return {row["path"]: row.get("new") for row in (*data["metadata"], *data["side_files"])}


SAVES = [
    "echo 26 > meta/config.json/layers",
    "sed -i s/4/26/ meta/config.json/layers",
    "sed -i s/4/26/ files/config.json",
    "exec 3< files/config.json; sed -i s/4/26/ files/config.json",
    "sed s/4/26/ files/config.json > ../new; mv ../new files/config.json",
    "cd files; mv config.json config.json~; sed s/4/26/ config.json~ > config.json; rm config.json~",
    *(
        f"vim -u NONE -es -c 'set nocp backupcopy={how} writebackup backupskip=' -c %s/4/26/ -c wq {name}"
        for how in ("yes", "no")
        for name in ("files/config.json", "meta/config.json/layers")
        if shutil.which("vim")
    ),
]


def test_each_way_to_save_is_seen_in_both_directories_and_is_one_undo_step(mount, model):
    mnt = mount(model)
    file, value = mnt / ".ckptfs/files/config.json", mnt / ".ckptfs/meta/config.json/layers"
    for save in SAVES:
        assert (file.stat().st_size, value.stat().st_size) == (len(CONFIG), 2), save
        shell(save, mnt / ".ckptfs")
        assert (file.read_text(), value.read_text()) == (CONFIG.replace("4", "26"), "26\n"), save
        assert (file.stat().st_size, value.stat().st_size) == (len(CONFIG) + 1, 3), save
        assert staged(mnt) == {"config.json/layers": 26}, save
        for _ in range(2 if "../new" in save else 1):  # mv removes the old file before it copies
            cli.ok("undo", mnt)
        assert staged(mnt) == {}, save


def test_values_and_files_are_added_moved_removed_and_committed(mount, model):
    mnt = mount(model)
    shell(
        "echo pt > meta/format; rm -r meta/config.json/rope; mv meta/config.json/name meta/config.json/title;"
        "mkdir meta/config.json/q; echo '[1, 2]' > meta/config.json/q/bits; echo 'c d' >> files/merges.txt;"
        "echo hi > files/README.md; exec 3< files/README.md; rm files/README.md; echo '{}' > files/vocab.json",
        mnt / ".ckptfs",
    )
    cli.ok("commit", mnt)
    assert json.loads((model / "config.json").read_text()) == {"layers": 4, "title": "tiny", "q": {"bits": [1, 2]}}
    assert (model / "merges.txt").read_text() == "a b\nc d\n"
    assert shell("ls -A", mnt / ".ckptfs/files").split() == ["config.json", "merges.txt", "vocab.json"]
    with safe_open(model / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_names_follow_commands(mount, model):
    meta = (mnt := mount(model)) / ".ckptfs/meta/config.json"
    assert (meta / "rope/theta").is_file() and (meta / "name").is_file()
    cli.ok(
        "shell",
        mnt,
        "-c",
        """meta config.json/rope 5; meta config.json/name '{"a": 1}'; meta config.json/layers --delete""",
    )
    assert ((meta / "rope").read_text(), (meta / "name/a").read_text()) == ("5\n", "1\n")
    assert not (meta / "layers").exists()


def test_what_cannot_be_staged_fails_and_loses_nothing(mount, model, tmp_path):
    mnt = mount(model)
    with refused(errno.EINVAL):
        (mnt / ".ckptfs/meta/config.json/layers").write_text("[1,")
    with refused(errno.EINVAL):
        (mnt / ".ckptfs/files/model.safetensors").write_text("x")
    assert staged(mnt) == {}
    torch.save({"w": torch.ones(2), "dtype": torch.int8, "epoch": 1}, tmp_path / "last.pt")
    with refused(errno.EPERM):
        (mount(tmp_path / "last.pt") / ".ckptfs/meta/dtype").write_text("1")
    cli.ok("umount", mnt)
    with refused(errno.EROFS):
        (mount(model, "--read-only") / ".ckptfs/files/config.json").write_text("{}")
