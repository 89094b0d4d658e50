"""Listing and renaming the many tensors of a mixture of experts, in each format. Its own library checks the result."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np

from scripts.bench.measure import Mount, agree, ckptfs, duration, heading, machine, row, timed, work_directory
from tests.support import torch_oracle
from tests.support.kinds import KINDS, ORBAX

# What is required of 100,000 tensors, and the goal.
SECONDS, MEGABYTES = (10, 3), (300, 150)
EXPERTS = 256


def experts(scope: str, total: int) -> dict[str, list[float]]:
    """Paths, and values that tell each tensor from the others."""
    paths = (
        f"{scope}/layers/{layer}/mlp/experts/{expert}/{projection}_proj/weight"
        for layer in count()
        for expert in range(EXPERTS)
        for projection in ("gate", "up", "down")
    )
    return {path: [number, 1, 2, 3] for number, path in enumerate(islice(paths, total))}


def save_state_dict(path: str, values: dict[str, np.ndarray]) -> None:
    """As a module gives it, with an entry in `_metadata` for each of its modules."""
    torch = torch_oracle.pytorch()
    root = torch.nn.Module()
    for key, value in values.items():
        *scopes, name = key.split(".")
        module = root
        for scope in scopes:
            if not hasattr(module, scope):
                module.add_module(scope, torch.nn.Module())
            module = getattr(module, scope)
        module.register_buffer(name, torch.tensor(value))
    torch.save(root.state_dict(), path)


FORMATS = {
    "safetensors": KINDS["safetensors"],
    "tensorflow": KINDS["tensorflow"],
    "tensorflow-objects": KINDS["tensorflow-objects"],
    "pytorch": replace(KINDS["pytorch"], _save=save_state_dict),
    "dcp": KINDS["dcp"],
    "hdf5": KINDS["hdf5"],
    "npz": KINDS["npz"],
    "gguf": KINDS["gguf"],
    "flax": KINDS["flax"],
    "orbax": ORBAX,
}


def saved(inputs: Path, name: str, total: int) -> Path:
    """The directory of the checkpoint, which is written unless an earlier run left it."""
    directory = inputs / f"{name}-{total}"
    if not directory.exists():
        shutil.rmtree(partial := inputs / f"{directory.name}.partial", ignore_errors=True)
        FORMATS[name].save(partial, {path: np.float32(value) for path, value in experts("model", total).items()})
        partial.rename(directory)
    return directory


def marks(figure: float, targets: tuple[int, int], unit: str) -> Iterator[str]:
    return (f"{target} {unit}" + (" (missed)" if figure > target else "") for target in targets)


def measure(source: Path, work: Path, name: str, total: int, is_checked: bool) -> None:
    """It renames all by two commands, each of which opens the checkpoint, and then again on a mount."""
    kind = FORMATS[name]
    path = shutil.copytree(source, work / "copy") / kind.file_name
    os.sync()
    listing = ckptfs("tensors", path)
    agree(
        f"listing {name}", {line.split("\t")[0] for line in listing.output.splitlines()}, set(experts("model", total))
    )
    runs = ckptfs("mv", path, "model", "trunk"), ckptfs("commit", path)
    with Mount(path, work / "mnt") as mount:
        on_mount = timed(lambda: (os.rename(mount.point / "trunk", mount.point / "backbone"), mount.command("commit")))
        peaks = [listing.memory, max(run.memory for run in runs), mount.peak_memory()]
    if is_checked:
        found = {key: value.tolist() for key, value in kind.load(path).items()}
        agree(f"renaming in {name}", found, experts("backbone", total))
    shutil.rmtree(work / "copy")
    renames = sum(run.seconds for run in runs), on_mount
    row(
        name,
        *map(duration, (listing.seconds, mount.seconds, *renames)),
        *marks(max(renames), SECONDS, "s"),
        *(f"{peak / 1e6:.0f} MB" for peak in peaks),
        *marks(max(peaks) / 1e6, MEGABYTES, "MB"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"some of: {', '.join(FORMATS)}")
    parser.add_argument("--count", type=int, default=100_000, help="of tensors. The targets are for the default")
    parser.add_argument("--inputs", type=Path, help="keep the saved checkpoints here, and use those that are there")
    parser.add_argument("--no-check", action="store_true", help="do not load the results, which can take minutes")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.formats) - set(FORMATS):
        parser.error(f"no such format: {', '.join(unknown)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with work_directory(os.path.abspath(arguments.directory), 20_000 * arguments.count) as work:
        print(f"{machine()}. Single runs, with {arguments.count:,} tensors.")
        times = "`tensors`", "Mount", "`mv` and `commit`", "The same on a mount", "Required", "Goal"
        heading("Format", *times, "Peak of `tensors`", "Of `mv` or `commit`", "Of the daemon", "Required", "Goal")
        for name in arguments.formats or FORMATS:
            source = saved((arguments.inputs or work).absolute(), name, arguments.count)
            measure(source, work, name, arguments.count, not arguments.no_check)


if __name__ == "__main__":
    main()
