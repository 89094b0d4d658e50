"""gc deletes only what is surely an older step of the same run, and prunes ordinary runs without being urged."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import ckptfs
from ckptfs.formats.discovery.numbering import Numbering
from tests.support import cli, runs, tf_oracle

HOUR = 3600


def saved(run, *names, hours_apart=1, shape=(2, 2)):
    """In this order of time, after all that is there. `w` holds the position of the name."""
    start = max((path.stat().st_mtime for path in run.rglob("*") if path.suffix == ".pt"), default=1e9)
    for position, name in enumerate(names):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        # Formats are told by content, so one quick writer serves for every name.
        save_file({"w": np.full(shape, position, "f4")}, run / name)
        os.utime(run / name, (start + HOUR * hours_apart * (position + 1),) * 2)
    return run


def deleted(run, *flags):
    before = set(os.listdir(run))
    rows = cli.data("gc", run, *(flags or ("--keep-last", 1)), "--apply")["steps"]
    assert all(row["keep"] == bool(row["reasons"]) for row in rows)
    gone = [row["name"] for row in rows if not row["keep"]]
    assert bool(gone) == bool(before - set(os.listdir(run)))
    return gone


def latest(run):
    return next(row["name"] for row in ckptfs.steps(run) if row["latest"])


@pytest.mark.parametrize(
    "names",
    [
        "model_epoch20_fold0.pt model_epoch7_fold1.pt model_epoch12_fold2.pt",
        "model_epoch7_seed_1.pt model_epoch20_seed_2.pt",
        "model_epoch7_stage1.pt model_epoch20_stage2.pt",
        "model_epoch7_lr0.01.pt model_epoch20_lr0.02.pt",
        "model_epoch7_lr1e-3.pt model_epoch20_lr1e-4.pt",
        "model_epoch7_0.01.pt model_epoch20_0.001.pt",
        "fold0_epoch7.pt fold1_epoch20.pt",
        "model_epoch7_loss0.31_fold0.pt model_epoch20_loss0.25_fold1.pt",
        "max_epoch10.pt max_epoch20.pt",
        "llama-2-7b.pt llama-3-8b.pt",
        "llama-2-7b.pt llama-3-7b.pt",
        "resnet_18.pt resnet_101.pt",
        "pruned_50.pt pruned_70.pt pruned_90.pt",
        "run_1_acc0.91.pt run_2_acc0.93.pt",
        "bert_2_epochs.pt bert_3_epochs.pt",
        "subject_01.pt subject_02.pt",
        "model_0.pt model_1.pt model_2.pt",
        "0/model.pt 1/model.pt 2/model.pt",
        "v1/model.pt v2/model.pt",
        "weights.01-0.52.pt weights.01-0.61.pt weights.02-0.40.pt",
    ],
)
def test_models_that_lie_side_by_side_stay(tmp_path, names):
    assert deleted(saved(tmp_path, *names.split())) == []


@pytest.mark.parametrize(
    "names",
    [
        "epoch=8-step=900.ckpt epoch=9-step=1000.ckpt epoch=10-step=1100.ckpt",
        "epoch=1-val_loss=0.52-step=200.ckpt epoch=2-val_loss=0.41-step=300.ckpt",
        "epoch=1-val_mcc=0.52.ckpt epoch=2-val_mcc=0.61.ckpt",
        "epoch_9_step_800.pt epoch_9_step_900.pt epoch_10_step_100.pt",
        "weights.09-0.25.pt weights.10-0.31.pt weights.11-10.20.pt",
        "weights.09.pt weights.10.pt weights.11.pt",
        "model_epoch7_fold0_acc0.9.pt model_epoch20_fold0_acc0.95.pt",
        "model_5.pt model_10.pt",
        "model_0004999.pt model_0009999.pt",
        "unet_1000.pt unet_2000.pt",
        "checkpoint-500/model.pt checkpoint-1000/model.pt",
        "global_step500/mp_rank_00_model_states.pt global_step1000/mp_rank_00_model_states.pt",
        "checkpoint-5/global_step5/a.pt checkpoint-5/model.pt checkpoint-9/global_step9/a.pt checkpoint-9/model.pt",
        "epoch_1_step_90/model.pt epoch_2_step_10/model.pt",
    ],
)
def test_an_ordinary_run_is_pruned_with_no_warning(tmp_path, names):
    names = names.split()
    *older, last = dict.fromkeys(name.partition("/")[0] for name in names)
    assert cli.data("gc", saved(tmp_path, *names), "--keep-last", 1)["warnings"] == []
    assert latest(tmp_path) == last
    with ckptfs.open(tmp_path) as checkpoint:
        assert checkpoint["w"][0, 0] == len(names) - 1
    assert deleted(tmp_path) == older


@pytest.mark.parametrize(("updates", "going"), [((30, 60, 90), 2), ((90, 90, 90), 0), ((40, 55, 90), 0)])
def test_an_optimizers_count_tells_epochs_from_the_members_of_an_ensemble(tmp_path, updates, going):
    for number, count in enumerate(updates):
        save_file({"w": np.ones(2), "optimizer.step": np.array(count)}, tmp_path / f"model_{number}.pt")
    assert len(deleted(tmp_path)) == going


def test_a_doubt_is_explained_and_can_be_overruled(tmp_path):
    saved(tmp_path, "model_1.pt", "model_2.pt", "model_3.pt")
    said = cli.ok("gc", tmp_path, "--keep-last", 1)
    assert "nothing shows that 1 counts steps" in said and "add --force" in said
    rows = ckptfs.gc(tmp_path, ckptfs.retention.largest(2))["steps"]
    assert [row["insist"] for row in rows] == ["--force", None, None]
    ckptfs.gc(tmp_path, ckptfs.retention.largest(2), force=True, apply=True)
    assert deleted(tmp_path, "--keep-last", 1, "--step-pattern", r"_(\d+)") == ["model_2.pt"]


@pytest.mark.parametrize("layout", ["epoch_{}.pt", "net_{}.pt"])
def test_a_step_with_other_tensors_is_another_model(tmp_path, layout):
    saved(saved(tmp_path, layout.format(50), shape=(3, 2)), layout.format(100), layout.format(150))
    assert deleted(tmp_path) == [layout.format(100)]


def test_a_directory_of_model_sizes_stands_for_none_of_them(tmp_path):
    saved(saved(tmp_path, "resnet_18.pt", shape=(3, 2)), "resnet_101.pt")
    assert "Name one of" in cli.fails("tensors", tmp_path)


def test_a_directory_with_somebodys_work_in_it_stays(tmp_path):
    saved(tmp_path, *(f"step_{step}/model.pt" for step in range(1, 7)))
    for name in ("step_1/.git/HEAD", "step_2/.hydra/config.yaml", "step_3/eval/results.csv", "step_4/rng_state.pkl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert deleted(tmp_path, "--keep-last", 2) == ["step_4"]
    assert deleted(tmp_path, "--keep-last", 2, "--force") == ["step_3"]


def test_what_a_link_or_a_note_leads_to_stays_even_with_force(tmp_path):
    run = saved(tmp_path / "run", *(f"epoch_{epoch}.pt" for epoch in range(1, 8)))
    for link, target in {"best/model.pt": 1, "exports/a/b/model.pt": 2, "../serving.pt": 3}.items():
        (run / link).parent.mkdir(parents=True, exist_ok=True)
        (run / link).symlink_to(os.path.relpath(run / f"epoch_{target}.pt", (run / link).parent))
    (run / "best.json").write_text('{"path": "/elsewhere/run/epoch_4.pt"}')
    (run / "best_epoch.txt").write_text("5\n")
    assert deleted(run, "--keep-last", 1, "--force") == ["epoch_6.pt"]


def test_the_step_that_deepspeed_resumes_from_is_the_latest(tmp_path):
    saved(tmp_path, *(f"global_step{step}/model.pt" for step in (100, 200, 300, 400)))
    (tmp_path / "latest").write_text("global_step200")
    assert latest(tmp_path) == "global_step200"
    assert "latest names global_step200" in cli.run("tensors", tmp_path).err
    assert deleted(tmp_path) == ["global_step100"]


@pytest.mark.parametrize("layout", ["step_{}.pt", "checkpoint-{}/model.pt"])
@pytest.mark.parametrize("hours_apart", [1, 1e-5])
def test_after_a_restart_the_live_run_is_the_latest(tmp_path, layout, hours_apart):
    names = [layout.format(step) for step in (9000, 10000, 11000, 100, 200, 300)]
    run, steps = saved(tmp_path / "run", *names, hours_apart=hours_apart), [name.split("/")[0] for name in names]
    assert latest(run) == steps[5]
    assert [row["name"] for row in ckptfs.steps(run) if row["set_aside"]] == steps[:3]
    assert f"{names[5]}\n" in cli.run("tensors", run).err
    assert "restarted" in cli.ok("average", run, "--last", 3, "--to", tmp_path / "mean.safetensors")
    assert load_file(tmp_path / "mean.safetensors")["w"][0, 0] == 4
    assert deleted(run) == steps[3:5]
    assert set(os.listdir(run)) == {*steps[:3], steps[5]}


def test_steps_written_after_the_highest_stay_though_it_remains_the_latest(tmp_path):
    saved(tmp_path, *(f"epoch_{epoch}.pt" for epoch in (1, 4, 5, 2, 3)))
    assert latest(tmp_path) == "epoch_5.pt"
    assert "written before epoch_3.pt" in cli.run("tensors", tmp_path).err
    assert deleted(tmp_path) == ["epoch_1.pt", "epoch_4.pt"]


def test_a_quick_copy_in_any_order_is_no_restart(tmp_path):
    saved(tmp_path, *(f"epoch_{epoch}.pt" for epoch in (10, 11, 8, 9)), hours_apart=1e-5)
    assert deleted(tmp_path) == ["epoch_8.pt", "epoch_9.pt", "epoch_10.pt"]


def test_steps_that_start_again_in_each_epoch_are_ruled_within_it(tmp_path):
    saved(tmp_path, *(f"epoch_{epoch}_step_{step}.pt" for epoch in (1, 2) for step in (100, 200, 300)))
    assert deleted(tmp_path, "--keep-every", 200, "--keep-last", 2) == [
        "epoch_1_step_100.pt",
        "epoch_1_step_300.pt",
        "epoch_2_step_100.pt",
    ]


def test_what_the_manager_has_dropped_goes_only_with_unlisted(tmp_path):
    runs.managed(tmp_path, 50, 9000, 10000)
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))
    (tmp_path / "checkpoint").unlink()
    runs.managed(tmp_path, 100, 200, 300)
    tf_oracle.save(tmp_path / "pretrained-100", {"w": [1.0]})
    tf_oracle.save(tmp_path / "ckpt-400", {"w": [1.0]})
    ckptfs.average(tmp_path, tmp_path.parent / f"{tmp_path.name}-mean/m", last=2)
    assert tf_oracle.load(tmp_path.parent / f"{tmp_path.name}-mean/m")["w/.ATTRIBUTES/VARIABLE_VALUE"][0] == 250
    assert "add --unlisted" in cli.ok("gc", tmp_path, "--keep-last", 2)
    assert deleted(tmp_path, "--keep-last", 2) == ["ckpt-100"]
    assert deleted(tmp_path, "--unlisted") == ["ckpt-50", "ckpt-9000", "ckpt-10000"]
    assert runs.resumed_step(tmp_path) == 300


def test_a_writer_that_lists_only_its_last_step_has_dropped_none(tmp_path):
    checkpoint = runs.Trainer(tmp_path).checkpoint
    for _ in range(3):
        checkpoint.save(str(tmp_path / "ckpt"))
    assert deleted(tmp_path) == ["ckpt-1", "ckpt-2"]


def test_a_savers_preserved_steps_outlast_a_second_gc(tmp_path):
    runs.saved_by_tf1(tmp_path, 100)
    runs.saved_by_tf1(tmp_path, 200, 300)
    assert [deleted(tmp_path), deleted(tmp_path)] == [["model.ckpt-200"], []]


def test_unlisted_needs_a_state_file(tmp_path):
    assert "no `checkpoint` file" in cli.fails("gc", saved(tmp_path, "epoch_1.pt"), "--unlisted")


def trained_by_hugging_face(run, accuracies):
    history = []
    for count, accuracy in enumerate(accuracies, 1):
        history.append({"step": count * 500, "eval_loss": 1 / count, "eval_hits": accuracy})
        best = max(history, key=lambda entry: entry["eval_hits"])
        state = {
            "best_metric": best["eval_hits"],
            "best_model_checkpoint": f"/old/place/checkpoint-{best['step']}",
            "log_history": history,
        }
        saved(run, f"checkpoint-{count * 500}/model.pt")
        (run / f"checkpoint-{count * 500}/trainer_state.json").write_text(json.dumps(state))
    return run


def test_the_hugging_face_trainers_best_stays_and_its_metric_is_the_default(tmp_path):
    run = trained_by_hugging_face(tmp_path / "run", [0.5, 0.9, 0.8, 0.6, 0.7])
    copies = [shutil.copytree(run, tmp_path / name) for name in "ab"]
    assert deleted(run) == ["checkpoint-500", "checkpoint-1500", "checkpoint-2000"]
    assert deleted(copies[0], "--keep-best", 2) == ["checkpoint-500", "checkpoint-2000"]
    assert deleted(copies[1], "--keep-best", 2, "--metric", "eval_loss") == ["checkpoint-500", "checkpoint-1500"]


def test_lightnings_best_stays_and_its_scores_rank_the_steps(tmp_path):
    import torch

    scores = {}
    for epoch, score in enumerate([0.5, 0.9, 0.8, 0.6, 0.7]):
        scores[str(path := tmp_path / f"epoch={epoch}-step={epoch}00.ckpt")] = torch.tensor(score)
        callbacks = {"ModelCheckpoint{'monitor': 'val/top1', 'mode': 'max'}": {"best_k_models": scores}}
        torch.save({"state_dict": {"w": torch.ones(2)}, "callbacks": callbacks}, path)
    assert deleted(tmp_path, "--keep-best", 2) == ["epoch=0-step=000.ckpt", "epoch=3-step=300.ckpt"]
    assert deleted(tmp_path) == ["epoch=2-step=200.ckpt"]


def test_a_figure_in_the_names_ranks_them_once_its_direction_is_known(tmp_path):
    saved(tmp_path, "w.01-0.52.pt", "w.02-0.21.pt", "w.03-0.93.pt", "w.04-0.40.pt")
    assert "--metric min or --metric max" in cli.fails("gc", tmp_path, "--keep-best", 1)
    assert "not recorded" in cli.fails("gc", tmp_path, "--keep-best", 1, "--metric", "loss")
    ckptfs.gc(tmp_path, keep_best=1, metric="min", apply=True)
    assert sorted(os.listdir(tmp_path)) == ["w.02-0.21.pt", "w.04-0.40.pt"]


def test_keep_best_without_a_metric_is_an_error(tmp_path):
    assert "no metric is recorded" in cli.fails("gc", saved(tmp_path, "epoch_1.pt", "epoch_2.pt"), "--keep-best", 1)


def test_a_mutated_trainer_state_gives_a_verdict_or_a_clear_error(tmp_path):
    run = trained_by_hugging_face(tmp_path, [0.5, 0.9])
    file = run / "checkpoint-1000/trainer_state.json"
    original = file.read_bytes()

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.integers(0, len(original)), st.integers(0, 9), st.sampled_from([b"", b"[]", b"NaN", b"null", b"\xff"]))
    def check(start, length, filling):
        file.write_bytes(original[:start] + filling + original[start + length :])
        result = cli.run("gc", run, "--keep-best", 1)
        assert result.status == 0 or len(result.err.splitlines()) == 1

    check()


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.sampled_from(["epoch", "step", "loss", "-", "_", "=", ".", "0", "25", "e", "*", "#"]), max_size=14))
def test_any_name_has_its_own_digits_for_a_number_or_none(parts):
    number = Numbering().of_file(name := "".join(parts))
    assert number is None or (number.digits in name and int(number.digits) == number.value)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_average_names_the_step_that_spoils_it(tmp_path, bad):
    for epoch, value in enumerate([1, bad, 3]):
        save_file({"w": np.array([0.0, value]), "mask": np.array([-np.inf, 0])}, tmp_path / f"epoch_{epoch}.pt")
    (warning,) = ckptfs.average(tmp_path, tmp_path / "out/mean.safetensors", last=3)["warnings"]
    assert warning.startswith(f"{tmp_path}/epoch_1.pt: has NaN or infinite values in w,")


@pytest.mark.parametrize(
    "names",
    [
        "client_0.pt client_100.pt",
        "model_lr_100.pt model_lr_1000.pt",
        "expert_0001.pt expert_0002.pt",
        "model_hidden_100.pt model_hidden_200.pt",
        "0001/model.pt 0002/model.pt",
    ],
)
def test_round_or_padded_numbers_that_count_something_else_are_no_steps(tmp_path, names):
    assert deleted(saved(tmp_path, *names.split())) == []


@pytest.mark.parametrize("steps", [(9000, 10000, 11000, 100), (300, 400, 100, 200)])
def test_average_refuses_a_run_that_may_have_begun_again_until_told_which_is_latest(tmp_path, steps):
    run, mean = saved(tmp_path / "run", *(f"step_{step}.pt" for step in steps)), tmp_path / "mean.safetensors"
    refusal = cli.fails("average", run, "--last", 2, "--to", mean)
    assert "may have been restarted" in refusal and not mean.exists()
    assert refusal.strip().endswith(f"step_{max(steps)}.pt")
    (run / f"step_{max(steps)}.pt").touch()
    cli.ok("average", run, "--last", 2, "--to", mean)


def test_average_takes_a_run_that_was_copied_by_name_or_whose_first_steps_were_stripped(tmp_path):
    copied = saved(tmp_path / "copied", "step_1000.pt", "step_1500.pt", "step_500.pt")
    stripped = saved(saved(tmp_path / "stripped", "step_2.pt", "step_3.pt", shape=(9, 9)), "step_1.pt")
    for run in (copied, stripped):
        cli.ok("average", run, "--last", 2, "--to", f"{run}.safetensors")
        assert load_file(f"{run}.safetensors")["w"][0, 0] == 0.5


@pytest.mark.parametrize("text", ['{"best_epoch": 2, "max_epoch": 3, "best": 1.5}', "best epoch: 02\n", "Epoch 2."])
def test_a_step_whose_number_a_note_calls_the_best_stays(tmp_path, text):
    saved(tmp_path, *(f"epoch_{epoch}.pt" for epoch in (1, 2, 3, 4)))
    (tmp_path / "best.txt").write_text(text)
    assert deleted(tmp_path) == ["epoch_1.pt", "epoch_3.pt"]
