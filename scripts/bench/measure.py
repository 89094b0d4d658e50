"""Timing, peak memory, and mounts for the benchmarks."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.mounting import daemon_pid

CKPTFS = str(Path(sys.executable).with_name("ckptfs"))

# A child inherits its parent's peak memory, so a small process starts the one that is measured.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024, os.waitstatus_to_exitcode(status), file=sys.stderr)
"""


class Run(NamedTuple):
    seconds: float
    memory: int
    output: str


def process(*command: object, status: int = 0) -> Run:
    result = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)], capture_output=True, text=True, check=True
    )
    seconds, memory, code = result.stderr.splitlines()[-1].split()
    if int(code) != status:
        raise RuntimeError(f"{command} exited with {code}: {result.stderr}")
    return Run(float(seconds), int(memory), result.stdout)


def ckptfs(*words: object, status: int = 0) -> Run:
    return process(CKPTFS, *words, status=status)


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def timed_with_memory_at_hand(action: Callable[[], object]) -> float:
    """A virtual machine hands idle memory back to its host, and whichever side came first would pay to fetch it."""
    np.ones(3 << 30, "uint8")
    return timed(action)


def into_page_cache(*paths: Path) -> None:
    """Files, or all under directories. A virtual machine may drop pages that have been idle for a minute."""
    for file in (file for path in paths for file in (path, *path.rglob("*")) if file.is_file()):
        with open(file, "rb", buffering=0) as opened:
            while opened.read(1 << 20):
                pass


def agree(what: str, first: object, second: object) -> None:
    if first != second:
        raise RuntimeError(f"the results of {what} differ")


class Mount:
    def __init__(self, checkpoint: object, point: Path) -> None:
        self.point = point
        self.seconds = ckptfs("mount", checkpoint, point).seconds

    def command(self, line: str) -> None:
        (self.point / ".ckptfs/control").write_text(line)

    def peak_memory(self) -> int:
        status = Path(f"/proc/{daemon_pid(self.point)}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    def __enter__(self) -> "Mount":
        return self

    def __exit__(self, *_: object) -> None:
        ckptfs("umount", self.point)


@contextmanager
def work_directory(parent: str, needed: float) -> Iterator[Path]:
    """It holds the stages too, and is deleted afterwards."""
    if shutil.disk_usage(parent).free < needed:
        sys.exit(f"{parent}: the benchmark needs {needed / 1e9:.0f} GB. Choose another place with --directory")
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=parent) as name:
        os.environ["CKPTFS_STATE_DIR"] = os.path.join(name, "state")
        yield Path(name)


def machine() -> str:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{os.cpu_count()} cores ({processor or platform.machine()})"
    return f"{cores}, {memory:.0f} GiB, Python {platform.python_version()}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def ratio_cells(ratio: float, *targets: float | None) -> list[str]:
    marks = (f"{target:g}" + (" (missed)" if ratio < target else "") if target else "" for target in targets)
    return [f"{ratio:.3g}", *marks]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
