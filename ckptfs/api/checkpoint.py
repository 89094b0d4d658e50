"""`ckptfs.open` and the `Checkpoint` that it returns, whose methods are the verbs.

Most methods only name their verb and pass it arguments, so a verb's modules are imported when it is first called.
"""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import index
from typing import Any, Literal

from ckptfs import formats
from ckptfs.api.access import Access, Names, PathLike, chosen, listed, on_disk, python_errors
from ckptfs.api.meta import Meta
from ckptfs.api.scope import Scope
from ckptfs.commit.wholeness import unaccounted_in
from ckptfs.errors import Refused, UsageError
from ckptfs.formats.discovery.pieces import piece_of
from ckptfs.operations import mv_cp_rm
from ckptfs.operations import rename as renaming
from ckptfs.operations import snapshot as snapshots
from ckptfs.operations.guard import Guard, Report
from ckptfs.stage import revert
from ckptfs.tensors.patterns import EMPTY_NAME
from ckptfs.workspace import Workspace
from ckptfs.workspace.second_checkpoint import mounted_checkpoint

# What the verb of the method's name prints with `--json`.
Result = dict[str, Any]


@dataclass(frozen=True)
class Change:
    """What a commit would do to one tensor."""

    # "added", "modified", "renamed" or "deleted".
    op: str
    path: str
    # For a renamed tensor, its path in the checkpoint.
    old_path: str | None = None


class Checkpoint(Scope):
    """A mutable mapping of path to read-only array. Edits go to a private stage, and `commit` writes them."""

    @property
    def path(self) -> str:
        """The absolute path of the checkpoint that was opened. For a directory of steps, that of the latest."""
        return self._access.name

    @property
    def meta(self) -> Meta:
        """The values that are not tensors, as a mutable mapping of path to value."""
        return Meta(self._access)

    def close(self) -> None:
        """End the stage. Warns if it has edits that were written nowhere."""
        self._access.close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._access.close(warn=failure is None)

    # Looking

    def info(self) -> Result:
        """The format, the files, the step, and the size by dtype and by role."""
        return self._run("info")

    def tree(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
    ) -> Result:
        """The model's outline, with repeated layers folded into one."""
        return self._run("tree", pattern=pattern, roles=chosen(role, trainable, exclude))

    def stats(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        axis: int | Iterable[int] | None = None,
        histogram: bool = False,
        sort: str | None = None,
        top: int | None = None,
    ) -> list[Result]:
        """Each tensor's min, max, mean, std, norm, argmax, share of zeros, and NaN and Inf counts."""
        axes = [] if axis is None else [*map(index, axis)] if isinstance(axis, Iterable) else [index(axis)]
        return list(
            self._access.run(
                "stats",
                pattern=pattern,
                roles=chosen(role, trainable, exclude),
                axes=axes,
                histogram=histogram,
                sort=sort,
                top=top,
            )
        )

    def plot(self, path: str, output: PathLike) -> Result:
        """Draw a tensor's heat map and histogram to a .png, .svg or .pdf file."""
        return self._run("plot", path=path, output=on_disk(output))

    def diff(
        self,
        other: PathLike | None = None,
        *,
        only: str | None = None,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        atol: float = 0.0,
        rtol: float = 0.0,
        meta: bool = False,
        stat: bool = False,
        depth: int | None = None,
    ) -> Result:
        """What the staged edits change, or else how the checkpoint at `other` differs from the staged state."""
        path = None if other is None else on_disk(other)
        return self._run(
            "diff",
            other=path,
            only=only,
            roles=chosen(role, trainable, exclude),
            atol=atol,
            rtol=rtol,
            meta=meta,
            stat=stat,
            depth=depth,
        )

    def check(self, *, tensorflow: bool = False, all_steps: bool = False) -> Result:
        """Look for damage, NaN and Inf, an inconsistent object graph and stray files."""
        return self._run("check", tensorflow=tensorflow, all_steps=all_steps)

    # Editing

    def move(self, source: str, dest: str) -> None:
        """Move a tensor or a scope, with its slots. A `dest` that ends in `/` is the scope to move it into."""
        with self._access() as workspace:
            mv_cp_rm.move(workspace, source, dest)

    def copy(self, source: str, dest: str, *, overwrite: bool = False) -> None:
        """Copy a tensor, a slice of one such as `w[:5]`, or a scope. No data is read."""
        with self._access() as workspace:
            mv_cp_rm.copy(workspace, source, dest, overwrite)

    def rename(
        self, names: str | Mapping[str, str] | Callable[[str], str | None], /, replacement: str | None = None
    ) -> dict[str, str]:
        """Rename by a regular expression and its replacement, a mapping of old names to new, or a function.

        A function is given each path, and returns the new one or None. All move or none. Returns their new paths.
        """
        with self._access() as workspace:
            if isinstance(names, str) and replacement is not None:
                return renaming.rename(workspace, renaming.by_regex(workspace, names, replacement))
            if isinstance(names, Mapping) and replacement is None:
                return renaming.rename(workspace, renaming.MapNames(workspace).moves(names.items()))
            if callable(names) and replacement is None:
                return renaming.rename(workspace, renaming.by_function(workspace, names))
        raise UsageError("rename takes a regular expression and its replacement, or one mapping or function")

    def fit(
        self, to: PathLike, *, rename: bool = False, init: bool = False, prune: bool = False, dry_run: bool = False
    ) -> Result:
        """What keeps this from restoring into the model that the checkpoint `to` is of. The flags stage the cure."""
        return self._run("fit", to=on_disk(to), rename=rename, init=init, prune=prune, dry_run=dry_run)

    def zero(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
    ) -> Result:
        """Fill a tensor, a scope or what a glob matches with zeros."""
        return self._run(
            "zero", path=_required(pattern, chosen(role, trainable)), roles=chosen(role, trainable, exclude)
        )

    def strip(self, *, dry_run: bool = False) -> Result:
        """Remove the optimizers' state."""
        return self._run("strip", dry_run=dry_run)

    def reset_optimizer(self, *, initial: Mapping[str, float] | None = None, dry_run: bool = False) -> Result:
        """Give the optimizers the state of new ones. `initial` has what the checkpoint does not record, by kind."""
        given = [f"{kind}={value}" for kind, value in (initial or {}).items()]
        return self._run("reset-optimizer", initial=given, dry_run=dry_run)

    def promote_ema(self, *, dry_run: bool = False) -> Result:
        """Give each weight the value of its moving average."""
        return self._run("promote-ema", dry_run=dry_run)

    def cast(
        self,
        pattern: str,
        dtype: Any,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        dry_run: bool = False,
    ) -> Result:
        """Give tensors another dtype: a name, or a NumPy, ml_dtypes or PyTorch type."""
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        return self._run("cast", pattern=pattern, dtype=name, roles=chosen(role, trainable, exclude), dry_run=dry_run)

    def resize(
        self,
        path: Names,
        *,
        axis: int,
        size: int,
        fill: Literal["zeros", "mean", "normal"] = "zeros",
        dry_run: bool = False,
    ) -> Result:
        """Grow or cut one axis of a variable or of several, together with their slots and averages."""
        return self._run("resize", path=listed(path), axis=index(axis), size=index(size), fill=fill, dry_run=dry_run)

    def layers(
        self,
        scope: str | None = None,
        *,
        drop: str | int | Iterable[str | int] | None = None,
        keep: str | int | Iterable[str | int] | None = None,
        dry_run: bool = False,
    ) -> Result:
        """List the model's layers, or drop, reorder and repeat them, by name, by number or as in "0-11,10-29"."""
        dropped, kept = (
            None if which is None else str(which) if isinstance(which, str | int) else ",".join(map(str, which))
            for which in (drop, keep)
        )
        return self._run("layers", scope=scope, drop=dropped, keep=kept, dry_run=dry_run)

    def graft(
        self,
        source: PathLike,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        prefix: str | None = None,
        as_: str | None = None,
        overwrite: bool = False,
        link: bool = False,
        dry_run: bool = False,
    ) -> Result:
        """Take tensors from the checkpoint at `source`. With `link`, that must stay as it is until commit."""
        which = {"source": on_disk(source), "pattern": pattern, "roles": chosen(role, trainable, exclude)}
        return self._run("graft", **which, prefix=prefix, as_=as_, overwrite=overwrite, link=link, dry_run=dry_run)

    def extract(self, scope: str, *, dry_run: bool = False) -> Result:
        """Keep one scope alone, at the root. A PyTorch file becomes a flat state dict."""
        return self._run("extract", scope=scope, dry_run=dry_run)

    def merge(
        self,
        others: PathLike | Iterable[PathLike],
        *,
        method: Literal["linear", "task", "slerp", "ties", "dare"] = "linear",
        base: PathLike | None = None,
        weights: Iterable[float] | None = None,
        density: float | None = None,
        seed: int | None = None,
        only: str | None = None,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        dry_run: bool = False,
    ) -> Result:
        """Merge other models into this one, whose weight comes first. They must stay as they are until commit."""
        return self._run(
            "merge",
            others=[on_disk(path) for path in ([others] if isinstance(others, str | os.PathLike) else others)],
            method=method,
            base=None if base is None else on_disk(base),
            weights=None if weights is None else list(map(float, weights)),
            density=None if density is None else float(density),
            seed=None if seed is None else index(seed),
            only=only,
            roles=chosen(role, trainable, exclude),
            dry_run=dry_run,
        )

    def merge_lora(self, adapter: PathLike, *, scale: float = 1.0, dry_run: bool = False) -> Result:
        """Fold a PEFT or kohya LoRA adapter into the weights. It must stay as it is until commit."""
        return self._run("merge-lora", adapter=on_disk(adapter), scale=float(scale), dry_run=dry_run)

    def transpose(
        self,
        pattern: str,
        *,
        axes: Iterable[int] | None = None,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        dry_run: bool = False,
    ) -> Result:
        """Reorder the axes of tensors, and of their slots. By default they are reversed."""
        order = None if axes is None else list(map(index, axes))
        return self._run(
            "transpose", pattern=pattern, axes=order, roles=chosen(role, trainable, exclude), dry_run=dry_run
        )

    def split(
        self,
        path: str,
        names: Names,
        *,
        axis: int,
        sizes: Iterable[int] | None = None,
        keep: bool = False,
        dry_run: bool = False,
    ) -> Result:
        """Replace a tensor by its parts along an axis, which by default are equal."""
        parts = {"names": listed(names), "sizes": None if sizes is None else list(map(index, sizes))}
        return self._run("split", path=path, **parts, axis=index(axis), keep=keep, dry_run=dry_run)

    def concat(self, paths: Names, *, to: str, axis: int, keep: bool = False, dry_run: bool = False) -> Result:
        """Replace tensors by one that joins them along an axis."""
        return self._run("concat", paths=listed(paths), to=to, axis=index(axis), keep=keep, dry_run=dry_run)

    # Staged edits: listing them, taking them back, and protecting tensors from them

    def changes(self) -> list[Change]:
        """What a commit would do, one change per tensor."""
        with self._access() as workspace:
            found = workspace.plan().changes
        return [Change(change.op, change.path, change.origin if change.op == "renamed" else None) for change in found]

    def undo(self, *, forget: bool = False) -> Result:
        """Take back the last staged edit. With `forget`, undo nothing, but free the space of the undo history."""
        self._refuse_in_guard("an undo")
        return self._run("undo", forget=forget)

    def discard(self) -> None:
        """Take back every staged edit."""
        with self._access() as workspace:
            revert.restore(workspace.stage, {})

    def snapshot(self, name: str, *, overwrite: bool = False) -> None:
        """Save the staged state under a name, until the next commit in place. No data is copied."""
        with self._access() as workspace:
            snapshots.take(workspace.stage, name, overwrite)

    def restore(self, name: str) -> None:
        """Bring back the staged state of a snapshot."""
        with self._access() as workspace:
            snapshots.restore(workspace.stage, name)

    def freeze(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
    ) -> Result:
        """Make tensors refuse every edit, until `thaw`."""
        self._refuse_in_guard("edits of what is then frozen")
        return self._run(
            "freeze", pattern=_required(pattern, chosen(role, trainable)), roles=chosen(role, trainable, exclude)
        )

    def thaw(
        self,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
    ) -> Result:
        """Let frozen tensors be edited again."""
        return self._run(
            "thaw", pattern=_required(pattern, chosen(role, trainable)), roles=chosen(role, trainable, exclude)
        )

    @contextmanager
    def guard(self, *, freeze: Names = (), ignore: Names = ()) -> Iterator[Report]:
        """On leaving, put back what `freeze` matches, and report the other edits unless `ignore` matches them.

        An exception takes back every edit made inside.
        """
        with self._access() as workspace:
            watch, report = Guard(workspace, listed(freeze), listed(ignore)), Report()
        self._access.guards += 1
        try:
            yield report
        except BaseException:
            with self._access():
                watch.roll_back()
            raise
        finally:
            self._access.guards -= 1
        with self._access():
            watch.settle(report)

    # Writing

    def commit(
        self,
        to: PathLike | None = None,
        *,
        format: str | None = None,
        overwrite: bool = False,
        backup: bool = False,
        compact: bool = False,
        patch: bool = False,
        repair: bool = False,
        update_meta: bool = False,
        keep_dtypes: bool = False,
        new_dtypes: bool = False,
        allow_partial: bool = False,
        latest: bool = False,
    ) -> str:
        """Write the staged edits, all or none: in place, or as a new checkpoint at `to`. Returns its path."""
        place = {
            "to": None if to is None else on_disk(to),
            "format_name": format,
            "overwrite": overwrite,
            "latest": latest,
        }
        dtypes = {"keep_dtypes": keep_dtypes, "new_dtypes": new_dtypes}
        return self._write(
            "commit",
            **place,
            **dtypes,
            backup=backup,
            compact=compact,
            patch=patch,
            repair=repair,
            update_meta=update_meta,
            allow_partial=allow_partial,
        )

    def rollback(self, backup: PathLike | None = None, *, no_backup: bool = False) -> str:
        """Put back what `commit(backup=True)` kept: the directory `backup`, or the latest. Returns its own path."""
        return self._write("rollback", backup=None if backup is None else on_disk(backup), no_backup=no_backup)

    def convert(
        self,
        dest: PathLike,
        pattern: str | None = None,
        *,
        role: Names | None = None,
        trainable: bool = False,
        exclude: Names | None = None,
        format: str | None = None,
        max_shard_size: int | str | None = None,
        overwrite: bool = False,
        allow_partial: bool = False,
        latest: bool = False,
    ) -> str:
        """Write the staged tensors, or those that match, as a new checkpoint of any format. Returns its path."""
        place = {"dest": on_disk(dest), "format_name": format, "overwrite": overwrite, "latest": latest}
        size = None if max_shard_size is None else str(max_shard_size)
        return self._write(
            "convert",
            **place,
            pattern=pattern,
            roles=chosen(role, trainable, exclude),
            max_shard_size=size,
            allow_partial=allow_partial,
        )

    def _run(self, verb: str, /, **arguments: Any) -> Result:
        return dict(self._access.run(verb, **arguments))

    def _write(self, verb: str, **arguments: Any) -> str:
        """Run a verb that writes a checkpoint, and return that checkpoint's path."""
        access = self._access
        self._refuse_in_guard("what is written")
        with access() as workspace:
            result = access.run(verb, **arguments)
            access.exported = workspace.stage.copy_edits()
            workspace.stage.collect_garbage()
        for warning in result.get("warnings", ()):  # only a path is returned, and these must not go unsaid
            warnings.warn(warning, stacklevel=3)
        return str(result["checkpoint"])

    def _refuse_in_guard(self, what: str) -> None:
        if self._access.guards:
            raise Refused(self.path, f"a guard could not take back {what}", "Leave the guard first")


def _required(pattern: str | None, role: Names | None) -> str:
    """The pattern for a verb that must never mean everything by accident. It may be left out only with a role."""
    if pattern == "":
        raise UsageError(EMPTY_NAME)
    if pattern is None and not listed(role):
        raise UsageError("name the tensors by a pattern or a role", hint="The pattern / means all of them")
    return pattern or "/"


def open(path: PathLike, *, verify: bool = True) -> Checkpoint:
    """Open a checkpoint by its directory, its prefix or one of its files. Only its index is read."""
    with python_errors():
        path = os.fspath(path)
        if os.path.ismount(path) and (name := mounted_checkpoint(os.path.abspath(path))):
            raise UsageError(path, "is a mount", f"Use np.load on its files, or open its checkpoint: {name}")
        location = formats.locate(path)
        if location.remark:
            warnings.warn(location.remark, stacklevel=2)
        checkpoint = Checkpoint(Access(workspace := Workspace(location, "private", verify)))
        if (piece := piece_of(workspace.checkpoint)) and piece.is_fragment:
            warnings.warn(piece.notice, stacklevel=2)
        for what in unaccounted_in(workspace.checkpoint):
            warnings.warn(what, stacklevel=2)
        return checkpoint
