"""`--exclude` only ever takes tensors away from what a verb would have done."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptfs
from ckptfs.commands.table import VERBS, find_verb
from tests.support import cli

NAMES = ["enc/norm/w", "enc/w", "enc/w/Adam", "head/w"]


@pytest.fixture
def path(tmp_path):
    return ckptfs.create(tmp_path / "m.safetensors", dict.fromkeys(NAMES, np.ones(2, np.float32)))


def test_it_goes_wherever_a_role_does():
    for name in VERBS:
        flags = {flag for parameter in find_verb(name).parameters for flag in parameter.opts}
        assert len(flags & {"--role", "--trainable", "--exclude"}) in (0, 3), name


def test_a_cast_spares_what_is_excluded(path):
    cli.ok("cast", path, "/", "float16", "--exclude", "**.norm", "--exclude", "head", "--role", "weight")
    cli.ok("commit", path)
    assert [key for key, value in load_file(path).items() if value.dtype == np.float16] == ["enc.w"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["rm", "-r", "enc", "--exclude", "enc/nrom"], "Did you mean"),
        (["rm", "-r", "enc", "--exclude", "enc"], "excludes every tensor"),
        (["rm", "enc", "--exclude", "enc/norm"], "add -r"),
        (["zero", "--exclude", "head"], "Missing argument"),
        (["zero", "enc/w", "--exclude", "enc/w.npy"], "excludes every tensor"),
    ],
)
def test_a_doubtful_exclusion_stages_nothing(path, words, said):
    assert said in cli.fails(words[0], path, *words[1:])
    assert not cli.changes(path)


def test_it_does_not_bring_in_slots(path):
    assert cli.data("zero", path, "enc/w", "--exclude", "head")["paths"] == ["enc/w"]
    assert cli.data("parameters", path, "--exclude", "head") == cli.data("parameters", path, "enc")


def test_diff_excludes_what_only_one_side_has(path, tmp_path):
    other = ckptfs.create(tmp_path / "o.npz", dict.fromkeys([*NAMES[:3], "new"], np.ones(2, np.float32)))
    rows = json.loads(cli.run("diff", path, other, "--exclude", "head", "--json").out)["differences"]
    assert [(row["op"], row["path"]) for row in rows] == [("added", "new")]


def test_a_copy_says_what_it_lacks(path, tmp_path):
    assert "1 excluded tensor: head/w" in cli.ok("convert", path, tmp_path / "o.npz", "--exclude", "head")


def test_in_python(path):
    with ckptfs.open(path) as ck:
        assert ck.select(role="weight", exclude=["**/norm", "absent"]) == ["enc/w", "head/w"]
        assert ck.freeze("/", exclude="enc")["paths"] == ["head/w"]
        with pytest.raises(ckptfs.CkptfsError, match="name the tensors"):
            ck.zero(exclude="enc")


def test_it_does_not_make_merge_take_optimizer_state(path, tmp_path):
    other = ckptfs.create(tmp_path / "o.safetensors", dict.fromkeys(NAMES, np.zeros(2, np.float32)))
    cli.ok("merge", path, other, "--exclude", "head")
    assert cli.changes(path) == {("modified", "enc/norm/w"), ("modified", "enc/w")}
