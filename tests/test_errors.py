"""Errors have parts, and name their way out as the command line does, or as Python does."""

import ast
import copy
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import ckptfs
from ckptfs import errors
from ckptfs.api.access import python_errors
from ckptfs.messages import Message, for_python, phrase
from ckptfs.mount import wire

AWKWARD = "run --overwrite `commit --to PATH` {} {0}. List them with: tensors"


def in_python(error):
    with pytest.raises(type(error)) as raised, python_errors():
        raise error
    return raised.value


def over_the_socket(error):
    with pytest.raises(type(error)) as raised:
        wire.unpack(wire.pack_error(error))
    return raised.value


def parts(error):
    return error.subject, error.cause, error.hint


@pytest.fixture
def ck(tmp_path):
    ck = ckptfs.open(ckptfs.create(tmp_path / "a --to b.safetensors", {"w": np.ones(2, np.float32), "v": 1}))
    yield ck
    ck.discard()
    ck.close()


@pytest.mark.parametrize(
    ("typed", "called"),
    [
        (phrase("`--keep-dtypes`"), "keep_dtypes=True"),
        (phrase("`--prefix`"), "prefix="),
        (phrase("`--last N`"), "last=N"),
        (phrase("`--fill {}`", "mean"), "fill='mean'"),
        (phrase("`commit --to PATH --overwrite`"), "commit(to=PATH, overwrite=True)"),
        (phrase("`ckptfs convert`"), "convert()"),
        (phrase("`status`"), "changes()"),
        (phrase("`mount --raw`"), "ckptfs mount --raw"),
        (phrase("`ckptfs stages --drop {}`", AWKWARD), f"ckptfs stages --drop {AWKWARD}"),
        (AWKWARD + phrase(" `--force` ") + AWKWARD, f"{AWKWARD} force=True {AWKWARD}"),
    ],
)
def test_flags_and_commands_become_arguments_and_calls(typed, called):
    assert for_python(typed) == called


@pytest.mark.parametrize(
    "carry",
    [
        lambda error: error,
        lambda error: pickle.loads(pickle.dumps(error)),
        copy.deepcopy,
        lambda error: errors.Refused(error),
        lambda error: errors.Refused(str(error)),
        over_the_socket,
    ],
)
def test_the_parts_survive_and_only_our_own_words_change(carry):
    error = carry(errors.Refused(AWKWARD, f"is tied to {AWKWARD}", phrase("Use `commit --to PATH` on {}", AWKWARD)))
    assert str(error) == f"{AWKWARD}: is tied to {AWKWARD}. Use commit --to PATH on {AWKWARD}"
    expected = (AWKWARD, f"is tied to {AWKWARD}", f"Use commit(to=PATH) on {AWKWARD}")
    assert parts(in_python(in_python(error))) == expected
    assert str(error) == error.args[0] == "{}: {}. {}".format(*expected)


def test_wrapping_keeps_the_hint():
    error = errors.Refused("file", errors.Damaged("w", "is cut", phrase("Add `--force`")), "Or give up")
    assert parts(in_python(error)) == ("file", "w: is cut", "Add force=True. Or give up")
    assert (Message("w", "is cut") + " twice").cause == "is cut twice"


def test_a_storage_error_keeps_its_number():
    error = pickle.loads(pickle.dumps(errors.StorageError.of(OSError(28, "Full", "f"), advice="Make room")))
    assert (*parts(error), error.errno) == ("f", "Full", "Make room", 28)


def test_a_missing_name_is_reported_as_it_was_given(ck):
    with pytest.raises(KeyError) as raised:
        ck["run --overwrite"]
    assert str(raised.value) == "run --overwrite: no such tensor. List them with: select()"


def test_the_way_out_of_a_frozen_tensor_is_a_call(ck):
    ck.freeze("w")
    with pytest.raises(ckptfs.CkptfsError) as raised:
        del ck["w"]
    assert raised.value.hint == "To edit it, first: thaw('w')"
    ck.thaw("w")


def test_a_way_out_that_python_lacks_is_left_out(ck):
    with pytest.raises(ckptfs.CkptfsError) as raised:
        ck.restore("x")
    assert (str(raised.value), raised.value.hint) == ("x: no such snapshot", None)


def test_a_blocker_is_refused_in_parts(ck):
    ck["w"] = np.ones(2, np.int8)
    with pytest.raises(ckptfs.Refused) as raised:
        ck.commit()
    hint = "Commit with keep_dtypes=True (convert it back) or new_dtypes=True"
    assert parts(raised.value) == ("w", "was float32 and is now int8", hint)


def test_the_warnings_in_a_result_are_plain_strings_for_python(ck, tmp_path):
    other = ckptfs.create(tmp_path / "b.npz", {"w": np.ones(2, np.int8)})
    [warning] = ck.graft(other, overwrite=True)["warnings"]
    assert type(warning) is str
    assert "needs keep_dtypes=True or new_dtypes=True: w" in warning


def test_a_script_can_tell_stale_from_damaged(ck):
    os.truncate(ck.path, os.path.getsize(ck.path) - 1)
    with pytest.raises(ckptfs.Stale) as raised:
        dict(ck)
    assert raised.value.subject == ck.path
    with pytest.raises(ckptfs.Damaged), ckptfs.open(ck.path) as cut:
        dict(cut)


FLAG = re.compile(r"(?<![\w-])--[a-z]")
PACKAGE = Path(ckptfs.__file__).parent
# These also print help and reports, which only the command line shows. Elsewhere any text may reach Python.
PRINTING = {"cli", "commands", "mount"}
WITH_PARTS = {"Message", *(name for name, kind in vars(errors).items() if isinstance(kind, type))}


def faults(node, may_reach_python):
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).removesuffix(".of").rpartition(".")[2]
        may_reach_python |= name in WITH_PARTS
        if name == "phrase":
            template, *children = node.args
            if not isinstance(template, ast.Constant) or template.value.count("{}") != len(children):
                yield node.lineno, "a template is a literal, with one {} for each value"
            elif FLAG.search(re.sub("`[^`]*`", "", template.value)):
                yield node.lineno, "put the flag in backticks"
    text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
    # A flag with no words around it is data, such as the name of one of gc's rules.
    if may_reach_python and FLAG.search(text) and not re.fullmatch(r"--[a-z-]+ ?", text):
        yield node.lineno, "put the flag in a phrase()"
    for child in children:
        yield from faults(child, may_reach_python)


@pytest.mark.parametrize(
    "source", ['Refused(path, f"is {x}", "Add --force")', 'phrase("Add --force")', 'phrase(f"Move {path}")']
)
def test_a_flag_in_plain_text_would_be_found(source):
    assert list(faults(ast.parse(source), False))


def test_no_flag_is_written_into_plain_text():
    found = [
        f"{path}:{line}: {advice}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path != PACKAGE / "messages.py"
        for line, advice in faults(ast.parse(path.read_text()), path.relative_to(PACKAGE).parts[0] not in PRINTING)
    ]
    assert not found, "\n".join(found)
