"""`commit --patch`, judged by safetensors and gguf. Crashes are in test_patch_crashes.py."""

import json
import os
import threading
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptfs
from ckptfs.commit import in_place, patch
from ckptfs.errors import Refused
from ckptfs.storage import disk
from tests.conftest import skip_unless_ci
from tests.support import cli, filesystems, gguf_oracle, safetensors_oracle, staging
from tests.support.kinds import KINDS
from tests.support.mounting import control
from tests.support.tf_oracle import bits

SIZES = {"a": 3000, "b": 3000, "c": 7, "big": 600_000, "big2": 600_000}
OLD = {path: np.random.default_rng(n).random(size, np.float32) for n, (path, size) in enumerate(SIZES.items())}
LONG = "a_name_that_is_longer_than_any_padding_that_a_header_has"
ONE = KINDS["safetensors"]
every_kind = pytest.mark.parametrize("kind", ["safetensors-shards", "gguf-split"], indirect=True)


@pytest.fixture
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def model(tmp_path):
    return ONE.save(tmp_path / "model", OLD)


@pytest.fixture
def inserting(tmp_path):
    if not disk.can_insert(str(tmp_path), 4096):
        skip_unless_ci("needs ext4 or XFS")


def patched(target, *flags):
    data = cli.data("commit", target, "--patch", *flags)
    assert data["method"] == "patched"
    return data


def refusal(target, root):
    """What a patch says that changes nothing and keeps the edits. A dry run says the same."""
    before, changes = staging.files_under(root), cli.changes(target)
    message = cli.fails("commit", target, "--patch")
    assert cli.fails("commit", target, "--patch", "--dry-run") == message
    assert (staging.files_under(root), cli.changes(target)) == (before, changes)
    return message


@every_kind
@pytest.mark.parametrize(
    "edits",
    [
        {"put": {"a": OLD["b"] * 2, "c": np.arange(7, dtype=np.int32)}},
        {"move": {"a": "z", "big2": "y"}},
        {"move": {"a": LONG, "big": LONG + "2"}, "put": {"b": OLD["a"].reshape(30, 100)}},
        {"move": {"a": "b", "b": "a"}},
    ],
    ids=["values", "shorter names", "longer names", "swap"],
)
def test_it_writes_little_and_within_the_same_files(tmp_path, kind, edits, monkeypatch, inserting):
    path = kind.save(tmp_path, OLD)
    inodes = {file.name: file.stat().st_ino for file in tmp_path.iterdir() if file.suffix != ".json"}
    staging.stage(path, **edits)
    sizes, write = [], disk.write_at
    monkeypatch.setattr(disk, "write_at", lambda *call: (sizes.append(len(call[1])), write(*call)))
    patched(path, "--new-dtypes")
    assert kind.bits(path) == bits(staging.edited(OLD, **edits))
    assert {file.name: file.stat().st_ino for file in tmp_path.iterdir() if file.suffix != ".json"} == inodes
    assert sum(sizes) < 250_000
    assert cli.changes(path) == set() and cli.run("check", path).status == 0


@every_kind
def test_values_that_come_from_the_bytes_being_overwritten_come_out_right(tmp_path, kind):
    path, other = kind.save(tmp_path / "model", OLD), kind.save(tmp_path / "other", {k: v + 2 for k, v in OLD.items()})
    with ckptfs.open(path) as ck:
        ck.copy("a", "b", overwrite=True)
        ck["a"] = OLD["a"] + 5
        ck.move("big", "t"), ck.move("big2", "big"), ck.move("t", "big2")
        ck.merge(other, only="big*")
        expected = {key: ck[key] for key in ck}
        assert np.array_equal(expected["b"], OLD["a"])
        assert np.allclose(expected["big"], (OLD["big2"] + OLD["big"] + 2) / 2)
        ck.commit(patch=True)
        assert kind.bits(path) == bits(expected) == bits({key: ck[key] for key in ck})


def test_tensors_of_different_sizes_swap_by_the_header_alone(model):
    staging.stage(model, move={"big": "c", "c": "big"})
    assert patched(model)["bytes"] < 1000
    assert ONE.bits(model) == bits(OLD | {"big": OLD["c"], "c": OLD["big"]})


@pytest.mark.parametrize("kind", ["safetensors", "gguf"], indirect=True)
def test_any_series_of_patches_gives_the_edits_and_keeps_each_old_version_readable(
    tmp_path_factory, kind, monkeypatch, inserting
):
    monkeypatch.setattr(patch, "_SMALL_FILE", 8192)
    edit = st.tuples(st.integers(0, 2), st.integers(1, 40), st.integers(0, 9000), st.booleans())

    @settings(max_examples=3, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(1, 3000), min_size=3, max_size=3), st.lists(edit, min_size=1, max_size=4))
    def run(sizes, edits):
        tensors = {f"t{n}": np.arange(size, dtype=np.float32) + n for n, size in enumerate(sizes)}
        path, versions = kind.save(tmp_path_factory.mktemp("series"), tensors), []
        for step, (number, length, note, is_written) in enumerate(edits):
            versions.append((ckptfs.open(path), tensors))
            old, new = sorted(tensors)[number], f"s{step}" + "x" * length
            put = {new: tensors[old] - 1} if is_written else {}
            staging.stage(path, move={old: new})
            staging.stage(path, put=put)
            cli.ok("meta", path, "note", "n" * (note + 1))
            patched(path)
            tensors = staging.edited(tensors, move={old: new}, put=put)
            assert kind.bits(path) == bits(tensors)
        for opened, expected in versions:
            assert bits({key: opened[key] for key in opened}) == bits(expected)
            opened.close()

    run()


def test_a_header_that_has_grown_has_room_for_the_next_change(model, inserting):
    size = os.path.getsize(model)
    cli.ok("meta", model, "license", "Apache License, version 2.0")
    assert "model.safetensors grows by 4.1 kB" in cli.run("commit", model, "--patch").out
    cli.ok("mv", model, "a", LONG)
    patched(model)
    assert os.path.getsize(model) == size + 4096
    with safetensors.safe_open(model, "np") as file:
        assert file.metadata() == {"license": "Apache License, version 2.0"}
        assert np.array_equal(file.get_tensor(LONG), OLD["a"])


def test_gguf_metadata_of_any_length_and_quantized_values(tmp_path, inserting):
    quantized = gguf.quantize(OLD["big"].reshape(-1, 96), gguf.GGMLQuantizationType.Q8_0)
    tensors, types = {"q": quantized, "big": OLD["big"]}, {"q": gguf.GGMLQuantizationType.Q8_0}
    path = gguf_oracle.save(tmp_path / "m.gguf", tensors, lambda writer: writer.add_name("n" * 70), types)
    blocks = gguf_oracle.blocks(path)
    for length in (69, 38, 5000, 1):
        cli.ok("meta", path, "general.name", "n" * length)
        patched(path)
        assert gguf_oracle.metadata(path)["general.name"] == "n" * length and gguf_oracle.blocks(path) == blocks
        assert "ckptfs.padding" not in cli.ok("meta", path)
    cli.ok("zero", path, "q")
    patched(path)
    assert gguf_oracle.blocks(path)["q"][0] == "Q8_0" and not gguf_oracle.load(path)["q"].any()


def test_side_files_change_with_the_weights_or_alone(model):
    directory = Path(model).parent
    for name in ("config.json", "tokenizer_config.json"):
        (directory / name).write_text('{"n": 1}')
        cli.ok("meta", model, f"{name}/n", "2")
    cli.ok("zero", model, "a")
    patched(model)
    cli.ok("meta", model, "config.json/n", "3")
    assert cli.data("commit", model, "--patch")["method"] == "side files only"
    assert {file.name: json.loads(file.read_text())["n"] for file in directory.glob("*.json")} == {
        "config.json": 3,
        "tokenizer_config.json": 2,
    }
    assert len(os.listdir(directory)) == 3 and not ONE.load(model)["a"].any()


def test_the_components_of_a_pipeline_are_patched_together(tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "P", "unet": ["d", "U"], "vae": ["d", "V"]}))
    unet = ONE.save(tmp_path / "unet", OLD)
    vae = KINDS["safetensors-shards"].save(tmp_path / "vae", OLD)
    for name in ("unet", "vae"):
        (tmp_path / name / "config.json").write_text("{}")
    staging.stage(tmp_path, move={"vae/a": "vae/z"}, put={"unet/c": OLD["c"] + 1})
    patched(tmp_path)
    assert ONE.bits(unet) == bits(OLD | {"c": OLD["c"] + 1})
    assert bits(safetensors_oracle.load(vae)) == bits(staging.edited(OLD, move={"a": "z"}))


def test_a_dry_run_says_what_it_would_do_and_a_backup_is_no_link(model):
    staging.stage(model, put={"a": OLD["b"]})
    before = staging.files_under(Path(model).parent)
    said = cli.run("commit", model, "--patch", "--dry-run")
    assert "(patched, 12.0 kB)" in said.out and "open or mapped sees the change" in said.out + said.err
    assert staging.files_under(Path(model).parent) == before
    assert ONE.bits(patched(model, "--backup")["backup"] + "/model.safetensors") == bits(OLD)
    cli.ok("rollback", model)
    assert ONE.bits(model) == bits(OLD)


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"delete": ["a"]}, "a: is deleted"),
        ({"put": {"new": OLD["c"]}}, "new: is added"),
        ({"put": {"c": OLD["c"][:3]}}, "c: takes 12 bytes in place of 28"),
    ],
)
@pytest.mark.parametrize("kind", ["safetensors-shards", "gguf"], indirect=True)
def test_what_would_move_other_tensors_is_refused(tmp_path, kind, edits, cause):
    staging.stage(path := kind.save(tmp_path, OLD), **edits)
    assert cause in (message := refusal(path, tmp_path)) and "Commit without --patch" in message


def test_a_wider_dtype_is_refused_where_it_would_be_misaligned(tmp_path):
    path = ONE.save(tmp_path, {"a": np.ones(1, np.uint8), "b": np.ones(4, np.uint8)})
    staging.stage(path, put={"b": np.ones(1, np.int32)})
    assert "not aligned for int32" in cli.fails("commit", path, "--patch", "--new-dtypes")


@pytest.mark.parametrize("cause", ["hard links", "is a link", "Hugging Face cache", "read-only", "sparse"])
def test_a_file_that_must_not_be_written_in_is_refused(model, tmp_path, cause, inserting):
    if cause == "hard links":
        os.link(model, tmp_path / "other")
    elif cause == "read-only":
        os.chmod(model, 0o444)
    elif cause == "sparse":
        with open(model, "r+b") as file:
            disk.fallocate(file.fileno(), disk.PUNCH_HOLE, 1 << 20, 8192)
    else:
        os.renames(model, target := tmp_path / ("other" if cause == "is a link" else "models--a--b/blobs/1234"))
        os.makedirs(os.path.dirname(model))
        os.symlink(target, model)
    cli.ok("mv", model, "a", LONG)
    assert cause in refusal(model, tmp_path)


def test_other_formats_and_contradictory_flags_are_refused(model, tmp_path):
    cli.ok("rm", npz := KINDS["npz"].save(tmp_path / "npz", OLD), "a")
    assert "--patch is for safetensors and GGUF" in refusal(npz, tmp_path)
    assert "Choose one" in cli.fails("commit", model, "--patch", "--to", tmp_path / "new.safetensors")
    assert "Choose one" in cli.fails("commit", model, "--patch", "--compact")
    with ckptfs.open(model) as ck:
        del ck["a"]
        with pytest.raises(Refused, match="Commit without patch=True"):
            ck.commit(patch=True)
        ck.discard()


def test_a_small_disk_that_cannot_insert_takes_values_and_refuses_a_longer_header(tmp_path):
    with filesystems.mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=6m", "tmpfs") as point:
        cli.ok("zero", path := ONE.save(point, OLD), "a")
        assert "is free. Make room, or write only what changed" in cli.fails("commit", path)
        patched(path)
        assert ONE.bits(path) == bits(OLD | {"a": OLD["a"] * 0})
        cli.ok("mv", path, "a", LONG)
        assert "this filesystem cannot insert" in refusal(path, point)
        cli.ok("discard", path), cli.ok("zero", path, "big")
        before = staging.files_under(point)
        assert "--patch" not in cli.fails("commit", path)
        assert "is free" in cli.fails("commit", path, "--patch") and staging.files_under(point) == before


def test_an_rclone_mount_is_refused(model):
    with filesystems.rclone(Path(model).parent, "writes") as point:
        cli.ok("zero", point / "model.safetensors", "a")
        assert "fuse.rclone" in cli.fails("commit", point / "model.safetensors", "--patch")


def test_other_stages_that_read_the_file_notice(model, tmp_path):
    cli.ok("merge", other := ONE.save(tmp_path / "other", OLD), model)
    with ckptfs.open(model) as first, ckptfs.open(model) as second:
        first["c"], second["a"] = OLD["c"] + 1, OLD["b"]
        first.commit(patch=True)
        with pytest.raises(ckptfs.Stale):
            second.commit(patch=True)
        second.commit(tmp_path / "rescued.safetensors")
    assert ONE.bits(tmp_path / "rescued.safetensors") == bits(OLD | {"a": OLD["b"]})
    assert "has changed" in cli.fails("commit", other)


def test_a_thread_that_reads_all_along_gets_only_the_old_bytes(model, inserting):
    is_done, results = threading.Event(), []
    with ckptfs.open(model) as reader, ckptfs.open(model) as writer:

        def read():
            while not is_done.is_set():
                results.append(False)
                results[-1] = all(np.array_equal(reader[key], OLD[key]) for key in ("big", "big2"))

        (thread := threading.Thread(target=read)).start()
        try:
            for step in range(4):
                writer["big"] = OLD["big"] + step + 1
                writer.meta["note"] = "n" * 5000 * (step + 1)
                writer.commit(patch=True)
        finally:
            is_done.set()
            thread.join()
    assert results and all(results)


def test_a_mount_keeps_its_open_files_and_views_and_goes_on(model, mount, inserting, monkeypatch, tmp_path):
    point = mount(model)
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(tmp_path / "elsewhere"))
    other = mount(model)
    monkeypatch.undo()
    with (
        open(point / ".ckptfs/preview/model.safetensors", "rb", buffering=0) as view,
        open(point / ".ckptfs/base/big.npy", "rb", buffering=0) as base,
        open(point / "big2.npy", "rb", buffering=0) as untouched,
    ):
        with open(point / "big.npy", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(7).tobytes())
        (point / "a.npy").rename(point / f"{LONG}.npy")
        assert "(patched, " in control(point, "commit --patch")
        np.save(point / "b.npy", OLD["a"])
        patched(point)
        tensors = {key: np.frombuffer(entry["data"], "f4") for key, entry in safetensors.deserialize(view.readall())}
        assert bits(tensors) == bits(OLD)
        assert base.readall().endswith(OLD["big"].tobytes()) and untouched.readall().endswith(OLD["big2"].tobytes())
    new = staging.edited(OLD, move={"a": LONG}, put={"b": OLD["a"], "big": np.append(OLD["big"][:-1], np.float32(7))})
    assert ONE.bits(model) == bits(new) == bits({key: np.load(point / f"{key}.npy") for key in new})
    assert ONE.bits(point / ".ckptfs/preview/model.safetensors") == bits(new)
    with pytest.raises(OSError, match="Stale"):
        np.load(other / "big.npy")


def test_a_large_copy_for_a_small_change_mentions_patch_before_it_starts(model, monkeypatch):
    monkeypatch.setattr(in_place, "_LARGE_COPY", 10**6)
    cli.ok("zero", model, "big")
    assert "--patch" not in cli.run("commit", model, "--dry-run").err
    cli.ok("discard", model), cli.ok("rm", model, "c")
    assert "--patch" not in cli.run("commit", model, "--dry-run").err
    cli.ok("discard", model), cli.ok("zero", model, "a")
    with monkeypatch.context() as reflinks:
        reflinks.setattr(in_place, "shared_size", lambda *_: 4_800_000)
        assert "--patch" not in cli.run("commit", model, "--dry-run").err
    monkeypatch.setattr(disk, "open_new", mock.Mock(side_effect=KeyboardInterrupt))
    assert "This commit writes 4.8 MB anew. --patch would change only 12.0 kB" in cli.run("commit", model).err
