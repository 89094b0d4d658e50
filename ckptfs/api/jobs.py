"""Checkpoint's methods that inspect and operate. Each returns what its command prints with `--json`."""

from collections.abc import Iterable
from operator import index
from typing import TYPE_CHECKING, Any, Literal

from ckptfs.api.access import Names, PathLike, listed, on_disk

if TYPE_CHECKING:
    from ckptfs.api.checkpoint import Checkpoint

Result = dict[str, Any]


def stats(
    self: "Checkpoint",
    pattern: str | None = None,
    *,
    role: Names | None = None,
    axis: int | Iterable[int] | None = None,
    histogram: bool = False,
) -> list[Result]:
    """Each tensor's min, max, mean, std, norm, argmax, share of zeros, and NaN and Inf counts."""
    axes = [] if axis is None else [*map(index, axis)] if isinstance(axis, Iterable) else [index(axis)]
    rows: list[Result] = self._access.run("stats", pattern=pattern, roles=listed(role), axes=axes, histogram=histogram)
    return rows


def plot(self: "Checkpoint", path: str, output: PathLike) -> Result:
    """Draw a tensor's heat map and histogram to a .png, .svg or .pdf file."""
    return dict(self._access.run("plot", path=path, output=on_disk(output)))


def diff(
    self: "Checkpoint",
    other: PathLike | None = None,
    *,
    only: str | None = None,
    role: Names | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
) -> Result:
    """What the staged edits change, or else how the checkpoint at `other` differs from the staged state."""
    path = None if other is None else on_disk(other)
    return dict(self._access.run("diff", other=path, only=only, roles=listed(role), atol=atol, rtol=rtol))


def check(self: "Checkpoint", *, tensorflow: bool = False) -> Result:
    """Look for damage, NaN and Inf, an inconsistent object graph and stray files."""
    return dict(self._access.run("check", tensorflow=tensorflow))


def fit(
    self: "Checkpoint",
    to: PathLike,
    *,
    rename: bool = False,
    init: bool = False,
    prune: bool = False,
    dry_run: bool = False,
) -> Result:
    """What keeps this from restoring into the model that the checkpoint `to` is of. The flags stage the cure."""
    return dict(self._access.run("fit", to=on_disk(to), rename=rename, init=init, prune=prune, dry_run=dry_run))


def strip(self: "Checkpoint", *, dry_run: bool = False) -> Result:
    """Remove the optimizers' state."""
    return dict(self._access.run("strip", dry_run=dry_run))


def promote_ema(self: "Checkpoint", *, dry_run: bool = False) -> Result:
    """Give each weight the value of its moving average."""
    return dict(self._access.run("promote-ema", dry_run=dry_run))


def cast(self: "Checkpoint", pattern: str, dtype: Any, *, role: Names | None = None, dry_run: bool = False) -> Result:
    """Give tensors another dtype: a name, or a NumPy or ml_dtypes type."""
    name = getattr(dtype, "__name__", None) or str(dtype)
    return dict(self._access.run("cast", pattern=pattern, dtype=name, roles=listed(role), dry_run=dry_run))


def resize(
    self: "Checkpoint",
    path: str,
    *,
    axis: int,
    size: int,
    fill: Literal["zeros", "mean", "normal"] = "zeros",
    dry_run: bool = False,
) -> Result:
    """Grow or cut one axis of a variable, together with its slots and averages."""
    return dict(self._access.run("resize", path=path, axis=index(axis), size=index(size), fill=fill, dry_run=dry_run))


def graft(
    self: "Checkpoint",
    source: PathLike,
    pattern: str | None = None,
    *,
    role: Names | None = None,
    prefix: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Result:
    """Take tensors from the checkpoint at `source`."""
    which = {"source": on_disk(source), "pattern": pattern, "roles": listed(role)}
    return dict(self._access.run("graft", **which, prefix=prefix, overwrite=overwrite, dry_run=dry_run))
