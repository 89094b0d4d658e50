"""What real stores answer, and how many requests they are sent."""

import time
from email.utils import formatdate

import fsspec
import numpy as np
import pytest
from fsspec.config import conf

import ckptfs
from ckptfs import storage
from ckptfs.errors import Stale, StorageError
from ckptfs.storage.remote import calls, schemes
from ckptfs.storage.remote.store import pause_asked
from tests.support import cli, clouds, tf_oracle
from tests.support.kinds import KINDS

DATA = np.random.default_rng(0).bytes(3 << 20)
TENSORS = {"a/w": np.arange(6, dtype=np.float32), "b/w": np.ones(3, np.float32)}


@pytest.fixture(params=["bucket", "gcs", "web", "hub"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def opened(place):
    file = storage.open_file(storage.absolute(place.put("file", DATA)))
    place.server.log.clear()
    return file


def s3_error(code, message=""):
    return 403, {}, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


def test_a_read_from_gcs_is_one_request_for_one_generation(gcs):
    file = opened(gcs)
    assert file.read(1 << 20, 10) == DATA[1 << 20 :][:10]
    assert len(gcs.server.log) == 1
    gcs.put("file", DATA[::-1])
    with pytest.raises(Stale):
        file.read(2 << 20, 10)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_tried_once_and_not_blamed_on_the_server(anywhere, status):
    file = opened(anywhere)
    anywhere.server.fail(status)
    with pytest.raises(StorageError) as caught:
        file.read(1 << 20, 10)
    assert len(anywhere.server.log) == 1
    assert "server" not in str(caught.value)


def test_another_library_s_refusal_is_tried_once(monkeypatch):
    class Refusal(OSError):
        response = type("Response", (), {"status_code": 403})

    def refuse(*_):
        tries.append(1)
        raise Refusal("forbidden")

    tries = []
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "info", refuse)
    with pytest.raises(StorageError, match="your credentials"):
        storage.open_file(storage.absolute("memory://place/file"))
    assert len(tries) == 1


def test_retry_after_is_waited_for_or_reported(anywhere, monkeypatch):
    file, pauses, sleep = opened(anywhere), [], calls.asyncio.sleep
    monkeypatch.setattr(calls.asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    anywhere.server.fail((503, {"Retry-After": "7"}, b""), times=1)
    anywhere.server.fail((429, {"Retry-After": "600"}, b""))
    with pytest.raises(StorageError, match="wait 600 s"):
        file.read(1 << 20, 10)
    assert ([int(pause) for pause in pauses if pause], len(anywhere.server.log)) == ([7], 2)


def test_retry_after_may_be_a_date_or_nonsense():
    assert pause_asked({"Retry-After": formatdate(time.time() + 9000, usegmt=True)}) > 3600
    assert [pause_asked({"Retry-After": text}) for text in ("", "-3", "nan", "soon", "9" * 400)] == [0] * 5


def test_a_missing_bucket_is_named(store):
    assert "no such bucket" in cli.fails("tensors", f"{store.url}-absent/model.safetensors")
    assert len(store.server.log) == 1


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (s3_error("InvalidObjectState"), "is archived.*restore-object"),
        (s3_error("AccessDenied", "No anonymous use of Requester Pays Buckets"), "bills.*FSSPEC_S3_REQUESTER_PAYS"),
        (s3_error("AccessDenied"), "credentials.*FSSPEC_S3_REQUESTER_PAYS"),
    ],
)
def test_s3_s_reasons_are_told_apart(bucket, answer, said):
    file = opened(bucket)
    bucket.server.fail(answer)
    with pytest.raises(StorageError, match=said):
        file.read(0, 10)


def test_a_requester_pays_as_told(bucket, gcs, monkeypatch, request):
    request.addfinalizer(schemes.disconnect)
    refusal = clouds.gcs_error(400, "Bucket is a requester pays bucket but no user project provided.")
    gcs.server.fail(refusal, when=lambda exchange: "userProject=mine" not in exchange.target)
    bucket.server.fail(403, when=lambda exchange: exchange.headers.get("x-amz-request-payer") != "requester")
    assert "FSSPEC_GS_REQUESTER_PAYS" in cli.fails("tensors", gcs.put("model.pt", b"x"))
    monkeypatch.setitem(conf["gs"], "requester_pays", "mine")
    monkeypatch.setitem(conf, "s3", {"requester_pays": "true"})
    schemes.disconnect()
    assert [opened(place).read(0, 10) for place in (bucket, gcs)] == [DATA[:10]] * 2


def test_joining_the_parts_may_take_longer_than_any_other_request(bucket, monkeypatch, request):
    from ckptfs.storage.remote import s3

    limits, wait_for, call = {}, calls.asyncio.wait_for, s3.S3Store.call

    async def record(owner, method, name, **arguments):
        limits[method] = limits["last"]
        return await call(owner, method, name, **arguments)

    monkeypatch.setattr(
        calls.asyncio, "wait_for", lambda work, limit: limits.update(last=limit) or wait_for(work, limit)
    )
    monkeypatch.setattr(s3.S3Store, "call", record)
    ckptfs.create(f"{bucket.url}/model.safetensors", TENSORS)
    assert limits["create_multipart_upload"] < 60 < 1800 < limits["complete_multipart_upload"]


LAYOUTS = {
    "tensorflow": "model.ckpt-{}",
    "pytorch": "step-{}.pt",
    "safetensors-shards": "checkpoint-{}/" + KINDS["safetensors-shards"].file_name,
}


def fill_run(store, name, count, directory):
    """The third step is cut short."""
    kind = KINDS[name]
    kind.save(directory, TENSORS)
    files = {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "checkpoint"}
    for step in range(100, 100 * count + 1, 100):
        place = "run/" + LAYOUTS[name].format(step)
        for file, data in files.items():
            path = place.replace(kind.file_name, file) if "shards" in name else file.replace(kind.file_name, place)
            store.put(path, data[:-9] if step == 300 and "index" not in file else data)
        if "shards" in name:
            store.put(f"run/checkpoint-{step}/trainer_state.json", b"{}" + b" " * (step // 100))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_long_run_takes_a_few_listings(gcs, tmp_path, name):
    gcs.page_size = 100
    fill_run(gcs, name, 120, tmp_path)
    rows = ckptfs.steps(f"{gcs.url}/run")
    assert len(gcs.server.log) < 25
    assert [row["step"] for row in rows if row["incomplete"]] == [300]
    assert [row["path"] for row in rows[3:]] == [
        f"{gcs.url}/run/{LAYOUTS[name].format(n * 100)}" for n in range(4, 121)
    ]
    gcs.server.log.clear()
    with ckptfs.open(f"{gcs.url}/run") as checkpoint:
        assert tf_oracle.bits(dict(checkpoint)) == tf_oracle.bits(TENSORS)
    assert len(gcs.server.log) < 50


def test_s3_lists_the_directories_of_a_run_together(bucket, tmp_path):
    fill_run(bucket, "safetensors-shards", 8, tmp_path)
    assert [row["incomplete"] for row in ckptfs.steps(f"{bucket.url}/run")] == [n == 2 for n in range(8)]
    assert sum(exchange.is_listing for exchange in bucket.server.log) == 3
