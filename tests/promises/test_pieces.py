"""Promise 11: a piece of something larger is never passed off as the whole."""

import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from safetensors.numpy import load_file, save_file

import ckptfs
from tests.support import cli, keras_oracle, torch_oracle
from tests.support.mutations import MUTATIONS, mutated

ONES = np.ones(4, np.float32)
SHARD = "pytorch_model-00001-of-00002.bin"


def save(path, values=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    write = save_file if path.suffix == ".safetensors" else lambda tensors, to: torch_oracle.save(str(to), tensors)
    write(values or {"module.w": ONES, "module.b": ONES * 2}, path)
    return path


def assert_is_part_of(path, words):
    assert words in cli.data("info", path)["part_of"]
    assert all(words in cli.run(verb, path).out for verb in ("info", "status", "check"))
    assert words in cli.run("ls", path).err


def refusal(path, verb, *words):
    """Of the commit of one edit, which is then discarded."""
    before = path.read_bytes()
    said = cli.ok(verb, path, *words)
    assert verb != "cast" or "blocks commit" in said
    assert cli.data("status", path)["blockers"]
    message = cli.fails("commit", path)
    assert path.read_bytes() == before
    cli.ok("discard", path)
    return message


def commit(path, verb, *words):
    cli.ok(verb, path, *words)
    cli.ok("commit", path)


@pytest.fixture
def dcp():
    import torch.distributed.checkpoint

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is only one process
        yield torch.distributed.checkpoint


def two_tensors():
    import torch

    return {"a": torch.ones(3), "b": torch.ones(5)}


@pytest.mark.parametrize("count", [1, 2])
def test_a_distcp_file_is_neither_rewritten_nor_converted(tmp_path, dcp, count):
    dcp.save(dict(list(two_tensors().items())[:count]), checkpoint_id=tmp_path)
    assert_is_part_of(path := tmp_path / "__0_0.distcp", "torch.distributed")
    assert cli.run("check", path).status == 1
    with pytest.warns(UserWarning, match="is only a part of"):
        ckptfs.open(path).close()
    assert ".metadata would point" in refusal(path, "zero", "*")
    assert "Name the directory" in cli.fails("commit", path, "--compact")
    assert "Name the directory" in cli.fails("convert", path, tmp_path / "out.npz")


def test_slices_in_safetensors_are_neither_rewritten_nor_converted(tmp_path, dcp):
    dcp.save(two_tensors(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    [first] = tmp_path.rglob("shard-*.safetensors")
    note = {"DCP_SHARDING_INFO": json.dumps({"a": {"saved_offsets": [4]}})}
    save_file({"a": ONES}, renamed := tmp_path / "renamed.safetensors", note)
    for path in (first, renamed):
        assert_is_part_of(path, "slices of tensors")
        assert "Name the directory" in refusal(path, "zero", "a")
        assert "--allow-partial" in cli.fails("convert", path, tmp_path / "out.npz")


def test_whole_tensors_from_the_same_writer_can_be_renamed_and_still_load_in_it(tmp_path, dcp):
    dcp.save(two_tensors(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    commit(tmp_path, "mv", "a", "c")
    state = {"c": two_tensors()["a"] * 0}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)))
    assert state["c"].tolist() == [1, 1, 1]


def index_of(shard, *keys):
    index = shard.with_name("pytorch_model.bin.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": {**dict.fromkeys(keys, shard.name), "x": "other.bin"}}))
    return index


@pytest.mark.parametrize("name", [SHARD, "any name.bin"])
def test_a_listed_shard_takes_new_values_but_only_the_names_of_its_index(tmp_path, name):
    index = index_of(path := save(tmp_path / name, {"w": ONES, "b": ONES}), "w", "b")
    assert_is_part_of(path, index.name)
    for edit in (["mv", "w", "v"], ["rm", "w"], ["cp", "w", "v"]):
        assert "index would no longer match" in refusal(path, *edit)
    commit(path, "zero", "w")
    index_of(path, "v", "b")
    commit(path, "mv", "w", "v")
    assert torch_oracle.load(str(path))["v"].tolist() == [0] * 4
    assert "The copy holds only this part" in cli.ok("convert", path, tmp_path / "out.npz")


@pytest.mark.parametrize("name", [SHARD, "model-00002-of-00002.safetensors", "model.fp16-00001-of-00002.safetensors"])
def test_a_shard_without_its_index_keeps_its_names(tmp_path, name):
    assert_is_part_of(path := save(tmp_path / name), "2 shards")
    assert "Put the set together" in refusal(path, "rm", "module/b")
    commit(path, "zero", "module/w")
    cli.ok("rm", path, "module/b")
    cli.ok("commit", path, "--to", tmp_path / "own.safetensors")
    assert list(load_file(tmp_path / "own.safetensors")) == ["module.w"]


def test_a_keras_shard_keeps_its_names_and_an_epoch_is_no_shard(tmp_path):
    keras_oracle.save(str(path := tmp_path / "m_00000.weights.h5"), {"dense/vars/0": ONES})
    assert cli.data("info", path)["part_of"] is None
    (tmp_path / "m.weights.json").write_text(json.dumps({"weight_map": {"/dense/vars": [path.name]}}))
    assert_is_part_of(path, "m.weights.json")
    assert "index would no longer match" in refusal(path, "mv", "dense", "other")
    commit(path, "zero", "dense/vars/0")


@pytest.mark.parametrize(
    ("name", "other", "words"),
    [
        ("mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "master weights"),
        ("layer_01-model_00-model_states.pt", "mp_rank_00_optim_states.pt", "master weights"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", "latest", "ZeRO"),
        ("zero_pp_rank_0_mp_rank_00_optim_states.pt", "latest", "ZeRO"),
        ("mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt", "model-parallel DeepSpeed"),
        ("mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt", "model-parallel Megatron"),
        ("mp_rank_00/model_optim_rng.pt", "mp_rank_00/distrib_optim.pt", "master weights"),
        ("consolidated.00.pth", "consolidated.01.pth", "model-parallel"),
        ("model_world_size_2_rank_0.pt", "model_world_size_2_rank_1.pt", "FSDP"),
        ("model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors", "vLLM"),
    ],
)
def test_one_file_of_a_distributed_checkpoint_is_not_edited_alone(tmp_path, name, other, words):
    path = save(tmp_path / name)
    save(tmp_path / other)
    assert_is_part_of(path, words)
    assert words in refusal(path, "zero", "module/w") and words in refusal(path, "cast", "module", "float16")


@pytest.mark.parametrize(
    "names",
    [
        ["mp_rank_00_model_states.pt"],
        ["mp_rank_00/model_optim_rng.pt"],
        ["consolidated.00.pth"],
        ["model-00001-of-00001.safetensors"],
        ["lora_rank8.safetensors", "lora_rank16.safetensors"],
        ["fold-1-of-5.pt", "fold-2-of-5.pt"],
    ],
    ids=lambda names: names[0],
)
def test_a_whole_with_a_name_like_a_piece_is_edited(tmp_path, names):
    path, *_ = [save(tmp_path / name) for name in names]
    assert cli.data("info", path)["part_of"] is None
    commit(path, "rm", "module/b")


def test_masters_in_the_same_file_must_go_with_an_edit_of_the_weights(tmp_path):
    path = save(tmp_path / "mp_rank_00_model_states.pt", {"module.w": ONES, "optimizer.fp32_groups_flat.0": ONES})
    assert "undoes this edit" in refusal(path, "zero", "module/w")
    cli.ok("rm", path, "-r", "optimizer")
    commit(path, "zero", "module/w")


def test_a_mount_says_what_it_shows_a_part_of(tmp_path, mount):
    point = mount(save(tmp_path / "run" / SHARD))
    (point / "module/b.npy").unlink()
    assert "is only a part of" in cli.fails("commit", point)
    assert "2 shards" in cli.ok("info", point)


def test_a_mutated_index_or_note_is_never_a_crash(tmp_path):
    index = index_of(shard := save(tmp_path / SHARD), "module.w")
    text, note = index.read_bytes(), json.dumps({"a": {"saved_offsets": [4]}}).encode()

    @given(MUTATIONS)
    @settings(max_examples=40)
    def check(mutations):
        index.write_bytes(mutated(text, mutations))
        assert cli.data("info", shard)["part_of"]
        metadata = {"DCP_SHARDING_INFO": mutated(note, mutations).decode(errors="replace")}
        save_file({"a": ONES}, path := tmp_path / "shard-00001-model-00001-of-00001.safetensors", metadata)
        assert cli.data("info", path)["part_of"]

    check()
