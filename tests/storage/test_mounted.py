"""A mounted URL."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import cli, mounting, servers, tf_oracle
from tests.support.kinds import KINDS

TF, SAFETENSORS = KINDS["tensorflow"], KINDS["safetensors"]
TENSORS = {name: np.random.default_rng(seed).random(500_000, np.float32) for seed, name in enumerate("abc")}


def status_of(point):
    return json.loads((point / ".ckptfs/status.json").read_text())


def errno_of_reading(path):
    with pytest.raises(OSError) as caught:
        path.read_bytes()
    return caught.value.errno


def test_a_bucket_is_read_edited_and_committed_elsewhere(mount, bucket, tmp_path, monkeypatch):
    # Relative to here, though the daemon's working directory is not.
    monkeypatch.chdir(tmp_path)
    Path("keys").write_text(
        f"[default]\naws_access_key_id={servers.KEY_ID}\naws_secret_access_key={servers.SECRET_KEY}"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    TF.save(tmp_path / "old", TENSORS)
    point = mount(servers.put_all(bucket, tmp_path / "old"))
    assert "commit --to" in mount.said
    np.testing.assert_array_equal(np.load(point / "b.npy"), TENSORS["b"])
    assert bucket.server.downloaded < TENSORS["b"].nbytes + 100_000
    np.save(point / "a.npy", -TENSORS["a"])
    (point / "c.npy").unlink()
    assert "never changed in place" in cli.fails("commit", point)
    mounting.control(point, f"commit --to {bucket.url}/new/model.ckpt")
    got = TF.bits(bucket.download(tmp_path / "got") / "new/model.ckpt")
    assert got == tf_oracle.bits({"a": -TENSORS["a"], "b": TENSORS["b"]})


def test_a_lasting_fault_is_eio_with_its_cause_in_status_and_a_change_is_estale(mount, web, tmp_path):
    data = Path(SAFETENSORS.save(tmp_path, TENSORS)).read_bytes()
    point = mount(web.put("model.safetensors", data))
    np.save(point / "a.npy", -TENSORS["a"])
    web.server.fail(403)
    assert errno_of_reading(point / "b.npy") == errno.EIO
    assert "HTTP 403" in status_of(point)["refused"]["reason"]
    assert "HTTP 403" in cli.ok("status", point)
    web.server.heal()
    np.testing.assert_array_equal(np.load(point / "b.npy"), TENSORS["b"])
    web.put("model.safetensors", data[:-4] + bytes(4))
    assert errno_of_reading(point / "c.npy") == errno.ESTALE
    assert "another program changed the checkpoint" in status_of(point)["warnings"][0]


def test_secrets_reach_the_daemon_and_nothing_else(mount, web, tmp_path, state_dir):
    data = Path(SAFETENSORS.save(tmp_path, TENSORS)).read_bytes()
    url, other = (web.put(f"{name}/m.safetensors", data).replace("//", "//me:hunter2@") for name in ("one", "two"))
    web.server.fail(403, when=lambda exchange: not exchange.target.endswith("?sig=hunter2"))
    point = mount(url + "?sig=hunter2")
    np.testing.assert_array_equal(np.load(point / "b.npy"), TENSORS["b"])
    seen = [mount.said, repr(result := cli.run("diff", point, other + "?sig=hunter2"))]
    assert result.status == 0
    os.rename(point / "a.npy", point / "moved.npy")
    for command in (f"commit --to {url}2?sig=hunter2", f"commit --to '{url}?sig=hunter2", f"undo {url}", url):
        with pytest.raises(OSError):
            mounting.control(point, command)
        seen.append(repr(status_of(point)))
    seen += [cli.ok("stages"), Path("/proc/self/mountinfo").read_text()]
    seen += [Path(f"/proc/{mounting.daemon_pid(point)}/cmdline").read_text()]
    seen += [path.read_bytes().decode("latin-1") for path in state_dir.rglob("*") if path.is_file()]
    assert [text for text in seen if "hunter2" in text] == []
    cli.ok("umount", point)
    web.server.heal()
    assert cli.changes(url + "?sig=renewed") == {("renamed", "a", "moved")}
