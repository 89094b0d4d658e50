"""Files behind URLs: the right bytes, few of them, and of one version."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs import storage
from ckptfs.errors import Cancelled, Damaged, NotFound, Stale, StorageError
from ckptfs.storage import cache, progress
from ckptfs.storage.remote import calls, schemes, store
from ckptfs.storage.remote.store import PAGE
from ckptfs.tensors.ranges import Range
from tests.support import servers

MB = 1 << 20
DATA = random.Random(0).randbytes(3 * MB + 5)


def opened(place, data=DATA, name="file"):
    file = storage.open_file(storage.absolute(place.put(name, data)))
    place.server.log.clear()
    return file


def streamed(source):
    return b"".join(bytes(chunk) for chunk in source.chunks())


def test_threads_get_the_right_bytes_and_nothing_is_downloaded_twice(place):
    file, chance = opened(place), random.Random(1)
    spans = [(chance.randrange(len(DATA)), chance.choice([0, 1, PAGE, 100_000, 2 * MB])) for _ in range(60)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda span: file.read(*span), spans))
    assert results == [DATA[start : start + size] for start, size in spans]
    assert place.server.downloaded <= len(DATA)


@pytest.mark.parametrize("size", [0, 1, PAGE, PAGE + 1])
def test_files_of_awkward_sizes_are_read(place, size):
    file = opened(place, DATA[:size])
    assert (file.size, file.read()) == (size, DATA[:size])
    with pytest.raises(Damaged, match="ends early"):
        file.read_into(size, memoryview(bytearray(1)))


def test_a_pass_over_a_tensor_has_several_requests_under_way_and_stops_at_its_end(web):
    data = DATA * 5
    file, meeting = opened(web, data), threading.Barrier(3, timeout=20)
    web.server.fail(meeting.wait, times=3, when=lambda _: len(web.server.log) > 1)
    assert streamed(Range(file, MB, 10 * MB)) == data[MB : 11 * MB]
    assert not meeting.broken
    assert web.server.downloaded == 10 * MB
    assert len(web.server.log) <= 14


def test_a_glance_at_a_large_tensor_fetches_a_page(web):
    tensor = Range(opened(web), MB, 2 * MB)
    assert tensor.read(0, 128) == DATA[MB : MB + 128]
    assert web.server.downloaded == PAGE


def test_glancing_at_one_tensor_after_another_earns_no_reading_ahead_and_costs_others_none(web):
    file, starts = opened(web), range(4 * PAGE, 2 * MB, 4 * PAGE)
    for start in starts:
        Range(file, start, 4 * PAGE).read(0, 4096)
    assert web.server.downloaded == len(starts) * PAGE
    web.server.log.clear()
    streamed(Range(opened(web, DATA * 4, "other"), 0, 12 * MB))
    assert len(web.server.log) <= 16


def test_a_small_tensor_read_after_its_large_neighbour_does_not_fetch_the_next(web):
    file = opened(web)
    streamed(Range(file, 0, MB))
    streamed(Range(file, MB, 100))
    assert web.server.downloaded <= MB + 2 * PAGE


def test_a_pass_over_thousands_of_small_tensors_takes_few_requests(web):
    file = opened(web)
    assert b"".join(Range(file, start, 500).read() for start in range(0, 3_000_000, 500)) == DATA[:3_000_000]
    assert len(web.server.log) <= 20


def test_files_read_side_by_side_do_not_push_each_other_out_of_the_cache(web):
    cache.resize(cache.SMALLEST_SIZE)
    data = DATA * 3
    tensors = [Range(opened(web, data, f"file{number}"), 0, len(data)) for number in range(5)]
    for _ in zip(*(tensor.chunks() for tensor in tensors), strict=True):
        pass
    assert web.server.downloaded <= 5 * len(data)


def test_one_read_may_be_larger_than_the_cache(web):
    cache.resize(cache.SMALLEST_SIZE)
    assert opened(web, DATA * 4).read() == DATA * 4
    assert web.server.downloaded <= len(DATA) * 4


@pytest.mark.parametrize("change", ["same size", "shorter", "deleted"])
def test_a_changed_file_gives_its_old_bytes_or_is_stale(place, change):
    file = opened(place)
    assert file.read(MB, 10) == DATA[MB : MB + 10]
    assert file.is_current()
    if change == "deleted":
        place.delete("file")
    else:
        place.put("file", DATA[::-1] if change == "same size" else b"short")
    assert not file.is_current()
    with pytest.raises(Stale, match="replaced or deleted"):
        file.read(2 * MB, 10)
    assert file.read(MB, 10) == DATA[MB : MB + 10]


def test_a_server_without_etags_is_pinned_by_its_time(web):
    web.server.answer = servers.files_in(web.root, validators=["Last-Modified"])
    file = opened(web)
    web.put("file", DATA[::-1])
    with pytest.raises(Stale):
        file.read(MB, 10)


def test_a_store_that_ignores_if_match_still_gives_no_mixture(bucket):
    file = opened(bucket)
    span = f"bytes {MB}-{MB + PAGE - 1}/{len(DATA)}"
    bucket.server.fail((206, {"ETag": '"newer"', "Content-Range": span}, bytes(PAGE)))
    with pytest.raises(Stale):
        file.read(MB, 10)


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "short"])
def test_passing_faults_are_retried(place, fault):
    url = storage.absolute(place.put("file", DATA[: 4 * PAGE]))
    place.server.fail(fault, times=2)
    file = storage.open_file(url)
    place.server.fail(fault, times=2)
    assert file.read() == DATA[: 4 * PAGE]


@pytest.mark.parametrize(("fault", "cause"), [(502, "HTTP 502"), ("short", "broke off")])
def test_a_lasting_fault_names_its_cause_and_ends_when_the_server_is_back(place, fault, cause):
    file = opened(place)
    place.server.fail(fault)
    with pytest.raises(StorageError, match=rf"/file: .*{cause}.* \(6 tries\)"):
        file.read(MB, 10)
    assert len(place.server.log) == 6
    with pytest.raises(StorageError, match=cause):
        file.read(MB, 10)
    assert len(place.server.log) == 7
    assert file.is_current()
    place.server.heal()
    assert file.read(MB, 10) == DATA[MB : MB + 10]


def test_a_refusal_is_not_retried(place):
    file = opened(place)
    place.server.fail(403)
    with pytest.raises(StorageError, match="HTTP 403"):
        file.read(MB, 10)
    assert len(place.server.log) == 1


def test_a_silent_server_is_given_up_on(place, monkeypatch, request):
    url = storage.absolute(place.put("file", DATA))
    request.addfinalizer(schemes.disconnect)
    schemes.disconnect()
    monkeypatch.setattr(store, "SILENCE_SECONDS", 0.05)
    monkeypatch.setattr(calls, "USUAL", calls.Patience(2, 30))
    place.server.fail("stall")
    with pytest.raises(StorageError, match=r"did not answer in time \(2 tries\)"):
        storage.open_file(url)


def test_a_server_that_is_gone_is_not_taken_for_a_missing_file(tmp_path):
    with servers.Server(servers.files_in(tmp_path)) as server:
        url = storage.absolute(server.url + "/file")
    with pytest.raises(StorageError, match=r"cannot connect \(Connection refused\)"):
        storage.stat(url)


def test_a_blocked_event_loop_fails_the_read_and_does_not_hang_it(web, monkeypatch):
    from fsspec.asyn import get_loop

    file, released = opened(web), threading.Event()
    monkeypatch.setattr(calls, "PULSE_SECONDS", 0.01)
    get_loop().call_soon_threadsafe(released.wait, 60)
    with pytest.raises(StorageError, match="blocked"):
        file.read(MB, 10)
    released.set()
    monkeypatch.setattr(calls, "PULSE_SECONDS", 60)
    assert file.read(MB, 10) == DATA[MB : MB + 10]


def test_a_waiting_read_can_be_cancelled(place):
    file = opened(place)
    place.server.fail("stall")
    with progress.watched_by(progress.Progress(is_cancelled=lambda: True)), pytest.raises(Cancelled):
        file.read(MB, 10)


def test_a_server_that_ignores_range_is_noticed(place):
    file = opened(place)
    place.server.fail((200, {"ETag": file.version.partition(":")[2]}, DATA))
    with pytest.raises(StorageError, match="ignores Range"):
        file.read(MB, 10)


def test_a_server_that_never_took_range_serves_only_tiny_files(web):
    web.server.fail((200, {}, b"tiny"), times=1)
    web.server.fail((200, {}, DATA))
    assert opened(web, b"tiny").read() == b"tiny"
    with pytest.raises(StorageError, match="ignores Range"):
        opened(web, DATA, "large")


def test_a_redirect_is_followed_without_the_login(web):
    target = web.put("file", DATA)
    with servers.Server(lambda *_: (302, {"Location": target, "ETag": '"its own"'}, b"")) as door:
        assert storage.open_file(storage.absolute(door.url.replace("//", "//me:pw@") + "/x")).read() == DATA
    assert all("Authorization" in exchange.headers for exchange in door.log)
    assert not any("Authorization" in exchange.headers for exchange in web.server.log)


def test_names_with_odd_characters_are_found(place):
    place.put("a dir/é #1+%.bin", b"x")
    directory = storage.absolute(f"{place.url}/a dir")
    assert storage.open_file(f"{directory}/é #1+%.bin").read() == b"x"
    with pytest.raises(NotFound):
        storage.open_file(f"{directory}/other")


def test_a_listing_is_paged_and_one_file_does_not_need_all_of_it(bucket, monkeypatch):
    from ckptfs.storage.remote.s3 import S3Store

    one_page = S3Store._list
    monkeypatch.setattr(S3Store, "_list", lambda *given, **more: one_page(*given, **{"MaxKeys": 4} | more))
    names = [f"f{number:02}" for number in range(18)]
    for name in (*names, "sub/inner"):
        bucket.put(f"run/{name}", b"x")
    run = storage.absolute(f"{bucket.url}/run")
    assert storage.stat(f"{run}/f17").size == 1
    assert len(bucket.server.log) == 2
    assert storage.stat(f"{run}/sub").is_directory
    assert storage.stat(f"{run}/absent") is None
    bucket.server.log.clear()
    assert sorted(storage.list_directory(run)) == [*names, "sub"]
    assert all(storage.stat(f"{run}/{name}") for name in names)
    assert len(bucket.server.log) == 5
