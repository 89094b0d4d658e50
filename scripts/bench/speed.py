"""Each job with ckptfs and with its peer, turn about in one run. It checks that they agree, and prints medians."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

import ckptfs as api
from scripts.bench.measure import (
    Mount,
    agree,
    ckptfs,
    duration,
    heading,
    into_page_cache,
    machine,
    process,
    ratio_cells,
    row,
    work_directory,
)
from scripts.bench.measure import timed_with_memory_at_hand as timed
from scripts.bench.model import bert_large
from tests.support import tf_oracle
from tests.support.mounting import reads_directly

PEER = Path(__file__).with_name("peer.py")
REPLACED = "bert/encoder/layer_7/intermediate/dense/kernel"

# The seconds that ckptfs and its peer took.
Times = tuple[float, float]


def stored(prefix: object) -> Callable[[str], np.ndarray]:
    return tf_oracle.tensorflow().train.load_checkpoint(str(prefix)).get_tensor


def keys_of(prefix: object) -> list[str]:
    return sorted(name for name, _ in tf_oracle.tensorflow().train.list_variables(str(prefix)))


def agree_on_values(what: str, keys: list[str], first: Callable, second: Callable) -> None:
    agree(what, [key for key in keys if not np.array_equal(first(key), second(key))], [])


def read_all(keys: list[str], read: Callable[[str], object]) -> float:
    return timed(lambda: [read(key) is None for key in keys])


class Jobs:
    def __init__(self, work: Path) -> None:
        from safetensors.numpy import save_file

        self.work, self.prefix = work, work / "bert/model.ckpt"
        random = np.random.default_rng(0)
        tensors = {key: random.standard_normal(shape, "float32") for key, shape in bert_large().items()}
        self.keys = sorted(tensors)
        tf_oracle.save(self.prefix, tensors)
        save_file(tensors, work / "bert.safetensors")
        for key, array in tensors.items():
            (work / "plain" / key).parent.mkdir(parents=True, exist_ok=True)
            np.save(work / f"plain/{key}.npy", array)
        self.other = tf_oracle.save(work / "other/model.ckpt", tensors | {REPLACED: -tensors[REPLACED]})
        self.memory: dict[str, int] = {}

    def run(self, method: str) -> Times:
        into_page_cache(self.prefix.parent, self.work / "other", self.work / "bert.safetensors")
        return getattr(self, method)()

    def note_memory(self, what: str, size: int) -> None:
        self.memory[what] = max(self.memory.get(what, 0), size)

    def command(self, *words: object, status: int = 0) -> tuple[float, str]:
        run = ckptfs(*words, status=status)
        self.note_memory(f"`ckptfs {words[0]}`", run.memory)
        return run.seconds, run.output

    def peer(self, *words: object) -> tuple[float, str]:
        run = process(sys.executable, PEER, *words)
        self.note_memory(f"TensorFlow script: {words[0]}", run.memory)
        return run.seconds, run.output

    def scratch(self) -> Path:
        """An empty directory. Nothing of an earlier job is still on its way to the disk."""
        shutil.rmtree(self.work / "scratch", ignore_errors=True)
        (self.work / "scratch").mkdir()
        os.sync()
        return self.work / "scratch"

    def edited_on_a_mount(self, edit: Callable[[Path], object]) -> tuple[float, Path]:
        """The time to edit and commit a fresh copy, and that copy."""
        copy = Path(shutil.copytree(self.prefix.parent, self.scratch() / "copy"))
        os.sync()
        with Mount(copy, self.work / "mnt") as mount:
            seconds = timed(lambda: (edit(mount.point), mount.command("commit")))
            self.note_memory("the daemon", mount.peak_memory())
        return seconds, copy / self.prefix.name

    def beside_script(self, edit: Callable[[Path], object], job: str, *arguments: str) -> Times:
        ours, result = self.edited_on_a_mount(edit)
        theirs, _ = self.peer(job, self.prefix, out := self.work / "scratch/out", *arguments)
        agree(job, keys_of(result), keys_of(out))
        agree_on_values(job, keys_of(out), stored(result), stored(out))
        return ours, theirs

    def tensors(self) -> Times:
        (ours, listed), (theirs, names) = self.command("tensors", self.prefix), self.peer("list", self.prefix)
        agree("listing", sorted(line.split("\t")[0] for line in listed.splitlines()), names.split())
        return ours, theirs

    def mount(self) -> Times:
        theirs, names = self.peer("list", self.prefix)
        with Mount(self.prefix, self.work / "mnt") as mount:
            found = sorted(str(path.relative_to(mount.point))[:-4] for path in mount.point.rglob("*.npy"))
        agree("mounting", found, names.split())
        return mount.seconds, theirs

    def rename(self) -> Times:
        return self.beside_script(lambda mnt: os.rename(mnt / "bert/encoder", mnt / "bert/backbone"), "rename")

    def replace(self) -> Times:
        value = -stored(self.prefix)(REPLACED)
        return self.beside_script(lambda mnt: np.save(mnt / f"{REPLACED}.npy", value), "replace", REPLACED)

    def delete(self) -> Times:
        ours, result = self.edited_on_a_mount(lambda mnt: os.unlink(mnt / f"{REPLACED}.npy"))
        agree("deleting", keys_of(result), [key for key in self.keys if key != REPLACED])
        agree_on_values("deleting", keys_of(result), stored(result), stored(self.prefix))
        script = ["sh", "-c", 'cp "$1" "$2" && sync "$2"', "sh", f"{self.prefix}.data-00000-of-00001"]
        target = self.scratch() / "data"
        return ours, timed(lambda: subprocess.run([*script, target], check=True))

    def loads(self) -> tuple[float, float]:
        """The first and the second time through every file of a new mount."""
        with Mount(self.prefix, self.work / "mnt") as mount:

            def load(key: str) -> np.ndarray:
                return np.load(mount.point / f"{key}.npy")

            times = read_all(self.keys, load), read_all(self.keys, load)
            agree_on_values("loading", self.keys, load, stored(self.prefix))
            self.note_memory("the daemon", mount.peak_memory())
        return times

    def first_load(self) -> Times:
        return self.loads()[0], read_all(self.keys, stored(self.prefix))

    def first_map(self) -> Times:
        read = stored(self.prefix)
        with Mount(self.prefix, self.work / "mnt") as mount:
            mine, theirs = {}, {}

            def touch(array: np.ndarray) -> float:
                return float(array.reshape(-1)[::1024].sum())  # a value of every page

            ours = read_all(self.keys, lambda key: mine.update({key: touch(np.load(mount.point / f"{key}.npy", "r"))}))
        times = ours, read_all(self.keys, lambda key: theirs.update({key: touch(read(key))}))
        agree("mapping", mine, theirs)
        return times

    def second_load(self) -> Times:
        def load_plain() -> float:
            return read_all(self.keys, lambda key: np.load(self.work / f"plain/{key}.npy"))

        ours = self.loads()[1]
        load_plain()
        return ours, load_plain()

    def save(self) -> Times:
        values = {key: -stored(self.prefix)(key) for key in self.keys}

        def save_all(directory: Path) -> float:
            os.sync()
            return timed(lambda: [np.save(directory / f"{key}.npy", value) for key, value in values.items()])

        plain = self.scratch()
        for key in self.keys:
            (plain / key).parent.mkdir(parents=True, exist_ok=True)
        theirs = save_all(plain)
        self.scratch()
        with Mount(self.prefix, self.work / "mnt") as mount:
            ours = save_all(mount.point)
            agree_on_values("saving", self.keys, lambda key: np.load(mount.point / f"{key}.npy"), values.get)
            self.note_memory("the daemon", mount.peak_memory())
            mount.command("discard\ncommit")
        return ours, theirs

    def api(self) -> Times:
        def ours() -> None:
            with api.open(self.prefix) as checkpoint:
                for key in self.keys:
                    checkpoint[key]

        times = timed(ours), read_all(self.keys, stored(self.prefix))
        with api.open(self.prefix) as checkpoint:
            agree_on_values("the API", self.keys, checkpoint.__getitem__, stored(self.prefix))
        return times

    def api_safetensors(self) -> Times:
        from safetensors.numpy import load_file

        path, mine, theirs = self.work / "bert.safetensors", {}, {}

        def ours() -> None:
            with api.open(path) as checkpoint:
                mine.update(checkpoint.items())

        times = timed(ours), timed(lambda: theirs.update(load_file(path)))
        agree_on_values("the API", self.keys, mine.get, theirs.get)
        return times

    def check(self) -> Times:
        read, bad = stored(self.prefix), []
        theirs = timed(lambda: bad.extend(key for key in self.keys if not np.isfinite(read(key)).all()))
        return self.command("check", self.prefix, status=int(bool(bad)))[0], theirs

    def diff(self) -> Times:
        first, second, largest = stored(self.prefix), stored(self.other), {}

        def compare() -> None:
            for key in self.keys:
                if not np.array_equal(a := first(key), b := second(key)):
                    largest[key] = np.abs(a - b).max()

        theirs = timed(compare)
        ours, report = self.command("diff", self.prefix, self.other, "--json", status=1)
        agree("diff", [key for key in self.keys if f'"{key}"' in report], list(largest))
        return ours, theirs

    def stats(self) -> Times:
        read, expected = stored(self.prefix), {}

        def summarise() -> None:
            for key in self.keys:
                array = read(key)
                moments = array.mean(dtype="float64"), array.std(dtype="float64")
                counts = np.count_nonzero(array), np.isnan(array).sum(), np.isinf(array).sum()
                expected[key] = (array.min(), array.max(), *moments), (np.linalg.norm(array), array.argmax(), counts)

        theirs = timed(summarise)
        ours, report = self.command("stats", self.prefix, "--json")
        found = {row["path"]: [row[name] for name in ("min", "max", "mean", "std")] for row in json.loads(report)}
        agree("stats", [key for key in self.keys if not np.allclose(found[key], expected[key][0])], [])
        return ours, theirs


# Method, and how the mount must read -> job, peer, the ratio that is required, and the goal.
TABLE = {
    "tensors": ("`ckptfs tensors`, whole process", "a script calling `list_variables`", 30, 60),
    "mount": ("mount until ready", "the same script", 6, 15),
    "rename": ("rename a scope and commit", "a script that reads all and calls SaveV2", 50, 500),
    "replace": ("replace a 16 MB tensor and commit", "the same script", 50, 200),
    "delete": ("delete a tensor and commit", "`cp` and `sync` of the data file", 0.75, 1),
    "first_load:direct": ("first `np.load` of every file, with direct reads", "`get_tensor`", 0.8, 1.3),
    "first_load:cached": ("the same, through the page cache", "`get_tensor`", 0.5, 1),
    "first_map": ("the same, by a map", "`get_tensor`", None, None),
    "second_load:direct": ("second `np.load`, with direct reads", "plain `.npy` files", 0.4, 0.75),
    "second_load:cached": ("the same, through the page cache", "plain `.npy` files", 0.4, 0.75),
    "save": ("`np.save` of every file", "plain `.npy` files", 0.3, 0.7),
    "api": ("every tensor by the Python API", "`get_tensor`", 1.2, 3),
    "api_safetensors": ("the same, from safetensors", "`load_file`", 0.9, 1.2),
    "check": ("`ckptfs check`, whole process", "NumPy over `get_tensor`, without imports", 1, 2),
    "diff": ("`ckptfs diff`, whole process", "the same", 1, 2),
    "stats": ("`ckptfs stats`, whole process", "the same", 1, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of: {', '.join(TABLE)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    parser.add_argument("--libfuse", help="a second libfuse, as direct reads need 3.16 and the page cache an older one")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(TABLE):
        parser.error(f"no such job: {', '.join(unknown)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    libraries = [{"FUSE_LIBRARY_PATH": arguments.libfuse}, {}] if arguments.libfuse else [{}]
    environments = {"direct" if reads_directly(library) else "cached": library for library in libraries} | {"": {}}
    with work_directory(arguments.directory, 10e9) as work:
        jobs = Jobs(work)
        print(f"{machine()}. Medians of {arguments.repeats}. The ratio is the peer's time over ckptfs's.")
        heading("Job", "ckptfs", "Peer", "Its time", "Ratio", "Required", "Goal")
        for name in arguments.jobs or TABLE:
            job, peer, required, goal = TABLE[name]
            method, _, reads = name.partition(":")
            if reads not in environments:
                row(job, "not measured: it needs another libfuse", peer, "", "", required, goal)
                continue
            jobs.scratch()
            with mock.patch.dict(os.environ, environments[reads]):
                runs = [jobs.run(method) for _ in range(arguments.repeats)]
            ours, theirs = map(median, zip(*runs, strict=True))
            row(job, duration(ours), peer, duration(theirs), *ratio_cells(theirs / ours, required, goal))
        heading("Process", "Peak memory")
        for what, size in jobs.memory.items():
            row(what, f"{size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
