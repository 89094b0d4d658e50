"""`mv` names what it moved, and never a wider scope."""

import numpy as np
import pytest

import ckptfs
from tests.support import cli


@pytest.mark.parametrize(
    ("source", "dest", "said"),
    [
        ("state_dict/head", "head", "state_dict/head/ -> head/ (2 tensors)"),
        ("encoder/layer/5", "decoder/layer/5", "encoder/layer/5/ -> decoder/layer/5/ (2 tensors)"),
        ("encoder", "decoder", "encoder/layer/ -> decoder/layer/ (3 tensors)"),
        ("state_dict/head/w", "w", "state_dict/head/w -> w"),
    ],
)
def test_the_scope_that_is_named_holds_only_what_moved(tmp_path, source, dest, said):
    names = "state_dict/head/w state_dict/head/b state_dict/w encoder/layer/5/w encoder/layer/5/b encoder/layer/4/w"
    path = ckptfs.create(tmp_path / "m.npz", dict.fromkeys(names.split(), np.ones(2)))
    assert cli.ok("mv", path, source, dest) == f"Moved {said}\n"
