"""How time and memory grow with the size of the data, the number of tensors, and the number of staged edits."""

import argparse
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

import numpy as np

from ckptfs import formats
from ckptfs.commit.export import export
from ckptfs.tensors.dtypes import DTYPES
from ckptfs.tensors.ranges import Concatenation, Memory, Range
from ckptfs.tensors.tensor import Tensor
from scripts.bench.measure import Mount, agree, ckptfs, duration, heading, machine, row, timed, work_directory
from scripts.bench.model import bert_large

EDITED = "bert/encoder/layer_7/intermediate/dense/kernel"
LARGEST = "bert/embeddings/word_embeddings"
NOISE = Memory(np.random.default_rng(0).standard_normal(1 << 22, "float32").tobytes())

# Each job, with its seconds or, as an int, its bytes of memory.
Figures = Iterator[tuple[str, float | int]]


def write(prefix: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Streamed, since the largest would not fit in memory."""
    contents = {}
    for key, shape in shapes.items():
        size = 4 * math.prod(shape)
        data = Range(Concatenation([NOISE] * (size // NOISE.size + 1)), 0, size)
        contents[tuple(key.split("/"))] = Tensor(DTYPES["float32"], shape, data)
    bundle = formats.for_output(str(prefix), "tensorflow")
    target = bundle.target(str(prefix))
    export(target, lambda: bundle.create(target, contents))


def quietly(*command: object) -> float:
    return timed(lambda: subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True))


def with_data(work: Path, is_large: bool) -> Figures:
    shapes = bert_large()
    if is_large:
        shapes = {key: shape if key == EDITED else (shape[0] * 7, *shape[1:]) for key, shape in shapes.items()}
        shapes[LARGEST] = (1_250_000, 1024)
    write(prefix := work / "model.ckpt", shapes)
    yield "`ckptfs tensors`", median(ckptfs("tensors", prefix).seconds for _ in range(5))
    with Mount(prefix, work / "mnt") as mount:
        mnt, value = mount.point, np.ones(shapes[EDITED], "float32")

        def rename(old: str, new: str) -> float:
            return timed(lambda: (os.rename(mnt / "bert" / old, mnt / "bert" / new), mount.command("commit")))

        def replace(number: int) -> float:
            array = value * number
            return timed(lambda: (np.save(mnt / f"{EDITED}.npy", array), mount.command("commit")))

        yield "rename a scope and commit", median(rename(*pair) for pair in [("encoder", "x"), ("x", "encoder")] * 3)
        yield "replace a 16 MB tensor and commit", median(map(replace, range(5)))
        yield "`cp` the largest tensor in the mount", quietly("cp", mnt / f"{LARGEST}.npy", mnt / "copy.npy")
        yield "commit that", timed(lambda: mount.command("commit"))
        quietly("cmp", mnt / f"{LARGEST}.npy", mnt / "copy.npy")
        os.unlink(mnt / "copy.npy")
        yield "delete it and commit", timed(lambda: mount.command("commit"))
        yield "memory of the daemon", mount.peak_memory()
    yield "memory of `ckptfs check`", ckptfs("check", prefix).memory
    yield "memory of `ckptfs stats`", ckptfs("stats", prefix).memory


def with_tensors(work: Path, count: int) -> Figures:
    """The jobs on a mount that `many.py` leaves out. That one times listing, mounting, renaming and committing."""
    write(prefix := work / "model.ckpt", {f"net/block_{n // 100}/w{n % 100}": (4,) for n in range(count)})
    with Mount(prefix, work / "mnt") as mount:
        mnt = mount.point

        def one_edit(scope: str, number: int) -> float:
            return timed(lambda: np.save(mnt / f"{scope}/block_0/w{number}.npy", np.zeros(4, "float32")))

        yield "`ls -lR`", quietly("ls", "-lR", mnt)
        yield "one `np.save`, nothing else staged", median(one_edit("net", number) for number in range(50))
        os.rename(mnt / "net", mnt / "model")
        yield "one `np.save`, all tensors staged", median(one_edit("model", number) for number in range(50, 100))
        yield "`status`", timed((mnt / ".ckptfs/status").read_text)
        mount.command("commit")
        yield "`rm -r` of all tensors", quietly("rm", "-r", mnt / "model")
        agree("removing", os.listdir(mnt), [])
        yield "memory of the daemon", mount.peak_memory()


def compare(work: Path, measure: object, columns: Mapping[str, object]) -> None:
    results = []
    for number, argument in enumerate(columns.values()):
        results.append(dict(measure(work / str(number), argument)))
        for name in (str(number), "state"):
            shutil.rmtree(work / name, ignore_errors=True)
    heading("Job", *columns, "Growth")
    for job in results[0]:
        figures = [result[job] for result in results]
        cells = (f"{figure / 1e6:.0f} MB" if isinstance(figure, int) else duration(figure) for figure in figures)
        row(job, *cells, f"{figures[1] / figures[0]:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["data", "tensors"])
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    with work_directory(arguments.directory, 1e9 if arguments.only == "tensors" else 40e9) as work:
        print(machine())
        if arguments.only != "tensors":
            compare(work, with_data, {"1.3 GB": False, "13.5 GB, one tensor of 5.1 GB": True})
        if arguments.only != "data":
            compare(work, with_tensors, {"10,000 tensors": 10_000, "100,000 tensors": 100_000})


if __name__ == "__main__":
    main()
