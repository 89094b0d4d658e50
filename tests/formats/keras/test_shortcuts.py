"""The short ways through an HDF5 file give what the library and the general code do."""

import io
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.formats.discovery.locate import locate_directly, open_checkpoint
from ckptfs.formats.keras.checkpoint import KerasCheckpoint
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.keras.plain_objects import PlainObjects
from ckptfs.tensors.changes import Change
from ckptfs.tensors.ranges import Memory

KEYS = ["net/a/w", "net/a/.hidden", "net/b/vars/0", "net/b/w", "head/w", "lone"]


def listing(data):
    hdf5 = Hdf5File(Memory(data), "m.h5", probes=False)
    return [key for key, _ in hdf5.datasets()], list(hdf5.names.groups.items())


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sets(st.sampled_from([*"abcdefghé", "w" * 90]), max_size=10), min_size=1, max_size=6))
def test_groups_that_look_alike_are_listed_as_the_library_lists_them(groups):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        for number, names in enumerate(groups * 2):
            file.create_group(f"net/{number}").update({name: np.float32([number]) for name in sorted(names)})
    with mock.patch.object(PlainObjects, "at", return_value=None):
        expected = listing(buffer.getvalue())
    assert listing(buffer.getvalue()) == expected


@pytest.mark.parametrize(
    ("old", "new", "is_short"),
    [
        ("net", "trunk", True),
        ("net/a", "net/c", True),
        ("net/b/vars", "net/b/other", True),
        ("net/a", "net/empty", False),
        ("net", "lone", False),
        ("net/a", "head/a", False),
    ],
)
def test_a_renamed_group_gives_the_review_and_the_links_of_a_full_plan(tmp_path, old, new, is_short):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.update({key: np.float32([1]) for key in KEYS})
        file.create_group("net/empty")
    checkpoint = open_checkpoint(locate_directly(str(path)))
    inside = {path: tensor for path, tensor in checkpoint.tensors.items() if path.startswith(f"{old}/")}
    changes = [Change("renamed", new + path[len(old) :], path, tensor) for path, tensor in inside.items()]
    assert bool(checkpoint._renamed_group(changes)) == is_short
    with mock.patch.object(KerasCheckpoint, "_renamed_group", return_value=None):
        expected = checkpoint.review(changes), checkpoint._links_to_move(changes)
    assert (checkpoint.review(changes), checkpoint._links_to_move(changes)) == expected
