"""Every format behind a URL, by counting bytes and requests."""

import gc
import threading
import tracemalloc
import zlib

import numpy as np
import pytest

import ckptfs
from ckptfs import formats
from ckptfs.commands.request import Request, execute
from ckptfs.commands.table import find_verb
from ckptfs.storage import cache
from ckptfs.storage.remote import lookup
from ckptfs.workspace import Workspace, locate
from tests.support import cli, servers, tf_oracle
from tests.support.kinds import KINDS, SAVED_MODEL, every_kind, kinds

ALL_KINDS = KINDS | {"SavedModel": SAVED_MODEL}
_CHANCE = np.random.default_rng(0)
TENSORS = {
    "a_large": _CHANCE.random((600, 1000), np.float32),
    "b_small": np.arange(6, dtype=np.float32),
    "c_large": _CHANCE.random((600, 1000), np.float32),
}
LARGE = TENSORS["a_large"].nbytes
LITTLE = 200_000


@pytest.mark.parametrize("name", ALL_KINDS)
def test_opening_fetches_the_index_and_a_tensor_about_itself(name, place, tmp_path):
    kind, server = ALL_KINDS[name], place.server
    kind.save(tmp_path, TENSORS)
    with ckptfs.open(f"{servers.put_all(place, tmp_path)}/{kind.file_name}") as checkpoint:
        assert set(checkpoint) == set(TENSORS)
        assert server.downloaded < LITTLE
        assert len(server.log) <= 12
        server.log.clear()
        np.testing.assert_array_equal(checkpoint["b_small"], TENSORS["b_small"])
        # One checksum covers all the weights of a .keras archive.
        assert server.downloaded < LITTLE + (2 * LARGE if name == "keras" else 0)
        server.log.clear()
        np.testing.assert_array_equal(checkpoint["a_large"], TENSORS["a_large"])
        assert server.downloaded < LARGE + LITTLE
        assert len(server.log) <= 5


@kinds("tensorflow", "pytorch", "npz")
def test_a_tensor_that_fits_the_cache_is_downloaded_once_for_its_checksum_and_its_reader(kind, web, tmp_path):
    cache.resize(cache.SMALLEST_SIZE)
    value = _CHANCE.random(1_900_000, np.float32)
    kind.save(tmp_path, {"w": value, "x": TENSORS["a_large"]})
    location = formats.locate(f"{servers.put_all(web, tmp_path)}/{kind.file_name}")
    data = formats.open_checkpoint(location).tensors["w"].data
    assert b"".join(data.read(start, 1 << 17) for start in range(0, data.size, 1 << 17)) == value.tobytes()
    assert web.server.downloaded < value.nbytes + LITTLE


def test_a_tensor_larger_than_the_cache_is_verified_and_served_in_bounded_memory(web, tmp_path):
    cache.resize(cache.SMALLEST_SIZE)
    value = np.arange(12_000_000, dtype=np.float32)
    KINDS["tensorflow"].save(tmp_path, {"w": value})
    data = formats.open_checkpoint(formats.locate(servers.put_all(web, tmp_path) + "/model.ckpt")).tensors["w"].data
    crc = 0
    tracemalloc.start()
    try:
        for start in range(0, data.size, 1 << 19):
            crc = zlib.crc32(data.read(start, 1 << 19), crc)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert crc == zlib.crc32(value)
    assert peak < value.nbytes / 2
    assert web.server.downloaded < 2 * value.nbytes + LITTLE


@kinds("tensorflow", "pytorch", "npz")
def test_damage_behind_a_url_fails_the_checksum(kind, web, tmp_path):
    kind.save(tmp_path, {"w": TENSORS["a_large"]})
    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    url = f"{servers.put_all(web, tmp_path)}/{kind.file_name}"
    with ckptfs.open(url) as checkpoint, pytest.raises(ckptfs.CkptfsError, match="fails its checksum"):
        checkpoint["w"]


@kinds("tensorflow-shards", "safetensors-shards", "npz", "hdf5")
def test_a_directory_names_its_checkpoint_where_the_server_can_list(kind, bucket, web, tmp_path):
    kind.save(tmp_path, {"a": np.zeros(2, np.float32), "b": np.ones(2, np.float32)})
    assert len(cli.data("tensors", servers.put_all(bucket, tmp_path) + "/")) == 2
    assert len(bucket.server.log) <= 9
    assert "does not list directories. Name a file or a prefix" in cli.fails("tensors", servers.put_all(web, tmp_path))


def test_collecting_an_hdf5_file_in_another_thread_does_not_block_a_download(web, tmp_path):
    local = KINDS["hdf5"].save(tmp_path, TENSORS)
    url = servers.put_all(web, tmp_path) + "/model.weights.h5"
    held = [formats.open_checkpoint(formats.locate(local))]
    web.server.fail(
        lambda: (held.clear(), gc.collect()),
        times=1,
        when=lambda sent: sent.first_byte > 1e6,
    )
    assert len(cli.data("tensors", url)) == 3
    assert not held
    assert len({(exchange.target, exchange.headers["Range"]) for exchange in web.server.log}) == len(web.server.log)


@every_kind
def test_status_answers_while_the_server_is_down(kind, web, tmp_path):
    kind.save(tmp_path, TENSORS)
    url = f"{servers.put_all(web, tmp_path)}/{kind.file_name}"
    cli.ok("mv", url, "c_large", "moved")
    cli.ok("zero", url, "a_large")
    cli.ok("rm", url, "b_small")
    with Workspace(locate(url), "look") as workspace:
        web.server.fail(500)
        lookup.forget()
        reply = execute(Request(find_verb("status")), workspace)
    assert {change["op"] for change in reply.data["changes"]} == {"renamed", "modified", "deleted"}


def test_a_shard_names_its_set_on_a_server_that_cannot_list(web, tmp_path):
    KINDS["safetensors-shards"].save(tmp_path, {"a": np.zeros(2), "b": np.ones(2)})
    assert len(cli.data("tensors", servers.put_all(web, tmp_path) + "/model-00002-of-00002.safetensors")) == 2


def test_a_v1_shard_names_its_checkpoint_on_a_server_that_cannot_list(web, corpus):
    directory, name = corpus("tfv1-sharded-name"), "export-00000-of-00001"
    assert cli.ok("stats", f"{servers.put_all(web, directory)}/{name}") == cli.ok("stats", directory / name)


def test_the_headers_of_an_npz_file_are_fetched_side_by_side(web, tmp_path):
    KINDS["npz"].save(tmp_path, {f"w{number}": TENSORS["a_large"][:50] for number in range(8)})
    url, meeting = servers.put_all(web, tmp_path) + "/model.npz", threading.Barrier(4, timeout=20)
    web.server.fail(meeting.wait, times=4, when=lambda exchange: 100_000 < exchange.first_byte < 1_000_000)
    assert len(cli.data("tensors", url)) == 8
    assert not meeting.broken
    assert web.server.downloaded < 8 * 70_000


def test_a_bucket_that_may_not_be_listed_serves_a_prefix(bucket, tmp_path):
    KINDS["tensorflow"].save(tmp_path, {"a": np.zeros(2)})
    run, present = servers.put_all(bucket, tmp_path), tuple(bucket.names())
    bucket.server.fail(403, when=lambda exchange: not exchange.target.endswith(present))
    assert len(cli.data("tensors", f"{run}/model.ckpt")) == 1
    assert "other.ckpt: HTTP 403. Check the URL and your credentials" in cli.fails("tensors", f"{run}/other.ckpt")


def test_a_whole_bucket_is_a_directory_and_no_other_bucket_is_asked(bucket, tmp_path):
    KINDS["npz"].save(tmp_path, {"a": np.zeros(2)})
    bucket.put("model.npz", (tmp_path / "model.npz").read_bytes())
    assert len(cli.data("tensors", bucket.url)) == 1
    assert {exchange.target.replace("?", "/").split("/")[1] for exchange in bucket.server.log} == {bucket.name}


def test_what_is_absent_is_explained(bucket, web):
    assert "no such checkpoint" in cli.fails("tensors", f"{bucket.url}/absent")
    assert "no such bucket" in cli.fails("tensors", f"{bucket.url}-absent/model.npz")
    assert "a web page" in cli.fails("tensors", web.put("model.safetensors", b"<!DOCTYPE html><p>Log in"))
    assert "no kind of URL that fsspec knows" in cli.fails("tensors", "nonsense://place/model.npz")


def test_a_state_file_that_points_to_a_url_is_not_followed(tmp_path, web):
    tf_oracle.save(tmp_path / "model.ckpt-1", {"a": np.zeros(2)})
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{web.url}/model.ckpt-1"\n')
    assert len(cli.data("tensors", tmp_path)) == 1
    assert not web.server.log


@pytest.mark.parametrize(
    ("case", "name"),
    [("tfv1-srcnn", ""), ("torch-legacy-shared-storage", ""), ("keras-h5-full-model", ""), ("tf1-adam-rl", "model")],
)
def test_real_checkpoints_convert_to_the_same_bytes_from_a_bucket(case, name, corpus, bucket, tmp_path):
    directory = corpus(case)
    cli.ok("convert", directory / name, tmp_path / "local.safetensors")
    cli.ok("convert", f"{servers.put_all(bucket, directory)}/{name}", tmp_path / "remote.safetensors")
    assert (tmp_path / "remote.safetensors").read_bytes() == (tmp_path / "local.safetensors").read_bytes()
    assert len(bucket.server.log) <= 15
