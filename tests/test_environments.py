"""Beside an old ml_dtypes, and on Windows. scripts/check-install.sh runs the real lowest versions."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from ckptfs.errors import Unavailable
from ckptfs.tensors import convert
from ckptfs.tensors.dtypes import named

BIT_COUNTS = {"float8_e8m0fnu": 8, "float6_e2m3fn": 6, "float6_e3m2fn": 6, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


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


def on_windows(code):
    prelude = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None); "
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)


def test_on_windows_the_program_says_one_line():
    done = on_windows("from ckptfs.cli.main import main")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("ckptfs: Windows is not supported")) == (2, True)


def test_on_windows_python_gets_the_same_cause():
    assert "Unavailable: Windows is not supported" in on_windows("import ckptfs; ckptfs.open").stderr
