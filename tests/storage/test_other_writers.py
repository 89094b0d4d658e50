"""Buckets that other programs write to as well, and replacing a checkpoint of several files."""

import signal
import threading

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import Cancelled, Stale
from ckptfs.storage import progress
from ckptfs.storage.remote import overwrite
from tests.support import cli, servers, tf_oracle
from tests.support.kinds import KINDS, kinds

OLD = {"a/w": np.arange(6, dtype=np.float32), "b/w": np.ones((2, 2), np.float32)}
NEW = {name: value + 7 for name, value in OLD.items()}
LARGE = {"w": np.random.default_rng(0).random(1_400_000, np.float32)}
TF, SAFETENSORS, SHARDS = KINDS["tensorflow"], KINDS["safetensors"], KINDS["safetensors-shards"]
DATA = "model.ckpt.data-00000-of-00001"


def finishes(name=""):
    """Picks the requests that give an upload its name, but for what an overwrite keeps aside."""
    return lambda exchange: (
        name in exchange.target
        and overwrite.DIRECTORY not in exchange.target
        and (
            exchange.is_completion
            or (exchange.method == "PUT" and exchange.headers.get("Content-Range", "*")[-1] != "*")
        )
    )


def is_data(exchange):
    return exchange.method == "PUT"


def contents(store):
    return {name: store.get(name) for name in store.names()}


def visible(store):
    return {name: data for name, data in contents(store).items() if overwrite.DIRECTORY not in name}


def deletes_old(exchange):
    return exchange.method == "DELETE" and overwrite.DIRECTORY not in exchange.target


def test_a_large_file_arrives_through_passing_faults(gcs, tmp_path):
    for fault in (503, "lost reply"):
        gcs.server.fail(fault, times=1, when=is_data)
    ckptfs.create(f"{gcs.url}/model.safetensors", LARGE)
    assert SAFETENSORS.bits(gcs.download(tmp_path) / "model.safetensors") == tf_oracle.bits(LARGE)


def test_a_name_that_is_taken_at_the_last_moment_is_left_to_its_taker(store, tmp_path):
    store.server.fail(lambda: store.put("model.npz", b"theirs"), when=finishes())
    assert "already exists" in cli.fails("convert", SAFETENSORS.save(tmp_path, OLD), f"{store.url}/model.npz")
    assert (contents(store), store.unfinished_uploads()) == ({"model.npz": b"theirs"}, [])


def test_a_cancelled_upload_spares_what_another_wrote_under_its_name(store):
    store.server.fail(lambda: store.put("model.safetensors", b"theirs"), when=is_data)
    with progress.watched_by(progress.Progress(is_cancelled=store.names)), pytest.raises(Cancelled):
        ckptfs.create(f"{store.url}/model.safetensors", LARGE)
    assert (contents(store), store.unfinished_uploads()) == ({"model.safetensors": b"theirs"}, [])


def test_data_that_another_has_replaced_gets_no_index_and_is_not_deleted(store, tmp_path):
    store.server.fail(lambda: store.put(DATA, b"theirs"), when=lambda e: e.method == "POST" and ".index" in e.target)
    assert "another program wrote it" in cli.fails("convert", TF.save(tmp_path, OLD), f"{store.url}/model.ckpt")
    assert contents(store) == {DATA: b"theirs"}


def test_a_trainer_s_list_of_steps_is_not_overwritten(store, tmp_path):
    store.server.fail(lambda: store.put("checkpoint", b"theirs"), when=finishes("/checkpoint"))
    said = cli.run("convert", TF.save(tmp_path, OLD), f"{store.url}/model.ckpt")
    assert "a trainer wrote it meanwhile" in str(said)
    assert (store.get("checkpoint"), store.unfinished_uploads()) == (b"theirs", [])


def test_an_upload_whose_answer_is_lost_is_found_to_have_arrived(store, tmp_path):
    store.server.fail("lost reply", times=1, when=finishes(DATA))
    if store.url.startswith("s3"):
        store.server.fail((404, {}, b"<Error><Code>NoSuchUpload</Code></Error>"), when=finishes(DATA))
    cli.ok("convert", TF.save(tmp_path / "old", OLD), f"{store.url}/model.ckpt")
    assert TF.bits(store.download(tmp_path / "got") / "model.ckpt") == tf_oracle.bits(OLD)


def test_a_server_that_takes_no_conditions_is_written_to(bucket, tmp_path):
    refusal = 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
    bucket.server.fail(refusal, when=lambda exchange: "If-None-Match" in exchange.headers)
    ckptfs.create(f"{bucket.url}/model.safetensors", OLD)
    assert SAFETENSORS.bits(bucket.download(tmp_path) / "model.safetensors") == tf_oracle.bits(OLD)


@kinds("tensorflow", "safetensors-shards")
def test_while_several_files_are_replaced_a_loader_gets_old_new_or_an_error(kind, store, tmp_path):
    kind.save(tmp_path / "old", OLD)
    target, states = f"{servers.put_all(store, tmp_path / 'old')}/{kind.file_name}", []
    store.server.fail(lambda: states.append(visible(store)), when=lambda e: deletes_old(e) or finishes()(e))
    cli.ok("convert", kind.save(tmp_path / "new", NEW), target, "--overwrite")
    loaded = []
    for number, state in enumerate([*states, contents(store)]):
        (directory := tmp_path / str(number) / "run").mkdir(parents=True)
        for name, data in state.items():
            (directory.parent / name).write_bytes(data)
        try:
            loaded.append(kind.bits(directory / kind.file_name))
        except Exception:
            loaded.append(None)
    old, new = tf_oracle.bits(OLD), tf_oracle.bits(NEW)
    assert (loaded[0], loaded[-1]) == (old, new)
    assert all(bits in (old, new, None) for bits in loaded)


@pytest.mark.parametrize(
    "failing", [lambda e: e.method == "POST" and "index" in e.target, lambda e: e.method == "DELETE", deletes_old]
)
def test_a_replacement_that_cannot_be_sent_or_may_not_delete_leaves_the_old_files(store, tmp_path, failing):
    SHARDS.save(tmp_path / "old", OLD)
    target, before = f"{servers.put_all(store, tmp_path / 'old')}/{SHARDS.file_name}", contents(store)
    store.server.fail(403, times=1, when=failing)
    assert "as it was" in cli.fails("convert", SHARDS.save(tmp_path / "new", NEW), target, "--overwrite")
    assert (contents(store), store.unfinished_uploads()) == (before, [])


def test_a_replacement_that_fails_midway_says_so_and_can_be_run_again(store, tmp_path):
    SHARDS.save(tmp_path / "old", OLD)
    target = f"{servers.put_all(store, tmp_path / 'old')}/{SHARDS.file_name}"
    words = "convert", SHARDS.save(tmp_path / "new", NEW), target, "--overwrite"
    store.server.fail(500, when=finishes("index"))
    # On S3 the way back needs the very request that fails.
    assert ("Run the overwrite again" if store.url.startswith("s3") else "was put back") in cli.fails(*words)
    store.server.heal()
    cli.ok(*words)
    assert SHARDS.bits(store.download(tmp_path / "got") / "run" / SHARDS.file_name) == tf_oracle.bits(NEW)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def keyboard():
    """A shell starts its background jobs deaf to Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_once_old_files_go_a_replacement_outlasts_ctrl_c_and_an_outage(gcs, tmp_path, keyboard):
    SHARDS.save(tmp_path / "old", OLD)
    target = f"{servers.put_all(gcs, tmp_path / 'old')}/{SHARDS.file_name}"
    gcs.server.fail(press_ctrl_c, times=1, when=deletes_old)
    gcs.server.fail(503, times=7, when=deletes_old)
    gcs.server.fail(503, times=7, when=finishes("index"))
    status, _, said = cli.run("convert", SHARDS.save(tmp_path / "new", NEW), target, "--overwrite")
    assert (status, f"only after {target} had been written" in said) == (130, True)
    assert SHARDS.bits(gcs.download(tmp_path / "got") / "run" / SHARDS.file_name) == tf_oracle.bits(NEW)


def test_ctrl_c_while_a_file_gets_its_name_says_that_it_may_have_arrived(gcs, tmp_path, keyboard):
    gcs.server.fail(press_ctrl_c, times=1, when=finishes())
    assert "see whether it arrived" in cli.fails("convert", SAFETENSORS.save(tmp_path, OLD), f"{gcs.url}/model.npz")


@pytest.mark.parametrize("name", [DATA, "model.ckpt.data-00001-of-00002"])
def test_another_s_data_that_has_no_index_yet_is_left_alone(gcs, tmp_path, name):
    gcs.put(name, b"theirs")
    assert "already exists" in cli.fails("convert", SAFETENSORS.save(tmp_path, OLD), f"{gcs.url}/model.ckpt")
    assert contents(gcs) == {name: b"theirs"}


def test_an_empty_answer_is_not_taken_for_a_finished_upload(bucket):
    bucket.server.fail((200, {}, b""), times=1, when=finishes())
    ckptfs.create(f"{bucket.url}/model.safetensors", OLD)
    assert bucket.names() == ["model.safetensors"]


def test_files_that_are_replaced_while_they_are_opened_give_one_version(place, tmp_path):
    SHARDS.save(tmp_path / "old", OLD)
    SHARDS.save(tmp_path / "new", NEW)
    url = f"{servers.put_all(place, tmp_path / 'old')}/{SHARDS.file_name}"
    place.server.fail(lambda: servers.put_all(place, tmp_path / "new"), 1, lambda e: "00002-of" in e.target)
    with ckptfs.open(url) as checkpoint:
        assert tf_oracle.bits(dict(checkpoint)) == tf_oracle.bits(NEW)


def test_files_that_keep_changing_are_reported(web, tmp_path):
    SHARDS.save(tmp_path, OLD)
    url = f"{servers.put_all(web, tmp_path)}/{SHARDS.file_name}"
    web.server.fail(lambda: servers.put_all(web, tmp_path), when=lambda exchange: "00002-of" in exchange.target)
    with pytest.raises(Stale, match="changed it each time"):
        ckptfs.open(url)


def test_a_model_s_weights_and_configuration_are_never_of_two_versions(gcs, tmp_path):
    for name, tensors in (("old", OLD), ("new", NEW)):
        SAFETENSORS.save(tmp_path / name, tensors)
        (tmp_path / name / "config.json").write_text(f'{{"model_type": "{name}"}}')
    target, states = servers.put_all(gcs, tmp_path / "old") + "/", []
    old = contents(gcs)
    gcs.server.fail(lambda: states.append(visible(gcs)))
    cli.ok("convert", tmp_path / "new", target, "--overwrite")
    new = contents(gcs)
    assert b"new" in new["run/config.json"]
    assert all(state in (old, new) or "run/model.safetensors" not in state for state in states)
    assert SAFETENSORS.bits(gcs.download(tmp_path / "got") / "run/model.safetensors") == tf_oracle.bits(NEW)
