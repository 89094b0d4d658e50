"""Each flag and command that a message names reads in Python as something that the API has."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import ckptfs
from ckptfs.commands.table import VERBS, find_verb
from ckptfs.messages import for_python, phrase

CALLS = {
    name: function
    for owner in (ckptfs, ckptfs.Checkpoint)
    for name, function in inspect.getmembers(owner, inspect.isfunction)
}


def typed_in_messages():
    for path in Path(ckptfs.__file__).parent.rglob("*.py"):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if "phrase(" in text else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "phrase" and not node.keywords:
                yield from re.findall("`([^`]*)`", node.args[0].value)


def faults(typed):
    python = for_python(phrase(f"`{typed}`", *["x"] * typed.count("{}")))
    verb, _, rest = typed.removeprefix("ckptfs ").partition(" ")
    # One that is given a checkpoint is about another than the open one, and stays a command.
    if python.startswith("ckptfs ") and verb.replace("-", "_") in CALLS and not rest.startswith("{}"):
        yield "is a call in Python"
    if (call := re.match(r"(\w+)\(", python)) and call[1] not in CALLS:
        yield "is no call in Python"
    options = [option for name in VERBS for option in find_verb(name).command().params]
    for keyword in re.findall(r"(\w+)=True", python):
        same = [option for option in options if f"--{keyword.replace('_', '-')}" in option.opts]
        if same and not any(option.is_flag for option in same):
            yield "takes a value"


def test_every_way_out_is_translated():
    found = {typed: fault for typed in set(typed_in_messages()) for fault in faults(typed)}
    assert not found, "add these to the tables in ckptfs/messages.py"


@pytest.mark.parametrize("typed", ["resize --size", "zero PATH"])
def test_a_missing_translation_would_be_found(typed):
    assert list(faults(typed))


def test_a_name_is_quoted_as_python_needs():
    assert for_python(phrase("`thaw {}`", "it's")) == 'thaw("it\'s")'
