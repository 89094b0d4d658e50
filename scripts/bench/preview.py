"""From a staged edit to a loaded model whose weights have all been touched: by the preview, and by `commit --to`."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from scripts.bench.measure import (
    Mount,
    agree,
    duration,
    heading,
    into_page_cache,
    machine,
    ratio_cells,
    row,
    work_directory,
)
from scripts.bench.measure import timed_with_memory_at_hand as timed
from scripts.bench.model import bert_large
from tests.support import torch_oracle
from tests.support.mounting import daemon_pid

REQUIRED, GOAL = 1.5, 4
MOST_MEMORY = 200e6
# What the stage's database and the daemon's log may take for one edit.
MOST_WRITTEN = 1e6
JOBS = {
    "One tensor changed": "zero bert/pooler/dense/bias",
    "Every tensor merged": "merge {other} --weights 0.7,0.3",
}


def save_model(directory: Path, seed: int, shrink: int) -> Path:
    from safetensors.numpy import save_file

    random = np.random.default_rng(seed)
    shapes = {key.replace("/", "."): (max(shape[0] // shrink, 1), *shape[1:]) for key, shape in bert_large().items()}
    directory.mkdir()
    tensors = {key: random.standard_normal(shape, "float32") for key, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


def load_and_touch(directory: Path) -> dict[str, float]:
    from safetensors.torch import load_file

    return {key: float(tensor.sum()) for key, tensor in load_file(directory / "model.safetensors").items()}


def bytes_written(mount: Mount) -> int:
    """To a disk, by the daemon."""
    counts = Path(f"/proc/{daemon_pid(mount.point)}/io").read_text()
    return int(counts.partition("\nwrite_bytes:")[2].split()[0])


def both_ways(work: Path, edit: str) -> tuple[float, float, int, int]:
    """The seconds by the preview and by a commit, and the daemon's writes and peak memory for the preview."""
    sums = []
    into_page_cache(work / "model", work / "other")
    with Mount(work / "model", work / "mnt") as mount:
        mount.command(edit)
        before = bytes_written(mount)
        ours = timed(lambda: sums.append(load_and_touch(mount.point / ".ckptfs/preview")))
        written, memory = bytes_written(mount) - before, mount.peak_memory()
    with Mount(work / "model", work / "mnt") as mount:
        theirs = timed(lambda: (mount.command(f"commit --to {work}/out/"), sums.append(load_and_touch(work / "out"))))
        mount.command("discard")
    agree(edit, *sums)
    shutil.rmtree(work / "out")
    os.sync()
    return ours, theirs, written, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's 1.3 GB by this")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    torch_oracle.pytorch()
    with work_directory(arguments.directory, 5e9 / arguments.shrink) as work:
        save_model(work / "model", 0, arguments.shrink)
        other = save_model(work / "other", 1, arguments.shrink)
        os.sync()
        load_and_touch(work / "model")  # or whichever way goes first would pay for starting the loader
        print(f"{machine()}. Medians of {arguments.repeats}. The ratio is the commit's time over the preview's.")
        heading("Edit", "Preview", "`commit --to`", "Ratio", "Required", "Goal", "Written", "The daemon's peak")
        for job, edit in JOBS.items():
            runs = [both_ways(work, edit.format(other=other)) for _ in range(arguments.repeats)]
            ours, theirs, written, memory = zip(*runs, strict=True)
            ratio = ratio_cells(median(theirs) / median(ours), REQUIRED, GOAL)
            sizes = (
                f"{max(found) / 1e6:,.1f} MB" + (" (missed)" if max(found) >= most else "")
                for found, most in ((written, MOST_WRITTEN), (memory, MOST_MEMORY))
            )
            row(job, duration(median(ours)), duration(median(theirs)), *ratio, *sizes)


if __name__ == "__main__":
    main()
