"""A Trainer's optimizer.pt follows the weights, as judged by resuming, or else the commit is refused."""

import pytest
import torch

from tests.support import cli
from tests.support import transformers_oracle as oracle


def train(model, directory, steps, resume=None):
    """The trainer, and each parameter's state as it was before the first step."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    start = {}

    class Look(TrainerCallback):
        def on_train_begin(self, args, state, control, optimizer, **_):
            start.update(states(model, optimizer))

    tokens = torch.tensor([3, 1, 4, 1, 5, 9])
    arguments = TrainingArguments(str(directory), max_steps=steps, save_steps=2, use_cpu=True, disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8, callbacks=[Look])
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer, start


def states(model, optimizer):
    return {
        name: {kind: value.clone() for kind, value in optimizer.state.get(parameter, {}).items()}
        for name, parameter in model.named_parameters()
    }


def trained(kind, tmp_path):
    trainer, _ = train(model := oracle.make(kind), tmp_path / "run", 2)
    return model, states(model, trainer.optimizer), tmp_path / "run/checkpoint-2"


@pytest.mark.parametrize(
    ("kind", "stack", "order", "in_place"),
    [
        ("llama", "model.layers", [0, 3], True),
        ("gpt2", "transformer.h", [2, 0, 2, 1, 3], False),
        ("bert", "bert.encoder.layer", [1, 2, 3], True),
    ],
)
def test_training_resumes_with_each_weights_own_state(tmp_path, kind, stack, order, in_place):
    model, before, path = trained(kind, tmp_path)
    cli.ok("layers", path, "--keep", ",".join(map(str, order)))
    grown = [row["path"] for row in cli.data("tensors", path) if row["shape"][0] == 20]
    cli.ok("resize", path, *grown, "--axis", 0, "--size", 23, "--fill", "mean")
    assert [row["path"] for row in cli.data("status", path)["side_files"]] == ["optimizer.pt"]
    result = path if in_place else tmp_path / "new/checkpoint-2"
    cli.ok("commit", path, *([] if in_place else ["--to", f"{result}/"]))

    saved = torch.load(result / "optimizer.pt")["state"]
    memory = [value.data_ptr() for state in saved.values() for value in state.values()]
    assert len(set(memory)) == len(memory)
    trainer, resumed = train(oracle.load(model, result), tmp_path / "on", 3, result)
    assert trainer.state.global_step == 3
    for name, state in resumed.items():
        if name.startswith(stack):
            number, rest = name.removeprefix(stack + ".").split(".", 1)
            name = f"{stack}.{order[int(number)]}.{rest}"
        assert state.keys() == before[name].keys() == {"step", "exp_avg", "exp_avg_sq"}
        for kind, old in before[name].items():
            wanted = torch.cat([old, torch.zeros(3, *old.shape[1:])]) if old.shape[:1] == (20,) else old
            assert torch.equal(state[kind], wanted), name


def test_state_that_cannot_be_placed_blocks_the_commit_until_it_is_stripped(tmp_path):
    model, _, path = trained("opt", tmp_path)  # its last norm comes before its layers, and nothing shows that
    assert "blocks commit: optimizer.pt" in cli.ok("layers", path, "--drop", "1")
    assert "strip" in cli.fails("commit", path)
    assert "strip" in cli.fails("commit", path, "--to", f"{tmp_path}/whole/")
    cli.ok("commit", path, "--to", tmp_path / "alone/weights.safetensors")
    assert "optimizer.pt" in cli.data("strip", path)["side_files"]
    cli.ok("commit", path)
    assert {file.name for file in path.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    assert oracle.load(model, path).config.num_hidden_layers == 3


def test_other_edits_leave_the_state_alone_or_are_refused(tmp_path):
    _, _, path = trained("llama", tmp_path)
    cli.ok("zero", path, "model/norm/weight")
    cli.ok("cp", path, "model/embed_tokens/weight", "lm_head/weight", "--overwrite")
    cli.ok("cast", path, "**", "bfloat16")
    cli.ok("mv", path, "model", "backbone")
    status = cli.data("status", path)
    assert status["side_files"] == status["blockers"] == []
    for edit in ("rm model/norm/weight", "resize lm_head/weight --axis 0 --size 21", "transpose lm_head/weight"):
        cli.ok("discard", path)
        cli.ok(edit.split()[0], path, *edit.split()[1:])
        assert "optimizer.pt: cannot follow" in cli.fails("commit", path)
