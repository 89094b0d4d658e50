"""The command line, run in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from ckptfs.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main.run([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def ok(*words):
    """What a command that must succeed prints."""
    result = run(*words)
    assert result.status == 0, result
    return result.out


def data(*words):
    return json.loads(ok(*words, "--json"))


def fails(*words):
    """The one line of a command that must fail."""
    result = run(*words)
    errors = [line for line in result.err.splitlines() if not line.startswith("Using ")]
    assert (result.status, len(errors)) == (2, 1), result
    return errors[0]


def changes(target):
    """The staged changes, as a set of (op, path) and ("renamed", from, path)."""
    return {
        (change["op"], *([change["from"]] if "from" in change else []), change["path"])
        for change in data("status", target)["changes"]
    }
