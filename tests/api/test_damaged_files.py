"""A script can catch a file that is cut short as Damaged, and tell it from one that ckptfs only does not read."""

import os

import pytest

import ckptfs
from ckptfs.tensors import limits
from tests.support import staging
from tests.support.kinds import KINDS, every_kind


@every_kind
@pytest.mark.parametrize("share", [0, 0.5, 0.9])
def test_a_truncated_checkpoint_is_damaged(tmp_path, kind, share):
    with ckptfs.open(target := kind.save(tmp_path, staging.values())) as ck:
        anchor = ck.info()["files"][0]
    os.truncate(anchor["path"], int(anchor["bytes"] * share))
    with pytest.raises(ckptfs.Damaged), ckptfs.open(target) as ck:
        dict(ck)


def test_what_is_foreign_or_past_a_limit_is_not_damaged(tmp_path, monkeypatch):
    (notes := tmp_path / "notes.pt").write_text("not a checkpoint")
    sound = KINDS["safetensors"].save(tmp_path / "run", staging.values())
    monkeypatch.setattr(limits, "RANK", 0)
    for path in (notes, sound):
        with pytest.raises(ckptfs.CkptfsError) as raised:
            ckptfs.open(path)
        assert not isinstance(raised.value, ckptfs.Damaged)
