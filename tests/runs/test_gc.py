import os
import shutil
import threading

import numpy as np
import pytest

import ckptfs
from ckptfs.runs import maintenance
from ckptfs.storage import disk
from tests.support import cli, runs, staging, tf_oracle


def kept(directory, *flags):
    """Each step that stays, with its reasons. The others must be gone."""
    rows = cli.data("gc", directory, *flags, "--apply")["steps"]
    staying = {row["name"]: row["reasons"] for row in rows if row["keep"]}
    assert list(runs.steps(directory)) == list(staying)
    return staying


def test_it_keeps_the_union_of_its_rules_and_says_which(tmp_path):
    runs.managed(tmp_path, 0, 5, 10, 15, 18, 25, 33, 100, 101)
    flags = ["--keep-last", 2, "--keep-every", 25, "--keep-one-per", 20, "--keep", "*-5"]
    assert kept(tmp_path, *flags) == {
        "ckpt-0": ["--keep-every 25"],
        "ckpt-5": ["--keep *-5"],
        "ckpt-18": ["--keep-one-per 20"],
        "ckpt-25": ["--keep-every 25"],
        "ckpt-33": ["--keep-one-per 20"],
        "ckpt-100": ["--keep-last 2", "--keep-every 25", "--keep-one-per 20"],
        "ckpt-101": ["--keep-last 2", "--keep-one-per 20", "latest"],
    }


def test_without_apply_it_changes_nothing_and_foretells_the_space(tmp_path):
    before = runs.contents(runs.managed(tmp_path, 0, 1, 2))
    foretold = cli.data("gc", tmp_path, "--keep-last", 1)["freed"]
    assert "add --apply" in cli.ok("gc", tmp_path, "--keep-last", 1)
    assert runs.contents(tmp_path) == before
    kept(tmp_path, "--keep-last", 1)
    assert foretold == sum(len(before[name]) for name in before.keys() - runs.contents(tmp_path).keys()) > 0


@pytest.mark.parametrize(
    "flags", [[], ["--keep-last", 0], ["--keep-every", -1], ["--keep-one-per", 0], ["--keep", "bset*"]]
)
def test_no_rule_or_a_senseless_one_is_an_error(tmp_path, flags):
    before = runs.contents(runs.managed(tmp_path, 1, 2))
    cli.fails("gc", tmp_path, *flags, "--apply")
    assert runs.contents(tmp_path) == before


def test_the_manager_carries_on_with_the_timestamps_that_it_wrote(tmp_path):
    before = runs.state_of(runs.managed(tmp_path, 1, 2, 3, 4))
    kept(tmp_path, "--keep-every", 2)
    after = runs.state_of(tmp_path)
    assert list(after.all_model_checkpoint_timestamps) == before.all_model_checkpoint_timestamps[1::2]
    assert after.last_preserved_timestamp == before.last_preserved_timestamp
    assert runs.resumed_step(tmp_path) == 4
    runs.Trainer(tmp_path, max_to_keep=2).save(5)
    assert runs.listed(tmp_path) == list(runs.steps(tmp_path)) == ["ckpt-4", "ckpt-5"]


@pytest.mark.parametrize("options", [{}, {"write_version": 1}, {"write_version": 1, "sharded": True}])
def test_in_a_copy_of_a_tf1_run_only_the_copy_is_pruned(tmp_path, options):
    original = runs.saved_by_tf1(tmp_path / "original", 1, 2, 3, name='é "m"', **options)
    before, copy = runs.contents(original), shutil.copytree(original, tmp_path / "copy")
    kept(copy, "--keep-last", 2)
    assert runs.contents(original) == before
    assert set(runs.contents(copy)) == {name for name in before if '"-1' not in name}
    latest = tf_oracle.tensorflow().train.latest_checkpoint(str(copy))
    assert latest.startswith(f'{copy}/é "m"-3')
    assert tf_oracle.load(latest)["w"].tolist() == [3, 3, 3]


def test_what_it_always_keeps(tmp_path):
    runs.managed(tmp_path, 1, 2, 3, 4, 5, 6, 7, 9, 8)
    tf_oracle.save(tmp_path / "model-best", {"w": [1.0]})
    (tmp_path / "ckpt-2.index").unlink()
    staging.stage(tmp_path / "ckpt-3", put={"w": np.zeros(3, "f4")})
    (tmp_path / ".ckpt-4.index.ckptfs-1").touch()
    (tmp_path / "ckpt-5_temp").mkdir()
    for suffix in (".index", ".data-00000-of-00001"):
        (tmp_path / f"favourite{suffix}").symlink_to(f"ckpt-6{suffix}")
    (tmp_path / "checkpoint_best").write_text('model_checkpoint_path: "ckpt-7"\n')
    assert kept(tmp_path, "--keep-every", 1000) == {
        "ckpt-2": ["incomplete"],
        "ckpt-3": ["staged edits"],
        "ckpt-4": ["interrupted commit"],
        "ckpt-5": ["unfinished save in ckpt-5_temp"],
        "ckpt-6": ["needed by favourite"],
        "ckpt-7": ["named in checkpoint_best"],
        "ckpt-8": ["latest"],
        "ckpt-9": ["highest of its series"],
        "favourite": ["no step number"],
        "model-best": ["no step number"],
    }


def test_files_that_are_not_part_of_a_step_stay(tmp_path):
    runs.managed(tmp_path, 1, 2)
    for name in ("ckpt-1", "ckpt-1.txt", "ckpt-1.index.old", "events.out.tfevents.1.host.1", "graph.pbtxt"):
        (tmp_path / name).write_text("mine")
    for step in (1, 2):
        np.savez(tmp_path / f"samples-{step}.npz", x=[step])
        runs.safetensors_at(tmp_path, f"export-{step}.safetensors", f"{step}/model.safetensors")
    before = runs.contents(tmp_path)
    kept(tmp_path, "--keep-last", 1)
    assert before.keys() ^ runs.contents(tmp_path).keys() == {"ckpt-1.index", "ckpt-1.data-00000-of-00001"}


def test_a_half_written_step_does_not_count_as_one_of_the_last(tmp_path):
    runs.managed(tmp_path, 1, 2, 3, 4)
    os.truncate(tmp_path / "ckpt-4.data-00000-of-00001", 1)
    assert list(kept(tmp_path, "--keep-last", 2)) == ["ckpt-2", "ckpt-3", "ckpt-4"]


def test_each_series_is_pruned_by_itself(tmp_path):
    names = ["G_1", "G_2", "D_1", "D_2", "G_1_best", "w.8-0.91", "w.9-0.52"]
    runs.safetensors_at(tmp_path, *(name + ".safetensors" for name in names))
    staying = {name.removesuffix(".safetensors") for name in kept(tmp_path, "--keep-last", 1)}
    assert staying == {"G_2", "D_2", "G_1_best", "w.9-0.52"}


def test_a_backup_stays_and_its_shared_bytes_are_not_counted_as_freed(tmp_path):
    runs.managed(tmp_path, 1, 2)
    staging.stage(tmp_path / "ckpt-1", move={"w": "v"})
    cli.ok("commit", tmp_path / "ckpt-1", "--backup")
    os.link(tmp_path / "ckpt-1.data-00000-of-00001", tmp_path / "ckpt-1.bak/also")
    backup, index_size = runs.contents(tmp_path / "ckpt-1.bak"), (tmp_path / "ckpt-1.index").stat().st_size
    assert cli.data("gc", tmp_path, "--keep-last", 1, "--apply")["freed"] == index_size
    assert runs.contents(tmp_path / "ckpt-1.bak") == backup


def test_a_directory_goes_whole_unless_something_in_it_is_needed(tmp_path):
    run, elsewhere = tmp_path / "run", runs.safetensors_at(tmp_path / "elsewhere", "model.safetensors")
    for step in (1, 2, 3, 4, 6, 7):
        runs.safetensors_at(run / f"step_{step}", "model.safetensors", "optimizer.safetensors")
    (run / "step_1/data").symlink_to(elsewhere)
    (run / "step_2/model.safetensors.bak").mkdir()
    staging.stage(run / "step_3/optimizer.safetensors", delete=["w"])
    (run / "best").symlink_to("step_4/")
    (run / "step_5").symlink_to(elsewhere)
    (run / "step_7/optimizer.safetensors").unlink()
    assert kept(run, "--keep-last", 1) == {
        "step_2": ["holds a backup"],
        "step_3": ["staged edits"],
        "step_4": ["needed by best"],
        "step_6": ["step_7 has no optimizer.safetensors yet"],
        "step_7": ["--keep-last 1", "latest"],
        "best": ["no step number"],
    }
    assert sorted(os.listdir(run)) == ["best", "step_2", "step_3", "step_4", "step_6", "step_7"]
    assert os.listdir(elsewhere) == ["model.safetensors"]


def test_an_unreadable_state_file_stops_it(tmp_path):
    (runs.managed(tmp_path, 1, 2) / "checkpoint").write_text("")
    assert "repair" in cli.fails("gc", tmp_path, "--keep-last", 1, "--apply")


def test_a_save_between_reading_and_rewriting_the_state_file_is_not_lost(tmp_path, monkeypatch):
    trainer, sync, waiting = runs.Trainer(tmp_path), disk.sync, [3]
    trainer.save(1, 2)
    monkeypatch.setattr(disk, "sync", lambda descriptor: (sync(descriptor), waiting and trainer.save(waiting.pop())))
    assert list(kept(tmp_path, "--keep-last", 1)) == runs.listed(tmp_path) == ["ckpt-3"]


def test_a_step_that_is_edited_or_saved_again_after_the_verdict_stays(tmp_path, monkeypatch):
    begin = maintenance.begin

    def interfere(run, steps):
        begin(run, steps)
        staging.stage(tmp_path / "ckpt-1", delete=["w"])
        tf_oracle.save(tmp_path / "ckpt-2", {"w": [2.0]})

    runs.managed(tmp_path, 1, 2, 3, 4)
    monkeypatch.setattr(maintenance, "begin", interfere)
    assert list(kept(tmp_path, "--keep-last", 1)) == ["ckpt-1", "ckpt-2", "ckpt-4"]


def test_it_runs_beside_a_trainer_that_is_saving(tmp_path):
    trainer = runs.Trainer(tmp_path)
    trainer.save(0)
    saving = threading.Thread(target=trainer.save, args=range(1, 42))
    saving.start()
    while saving.is_alive():
        result = cli.run("gc", tmp_path, "--keep-last", 1, "--keep-every", 10, "--apply")
        assert result.status == 0 or "keeps saving" in result.err, result
        assert tf_oracle.load(runs.state_of(tmp_path).model_checkpoint_path)
    trainer.save(42)
    assert list(kept(tmp_path, "--keep-every", 10)) == [f"ckpt-{step}" for step in (0, 10, 20, 30, 40, 42)]
    assert runs.resumed_step(tmp_path) == 42


def test_a_mounted_step_stays(tmp_path, mount):
    run = runs.managed(tmp_path / "run", 1, 2, 3)
    point = mount(run / "ckpt-1")
    assert kept(run, "--keep-every", 3) == {"ckpt-1": [f"mounted at {point}"], "ckpt-3": ["--keep-every 3", "latest"]}


def test_python_takes_any_rule(tmp_path):
    runs.managed(tmp_path, 1, 2, 3, 4)
    with pytest.raises(ckptfs.CkptfsError, match="needs a rule"):
        ckptfs.gc(tmp_path, apply=True)
    ckptfs.gc(tmp_path, ckptfs.retention.negation(lambda steps: {1, 2, 4}), keep="ckpt-1", apply=True)
    assert runs.listed(tmp_path) == ["ckpt-1", "ckpt-3", "ckpt-4"]


def test_the_real_runs(corpus):
    estimator, serving = corpus("tf1-estimator-three-steps"), corpus("savedmodel-tf1-two-versions")
    before = runs.contents(estimator)
    assert list(kept(estimator, "--keep-every", 500)) == runs.listed(estimator) == ["model.ckpt-0", "model.ckpt-1000"]
    assert set(runs.contents(estimator)) == {name for name in before if "ckpt-999" not in name}
    assert list(kept(serving, "--keep-last", 1)) == os.listdir(serving) == ["00000124"]
