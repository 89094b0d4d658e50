"""Listing PyTorch distributed, Orbax and GGUF, and converting the first, beside each format's own library."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from scripts.bench.measure import (
    Run,
    agree,
    ckptfs,
    duration,
    heading,
    machine,
    process,
    ratio_cells,
    row,
    work_directory,
)
from scripts.bench.model import bert_large
from tests.support import dcp_oracle, gguf_oracle, jax_oracle

PEER = Path(__file__).with_name("formats_peer.py")
# The required ratio and the goal.
LISTING, CONVERTING = (5, 20), (1, 2)
MOST_MEMORY = 200e6
# As many as Llama 3 has. A GGUF model carries its tokenizer in its header.
TOKENS = 128_256
# By the name of each checkpoint, which is also the peer's job: the format, and what the peer calls.
FORMATS = {
    "dcp": ("PyTorch distributed", "`read_metadata`"),
    "orbax": ("Orbax", "`restore`"),
    "gguf": ("GGUF", "`GGUFReader`"),
}


def save_models(work: Path, shrink: int) -> None:
    random = np.random.default_rng(0)
    shapes = {path: (max(shape[0] // shrink, 1), *shape[1:]) for path, shape in bert_large().items()}
    by_path = {path: random.random(shape, "float32") for path, shape in shapes.items()}
    by_key = {path.replace("/", "."): value for path, value in by_path.items()}
    tokens = [f"token{number}" for number in range(TOKENS // shrink)]
    dcp_oracle.save(work / "model.dcp", by_key)
    jax_oracle.save_orbax(work / "model.orbax", by_path)
    # GGUF allows a name 63 bytes.
    short = {key.removeprefix("bert."): value for key, value in by_key.items()}
    gguf_oracle.save(work / "model.gguf", short, lambda writer: writer.add_token_list(tokens))


def listing(work: Path, name: str) -> tuple[Run, Run]:
    path = work / f"model.{name}"
    ours, theirs = ckptfs("tensors", path, "--json"), process(sys.executable, PEER, name, path)
    paths = sorted(tensor["path"] for tensor in json.loads(ours.output))
    agree(f"listing {name}", paths, sorted(theirs.output.replace(".", "/").split()))
    return ours, theirs


def converting(work: Path) -> tuple[Run, Run]:
    import torch
    from safetensors import safe_open

    source, our_file, their_file = work / "model.dcp", work / "out.safetensors", work / "out.pt"
    os.sync()
    ours = ckptfs("convert", source, our_file)
    theirs = process(sys.executable, PEER, "convert", source, their_file)
    expected = torch.load(their_file, mmap=True)
    with safe_open(our_file, "pt") as found:
        agree("converting", sorted(found.keys()), sorted(expected))
        agree("converting", [key for key, value in expected.items() if not found.get_tensor(key).equal(value)], [])
    our_file.unlink()
    their_file.unlink()
    return ours, theirs


def report(job: str, peer: str, runs: Sequence[tuple[Run, Run]], targets: tuple[int, int]) -> None:
    sides = list(zip(*runs, strict=True))
    ours, theirs = (median(run.seconds for run in side) for side in sides)
    our_peak, their_peak = (max(run.memory for run in side) for side in sides)
    peaks = (
        f"{our_peak / 1e6:,.0f} MB" + (" (missed)" if our_peak >= MOST_MEMORY else ""),
        f"{their_peak / 1e6:,.0f} MB",
    )
    row(job, duration(ours), peer, duration(theirs), *ratio_cells(theirs / ours, *targets), *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's 1.3 GB by this")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    repeats = range(arguments.repeats)
    with work_directory(os.path.abspath(arguments.directory), 7e9 / arguments.shrink) as work:
        save_models(work, arguments.shrink)
        os.sync()
        print(f"{machine()}. Medians of {arguments.repeats}. The ratio is the peer's time over that of ckptfs.")
        heading("Job", "ckptfs", "Peer", "Its time", "Ratio", "Required", "Goal", "Peak", "The peer's peak")
        for name, (title, peer) in FORMATS.items():
            report(f"List {title}", peer, [listing(work, name) for _ in repeats], LISTING)
        runs = [converting(work) for _ in repeats]
        report("Convert PyTorch distributed to safetensors", "`dcp_to_torch_save`", runs, CONVERTING)


if __name__ == "__main__":
    main()
