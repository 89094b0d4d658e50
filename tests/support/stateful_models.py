"""PyTorch models whose modules have versions and extra state."""

from tests.support.torch_oracle import pytorch


def stack(numbers, odd="alike"):
    """All `norm`s are equal, so that a swap shows in only some tensors. `odd` says how the odd layers differ."""
    torch = pytorch()

    def noting(kind, number, *arguments):
        class Noting(kind):
            _version, note = 10 + number, number

            def get_extra_state(self):
                return {"note": self.note}

            def set_extra_state(self, state):
                self.note = state["note"]

        return Noting(*arguments)

    def layer(number):
        torch.manual_seed(number)
        parts = {"fc": noting(torch.nn.Linear, number, 2, 2), "norm": noting(torch.nn.BatchNorm1d, number, 2)}
        if odd == "with no name in common" and number % 2:
            parts = {"gate": noting(torch.nn.Linear, number, 2, 1)}
        if odd == "with other parts" and number % 2:
            parts |= {"norm": torch.nn.Identity(), "gate": noting(torch.nn.Linear, number, 2, 1)}
        return noting(torch.nn.ModuleDict, number, parts | {"act": noting(torch.nn.ReLU, number)})

    return torch.nn.ModuleDict({"layers": torch.nn.ModuleList(map(layer, numbers))})


def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
