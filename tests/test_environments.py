"""Beside an old ml_dtypes, with what musl has, and on Windows. scripts/check-install.sh runs the lowest versions."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging import tags

import ckptfs
from ckptfs.errors import Unavailable
from ckptfs.tensors import convert
from ckptfs.tensors.dtypes import named

BIT_COUNTS = {"float8_e8m0fnu": 8, "float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
BIT_COUNTS |= {"int4": 4, "uint4": 4}
BIT_COUNTS |= {f"float8_{kind}": 8 for kind in ("e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz")}


@pytest.fixture
def remove_from_ml_dtypes(monkeypatch):
    def forget():
        convert.numpy_dtype.cache_clear()
        convert._widening_table.cache_clear()

    def remove(name):
        monkeypatch.delattr(ml_dtypes, name)
        forget()

    yield remove
    forget()


@pytest.mark.parametrize("name", BIT_COUNTS)
def test_a_type_that_ml_dtypes_lacks_has_the_same_values_and_is_never_rounded(name, remove_from_ml_dtypes):
    dtype, stored = named(name), np.arange(1 << BIT_COUNTS[name]).astype(np.uint8)
    expected = convert.widen(stored, dtype)
    remove_from_ml_dtypes(name)
    assert convert.widen(stored, dtype).tobytes() == expected.tobytes()
    assert convert.narrow_bytes(expected, dtype).tobytes() == stored.tobytes()
    for inexact in (np.float32([1, 1.01]), np.float64([1 + 2**-40]), np.int64([257])):
        with pytest.raises(Unavailable, match=f"rounding to {name} needs ml_dtypes 0.5"):
            convert.narrow_bytes(inexact, dtype)
    with pytest.raises(Unavailable, match=f"an array of {name} needs ml_dtypes 0.5"):
        convert.numpy_dtype(dtype)


def test_bfloat16_is_rounded_the_same_without_ml_dtypes(remove_from_ml_dtypes):
    random, dtype = np.random.default_rng(0), named("bfloat16")
    every = np.arange(1 << 16, dtype=np.uint32) << 16
    singles = np.concatenate([every, every | 0x8000, random.integers(1 << 32, size=9999, dtype=np.uint32)])
    inputs = [singles.view(np.float32), random.normal(size=999), random.integers(1 << 40, size=999), np.array([True])]
    expected = [convert.narrow(values, dtype).tobytes() for values in inputs]
    remove_from_ml_dtypes("bfloat16")
    assert [convert.narrow(values, dtype).tobytes() for values in inputs] == expected


@pytest.mark.parametrize("platform", ["musllinux_1_2_x86_64", "manylinux_2_28_x86_64"])
def test_only_musl_goes_without_what_has_no_wheel_there(monkeypatch, platform):
    monkeypatch.setattr(tags, "platform_tags", lambda: [platform, "linux_x86_64"])
    needed = set(ProjectMetadata(str(Path(__file__).parents[1]), PluginManager()).core.dependencies)
    names = {name.partition(">")[0] for name in needed} & {"fastcrc", "google-crc32c", "ml-dtypes", "numpy"}
    assert names == ({"fastcrc", "numpy"} if "musl" in platform else {"google-crc32c", "ml-dtypes", "numpy"})


def test_bfloat16_is_edited_and_checksummed_with_what_musl_has(tmp_path):
    ckptfs.create(model := tmp_path / "model.ckpt", {"w": np.array([1.5, -2], ml_dtypes.bfloat16)})
    script = f"""
import sys
sys.modules.update(ml_dtypes=None, google_crc32c=None)
import ckptfs, numpy
with ckptfs.open({str(model)!r}) as checkpoint:
    checkpoint.move("w", "moved")
    checkpoint["new"] = numpy.float32([1.001, 3])
    checkpoint.cast("new", "bfloat16")
    checkpoint.commit()
    checkpoint["moved"]
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "pip install 'ml_dtypes" in said.splitlines()[-1]
    with ckptfs.open(model) as checkpoint:  # google-crc32c verifies what fastcrc summed
        found = {path: (array.dtype.name, array.astype(float).tolist()) for path, array in checkpoint.items()}
    assert found == {"moved": ("bfloat16", [1.5, -2]), "new": ("bfloat16", [1, 3])}


def on_windows(code):
    prelude = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None); "
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)


def test_on_windows_the_program_says_one_line():
    done = on_windows("from ckptfs.cli.main import main")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("ckptfs: Windows is not supported")) == (2, True)


def test_on_windows_python_gets_the_same_cause():
    assert "Unavailable: Windows is not supported" in on_windows("import ckptfs; ckptfs.open").stderr
