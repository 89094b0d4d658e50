"""After a commit, a mount of very many tensors lets go of the old index before it reads the new one."""

import errno
import os
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.commands.request import Request, parse
from ckptfs.commands.table import find_verb
from ckptfs.commands.verb import Place
from ckptfs.errors import CkptfsError, Refused, Stale, StorageError, UsageError
from ckptfs.mount import client, mounts, wire
from ckptfs.vfs.interface import Kernel
from ckptfs.vfs.mounted import MountedCheckpoint
from tests.support import cli, staging
from tests.support.kinds import KINDS, every_kind

COMMIT = Request(find_verb("commit"))


@pytest.fixture(autouse=True)
def any_number_is_many(monkeypatch):
    monkeypatch.setattr("ckptfs.workspace._MOST_HELD_TWICE", 0)


@pytest.fixture
def workspace(tmp_path):
    with staging.workspace(KINDS["safetensors"].save(tmp_path, staging.values())) as workspace:
        yield workspace


def before_opening(monkeypatch, call):
    open_checkpoint = formats.open_checkpoint
    monkeypatch.setattr(formats, "open_checkpoint", lambda *arguments: (call(), open_checkpoint(*arguments))[1])


@every_kind
def test_the_old_index_is_gone_by_then_and_open_files_go_on(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)  # which is slow here, and should not be needed
    with staging.workspace(kind.save(tmp_path, values := staging.values())) as workspace:
        filesystem = MountedCheckpoint(workspace)
        filesystem.listing(".ckptfs/base")
        readers = {path: filesystem.open(f"{path}.npy", os.O_RDONLY) for path in ("a", "big", "big2")}
        filesystem.rename("a.npy", "moved.npy")
        filesystem.unlink("big2.npy")
        old, found = weakref.ref(workspace.checkpoint), []
        before_opening(monkeypatch, lambda: found.append(old()))
        changes = list(filesystem.runner.run(COMMIT).data["changes"])
        assert found == [None]
        assert changes[-1]["shape"] == list(values["a"].shape)
        assert staging.read_file(filesystem, "moved.npy") == staging.npy(values["a"])
        for path, reader in readers.items():
            buffer = bytearray(reader.attributes().size)
            reader.read_into(0, memoryview(buffer))
            assert buffer == staging.npy(values[path])


def test_a_listing_meanwhile_waits_for_the_new_tree(workspace, monkeypatch):
    filesystem, listings = MountedCheckpoint(workspace), []
    filesystem.rename("a.npy", "moved.npy")
    expected = filesystem.listing("")
    with ThreadPoolExecutor() as pool:
        before_opening(monkeypatch, lambda: (listings.append(pool.submit(filesystem.listing, "")), wait(listings, 0.1)))
        filesystem.runner.run(COMMIT)
    assert [listing.result() for listing in listings] == [expected]


def test_the_stored_tree_is_served_though_a_commit_drops_it_at_once(workspace, monkeypatch):
    filesystem = MountedCheckpoint(workspace)
    monkeypatch.setattr(type(filesystem.runner), "_base", property(lambda _: None, lambda *_: None), raising=False)
    assert filesystem.listing(".ckptfs/base") == filesystem.listing("")


def commit_and_fail_to_open(filesystem, monkeypatch):
    def fail():
        raise StorageError("the disk failed", errno=errno.EIO)

    with monkeypatch.context() as patch:
        before_opening(patch, fail)
        with pytest.raises(StorageError, match="The edits are written"):
            filesystem.runner.run(COMMIT)


def test_a_failure_to_open_it_is_no_empty_model_and_commit_tries_again(workspace, monkeypatch):
    filesystem = MountedCheckpoint(workspace)
    savepoint = filesystem.runner.run(Request(find_verb("savepoint", internal=True), {"name": "script"})).data
    filesystem.rename("a.npy", "moved.npy")
    expected = filesystem.listing("")
    commit_and_fail_to_open(filesystem, monkeypatch)
    assert not filesystem.runner.run(Request(find_verb("rewind", internal=True), savepoint | {"own_steps": 1})).data
    for line in ("tensors", "info", "stats", "strip", "mv b c", "snapshot s", "rollback"):
        with pytest.raises(Stale, match="could not be opened again"):
            filesystem.runner.run(parse(line.split(), Place()))
    copy = Request(find_verb("commit"), {"to": workspace.location.path("copy.npz")})
    for look in (
        lambda: filesystem.listing(""),
        lambda: filesystem.listing(".ckptfs/base"),
        lambda: filesystem.attributes("b.npy"),
        lambda: filesystem.runner.run(copy),
    ):
        with pytest.raises(Stale, match="could not be opened again"):
            look()
    assert "could not be opened again" in filesystem.runner.run(Request(find_verb("status"))).data["warnings"][-1]
    assert filesystem.runner.run(COMMIT).data["method"] is None
    assert filesystem.listing("") == expected


@pytest.mark.parametrize("is_opened_again", [False, True])
def test_a_file_that_is_open_across_that_failure_loses_no_write_quietly(workspace, monkeypatch, is_opened_again):
    filesystem = MountedCheckpoint(workspace)
    filesystem.rename("a.npy", "moved.npy")
    writer, value = filesystem.open("moved.npy", os.O_RDWR), staging.values()["a"] + 1
    commit_and_fail_to_open(filesystem, monkeypatch)
    if is_opened_again:
        filesystem.runner.run(COMMIT)
    writer.write(0, memoryview(staging.npy(value)))
    if is_opened_again:
        filesystem.runner.run(COMMIT)
        np.testing.assert_array_equal(KINDS["safetensors"].load(workspace.location.name)["moved"], value)
    else:
        with pytest.raises(Stale):
            writer.flush()
        with pytest.raises(Refused, match="moved: is a draft"):
            filesystem.runner.run(COMMIT)
    assert "b.npy" in filesystem.listing("")


def test_the_kernel_is_told_only_of_directories_that_it_knows(tmp_path):
    class Recording(Kernel):
        def invalidate(self, names, open_names):
            told.extend(names)

        def invalidate_directory(self, name):
            told.append(name)
            return name in ("new", "new/y")

    told, value = [], staging.values()["a"]
    path = KINDS["safetensors"].save(tmp_path, dict.fromkeys(["old/x/1/w", "old/x/2/w", "old/y/w", "old/z"], value))
    with staging.workspace(path) as workspace:
        filesystem = MountedCheckpoint(workspace, Recording())
        filesystem.rename("old", "new")
        filesystem.runner.run(COMMIT)
    assert sorted(told) == ["new", "new/x", "new/y", "new/y/w.npy", "new/z.npy"]


def test_the_report_is_that_of_a_dry_run(tmp_path):
    values = {name: np.full((2, 32), number, "f4") for number, name in enumerate("abcde")}
    path = KINDS["gguf"].save(tmp_path, values)
    cli.ok("shell", path, "-c", "mv a t; mv b a; mv t b; mv c f; rm d; cast e Q8_0")
    expected = cli.data("commit", path, "--dry-run")["changes"]
    assert {"from", "moved_from", "moved_to", "stored_type"} <= {field for change in expected for field in change}
    assert cli.data("commit", path)["changes"] == expected


def test_a_long_report_crosses_the_socket_whole(tmp_path, mount):
    mnt = mount(KINDS["safetensors"].save(tmp_path / "run", {f"old/{n}": np.ones(1, "f4") for n in range(2500)}))
    (mnt / "old").rename(mnt / "new")
    assert [change["path"] for change in cli.data("commit", mnt)["changes"]] == [f"new/{n}" for n in range(2500)]


def test_a_client_of_the_first_release_gets_the_report_in_one_message(tmp_path, mount):
    mnt = mount(KINDS["safetensors"].save(tmp_path / "run", staging.values()))
    (mnt / "a.npy").rename(mnt / "moved.npy")
    with client.connected(mounts.mount_at(str(mnt)).home) as stream:
        client.send(stream, verb="commit", arguments={})
        while "progress" in (message := client.receive(stream)):
            pass
    assert [change["path"] for change in message["data"]["changes"]] == ["moved"]


def test_a_mount_of_the_first_release_is_asked_nothing_that_it_would_do(tmp_path):
    def serve():  # as that release does
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            try:
                connection.sendall(wire.pack(data=find_verb(wire.unpack(stream.readline())["verb"]).name, notices=[]))
            except UsageError as error:
                connection.sendall(wire.pack(error=str(error), kind="UsageError"))

    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        wire.bind(listener, str(tmp_path))
        listener.listen()
        served = pool.submit(serve)
        with pytest.raises(CkptfsError, match=r"earlier version.*mount it again"):
            client.ask(str(tmp_path), Request(find_verb("discard")))
        served.result()
