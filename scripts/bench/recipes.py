"""cast, merge and merge-lora, from command to durable output, beside each peer. It checks that they agree."""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from scripts.bench.measure import CKPTFS, agree, duration, heading, machine, process, ratio_cells, row, work_directory

PEER = Path(__file__).with_name("recipes_peer.py")
WIDTH, INNER, VOCABULARY, RANK = 1024, 4096, 8000, 16
LINEAR = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
LINEAR |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}

# Job -> its model, its other input, and its peers.
TABLE = {
    "cast": ("float32", "float32", ["numpy", "torch"]),
    "cast-float16": ("float32", "float32", ["numpy", "torch"]),
    "merge": ("a", "b", ["numpy", "torch", "mergekit"]),
    "merge-lora": ("a", "lora", ["numpy", "torch", "peft"]),
}
# Of the fastest peer's time over ckptfs's.
REQUIRED, GOAL = 1, 2
MOST_MEMORY, MOST_STAGED = 200e6, 1e6


class Cost(NamedTuple):
    seconds: float
    processor: float
    memory: float


def write_inputs(work: Path, layers: int) -> None:
    """Two Llamas in bfloat16, an adapter of all their linear layers, and one of half the depth in float32."""
    random = np.random.default_rng(0)

    def write(name: str, stem: str, shapes: dict[str, tuple[int, ...]], dtype: type, config: dict[str, object]) -> None:
        (work / name).mkdir()
        tensors = {key: (random.standard_normal(shape, "float32") / 50).astype(dtype) for key, shape in shapes.items()}
        save_file(tensors, work / name / f"{stem}model.safetensors", {"format": "pt"})
        (work / name / f"{stem}config.json").write_text(json.dumps(config))

    for name, depth in (("a", layers), ("b", layers), ("float32", layers // 2)):
        shapes = {"model.norm.weight": (WIDTH,)}
        shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, WIDTH))
        layer = LINEAR | dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
        shapes |= {f"model.layers.{at}.{part}.weight": shape for at in range(depth) for part, shape in layer.items()}
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY}
        config |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": depth}
        write(name, "", shapes, np.float32 if name == "float32" else ml_dtypes.bfloat16, config)
    shapes = {
        f"base_model.model.model.layers.{at}.{part}.lora_{factor}.weight": shape
        for at in range(layers)
        for part, (outputs, inputs) in LINEAR.items()
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": list(LINEAR)}
    write("lora", "adapter_", shapes, np.float32, config)


def cost(*commands: list[object]) -> Cost:
    os.sync()
    np.ones(1 << 30, "uint8")  # has a virtual machine fetch idle memory back beforehand
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    runs = [process(*command) for command in commands]
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return Cost(sum(run.seconds for run in runs), used, max(run.memory for run in runs))


def ours(job: str, model: Path, other: Path, out: Path) -> tuple[Cost, int]:
    """With the bytes that were staged."""
    verb, dtype = ("cast", "float16") if job == "cast-float16" else (job, "bfloat16")
    edit = [CKPTFS, verb, model, *(["/", dtype] if verb == "cast" else [other])]
    spent = cost(edit, [CKPTFS, "commit", model, "--to", f"{out}/"])
    staged = sum(path.stat().st_size for path in Path(os.environ["CKPTFS_STATE_DIR"]).rglob("*") if path.is_file())
    shutil.rmtree(os.environ["CKPTFS_STATE_DIR"])
    return spent, staged


def theirs(peer: str, job: str, model: Path, other: Path, out: Path) -> Cost:
    command = [sys.executable, PEER, peer, job, model, other, out]
    if peer == "mergekit":
        models = [{"model": str(path), "parameters": {"weight": 1}} for path in (model, other)]
        (recipe := out.with_name("recipe.yml")).write_text(json.dumps({"merge_method": "linear", "models": models}))
        command = ["mergekit-yaml", recipe, out, "--no-copy-tokenizer"]
    return cost(command, ["sh", "-c", 'sync "$1"/* "$1"', "sh", out])


def is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Nearly all values are equal, and passing over those is much quicker."""
    differs = first != second
    return np.allclose(np.float32(first[differs]), np.float32(second[differs]), rtol=2**-7, atol=1e-7)


def agree_to_rounding(what: str, first: Path, second: Path) -> None:
    with safe_open(first / "model.safetensors", "np") as a, safe_open(next(second.glob("*.safetensors")), "np") as b:
        agree(what, keys := a.keys(), b.keys())
        agree(what, all(is_close(a.get_tensor(key), b.get_tensor(key)) for key in keys), True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__ + " mergekit is a peer if mergekit-yaml is on the PATH.")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of: {', '.join(TABLE)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=30, help="each is 34 MB")
    parser.add_argument("--directory", default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(TABLE):
        parser.error(f"no such job: {', '.join(unknown)}")
    with work_directory(arguments.directory, arguments.layers * 0.2e9) as work:
        write_inputs(work, arguments.layers)
        size = (work / "a/model.safetensors").stat().st_size
        print(f"{machine()}. {size / 1e6:,.0f} MB. Medians of {arguments.repeats}. Ratios are of times, over ckptfs's.")
        heading("Job", "By", "Time", "CPU time", "Peak memory", "Staged", "Ratio", "Required", "Goal")
        for job in arguments.jobs or TABLE:
            model, other, peers = TABLE[job]
            costs = defaultdict(list)
            for _ in range(arguments.repeats):
                spent, staged = ours(job, work / model, work / other, work / "ours")
                costs["ckptfs"].append(spent)
                for peer in (peer for peer in peers if peer != "mergekit" or shutil.which("mergekit-yaml")):
                    costs[peer].append(theirs(peer, job, work / model, work / other, work / "theirs"))
                    agree_to_rounding(f"{job} by {peer}", work / "ours", work / "theirs")
                    shutil.rmtree(work / "theirs")
                shutil.rmtree(work / "ours")
            medians = {name: Cost(*map(median, zip(*runs, strict=True))) for name, runs in costs.items()}
            for name, spent in medians.items():
                cells = [f"`{job}`", name, duration(spent.seconds), duration(spent.processor)]
                cells.append(f"{spent.memory / 1e6:,.0f} MB")
                if name == "ckptfs":
                    is_within = spent.memory < MOST_MEMORY and staged < MOST_STAGED
                    limits = f"{MOST_MEMORY / 1e6:g} MB; {MOST_STAGED / 1e6:g} MB" + ("" if is_within else " (missed)")
                    row(*cells, f"{staged / 1e3:,.0f} kB", "", limits, "")
                else:
                    ratio = spent.seconds / medians["ckptfs"].seconds
                    row(*cells, "", *ratio_cells(ratio, REQUIRED, GOAL))


if __name__ == "__main__":
    main()
