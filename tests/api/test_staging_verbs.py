import inspect
import re

import numpy as np
import pytest

import ckptfs
from tests.support import docs

METHODS = {name: method for name, method in vars(ckptfs.Checkpoint).items() if callable(method) and name[0] != "_"}


@pytest.fixture
def ck(tmp_path):
    tensors = {"dense/kernel": np.ones(3, "f"), "dense/kernel/Adam": np.ones(3, "f"), "head/bias": np.ones(2, "f")}
    with ckptfs.open(ckptfs.create(tmp_path / "model.ckpt", tensors)) as opened:
        yield opened
        opened.discard()


def test_every_method_is_defined_in_the_class_and_documented():
    assert [name for name, method in METHODS.items() if method.__qualname__ != f"Checkpoint.{name}"] == []
    assert [name for name, method in METHODS.items() if not method.__doc__] == []


def test_undo_takes_back_one_edit_at_a_time(ck):
    ck["head/bias"] = [2, 2]
    ck["head/bias"] = [3, 3]
    assert ck.undo() == {"paths": ["head/bias"]}
    assert ck["head/bias"].tolist() == [2, 2]
    ck.undo()
    assert ck.changes() == []
    with pytest.raises(ckptfs.CkptfsError, match="nothing to undo"):
        ck.undo()


def test_a_frozen_tensor_refuses_edits_until_it_is_thawed(ck):
    assert ck.freeze("head") == {"paths": ["head/bias"]}
    with pytest.raises(ckptfs.CkptfsError, match="frozen"):
        ck["head/bias"] = [0, 0]
    assert ck.thaw(role="weight") == {"paths": ["head/bias"]}
    ck["head/bias"] = [0, 0]
    assert ck["head/bias"].tolist() == [0, 0]


def test_zero_takes_a_name_or_a_role(ck):
    assert ck.zero(role="optimizer")["paths"] == ["dense/kernel/Adam"]
    assert ck.zero("head/bias")["paths"] == ["head/bias"]
    assert {path: bool(ck[path].any()) for path in ck} == {
        "dense/kernel": True,
        "dense/kernel/Adam": False,
        "head/bias": False,
    }


@pytest.mark.parametrize("method", ["zero", "freeze", "thaw"])
@pytest.mark.parametrize("arguments", [{}, {"pattern": ""}, {"role": []}, {"pattern": "", "role": "weight"}])
def test_naming_nothing_never_means_everything(ck, method, arguments):
    with pytest.raises(ckptfs.CkptfsError, match=r"empty|pattern or a role"):
        getattr(ck, method)(**arguments)
    assert ck.changes() == []


@pytest.mark.parametrize("call", [lambda ck: ck.undo(), lambda ck: ck.freeze("head")])
def test_a_guard_refuses_what_would_keep_it_from_putting_edits_back(ck, call):
    ck["head/bias"] = [2, 2]
    with pytest.raises(ckptfs.CkptfsError, match="Leave the guard"), ck.guard():
        ck["head/bias"] = [3, 3]
        call(ck)
    assert ck["head/bias"].tolist() == [2, 2]


def test_info_is_of_the_staged_state(ck):
    del ck["head/bias"]
    assert (ck.info()["tensors"], ck.info()["parameters"]) == (2, 3)


def test_the_manual_shows_every_method_with_its_keywords():
    manual = (docs.ROOT / "docs/python.md").read_text() + (docs.ROOT / "docs/commands.md").read_text()
    for name, method in METHODS.items():
        shown = " ".join(re.findall(rf"`ck\.{name}\(.*?\)`", manual))
        keywords = inspect.getfullargspec(inspect.unwrap(method)).kwonlyargs
        assert shown and [keyword for keyword in keywords if keyword not in shown] == [], name
