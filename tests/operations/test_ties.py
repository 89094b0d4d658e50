"""`fit`, `resize` and `cast` on weights that a model ties."""

import pytest

from tests.support import cli, torch_oracle


@pytest.fixture
def torch():
    return torch_oracle.pytorch()


def tied_model(torch):
    model = torch.nn.ModuleDict({"emb": torch.nn.Embedding(6, 4), "head": torch.nn.Linear(4, 6, bias=False)})
    model.head.weight = model.emb.weight
    return model


@pytest.mark.parametrize("name, dtype", [("emb.weight", "float32"), ("module.emb.weight", "float16")])
def test_fit_fills_a_missing_name_of_a_tie_with_the_trained_values(torch, tmp_path, name, dtype):
    model, trained = tied_model(torch), torch.randn(6, 4).to(getattr(torch, dtype))
    torch.save(model.state_dict(), reference := tmp_path / "fresh.pt")
    torch.save({name: trained}, path := tmp_path / "c.pt")
    [row] = cli.data("fit", path, "--to", reference, "--init", "--rename")["missing"]
    assert row["tied_to"] == "emb/weight"
    cli.ok("commit", path)
    model.load_state_dict(torch.load(path))
    assert torch.equal(model.emb.weight, trained.float())


@pytest.mark.parametrize("rows", [4, 6])
def test_fit_follows_a_transposed_tie(torch, tmp_path, rows):
    fresh, trained = torch.randn(rows, 4), torch.randn(rows, 4)
    torch.save({"encode": fresh, "decode": fresh.t()}, reference := tmp_path / "fresh.pt")
    torch.save({"encode": trained}, path := tmp_path / "c.pt")
    cli.ok("fit", path, "--to", reference, "--init")
    cli.ok("commit", path)
    assert torch.equal(torch.load(path)["decode"], trained.t())


def test_fit_says_when_a_tie_becomes_copies_or_would_lose_values(torch, tmp_path):
    torch.save(tied_model(torch).state_dict(), reference := tmp_path / "fresh.pt")
    torch.save({"x": torch.ones(1)}, path := tmp_path / "c.pt")
    said = cli.data("fit", path, "--to", reference, "--init", "--prune")["warnings"]
    assert said == ["tied tensors become separate copies: emb/weight = head/weight"]
    torch.save({"emb.weight": torch.ones(6, 4), "head.weight": torch.zeros(6, 4)}, path := tmp_path / "d.pt")
    assert "keeps only one" in cli.data("fit", path, "--to", reference)["warnings"][0]
    assert cli.data("fit", reference, "--to", reference)["warnings"] == []


@pytest.mark.parametrize("rows, fill", [(6, "normal"), (4, "normal"), (6, "mean")])
def test_resize_keeps_a_transposed_tie(torch, tmp_path, rows, fill):
    weight = torch.randn(rows, 4)
    torch.save({"encode": weight, "decode": weight.t()}, path := tmp_path / "c.pt")
    for name, axis in ("decode", "1"), ("encode", "0"):
        cli.ok("resize", path, name, "--axis", axis, "--size", "9", "--fill", fill)
    cli.ok("commit", path)
    encode, decode = torch.load(path).values()
    assert encode.data_ptr() == decode.data_ptr() and torch.equal(encode, decode.t())
    assert torch.equal(encode[:rows], weight) and encode[rows:].all()


def test_a_cast_warns_once_of_all_the_ties_of_a_pickled_optimizer(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    torch.save({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, path := tmp_path / "c.pt")
    [warning] = cli.data("cast", path, ".", "float64")["warnings"]
    assert "3 other ties" in warning
