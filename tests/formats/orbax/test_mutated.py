"""Damaged Orbax files give ckptfs's own errors, and nothing else."""

import struct
from contextlib import suppress
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs import CkptfsError, formats
from tests.support import cli
from tests.support.jax_oracle import orbax, save_tree
from tests.support.mutations import MUTATIONS, mutated


def resealed(data):
    """An OCDBT frame with a true length and checksum, so that its body is parsed."""
    data = data[:4] + struct.pack("<Q", len(data)) + data[12:-4]
    return data + struct.pack("<I", google_crc32c.value(data))


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False, "use_zarr3": True}], ids=["OCDBT", "files"])
def test_mutated_files_are_read_or_refused(tmp_path, options):
    orbax()
    import jax

    tree = {"a": jax.numpy.ones((4, 3)), "l": [np.random.default_rng(0).random(300)], "s": "text"}
    path = save_tree(tmp_path / "ck", tree, **options)
    cli.ok("cp", path, "a", "b")
    cli.ok("commit", path)  # ckptfs does not compress the nodes that it writes
    files = sorted(file for file in Path(path).rglob("*") if file.is_file())

    @settings(max_examples=250, deadline=None, derandomize=True)
    @given(st.sampled_from(files), MUTATIONS)
    def check(file, mutations):
        sound = file.read_bytes()
        data = mutated(sound, mutations)
        file.write_bytes(resealed(data) if sound.startswith(b"\x0c\xdb") else data)
        try:
            with suppress(CkptfsError):
                checkpoint = formats.open_checkpoint(formats.locate(path))
                checkpoint.findings(), checkpoint.metadata()
                for tensor in checkpoint.tensors.values():
                    assert len(tensor.data.read(0, 1 << 16)) == min(tensor.nbytes, 1 << 16)
                checkpoint.write(checkpoint.review([]).changes, None, True)
        finally:
            file.write_bytes(sound)

    check()
