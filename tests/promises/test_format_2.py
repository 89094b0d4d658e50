"""Recipes as format 2 of the stage keeps them must go on giving the same values. Never regenerate these."""

import json
from pathlib import Path

import numpy as np
import pytest

from ckptfs.stage.blobs import BlobStore
from ckptfs.stage.nodes import decode_node
from ckptfs.tensors.arrays import from_array, to_array

LINES = Path(__file__).with_name("format_2").joinpath("recipes.jsonl").read_text().splitlines()


@pytest.mark.parametrize("row", list(map(json.loads, LINES)))
def test_a_stored_recipe_gives_what_it_gave(row, tmp_path):
    base = dict.fromkeys("abcdefg", from_array(np.float32([[1, 2], [3, 4]])))
    array = to_array(decode_node(json.dumps(row["node"]), BlobStore(str(tmp_path))).value.tensor(base))
    assert (array.dtype.name, array.tolist()) == (row["dtype"], row["values"])
