"""A mount that lasts for a `with` block."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs import storage
from ckptfs.api.access import PathLike, python_errors
from ckptfs.errors import Busy, NotFound, UsageError
from ckptfs.mount import launch, mounts
from ckptfs.operations.view_formats import VIEW_FORMATS
from ckptfs.text import counted


@contextmanager
def mounted(
    path: PathLike,
    at: PathLike | None = None,
    *,
    read_only: bool = False,
    as_format: str | None = None,
    all_steps: bool = False,
) -> Iterator[Path]:
    """Mount a checkpoint, by default on a temporary directory. Leaving unmounts, and commits nothing.

    Loaders open the staged model at `.ckptfs/preview` in it. With `as_format` the directory is itself a read-only
    checkpoint of that format, and with `all_steps` it has a directory for each step of a run.
    """
    read_only = read_only or all_steps or as_format is not None
    with _mount_point(at) as point:
        with python_errors():
            if as_format not in (None, *VIEW_FORMATS):
                raise UsageError(f"there is no view as {as_format}", hint=f"Use one of: {', '.join(VIEW_FORMATS)}")
            checkpoint = storage.absolute(os.fspath(path))
            launch.start(launch.MountSettings(checkpoint, point, read_only, all_steps=all_steps, view_format=as_format))
        try:
            yield Path(point)
        finally:
            _unmount(point, read_only)


def _unmount(point: str, read_only: bool) -> None:
    with python_errors(), suppress(NotFound):
        try:
            account = launch.stop(point)
        except Busy:
            # An array from np.load(mmap_mode=...) may outlive the block. The mount ends when it does.
            mounts.detach(point, lazily=True)
            return
        if account.get("staged") and not read_only:
            remain = counted(account["staged"], "edit remains", "edits remain")
            warnings.warn(f"{account['checkpoint']}: {remain} staged. See: ckptfs status", stacklevel=4)


@contextmanager
def _mount_point(at: PathLike | None) -> Iterator[str]:
    with python_errors():
        point = os.path.realpath(tempfile.mkdtemp(prefix="ckptfs-") if at is None else at)
    try:
        yield point
    finally:
        if at is None:
            with suppress(OSError):  # never recursively: it may still be a mount
                os.rmdir(point)
