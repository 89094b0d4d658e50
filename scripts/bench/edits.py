"""A small edit of a large file, from the command to durable, beside a script that loads, saves and syncs it."""

import argparse
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from sys import executable

import numpy as np

from scripts.bench.measure import agree, ckptfs, duration, heading, machine, process, ratio_cells, row, work_directory
from scripts.bench.model import bert_large
from tests.support import filesystems
from tests.support.kinds import KINDS

PEER = Path(__file__).with_name("edits_peer.py")
CHANGED = "encoder/layer_7/intermediate/dense/kernel"
FORMATS = {"safetensors": "safetensors", "pytorch": "PyTorch", "gguf": "GGUF", "npz": "npz"}
JOBS = {"rename": "rename", "replace": "a 16 MB value"}
# How the commit is made -> its title, the ratio that is required for safetensors, and the goal.
WAYS = {"rewrite": ("a full rewrite", 1, 1.5), "reflinks": ("reflinks, on XFS", 6, 20), "patch": ("`--patch`", 6, 20)}
PATCHED = ("safetensors", "gguf")


def model(shrink: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    # GGUF allows a name 63 bytes.
    shapes = {path.removeprefix("bert/"): shape for path, shape in bert_large().items()}
    return {path: random.random((max(n // shrink, 1), *rest), "float32") for path, (n, *rest) in shapes.items()}


class Pair:
    """Two copies of a file: one that ckptfs edits, and one that the peer does."""

    def __init__(self, directory: Path, format_name: str, tensors: dict[str, np.ndarray], flags: str) -> None:
        self.kind, self.directory, self.flags = KINDS[format_name], directory, flags
        self.ours, self.theirs = (self.kind.save(directory / side, tensors) for side in ("ours", "theirs"))
        self.name, self.value = CHANGED, tensors[CHANGED]

    def rename(self) -> tuple[float, float]:
        old, self.name = self.name, self.name + "_2"
        keys = (path.replace("/", self.kind.separator) for path in (old, self.name))
        return self.both(f"mv {old} {self.name}", "rename", *keys)

    def replace(self) -> tuple[float, float]:
        self.value = self.value + 1
        np.save(file := self.directory / "value.npy", self.value)
        key = self.name.replace("/", self.kind.separator)
        return self.both(f"load {self.name} {shlex.quote(str(file))}", "replace", key, file)

    def both(self, line: str, *words: object) -> tuple[float, float]:
        warm(self.ours)
        ours = ckptfs("shell", self.ours, "-c", f"{line}; commit {self.flags}").seconds
        warm(self.theirs)
        return ours, process(executable, PEER, self.theirs, *words).seconds

    def check(self) -> None:
        ours, theirs = self.kind.load(self.ours), self.kind.load(self.theirs)
        agree("the edits", sorted(ours), sorted(theirs))
        agree("the edits", [path for path in ours if not np.array_equal(ours[path], theirs[path])], [])


def warm(path: str) -> None:
    """Each side starts with an idle disk and its file in the page cache."""
    os.sync()
    with open(path, "rb") as file:
        while file.read(1 << 20):
            pass
    np.ones(2 * os.path.getsize(path), "uint8")  # a virtual machine takes idle memory back from its host slowly


@contextmanager
def place_for(way: str, work: Path, shrink: int) -> Iterator[Path]:
    if way == "reflinks":
        with filesystems.xfs(work / "xfs", (300 << 20) + (6 << 30) // shrink) as point:
            yield point
    else:
        yield work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's 1.3 GB by this")
    parser.add_argument(
        "--directory", default=tempfile.gettempdir(), help="on the disk to measure, one without reflinks"
    )
    arguments = parser.parse_args()
    if "reflinks" in arguments.ways and (os.geteuid() or not shutil.which("mkfs.xfs")):
        print("Reflinks are left out: mounting an XFS image takes root and xfsprogs.")
        arguments.ways.remove("reflinks")
    tensors = model(arguments.shrink)
    print(f"{machine()}. Medians of {arguments.repeats}. The ratio is the peer's time over that of ckptfs.")
    heading("Format", "Edit", "By", "ckptfs", "Load, save and sync", "Ratio", "Required", "Goal")
    with work_directory(os.path.abspath(arguments.directory), 7e9 / arguments.shrink) as work:
        for way in arguments.ways:
            with place_for(way, work, arguments.shrink) as place:
                for name in arguments.formats:
                    if way == "patch" and name not in PATCHED:
                        continue
                    pair = Pair(place / way / name, name, tensors, "--patch" if way == "patch" else "")
                    report(pair, name, way, arguments.repeats)
                    pair.check()
                    shutil.rmtree(pair.directory)


def report(pair: Pair, name: str, way: str, repeats: int) -> None:
    title, *targets = WAYS[way]
    has_targets = name == "safetensors"
    for job in JOBS if has_targets else ["rename"]:
        ours, theirs = map(median, zip(*(getattr(pair, job)() for _ in range(repeats)), strict=True))
        ratio = ratio_cells(theirs / ours, *(targets if has_targets else (None, None)))
        row(FORMATS[name], JOBS[job], title, duration(ours), duration(theirs), *ratio)


if __name__ == "__main__":
    main()
