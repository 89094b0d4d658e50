"""Run many commands on small checkpoints of each format, in the working directory.

It needs ckptfs with its extras, and no framework. The tests judge the results: this finds what a version lacks.
"""

import contextlib
import importlib
import io
import json
import shlex
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

import ckptfs
from ckptfs.cli.main import program, run

# Each runs on every format, with {} for the checkpoint.
COMMANDS = """
ls {} -l
tree {}
tensors {} --json
cat {} 'body/kernel[1:, ::2]'
info {}
parameters {}
stats {}
check {}
save {} head/bias bias.npy
load {} head/bias bias.npy
snapshot {} start
mv {} body backbone
rename {} backbone trunk
cp {} head/bias head/scale
set {} 'head/scale[1:]' 2
cast {} trunk/kernel float16
resize {} head/scale --axis 0 --size 6 --fill mean
transpose {} trunk/kernel
rm {} head/scale
undo {}
shell {} -c 'cd head; zero bias; ls'
status {}
commit {} --backup
rollback {}
check {}
merge {} train/model.ckpt-2 --method slerp
discard {}
"""


def say(line: str, status: int = 0) -> str:
    """What the command prints. It must end with this status."""
    printed = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        found = run(shlex.split(line))
    printed.seek(0)
    text = printed.read()
    assert found == status, f"ckptfs {line} ended with {found}:\n{text}"
    return text


def usage() -> None:
    assert "Usage:" in say("", 2)
    for name in program.list_commands(None):
        assert "Usage:" in say(f"{name} --help")
    assert "--help" in say("ls --no-such-option", 2)
    assert "--help" in say("zero train", 2)
    assert "ckptfs" in say("completion bash")


def formats() -> None:
    for step in (1, 2):
        values = np.arange(16, dtype="float32").reshape(4, 4) + step
        ckptfs.create(f"train/model.ckpt-{step}", {"body/kernel": values, "head/bias": values[0]})
    for name in ("model.ckpt", "model.safetensors", "model.pt", "model.npz"):
        say(f"convert train/model.ckpt-1 {name}")
        for line in COMMANDS.strip().splitlines():
            say(line.format(name))
        say(f"diff {name} train/model.ckpt-1")
    say("diff train/model.ckpt-1 train/model.ckpt-2", 1)
    say("plot train body/kernel -o kernel.png")
    say("steps train --track head/bias -o bias.png")
    say("average train --last 2 --to mean/model.ckpt")
    say("gc train --keep-last 1 --apply")


def dtypes() -> None:
    ckptfs.create("small.safetensors", {"w": np.array([1.5, -2], ml_dtypes.bfloat16)})
    say("cast small.safetensors w float8_e4m3fn")
    say("commit small.safetensors")
    assert ckptfs.open("small.safetensors")["w"].astype("float32").tolist() == [1.5, -2]

    ckptfs.create("nibbles/model.ckpt", {"w": np.array([1, -7, -1])})
    say("cast nibbles w int4")
    say("commit nibbles")
    assert ckptfs.open("nibbles")["w"].tobytes() == bytes([1, 9, 15])

    # ml_dtypes has this type only since 0.5.
    header = json.dumps({"scale": {"dtype": "F8_E8M0", "shape": [2], "data_offsets": [0, 2]}}).encode()
    new = Path("new.safetensors")
    new.write_bytes(struct.pack("<Q", len(header)) + header + bytes([127, 130]))
    assert "float8_e8m0fnu" in say(f"ls {new} -l")
    assert "8" in say(f"cat {new} scale")
    for line in ("stats {}", "mv {} scale s", "save {} s s.npy", "load {} t s.npy", "commit {}", "check {}"):
        say(line.format(new))
    assert new.read_bytes().endswith(bytes([127, 130] * 2))


def extras() -> None:
    import gguf

    writer = gguf.GGUFWriter("model.gguf", "other")
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("w", gguf.quantize(np.full((2, 32), 127, "float32"), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "127" in say("stats model.gguf")

    # The stores' modules import their libraries' names at the top.
    for module in Path(ckptfs.__file__).parent.glob("storage/remote/[a-z]*.py"):
        importlib.import_module(f"ckptfs.storage.remote.{module.stem}")


if __name__ == "__main__":
    for part in (usage, formats, dtypes, extras):
        part()
