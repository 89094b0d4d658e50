"""What a commit does to links, modes and neighbours, and where it may write."""

import json
import os
import shutil
import stat

import numpy as np
import pytest

from ckptfs.storage import disk
from tests.support import cli, processes, staging
from tests.support.kinds import KINDS, SAVED_MODEL, every_kind, kinds
from tests.support.tf_oracle import bits

OLD, EDITS = staging.values(), {"put": {"a": np.ones(4, np.float32)}}
NEW = bits(staging.edited(OLD, **EDITS))


@every_kind
@pytest.mark.parametrize("link", [os.link, os.symlink], ids=["hard", "symbolic"])
def test_other_names_of_a_linked_file_keep_their_bytes(tmp_path, kind, link):
    kind.save(tmp_path / "cache", OLD)
    shutil.copytree(tmp_path / "cache", tmp_path / "run", copy_function=link)
    before, target = staging.files_under(tmp_path / "cache"), tmp_path / "run" / kind.file_name
    staging.stage(target, **EDITS)
    cli.ok("commit", target)
    assert (kind.bits(target), staging.files_under(tmp_path / "cache")) == (NEW, before)


def test_a_saved_model_whose_variables_are_a_linked_directory_is_not_written_through(tmp_path):
    target = SAVED_MODEL.save(tmp_path, OLD)
    os.rename(f"{target}/variables", tmp_path / "shared")
    os.symlink(tmp_path / "shared", f"{target}/variables")
    before = staging.files_under(tmp_path / "shared")
    staging.stage(target, **EDITS)
    assert "--to PATH" in cli.fails("commit", target)
    assert staging.files_under(tmp_path / "shared") == before


@every_kind
@pytest.mark.parametrize("mode", [0o400, 0o666], ids=oct)
def test_modes_are_kept(tmp_path, kind, mode):
    target = kind.save(tmp_path, OLD)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    staging.stage(target, **EDITS)
    cli.ok("commit", target, "--compact")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {mode}


def test_a_read_only_directory_is_refused_and_to_still_works(tmp_path):
    kind, run = KINDS["tensorflow"], tmp_path / "run"
    target = kind.save(run, OLD)
    run.chmod(0o555)
    assert processes.obeying_modes("rm", target, "a")[0] == 0
    status, _, error = processes.obeying_modes("commit", target)
    assert status == 2 and "cannot be written" in error and "--to PATH" in error
    assert processes.obeying_modes("commit", target, "--to", tmp_path / "out")[0] == 0
    assert (kind.bits(target), kind.bits(tmp_path / "out")) == (bits(OLD), bits(staging.edited(OLD, delete=["a"])))
    run.chmod(0o755)


@every_kind
def test_free_space_is_checked_before_anything_is_written(tmp_path, monkeypatch, kind):
    target = kind.save(tmp_path, OLD)
    staging.stage(target, **EDITS)
    before = staging.files_under(tmp_path), staging.names_under(tmp_path)
    monkeypatch.setattr(disk, "free_space", lambda _: 10)
    monkeypatch.setattr(disk, "open_new", lambda path, _: pytest.fail(f"{path} was made"))
    for words in [(), ("--to", tmp_path / "new/deeper" / kind.file_name)]:
        assert "10 B is free" in cli.fails("commit", target, *words)
    assert (staging.files_under(tmp_path), staging.names_under(tmp_path)) == before


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00002.safetensors"])
def test_to_never_replaces_a_part_of_its_own_source(tmp_path, name):
    target = KINDS["safetensors-shards"].save(tmp_path, OLD)
    before = staging.files_under(tmp_path)
    assert "would be lost" in cli.fails("commit", target, "--to", tmp_path / name, "--overwrite")
    assert staging.files_under(tmp_path) == before


def test_to_never_replaces_the_file_that_its_source_links_to(tmp_path):
    real = KINDS["npz"].save(tmp_path, OLD)
    os.symlink(real, tmp_path / "latest.npz")
    assert "would be lost" in cli.fails("commit", tmp_path / "latest.npz", "--to", real, "--overwrite")


@kinds("tensorflow", "npz", "safetensors")
def test_no_key_leads_a_written_file_out_of_the_directory_that_was_named(tmp_path, kind):
    keys = ["../up", "../../further", f"{tmp_path}/absolute", "a/../../b", "..", "./."]
    target = str(tmp_path / kind.file_name)
    kind._save(target, dict.fromkeys(keys, OLD["a"]))
    before = staging.names_under(tmp_path)
    cli.ok("save", target, "**", tmp_path / "x/y/saved")
    cli.ok("zero", target, "**")
    cli.ok("stages", "--export", target, "--to", tmp_path / "x/y/exported")
    for directory in ("saved", "exported"):
        assert len(list((tmp_path / "x/y" / directory).rglob("*.npy"))) == len(keys)
        shutil.rmtree(tmp_path / "x/y" / directory)
    assert staging.names_under(tmp_path) == sorted([*before, "x", "x/y"])


@pytest.mark.parametrize("has_own", [True, False], ids=["a copy of a run", "only the state file"])
def test_a_checkpoint_file_that_points_elsewhere_does_not_lead_a_commit_there(tmp_path, has_own):
    kind, run = KINDS["tensorflow"], tmp_path / "run"
    elsewhere = kind.save(tmp_path / "elsewhere", OLD)
    kind.save(run, OLD) if has_own else run.mkdir()
    before = staging.files_under(tmp_path / "elsewhere")
    for path in (elsewhere, "../elsewhere/model.ckpt"):
        (run / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\n')
        cli.run("zero", run, "a")
        assert (cli.run("commit", run).status == 0) == has_own
        assert staging.files_under(tmp_path / "elsewhere") == before


def test_an_index_that_lists_a_shard_elsewhere_does_not_lead_a_commit_there(tmp_path):
    elsewhere, index = KINDS["safetensors"].save(tmp_path / "elsewhere", {"a": OLD["a"]}), tmp_path / "run/index"
    index.parent.mkdir()
    os.symlink(tmp_path / "elsewhere", tmp_path / "run/link")
    before, index = staging.files_under(tmp_path / "elsewhere"), index.with_name("model.safetensors.index.json")
    for shard in (elsewhere, "../elsewhere/model.safetensors", "link/model.safetensors"):
        index.write_text(json.dumps({"metadata": {}, "weight_map": {"a": shard}}))
        for words in [("discard",), ("zero", "a"), ("commit",)]:
            cli.run(words[0], index, *words[1:])
        assert staging.files_under(tmp_path / "elsewhere") == before


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_data_that_has_no_index_is_replaced_only_with_overwrite(tmp_path, flags):
    source = KINDS["safetensors"].save(tmp_path / "source", OLD)
    target, data = tmp_path / "new.ckpt", tmp_path / "new.ckpt.data-00000-of-00001"
    data.write_bytes(b"a save that is under way")
    assert "--overwrite" in cli.fails("convert", source, target, *flags)
    assert data.read_bytes() == b"a save that is under way"
    cli.ok("convert", source, target, "--overwrite")
    assert KINDS["tensorflow"].bits(target) == bits(OLD)
