"""Checkpoints that two ranks wrote, judged by what PyTorch then loads in one process."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptfs
from ckptfs import formats
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.formats import compressed
from ckptfs.formats.dcp import writer
from ckptfs.formats.dcp.boxes import Box, whole
from ckptfs.tensors.ranges import Memory
from tests.support import cli, dcp_oracle, safetensors_oracle, torch_oracle
from tests.support.mutations import MUTATIONS, mutated
from tests.support.tf_oracle import bits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, Path(__file__).with_name("two_ranks.py"), directory], check=True, timeout=200)
    return directory


@pytest.fixture
def expected(saved):
    return torch_oracle.load(saved / "whole-0.pt")


@pytest.fixture
def cut(saved, tmp_path):
    return shutil.copytree(saved / "cut", tmp_path / "cut")


@pytest.fixture
def trained(saved, tmp_path):
    return shutil.copytree(saved / "trained", tmp_path / "trained")


def edit(path, commands):
    cli.ok("shell", path, "-c", f"{commands}; commit")


def data_files(path):
    return {file.name: file.read_bytes() for file in path.glob("*.distcp")}


def change_index(path, change):
    change(index := dcp_oracle.index(path))
    (path / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("name", ["cut", "cut/.metadata", "per_rank", "slices"])
def test_each_tensor_is_whole_however_it_was_cut(saved, expected, tmp_path, name):
    if name == "slices":
        expected = {key: value for key, value in expected.items() if key not in ("scalar", "turned", "empty")}
    cli.ok("check", saved / name)
    cli.ok("convert", saved / name, tmp_path / "out.safetensors")
    assert bits(safetensors_oracle.load(str(tmp_path / "out.safetensors"))) == bits(expected)


def test_moves_copies_and_deletions_write_only_the_index_until_it_is_compacted(cut, expected):
    before = data_files(cut)
    edit(cut, "mv rows a/b; cp columns again; rm large")
    expected |= {"a.b": expected.pop("rows"), "again": expected["columns"]}
    freed = expected.pop("large").nbytes
    assert data_files(cut) == before
    assert bits(dcp_oracle.load(cut)) == bits(expected)
    cli.ok("commit", cut, "--compact")
    assert sum(map(len, data_files(cut).values())) < sum(map(len, before.values())) - freed
    assert bits(dcp_oracle.load(cut)) == bits(expected)
    cli.ok("check", cut)


def test_a_new_value_is_written_alone_in_small_chunks(cut, expected, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_CHUNK", 40)
    before, value = data_files(cut), np.arange(90, dtype=np.float32).reshape(2, 15, 3)
    with ckptfs.open(cut) as checkpoint:
        checkpoint["rows"] = value
        checkpoint.commit()
    assert before.items() < data_files(cut).items()
    assert len(dcp_oracle.index(cut).state_dict_metadata["rows"].chunks) == 10
    assert bits(dcp_oracle.load(cut)) == bits(expected | {"rows": value})
    cli.ok("check", cut)


def test_the_files_of_a_new_checkpoint_can_be_read_without_being_written(saved, expected, tmp_path):
    source, chosen = formats.open_checkpoint(formats.locate(str(saved / "cut"))), formats.for_output("", "dcp")
    contents = {(path,): tensor for path, tensor in source.tensors.items()}
    for output in chosen.create(chosen.target(str(tmp_path)), contents).outputs:
        (tmp_path / output.name).write_bytes(output.source.read())
    assert bits(dcp_oracle.load(tmp_path)) == bits(expected)
    cli.ok("check", tmp_path)


@pytest.mark.parametrize(("name", "load"), [("per_rank", dcp_oracle.load), ("slices", safetensors_oracle.load)])
def test_what_no_rename_can_commit_is_edited_into_a_copy(saved, expected, tmp_path, name, load):
    source = shutil.copytree(saved / name, tmp_path / name)
    cli.ok("mv", source, "columns", "moved")
    assert "--to" in cli.fails("commit", source)
    cli.ok("commit", source, "--to", copy := tmp_path / ("copy.safetensors" if name == "slices" else "copy"))
    assert load(str(copy))["moved"].tobytes() == expected["columns"].tobytes()


def test_check_finds_a_flipped_bit_also_after_compacting(cut, expected):
    [(name, data)] = [pair for pair in data_files(cut).items() if expected["rows"][-1].tobytes() in pair[1]]
    at = data.index(expected["rows"][-1].tobytes())
    (cut / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    cli.ok("rm", cut, "large")
    cli.ok("commit", cut, "--compact")
    result = cli.run("check", cut)
    assert result.status == 1
    assert "rows: fails its checksum" in result.out


def test_a_region_with_no_chunk_is_damage_and_bytes_with_no_chunk_are_unaccounted_for(cut, tmp_path):
    change_index(cut, lambda index: index.state_dict_metadata["rows"].chunks.pop())
    assert "no chunk holds 9 of its 21 values" in cli.run("check", cut).out
    assert "does not list" in cli.fails("commit", cut, "--compact")
    assert "no chunk" in cli.fails("convert", cut, tmp_path / "out.npz", "--allow-partial")


def test_a_missing_rank_loses_only_its_tensors_and_a_missing_index_is_named(cut):
    (cut / "__1_0.distcp").unlink()
    assert "__1_0.distcp: this data file is missing" in cli.run("check", cut).out
    with ckptfs.open(cut) as checkpoint:
        assert checkpoint["one_row"].shape == (1, 4)
    (cut / ".metadata").unlink()
    assert "without its .metadata" in cli.fails("ls", cut)


def test_an_index_does_not_lead_out_of_its_directory(cut):
    def lead_out(index):
        for info in index.storage_data.values():
            info.relative_path = f"../cut/{info.relative_path}"

    change_index(cut, lead_out)
    assert "not a file inside it" in cli.run("check", cut).out


def resume(path, layers):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    torch = torch_oracle.pytorch()
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in layers})
    optimizer = torch.optim.AdamW(model.parameters())
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp_oracle.load_into(path, state)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert set(dcp_oracle.load_object(path)["optim"]["state"]) == set(dict(model.named_parameters()))
    assert sorted(state["optim"]["param_groups"][0]["params"]) == sorted(dict(model.named_parameters()))
    return [(layer.weight.tolist(), optimizer.state[layer.weight]["exp_avg"].tolist()) for layer in model.values()]


@pytest.mark.parametrize(
    ("commands", "names", "kept"),
    [
        ("mv model/2 model/head", ["0", "1", "head"], [0, 1, 2]),
        ("mv model/2 model/head; mv optim/state/2 optim/state/head", ["0", "1", "head"], [0, 1, 2]),
        ("rm -r model/0; mv model/1 model/0; mv model/2 model/1", ["0", "1"], [1, 2]),
        ("layers model --drop 0", ["0", "1"], [1, 2]),
        ("layers model --keep 2,0,1", ["0", "1", "2"], [2, 0, 1]),
        ("layers model --keep 0,1,1,2", ["0", "1", "2", "3"], [0, 1, 1, 2]),
        ("layers model --keep 1,1,2,0,0", ["0", "1", "2", "3", "4"], [1, 1, 2, 0, 0]),
        ("layers model --keep 0,1,1", ["0", "1", "2"], [0, 1, 1]),
        ("mv model/0 model/x; mv model/1 model/0; mv model/x model/1", ["0", "1", "2"], [1, 0, 2]),
    ],
)
def test_training_resumes_with_each_weights_own_state(trained, commands, names, kept):
    before = resume(trained, ["0", "1", "2"])
    edit(trained, commands)
    assert resume(trained, names) == [before[number] for number in kept]


def test_an_optimizer_beside_the_model_is_warned_of(trained, tmp_path):
    state = dcp_oracle.load_object(trained)
    for name in ("model", "optim"):
        dcp_oracle.save_object(tmp_path / "step" / name, {name: state[name]})
    cli.ok("zero", step := tmp_path / "step", "model/0/bias")
    assert "does not follow" not in cli.ok("status", step)
    cli.ok("layers", step, "model", "--drop", 0)
    assert "would resume with other weights' state" in cli.ok("commit", step)


def test_numbered_state_follows_restacked_layers(tmp_path):
    torch = torch_oracle.pytorch()

    def state_of(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(count)))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(4, 3)).sum().backward()
        optimizer.step()
        return optimizer, {"model": model.state_dict(), "optim": optimizer.state_dict()}

    def moments(optimizer):
        return [optimizer.state[weight]["exp_avg"].tolist() for weight in optimizer.param_groups[0]["params"][::2]]

    (old, saved), (new, wanted) = state_of(3), state_of(4)
    edit(path := dcp_oracle.save_object(tmp_path / "numbered", saved), "layers model --keep 2,0,1,1")
    new.load_state_dict(dcp_oracle.load_into(path, wanted)["optim"])
    assert moments(new) == [moments(old)[number] for number in (2, 0, 1, 1)]


def numbered(names, groups=lambda model: model.parameters()):
    torch = torch_oracle.pytorch()
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3, bias=False) for name in names})
    optimizer = torch.optim.Adam(groups(model))
    sum(number * weight.sum() for number, weight in enumerate(model.parameters(), 1)).backward()
    optimizer.step()
    return optimizer, {"model": model.state_dict(), "optim": optimizer.state_dict()}


def resumed_gradients(path, *model):
    """Each weight's gradient was its place in the saved model, and its first moment is a tenth of that."""
    optimizer, state = numbered(*model)
    optimizer.load_state_dict(dcp_oracle.load_into(path, state)["optim"])
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [round(10 * optimizer.state[weight]["exp_avg"].mean().item()) for weight in weights]


@pytest.mark.parametrize(
    ("commands", "names", "gradients"),
    [
        ("rm -r model/b", "acd", [1, 3, 4]),
        ("rm -r model/a model/d optim/state/0; meta optim/param_groups/0/lr 0.5", "bc", [2, 3]),
        ("rm -r model/c; mv model/a model/z", "zbd", [1, 2, 4]),
        ("rm -r model/b; commit; rm -r model/a", "cd", [3, 4]),
    ],
)
def test_numbered_state_follows_a_removal(saved, tmp_path, commands, names, gradients):
    edit(path := shutil.copytree(saved / "numbered", tmp_path / "ck"), commands)
    assert resumed_gradients(path, names) == gradients


def test_numbered_state_with_names_follows_a_removal_in_any_order(tmp_path):
    def groups(model):
        named = list(model.named_parameters())
        return [{"params": named[-2:]}, {"params": named[:-2]}]

    edit(path := dcp_oracle.save_object(tmp_path / "ck", numbered("abcd", groups)[1]), "rm -r model/a")
    assert resumed_gradients(path, "bcd", groups) == [3, 4, 2]
    assert dcp_oracle.load_object(path)["optim"]["param_groups"][1]["param_names"] == ["b.weight"]


@pytest.mark.parametrize(
    ("name", "trained", "commands", "is_warned"),
    [
        ("one weight is frozen", slice(3), "rm -r model/1", True),
        ("another takes its place", slice(4), "cp model/0 model/x; rm -r model/1", True),
        ("after layers", slice(4), "layers model --drop 0; rm -r model/0", True),
        ("only layers", slice(4), "layers model --keep 1,0,0", False),
        ("plain.pt", slice(4), "rm -r model/1", True),
        ("plain.pt", slice(4), "rm -r model/1; strip", False),
        ("only the optimizer is left", slice(4), "rm -r model", False),
    ],
)
def test_numbered_state_that_cannot_follow_a_removal_is_warned_of(tmp_path, name, trained, commands, is_warned):
    state = numbered("0123", lambda model: list(model.parameters())[trained])[1]
    if name.endswith(".pt"):
        torch_oracle.pytorch().save(state, path := tmp_path / name)
    else:
        path = dcp_oracle.save_object(tmp_path / "ck", state)
    cli.ok("shell", path, "-c", commands)
    status = cli.ok("status", path)
    assert ("does not follow this removal" in status) == is_warned and "follows its weight" not in status


def test_moved_scopes_keep_their_nesting_and_their_items(trained):
    before = dcp_oracle.load_object(trained)
    edit(trained, "mv model net; mv optim opt")
    after = dcp_oracle.load_object(trained)
    assert set(after) == {"net", "opt", "epoch"}
    assert set(after["net"]) == set(before["model"])
    assert after["opt"]["param_groups"] == before["optim"]["param_groups"]
    assert set(after["opt"]["state"]["0.weight"]) == {"step", "exp_avg", "exp_avg_sq"}


def test_restacked_layers_keep_their_extra_state_and_flattened_settings(tmp_path):
    ones = torch_oracle.pytorch().ones
    state = {f"layers.{n}.{name}": value for n in range(3) for name, value in (("w", n * ones(2)), ("_extra_state", n))}
    state["optimizer"] = {f"state.layers.{n}.w.exp_avg": ones(2) for n in range(3)}
    state["optimizer"] |= {f"param_groups.layers.{n}.w.lr": n for n in range(3)}
    edit(path := dcp_oracle.save_object(tmp_path / "titan", state), "layers layers --keep 1,1,2,0")
    state = dcp_oracle.load_object(path)
    assert [state[f"layers.{n}._extra_state"] for n in range(4)] == [1, 1, 2, 0]
    assert [state["optimizer"][f"param_groups.layers.{n}.w.lr"] for n in range(4)] == [1, 1, 2, 0]


def test_a_rank_whose_index_is_missing_is_unaccounted_for(saved, tmp_path):
    (shutil.copytree(saved / "per_rank", tmp_path / "part") / "__1.metadata").unlink()
    assert "lacks the index of the rank" in cli.fails("convert", tmp_path / "part", tmp_path / "out.npz")


def test_an_index_as_older_versions_wrote_it_gets_no_newer_class(cut, expected):
    index = dcp_oracle.index(cut)
    del index.storage_meta, index.version
    data = pickle.dumps(index, 3)
    for name in (b"TensorProperties", b"_MEM_FORMAT_ENCODING"):
        data = data.replace(b"checkpoint.metadata\n" + name, b"_shard.sharded_tensor.metadata\n" + name.lstrip(b"_"))
    (cut / ".metadata").write_bytes(data)
    edit(cut, "zero rows")
    assert bits(dcp_oracle.load(cut)) == bits(expected | {"rows": np.zeros((7, 3), np.float32)})
    assert "sharded_tensor" in type(dcp_oracle.index(cut).state_dict_metadata["rows"].properties).__module__


def test_strip_leaves_the_model(trained):
    edit(trained, "strip")
    assert {key.partition(".")[0] for key in dcp_oracle.load(trained)} == {"model"}


def test_items_are_metadata(trained):
    edit(trained, "meta optim/param_groups/0/lr 0.5; meta optim/param_groups/0/betas [0.5,0.75]; meta note hello")
    state = dcp_oracle.load_object(trained)
    assert (state["epoch"], state["note"]) == (3, "hello")
    assert state["optim"]["param_groups"][0].items() >= {"lr": 0.5, "betas": (0.5, 0.75)}.items()
    assert "not a tensor" in cli.run("shell", trained, "-c", "mv model/0/bias epoch; commit").err


def test_overwriting_leaves_no_file_of_the_old_checkpoint(cut, trained, expected):
    old = data_files(trained)
    assert "already exists" in cli.fails("commit", cut, "--to", trained)
    cli.ok("commit", cut, "--to", trained, "--overwrite")
    assert old.keys().isdisjoint(data_files(trained))
    assert bits(dcp_oracle.load(trained)) == bits(expected)


def test_a_compacting_commit_is_rolled_back_byte_for_byte(cut):
    before = data_files(cut), (cut / ".metadata").read_bytes()
    cli.ok("rm", cut, "rows")
    cli.ok("commit", cut, "--compact", "--backup")
    cli.ok("rollback", cut)
    assert (data_files(cut), (cut / ".metadata").read_bytes()) == before


def test_what_megatron_adds_is_kept_true(tmp_path):
    ones = torch_oracle.pytorch().ones
    path = Path(dcp_oracle.save_object(tmp_path / "iter_1", {"w": ones(2), "optimizer.state.fp32_param.w": ones(2)}))
    change_index(path, lambda index: vars(index).update(mcore_data={"w": {"shape": (2,)}}, all_local_plans=[1]))
    (path / "common.pt").write_bytes(b"arguments")
    cli.ok("zero", path, "w")
    assert "float32 masters" in cli.fails("commit", path)
    cli.ok("mv", path, "w", "v")
    cli.ok("commit", path, "--to", copy := tmp_path / "copy")
    assert dcp_oracle.index(copy).mcore_data == {"v": {"shape": (2,)}}
    assert not hasattr(dcp_oracle.index(copy), "all_local_plans")
    assert (copy / "common.pt").read_bytes() == b"arguments"


def test_compressed_chunks_are_moved_and_decoded_once(tmp_path, expected, monkeypatch):
    from torch.distributed.checkpoint._extension import ZStandard

    state = {"large": torch_oracle.as_tensor(expected["large"])}
    path = dcp_oracle.save_object(tmp_path / "small", state, _extensions=[ZStandard()])
    edit(path, "mv large moved")
    started, decoder = [], compressed._decoder
    monkeypatch.setattr(compressed, "_decoder", lambda *given: started.append(1) or decoder(*given))
    with ckptfs.open(path) as checkpoint:
        assert checkpoint["moved"].tobytes() == dcp_oracle.load(path)["moved"].tobytes() == expected["large"].tobytes()
    assert len(started) == 1


@pytest.mark.parametrize("inner", ["", "model"])
def test_a_run_is_listed_averaged_and_thinned_and_an_unfinished_step_is_not_its_latest(tmp_path, inner):
    run = tmp_path / "run"
    for step in (100, 200, 300, 400):
        dcp_oracle.save(run / f"step-{step}" / inner, {"w": np.full(3, step, np.float32)})
        if inner:
            dcp_oracle.save(run / f"step-{step}" / "optim", {"state.w.exp_avg": np.zeros(3)})
    (run / "step-400" / ("optim" if inner else "") / ".metadata").unlink()
    assert formats.locate(str(run)).name == str(run / "step-300" / inner)
    cli.ok("average", run, "--last", "2", "--to", tmp_path / "mean")
    assert dcp_oracle.load(tmp_path / "mean")["w"].tolist() == [250] * 3
    cli.ok("gc", run, "--keep-last", "1", "--apply")
    assert sorted(os.listdir(run)) == ["step-300", "step-400"]


@given(st.data())
@settings(max_examples=60)
def test_any_cutting_gives_the_tensor_back(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    parts = [((0,) * len(shape), array)]
    for _ in range(data.draw(st.integers(0, 8))):
        corner, part = parts.pop(data.draw(st.integers(0, len(parts) - 1)))
        axis = data.draw(st.integers(0, len(shape) - 1))
        at = data.draw(st.integers(0, part.shape[axis]))
        first, second = np.split(part, [at], axis)
        parts += [(corner, first), ((*corner[:axis], corner[axis] + at, *corner[axis + 1 :]), second)]
    source = whole("w", shape, 2, [Box(corner, part.shape, Memory(part.tobytes())) for corner, part in parts])
    assert source.read() == b"".join(map(bytes, source.chunks())) == array.tobytes()


def test_chunks_that_overlap_and_leave_a_hole_are_damage():
    with pytest.raises(Damaged, match="overlap"):
        whole("w", (4,), 1, [Box((0,), (2,), Memory(b"ab")), Box((1,), (2,), Memory(b"bc"))]).read()


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_mutated_files_give_only_our_own_errors(trained, name):
    original = (trained / name).read_bytes()

    @given(MUTATIONS)
    @settings(max_examples=40)
    def attempt(mutations):
        (trained / name).write_bytes(mutated(original, mutations))
        with suppress(CkptfsError):
            checkpoint = formats.open_checkpoint(formats.locate(str(trained)))
            checkpoint.metadata()
            checkpoint.findings()
            checkpoint.write([], None, True)
            for tensor in checkpoint.tensors.values():
                tensor.data.read(0, 4096)

    attempt()
