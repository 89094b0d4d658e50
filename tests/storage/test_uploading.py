"""New checkpoints behind URLs: whole, or not there."""

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import Cancelled
from ckptfs.storage import progress
from tests.support import cli, servers, tf_oracle
from tests.support.kinds import KINDS, every_kind

SMALL = {"a/w": np.arange(6, dtype=np.float32), "b/w": np.ones((2, 2), np.float32)}
THREE_PARTS = {"w": np.random.default_rng(0).random(2_700_000, np.float32)}
TF, SAFETENSORS = KINDS["tensorflow"], KINDS["safetensors"]


@every_kind
def test_staged_edits_go_from_one_url_to_another_with_the_anchor_last(kind, bucket, tmp_path):
    kind.save(tmp_path / "old", SMALL)
    source = f"{servers.put_all(bucket, tmp_path / 'old')}/{kind.file_name}"
    with ckptfs.open(source) as checkpoint:
        checkpoint["a/w"] = -SMALL["a/w"]
        checkpoint.commit(to=f"{bucket.url}/new/{kind.file_name}")
    got = bucket.download(tmp_path / "got")
    assert kind.bits(got / "new" / kind.file_name) == tf_oracle.bits(SMALL | {"a/w": -SMALL["a/w"]})
    assert kind.bits(got / "run" / kind.file_name) == tf_oracle.bits(SMALL)
    sent = [exchange.target.partition("?")[0] for exchange in bucket.server.log if exchange.is_completion]
    if (got / "new" / f"{kind.file_name}.index").exists():  # TensorFlow's list of steps follows the checkpoint
        assert sent.pop().endswith("/new/checkpoint")
    assert sent[-1].removesuffix(".index").removesuffix("/.metadata").endswith(kind.file_name)


def test_a_large_file_goes_in_parts_and_passing_faults_are_retried(bucket, tmp_path):
    for fault in (500, "reset", "lost reply"):
        bucket.server.fail(fault, times=1, when=lambda exchange: exchange.is_part)
    bucket.server.fail(503, times=1, when=lambda exchange: exchange.is_completion)
    cli.ok("convert", TF.save(tmp_path / "old", THREE_PARTS), f"{bucket.url}/new.safetensors")
    assert SAFETENSORS.bits(bucket.download(tmp_path / "got") / "new.safetensors") == tf_oracle.bits(THREE_PARTS)
    assert max(exchange.body_size for exchange in bucket.server.log) == 5 << 20


@pytest.mark.parametrize("failing", ["00001-of-00002", "00002-of-00002", "index.json"])
def test_a_failed_upload_leaves_nothing(bucket, tmp_path, failing):
    bucket.server.fail(500, when=lambda exchange: exchange.is_part and failing in exchange.target)
    source = SAFETENSORS.save(tmp_path, SMALL)
    assert "HTTP 500" in cli.fails("convert", source, f"{bucket.url}/model.safetensors", "--max-shard-size", "24")
    assert (bucket.names(), bucket.unfinished_uploads()) == ([], [])


def test_an_upload_that_cannot_be_taken_back_says_so_and_is_no_checkpoint(bucket, tmp_path):
    bucket.server.fail(500, when=lambda exchange: exchange.method == "DELETE" or ".index" in exchange.target)
    source, target = TF.save(tmp_path, SMALL), f"{bucket.url}/model.ckpt"
    assert f"may be left in {bucket.url}" in cli.fails("convert", source, target)
    bucket.server.heal()
    assert "model.ckpt.index: missing" in cli.fails("tensors", target)
    assert "add --overwrite" in cli.fails("convert", source, target)
    cli.ok("convert", source, target, "--overwrite")
    assert TF.bits(bucket.download(tmp_path / "got") / "model.ckpt") == tf_oracle.bits(SMALL)


def test_data_is_kept_if_the_anchor_may_have_arrived(bucket, tmp_path):
    bucket.server.fail("lost reply", when=lambda exchange: exchange.is_completion and ".index" in exchange.target)
    bucket.server.fail(500, when=lambda exchange: exchange.method == "HEAD" and ".index" in exchange.target)
    assert "see whether it arrived" in cli.fails("convert", TF.save(tmp_path, SMALL), f"{bucket.url}/model.ckpt")
    assert TF.bits(bucket.download(tmp_path / "got") / "model.ckpt") == tf_oracle.bits(SMALL)


def test_a_cancelled_upload_is_aborted(bucket):
    watcher = progress.Progress(is_cancelled=lambda: any(exchange.is_part for exchange in bucket.server.log))
    with progress.watched_by(watcher), pytest.raises(Cancelled):
        ckptfs.create(f"{bucket.url}/model.safetensors", THREE_PARTS)
    assert (bucket.names(), bucket.unfinished_uploads()) == ([], [])


def test_a_name_that_is_taken_during_the_upload_is_left_to_its_taker(bucket, tmp_path):
    bucket.server.fail(lambda: bucket.put("model.npz", b"theirs"), when=lambda exchange: exchange.is_part)
    assert "already exists" in cli.fails("convert", SAFETENSORS.save(tmp_path, SMALL), f"{bucket.url}/model.npz")
    assert (bucket.get("model.npz"), bucket.unfinished_uploads()) == (b"theirs", [])


def test_one_file_is_overwritten_whole_or_not_at_all(bucket, tmp_path):
    source, target = TF.save(tmp_path / "old", SMALL), bucket.put("model.safetensors", b"old")
    assert "add --overwrite" in cli.fails("convert", source, target)
    bucket.server.fail(403, when=lambda exchange: exchange.is_part)
    cli.fails("convert", source, target, "--overwrite")
    assert bucket.get("model.safetensors") == b"old"
    bucket.server.heal()
    cli.ok("convert", source, target, "--overwrite")
    assert SAFETENSORS.bits(bucket.download(tmp_path / "got") / "model.safetensors") == tf_oracle.bits(SMALL)


def test_one_file_takes_the_place_of_a_sharded_set(bucket, tmp_path):
    source = KINDS["safetensors-shards"].save(tmp_path, SMALL)
    cli.ok("convert", source, servers.put_all(bucket, tmp_path) + "/model.safetensors", "--overwrite")
    assert bucket.names() == ["run/model.safetensors"]


def test_nothing_is_written_where_the_server_will_not_say_what_is_there(bucket, tmp_path):
    bucket.server.fail(403, when=lambda exchange: exchange.method in ("GET", "HEAD"))
    assert "whether the name is free" in cli.fails("convert", TF.save(tmp_path, SMALL), f"{bucket.url}/model.ckpt")
    assert bucket.names() == []


def test_a_web_server_is_not_written_to(web, tmp_path):
    assert "cannot be written to" in cli.fails("convert", SAFETENSORS.save(tmp_path, SMALL), f"{web.url}/new.npz")


def test_a_commit_in_place_is_refused_with_the_way_out(place, tmp_path):
    SAFETENSORS.save(tmp_path, SMALL)
    with ckptfs.open(servers.put_all(place, tmp_path) + "/model.safetensors") as checkpoint:
        del checkpoint["a/w"]
        with pytest.raises(ckptfs.CkptfsError, match=r"never changed in place.*commit\(to="):
            checkpoint.commit()
        checkpoint.commit(to=tmp_path / "new.safetensors")
    assert list(SAFETENSORS.load(tmp_path / "new.safetensors")) == ["b/w"]
    assert {exchange.method for exchange in place.server.log} == {"GET"}
