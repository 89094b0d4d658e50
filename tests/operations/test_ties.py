"""The same edit to both names of a tied weight leaves them tied."""

import pytest

from tests.support import cli, torch_oracle

NAMES = ("embed/weight", "head/weight")
EDITS = {
    "resize zeros": [["resize", name, "--axis", 0, "--size", 9] for name in NAMES],
    "resize mean": [["resize", name, "--axis", 0, "--size", 9, "--fill", "mean"] for name in NAMES],
    "resize normal": [["resize", name, "--axis", 0, "--size", 9, "--fill", "normal"] for name in NAMES],
    "cast": [["cast", name, "bfloat16"] for name in NAMES],
    "zero": [["zero", name] for name in NAMES],
    "set": [["set", name, 2] for name in NAMES],
    "fit": [["fit", "--to", "larger.pt", "--init"]],
    "graft": [["graft", "larger.pt", name, "--overwrite"] for name in NAMES],
}


@pytest.fixture
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return torch_oracle.pytorch()


def tied_model(torch, words):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(words, 4), "head": torch.nn.Linear(4, words, bias=False)})
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize("is_whole", [False, True], ids=["state dict", "module"])
@pytest.mark.parametrize("edit", EDITS)
def test_both_names_get_one_storage(torch, edit, is_whole):
    model = tied_model(torch, 6)
    torch.save(model if is_whole else model.state_dict(), "m.pt")
    torch.save(tied_model(torch, 9).state_dict(), "larger.pt")
    for verb, *words in EDITS[edit]:
        cli.ok(verb, "m.pt", *words)
    cli.ok("commit", "m.pt")
    saved = torch.load("m.pt", weights_only=False)
    assert not is_whole or saved.head.weight is saved.embed.weight
    state = saved.state_dict() if is_whole else saved
    assert state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    assert not torch.equal(state["embed.weight"].float(), model.embed.weight)
    loaded = tied_model(torch, len(state["embed.weight"]))
    loaded.load_state_dict(state)
    assert torch.equal(loaded.embed.weight, state["embed.weight"].float())


def test_random_rows_keep_averages_tied_and_other_weights_apart(torch):
    saved = {name: tied_model(torch, 6).state_dict() for name in ("model", "model_ema")}
    torch.save(saved | {"other": torch.randn(6, 4)}, "m.pt")
    for name in (*(f"model/{name}" for name in NAMES), "other"):
        cli.ok("resize", "m.pt", name, "--axis", 0, "--size", 60, "--fill", "normal")
    cli.ok("commit", "m.pt")
    saved = torch.load("m.pt")
    for state in (saved["model"], saved["model_ema"]):
        assert len(state["head.weight"]) == 60 and state["embed.weight"].data_ptr() == state["head.weight"].data_ptr()
    rows = torch.stack([saved["other"][6:].ravel(), saved["model"]["head.weight"][6:].ravel()])
    assert abs(torch.corrcoef(rows)[0, 1]) < 0.5


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1)])
def test_a_transposed_tie_lasts_through_a_cast_but_not_through_unequal_values(torch, order):
    weight = torch.randn(3, 3, 5)
    torch.save({"encode": weight, "decode": weight.permute(order)}, "m.pt")
    cli.ok("cast", "m.pt", "**", "float16")
    cli.ok("commit", "m.pt")
    saved = torch.load("m.pt")
    assert torch.equal(saved["encode"], weight.half()) and torch.equal(saved["decode"], weight.half().permute(order))
    assert saved["encode"].data_ptr() == saved["decode"].data_ptr()
    cli.ok("set", "m.pt", "encode", 1)
    cli.ok("set", "m.pt", "decode", 2)
    cli.ok("commit", "m.pt")
    assert [value.unique().tolist() for value in torch.load("m.pt").values()] == [[1], [2]]
