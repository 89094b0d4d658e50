"""hf://, through huggingface_hub and a stand-in for the Hub."""

import numpy as np
import pytest

import ckptfs
from ckptfs import storage
from tests.support import cli, clouds, servers, tf_oracle
from tests.support.kinds import KINDS

SHARDS = KINDS["safetensors-shards"]
TENSORS = {"a/w": np.arange(1_000_000, dtype=np.float32), "b/w": np.ones(500_000, np.float32)}


def publish(hub, directory, tensors=TENSORS):
    SHARDS.save(directory, tensors)
    for path in directory.iterdir():
        hub.put(path.name, path.read_bytes())


def api_calls(hub):
    return [exchange.target for exchange in hub.server.log if exchange.target.startswith("/api/")]


@pytest.mark.parametrize("url", ["hf://org/name", "hf://datasets/org/name@refs/pr/1", "hf://org/name@main/"])
def test_a_whole_model_takes_two_api_calls_and_no_other_repository_is_asked_for(hub, tmp_path, url):
    publish(hub, tmp_path)
    with ckptfs.open(url) as checkpoint:
        assert tf_oracle.bits(dict(checkpoint)) == tf_oracle.bits(TENSORS)
    assert len(api_calls(hub)) == 2
    assert len(hub.server.log) == 2 + len(list(tmp_path.iterdir()))
    assert all("/org/name/" in exchange.target for exchange in hub.server.log)
    assert all("authorization" in map(str.lower, exchange.headers) for exchange in hub.server.log)
    assert not any("authorization" in map(str.lower, exchange.headers) for exchange in hub.cdn.log)


def test_an_open_model_stays_at_its_commit_while_signatures_expire(hub, tmp_path):
    publish(hub, tmp_path / "old")
    newer = {name: -value for name, value in TENSORS.items()}
    with ckptfs.open(hub.url) as checkpoint:
        publish(hub, tmp_path / "new", newer)
        hub.signature = "later%2F"
        with ckptfs.open(hub.url) as again:
            assert tf_oracle.bits(dict(again)) == tf_oracle.bits(newer)
        assert tf_oracle.bits(dict(checkpoint)) == tf_oracle.bits(TENSORS)


def test_a_file_in_a_subdirectory_is_found(hub):
    assert storage.open_file(storage.absolute(hub.put("a dir/é #1.bin", b"x"))).read() == b"x"
    assert storage.stat(f"{hub.url}/absent/file") is None
    assert len(api_calls(hub)) == 3


@pytest.mark.parametrize(
    ("url", "said"), [("hf://org/other", "no such repository"), ("hf://org/name@v9/x.pt", "no such branch")]
)
def test_what_is_missing_is_named_after_one_request(hub, url, said):
    assert said in cli.fails("tensors", url)
    assert len(hub.server.log) == 1


def test_a_gated_repository_says_so(hub, tmp_path):
    publish(hub, tmp_path)
    hub.server.fail((403, {"X-Error-Code": "GatedRepo"}, b""), when=lambda exchange: exchange.is_read)
    assert "is gated. Ask for access" in cli.fails("tensors", hub.url)


def test_the_rate_limit_is_reported_with_its_end(hub):
    hub.server.fail((429, {"RateLimit": '"api";r=0;t=217'}, b""))
    assert "wait 217 s" in cli.fails("tensors", hub.url)
    assert len(hub.server.log) == 1


@pytest.mark.parametrize("target", ["org/name/new.safetensors", "org/other/new.safetensors", "org/name/", "org/other"])
def test_writing_is_refused_with_the_way_out(hub, tmp_path, target):
    publish(hub, tmp_path)
    assert "hf upload" in cli.fails("convert", tmp_path, f"hf://{target}")


@pytest.mark.parametrize(("given", "sent"), [("/a%2Fb?s=%2F%27+%7E", "/a%2Fb?s=%2F%27+%7E"), ("/a b", "/a%20b")])
def test_a_redirect_keeps_its_escapes(given, sent):
    with (
        servers.Server(lambda *_: (200, {}, b"data")) as target,
        servers.Server(lambda *_: (302, {"Location": target.url + given}, b"")) as door,
    ):
        assert storage.open_file(storage.absolute(door.url + "/x")).read() == b"data"
    assert {exchange.target for exchange in target.log} == {sent}


def test_a_repository_is_mounted_and_its_edits_go_to_a_bucket(hub, gcs, mount, tmp_path, monkeypatch):
    monkeypatch.setenv("FSSPEC_GS_TOKEN", clouds.TOKEN)
    publish(hub, tmp_path / "old")
    point = mount(hub.url)
    np.save(point / "b/w.npy", -np.load(point / "b/w.npy"))
    cli.ok("commit", point, "--to", f"{gcs.url}/new/")
    got = gcs.download(tmp_path / "got") / "new" / SHARDS.file_name
    assert SHARDS.bits(got) == tf_oracle.bits(TENSORS | {"b/w": -TENSORS["b/w"]})
    assert len(api_calls(hub)) <= 10
