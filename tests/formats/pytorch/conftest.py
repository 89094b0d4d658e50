import pytest

from tests.support import torch_oracle


@pytest.fixture
def torch():
    module = torch_oracle.pytorch()
    module.manual_seed(0)
    return module


@pytest.fixture
def saved(torch, tmp_path):
    """`saved(value)` is the path of a file that holds `value`."""

    def save(value, name="model.pt", legacy=False, **options):
        torch.save(value, tmp_path / name, _use_new_zipfile_serialization=not legacy, **options)
        return tmp_path / name

    return save


@pytest.fixture
def network(torch):
    """`network(first, second)` has a body and a head under those names."""

    def make(body="body", head="head"):
        layers = [torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.ReLU()]
        model = torch.nn.Sequential()
        model.add_module(body, torch.nn.Sequential(*layers))
        if head:
            model.add_module(head, torch.nn.Linear(4, 2))
        return model

    return make


@pytest.fixture
def training(torch, network):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25)
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return {"epoch": 7, "model": model.state_dict(), "opt": optimizer.state_dict(), "losses": [0.5, 0.25]}
