"""Whole models: `--to DIR/`, sharded PyTorch sets, pipelines, indexes and the Hugging Face cache."""

import json
import os
import shutil

import numpy as np
import pytest

import ckptfs
from ckptfs.formats.discovery.numbering import Numbering
from ckptfs.formats.publication import BLOCKER
from ckptfs.workspace import sides
from tests.support import cli, safetensors_oracle, staging, torch_oracle
from tests.support.crashing import SimulatedDisk

ONES = np.ones(4, "f4")
BIN_INDEX = "pytorch_model.bin.index.json"


def llama(tied=False):
    import transformers

    torch_oracle.pytorch().manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=tied, **sizes))


def assert_loads_as(directory, model, **options):
    loaded, info = type(model).from_pretrained(directory, output_loading_info=True, **options)
    assert not any(info.values())
    tokens = torch_oracle.pytorch().tensor([[1, 5, 9]])
    assert loaded(tokens).logits.equal(model.eval()(tokens).logits)


def save_bin_set(model, directory):
    model.config.save_pretrained(directory)
    return torch_oracle.save_set(directory / BIN_INDEX, {key: t.numpy() for key, t in model.state_dict().items()})


def small_model(directory, name="model.safetensors", value=1):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps({"value": value}))
    safetensors_oracle.save(directory / name, {"a.w": ONES * value, "b.w": ONES * value})
    return directory


def contents(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    names = {str(path.relative_to(directory)): path for path in paths}
    return {name: path.read_bytes() for name, path in names.items() if ".bak" not in name}


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 2000}, {"max_shard_size": 2000, "variant": "fp16"}])
def test_a_directory_gets_the_same_names_and_the_staged_edits(tmp_path, options):
    (model := llama()).save_pretrained(source := tmp_path / "in", **options)
    (source / "tokenizer.json").write_text("{}")
    names = sorted(os.listdir(source))
    (source / "tf_model.h5").write_text("stale")
    target = source / next(name for name in reversed(names) if "safetensors" in name)
    cli.ok("rm", target, "model/layers/1", "-r")

    with staging.workspace(str(target)) as workspace:
        sides.add_to_edit(edit := workspace.edit(), workspace, {}, {"config.json/num_hidden_layers": 1})
        edit.apply()
    assert "tf_model.h5" in cli.ok("commit", target, "--to", f"{tmp_path}/out/")
    if "max_shard_size" in options:  # a shard that is left empty goes
        names = [name for name in names if "-of-" not in name]
    assert [name for name in sorted(os.listdir(tmp_path / "out")) if "-of-" not in name] == names
    del model.model.layers[1]
    assert_loads_as(tmp_path / "out", model, variant=options.get("variant"))


def test_a_pytorch_set_is_edited_copied_converted_and_resharded(tmp_path):
    save_bin_set(model := llama(), source := tmp_path / "in")
    cli.ok("zero", source, "model/layers/*/mlp/up_proj/weight")
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data.zero_()
    cli.ok("commit", source, "--to", f"{tmp_path}/copy/")
    assert sorted(os.listdir(tmp_path / "copy")) == sorted(os.listdir(source))
    cli.ok("convert", source, f"{tmp_path}/safe/", "--format", "safetensors")
    cli.ok("convert", tmp_path / "safe", f"{tmp_path}/one/", "--max-shard-size", "1GB")
    assert len(list(tmp_path.glob("safe/model-*.safetensors"))) > 1
    assert sorted(os.listdir(tmp_path / "one")) == ["config.json", "model.safetensors"]
    cli.ok("commit", source)
    for name in ("in", "copy", "safe", "one"):
        assert_loads_as(tmp_path / name, model)


def test_a_tied_head_is_left_to_the_loader(tmp_path):
    (model := llama(tied=True)).config.save_pretrained(source := tmp_path / "in")
    torch_oracle.pytorch().save(model.state_dict(), source / "pytorch_model.bin")
    assert "separate" not in cli.ok("convert", source, f"{tmp_path}/out/", "--format", "safetensors")
    assert "lm_head.weight" not in safetensors_oracle.load(tmp_path / "out/model.safetensors")
    assert_loads_as(tmp_path / "out", model)


def test_a_directory_with_another_model_is_not_mixed_with_it(tmp_path):
    source, out = small_model(tmp_path / "in"), small_model(tmp_path / "out", value=2)
    old = contents(out)
    assert "already" in cli.fails("commit", source, "--to", f"{out}/")
    assert "other weights" in cli.fails("commit", source, "--to", f"{out}/", "--format", "pytorch", "--overwrite")
    assert "own directory" in cli.fails("convert", source, f"{source}/", "--format", "pytorch")
    assert contents(out) == old


def test_weights_with_no_model_keep_their_name(tmp_path):
    source = small_model(tmp_path / "in", "step-5.safetensors")
    cli.ok("commit", source, "--to", f"{tmp_path}/out/")
    assert os.listdir(tmp_path / "out") == ["step-5.safetensors"]


def visible(directory):
    return {name: data for name, data in contents(directory).items() if not os.path.basename(name).startswith(".")}


def crash_everywhere(tmp_path, state_dir, directory, words, is_mix):
    """After any crash, the same command again leaves what an undisturbed one does."""
    with SimulatedDisk(tmp_path, state_dir) as simulated:
        old = visible(directory)
        cli.ok(*words)
        new = contents(directory)

        def check():
            found = visible(directory)
            assert found in (old, new) or not is_mix(found), sorted(found)
            cli.run(*words)
            assert contents(directory) == new

        assert simulated.crash_everywhere(lambda: cli.ok(*words), check, None, check) > 4


def is_unblocked(found):
    return BLOCKER not in found.values()


def test_a_new_directory_appears_whole_or_not_at_all(tmp_path, state_dir):
    source = small_model(tmp_path / "in", "model.safetensors.index.json")
    words = ["commit", source, "--to", f"{tmp_path}/out/"]
    crash_everywhere(tmp_path, state_dir, tmp_path / "out", words, lambda found: True)


def test_an_overwritten_model_is_old_or_new_or_does_not_load(tmp_path, state_dir):
    source, out = small_model(tmp_path / "in"), small_model(tmp_path / "out", value=2)
    crash_everywhere(tmp_path, state_dir, out, ["commit", source, "--to", f"{out}/", "--overwrite"], is_unblocked)


@pytest.fixture
def pipeline(tmp_path):
    small_model(tmp_path / "pipe/unet", "diffusion_pytorch_model.safetensors")
    small_model(tmp_path / "pipe/text_encoder", "model.safetensors.index.json")
    (tmp_path / "pipe/scheduler").mkdir()
    (tmp_path / "pipe/scheduler/scheduler_config.json").write_text("{}")
    (tmp_path / "pipe/model_index.json").write_text("{}")
    return tmp_path / "pipe"


def test_a_pipeline_is_one_tree(pipeline, tmp_path):
    old = contents(pipeline)
    cli.ok("mv", pipeline, "unet/a/w", "text_encoder/c/w")
    cli.ok("commit", pipeline, "--to", f"{tmp_path}/out/")
    cli.ok("commit", pipeline, "--backup")
    for directory in (pipeline, tmp_path / "out"):
        assert contents(directory).keys() == old.keys()
        assert list(safetensors_oracle.load(directory / "unet/diffusion_pytorch_model.safetensors")) == ["b.w"]
        assert "c.w" in safetensors_oracle.load(directory / "text_encoder/model.safetensors.index.json")
    cli.ok("rollback", pipeline)
    assert contents(pipeline) == old
    cli.ok("mv", pipeline, "unet/a", "vae/a")
    assert "no component" in cli.fails("commit", pipeline)


def test_each_component_is_converted_under_the_name_that_its_loader_looks_for(pipeline, tmp_path):
    cli.ok("convert", pipeline, f"{tmp_path}/bin/", "--format", "pytorch")
    for name in ("unet/diffusion_pytorch_model.bin", "text_encoder/pytorch_model.bin"):
        assert sorted(torch_oracle.load(tmp_path / "bin" / name)) == ["a.w", "b.w"]
    cli.ok("convert", tmp_path / "bin", f"{tmp_path}/safe/", "--format", "safetensors", "--max-shard-size", "16")
    assert len(safetensors_oracle.load(tmp_path / "safe/unet/diffusion_pytorch_model.safetensors.index.json")) == 2
    assert (tmp_path / "safe/scheduler/scheduler_config.json").exists()


def test_a_commit_to_several_components_never_loads_as_a_mix(pipeline, tmp_path, state_dir):
    cli.ok("zero", pipeline, "*/a/w")
    crash_everywhere(tmp_path, state_dir, pipeline, ["commit", pipeline], is_unblocked)


def test_status_settles_a_commit_that_left_components_unreadable(pipeline, tmp_path, state_dir):
    cli.ok("zero", pipeline, "*/a/w")
    outcomes = set()

    def check():
        status = cli.data("status", pipeline)
        assert is_unblocked(visible(pipeline)) and not status["blockers"]
        weights = safetensors_oracle.load(pipeline / "unet/diffusion_pytorch_model.safetensors")
        outcomes.add((bool(status["changes"]), bool(weights["a.w"].any())))

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(lambda: cli.ok("commit", pipeline), check)
    assert outcomes == {(True, True), (False, False)}


def test_a_commit_to_one_component_always_loads(pipeline, tmp_path, state_dir):
    cli.ok("zero", pipeline, "text_encoder/**")

    def is_mix(_):
        values = safetensors_oracle.load(pipeline / "text_encoder/model.safetensors.index.json").values()
        return len({value.tobytes() for value in values}) > 1

    crash_everywhere(tmp_path, state_dir, pipeline, ["commit", pipeline], is_mix)


def test_edits_staged_on_a_part_are_not_hidden_by_the_whole(pipeline, tmp_path):
    (tmp_path / "set").mkdir()
    torch_oracle.save_set(tmp_path / "set" / BIN_INDEX, {"a.w": ONES, "b.w": ONES})
    shard = tmp_path / "set/pytorch_model-00001-of-00002.bin"
    for whole, part, path in ((pipeline, pipeline / "unet", "unet/a/w"), (shard.parent, shard, "a/w")):
        cli.ok("zero", part, "a/w")
        assert "staged on its part" in cli.fails("ls", whole)
        cli.ok("commit", part)
        assert "1" not in cli.ok("cat", whole, path)


def test_a_backup_has_the_side_files_and_a_rollback_spares_later_ones(tmp_path):

    old = contents(model := small_model(tmp_path / "m"))
    with staging.workspace(str(model)) as workspace:
        sides.add_to_edit(edit := workspace.edit(), workspace, {"vocab.txt": b"a"}, {"config.json/value": 7})
        edit.apply()
    cli.ok("zero", model, "a/w")
    cli.ok("commit", model, "--backup")
    (model / "notes.txt").write_text("mine")
    new = contents(model)
    cli.ok("rollback", model)
    assert contents(model) == old | {"notes.txt": b"mine"}
    cli.ok("rollback", model, model / "model.safetensors.bak2")
    assert contents(model) == new


@pytest.mark.parametrize("text", [None, "{", '{"metadata": {}, "weight_map": {"a.w": "gone-00001-of-00003.bin"}}'])
@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors.index.json", safetensors_oracle.save), (BIN_INDEX, torch_oracle.save_set)]
)
def test_repair_rebuilds_an_index_from_a_complete_set(tmp_path, name, save, text):
    (directory := tmp_path / "m").mkdir()
    save(index := directory / name, {"a.w": ONES, "b.w": ONES})
    weight_map = json.loads(index.read_text())["weight_map"]
    index.write_text(text) if text else index.unlink()
    broken = contents(directory)
    assert [fault["fix"] for fault in cli.data("repair", directory)["faults"]] == ["rebuild"]
    assert contents(directory) == broken
    cli.ok("repair", directory, "--apply")
    assert json.loads(index.read_text())["weight_map"] == weight_map
    assert cli.data("repair", directory)["faults"] == []
    (directory / weight_map["b.w"]).unlink()
    assert "no complete set" in cli.ok("repair", directory, "--apply")
    assert json.loads(index.read_text())["weight_map"] == weight_map


def test_a_shards_number_is_no_step():
    assert Numbering().of_file("model_00002_of_00004.pt") is None
    assert Numbering().of_file("epoch-3-of-10.pt")


@pytest.mark.mount
def test_a_cached_model_opens_by_name_and_warns_of_commits(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--name"
    shutil.copytree(small_model(repository / "snapshots/new"), repository / "snapshots/old")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for name in ("org/name", "models--org--name", repository):
        assert cli.data("status", name)["checkpoint"] == f"{repository}/snapshots/new/model.safetensors"
    with ckptfs.mounted("org/name") as point:
        assert (point / "a/w.npy").exists()
    cli.ok("zero", "org/name", "a/w")
    assert "every program" not in cli.ok("commit", "org/name", "--to", f"{tmp_path}/out/")
    assert "every program" in cli.ok("status", "org/name")
    assert "every program" in cli.ok("commit", "org/name")
    assert "no such checkpoint" in cli.fails("ls", "org/other")
