"""Numbers and tensors' types as reports show them."""

from ckptfs.commands.verb import Data
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import format_shape


def number(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def share(value: float | None) -> str:
    """Only none is 0%, and only all is 100%."""
    if value is None:
        return "-"
    return f"{value:.0%}" if value in (0, 1) else f"{min(max(value, 0.001), 0.999):.1%}"


def type_data(tensor: Tensor) -> dict[str, Data]:
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape)}


def signature(row: Data) -> str:
    """Of a row with the fields of `type_data`."""
    return f"{row['dtype']}{format_shape(row['shape'])}"
