"""An overwrite of several files in a bucket that is cut off, as by an outage or a kill, loses neither checkpoint."""

import json
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.errors import CkptfsError
from ckptfs.storage.remote import lookup, overwrite, s3, upload
from tests.storage.test_other_writers import DATA, NEW, OLD, SHARDS, TF, contents, finishes
from tests.support import cli, servers, tf_oracle
from tests.support.kinds import KINDS, ORBAX

OLD_BITS, NEW_BITS = tf_oracle.bits(OLD), tf_oracle.bits(NEW)
RECORD = "run/.ckptfs-overwrite/model.ckpt.index.json"


def prepare(kind, store, tmp_path):
    """The command that overwrites an old checkpoint with a new one."""
    kind.save(tmp_path / "old", OLD)
    target = f"{servers.put_all(store, tmp_path / 'old')}/{kind.file_name}"
    return "commit", kind.save(tmp_path / "new", NEW), "--to", target, "--overwrite"


def cut_off(store, is_first):
    """From some request on none arrives, which to the store is the same as a kill. Returns those that were lost."""
    lost = []

    def is_lost(exchange):
        if lost or is_first(exchange):
            lost.append(exchange)
        return bool(lost)

    store.server.fail(501, when=is_lost)  # it is not tried again
    return lost


def cut_off_after(store, writes):
    numbers = count()
    return cut_off(store, lambda exchange: exchange.method not in ("GET", "HEAD") and next(numbers) == writes)


def interrupt(store, words, name):
    cut_off(store, finishes(name))
    cli.fails(*words)
    store.server.heal()


def loaded(kind, store, directory, under="run"):
    return kind.bits(store.download(directory) / under / kind.file_name)


def is_tidy(store):
    return not any(overwrite.DIRECTORY in name for name in store.names())


def test_wherever_an_overwrite_is_cut_off_one_checkpoint_is_whole_or_is_put_back(gcs, tmp_path):
    words, outcomes = prepare(TF, gcs, tmp_path), []
    before = dict(gcs._objects)
    for writes in count():
        gcs._objects = dict(before)
        lost = cut_off_after(gcs, writes)
        said = cli.run(*words).err
        gcs.server.heal()
        if not lost:
            break
        if is_broken := "run/model.ckpt.index" not in gcs.names():
            assert f"ckptfs rollback {words[3]}" in said
            cli.ok("rollback", words[3])
            assert is_tidy(gcs)
        bits = loaded(TF, gcs, tmp_path / str(writes))
        assert bits == OLD_BITS if is_broken or "as it was" in said else bits in (OLD_BITS, NEW_BITS)
        outcomes.append("put back" if is_broken else "old" if bits == OLD_BITS else "new")
    assert (list(dict.fromkeys(outcomes)), is_tidy(gcs)) == (["old", "put back", "new"], True)


def test_a_rollback_that_is_cut_off_can_be_run_again(gcs, tmp_path):
    interrupt(gcs, words := prepare(TF, gcs, tmp_path), ".index")
    broken = dict(gcs._objects)
    for writes in count():
        gcs._objects = dict(broken)
        lost = cut_off_after(gcs, writes)
        cli.run("rollback", words[3])
        gcs.server.heal()
        if not lost:
            break
        cli.ok("rollback", words[3])
        assert (loaded(TF, gcs, tmp_path / str(writes)), is_tidy(gcs)) == (OLD_BITS, True)
    assert writes > 8


@pytest.mark.parametrize(("kind", "name"), [(TF, DATA), (TF, ".index"), (SHARDS, "00002-of")])
def test_a_listing_of_steps_names_the_way_out_too(gcs, tmp_path, kind, name):
    words = prepare(kind, gcs, tmp_path)
    assert "unless an overwrite of it was interrupted" in cli.fails("rollback", words[3])
    interrupt(gcs, words, name)
    assert f"ckptfs rollback {words[3]}" in str(cli.run("steps", f"{gcs.url}/run"))


@pytest.mark.parametrize("way_out", ["rollback", "rerun"])
def test_the_next_command_names_the_ways_out_and_both_work(store, tmp_path, way_out):
    interrupt(store, words := prepare(SHARDS, store, tmp_path), "00002-of")
    for name in (words[3], f"{store.url}/run"):
        assert f"ckptfs rollback {words[3]}" in cli.fails("ls", name)
    assert loaded(SHARDS, store, tmp_path / "kept", f"run/{overwrite.DIRECTORY}/{SHARDS.file_name}") == OLD_BITS
    broken = contents(store)
    assert (cli.data("rollback", words[3], "--dry-run")["changed"], contents(store)) == (True, broken)
    cli.ok(*(words if way_out == "rerun" else ("rollback", f"{store.url}/run")))
    assert loaded(SHARDS, store, tmp_path / "got") == (NEW_BITS if way_out == "rerun" else OLD_BITS)
    assert is_tidy(store)
    assert store.url.startswith("gs") or store.unfinished_uploads() == []


@pytest.mark.parametrize(("kind", "last"), [(ORBAX, "_METADATA"), (KINDS["dcp"], ".metadata")], ids=["orbax", "dcp"])
def test_a_checkpoint_that_is_a_directory_is_put_back(gcs, tmp_path, kind, last):
    words = prepare(kind, gcs, tmp_path)
    before = contents(gcs)
    interrupt(gcs, words, last)
    cli.ok("rollback", words[3])
    assert contents(gcs) == before
    interrupt(gcs, words, last)
    cli.ok(*words)
    assert (loaded(kind, gcs, tmp_path / "got"), is_tidy(gcs)) == (NEW_BITS, True)


def test_a_failure_that_passes_is_undone_at_once(store, tmp_path):
    words = prepare(TF, store, tmp_path)
    before = contents(store)
    store.server.fail(501, 1, finishes(".index"))
    assert "was put back" in cli.fails(*words)
    assert (contents(store), store.unfinished_uploads()) == (before, [])


def test_an_overwrite_is_refused_if_the_old_files_cannot_be_copied(store, tmp_path):
    words = prepare(TF, store, tmp_path)
    before = contents(store)
    store.server.fail(403, when=lambda e: "rewriteTo" in e.target or "x-amz-copy-source" in map(str.lower, e.headers))
    assert "as it was" in cli.fails(*words)
    assert (contents(store), store.unfinished_uploads()) == (before, [])


def test_what_another_program_has_written_since_is_left_alone(gcs, tmp_path):
    interrupt(gcs, words := prepare(TF, gcs, tmp_path), ".index")
    gcs.put(f"run/{DATA}", b"theirs")
    assert "another program wrote it" in cli.fails("rollback", words[3])
    assert gcs.get(f"run/{DATA}") == b"theirs"
    gcs.delete(f"run/{DATA}")
    cli.ok("rollback", words[3])
    assert loaded(TF, gcs, tmp_path / "got") == OLD_BITS


def test_an_overwrite_stops_once_another_ckptfs_has_taken_its_record(gcs, tmp_path):
    words = prepare(TF, gcs, tmp_path)
    gcs.server.fail(lambda: gcs.put(RECORD, gcs.get(RECORD)), 1, lambda e: e.method == "DELETE" and DATA in e.target)
    assert "another ckptfs" in cli.fails(*words)
    assert f"run/{DATA}" not in gcs.names()
    cli.ok("rollback", words[3])
    assert loaded(TF, gcs, tmp_path / "got") == OLD_BITS


@pytest.mark.parametrize("size", [0, 11 << 20])
def test_s3_copies_a_file_of_any_size_by_itself(bucket, monkeypatch, size):
    monkeypatch.setattr(s3, "_COPIED_PART", 5 << 20)
    monkeypatch.setattr(s3, "_COPIES_AT_ONCE", 2)
    source = bucket.put("source", data := np.random.default_rng(0).bytes(size))
    upload.copy(source, upload.describe(source), f"{bucket.url}/copy", None, "mark")
    assert (bucket.get("copy") == data, bucket.server.downloaded) == (True, 0)


def test_a_damaged_record_is_refused_or_touches_only_its_own_directory(gcs, tmp_path):
    interrupt(gcs, prepare(TF, gcs, tmp_path), ".index")
    gcs.put("other", b"other")
    broken, fields = dict(gcs._objects), json.loads(gcs.get(RECORD))
    names = st.sampled_from(["", "..", "../other", "/other", "x"])
    values = st.recursive(
        st.none() | st.integers() | names, lambda inner: st.lists(inner) | st.dictionaries(names, inner)
    )

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.sampled_from(sorted(fields)), values)
    def settle(key, value):
        gcs._objects = dict(broken)
        gcs.put(RECORD, json.dumps(fields | {key: value}).encode())
        lookup.forget()
        with suppress(CkptfsError):
            overwrite.settle(f"{gcs.url}/run", "model.ckpt.index")
        assert [name for name in gcs.names() if not name.startswith("run/") or ".." in name] == ["other"]

    settle()
