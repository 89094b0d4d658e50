"""Runs the examples of a page of documentation, in order, in one directory.

- In a `console` block each `$ ` line runs, and must print the lines that follow it, standard error included.
  Spacing is not compared, `...` stands for any text, and the directory's own path is left out. A command must
  succeed, unless its line ends in a comment such as `# exit status 1`. It may go on after a final backslash.
  A line that is one plain `ckptfs` command runs in this process; any other runs in bash, which keeps no state.
- A `python` block is executed, or if it has `>>>` is run as a doctest. A page's blocks share their variables.
- A block of any other kind (`sh`, `text`) is not run, nor is one after the line `<!-- not run -->`.
"""

import doctest
import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from ckptfs.cli import main

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_QUOTED = re.compile(r"'[^']*'")


class Block(NamedTuple):
    kind: str
    text: str
    line: int


def blocks(page):
    """The blocks that run. `page` is relative to the repository."""
    text = (ROOT / page).read_text()
    found = (match for match in _BLOCK.finditer(text) if not match[1] and match[2] in ("console", "python"))
    return [Block(match[2], match[3], text.count("\n", 0, match.start(3)) + 1) for match in found]


def sections(page):
    """Each heading's text, up to the next heading, as a block."""
    text = (ROOT / page).read_text()
    found = re.finditer(r"^##+ (.*)\n(?:(?!##+ ).*\n)*", text, re.MULTILINE)
    return {match[1]: Block("section", match[0], text.count("\n", 0, match.start()) + 1) for match in found}


def within(section):
    """A `where` for `run_page` that chooses one section's blocks."""
    return lambda block: 0 <= block.line - section.line < section.text.count("\n")


def run_page(page, directory, where=lambda block: True, compare=True):
    """Run the blocks for which `where` is true, in `directory`, which holds the files that they name.

    Without `compare`, a command's exit status counts and its output does not.
    """
    chosen = [block for block in blocks(page) if where(block)]
    assert chosen, f"{page} has no examples"
    variables, before = {"__name__": "__main__"}, os.getcwd()
    os.chdir(directory)
    try:
        for block in chosen:
            if block.kind == "console":
                _run_console(page, block, compare)
            else:
                _run_python(page, block, variables)
    finally:
        os.chdir(before)


def _run_python(page, block, variables):
    if ">>>" not in block.text:
        exec(compile("\n" * (block.line - 1) + block.text, str(ROOT / page), "exec"), variables)
        return
    test = doctest.DocTestParser().get_doctest(block.text, variables, page, page, block.line - 1)
    runner, said = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), []
    failed = runner.run(test, out=said.append, clear_globs=False).failed
    assert not failed, "".join(said)
    variables.update(test.globs)


def _run_console(page, block, compare):
    assert block.text.startswith("$ "), f"{page}:{block.line}: a console block begins with a command"
    for command, expected in _COMMAND.findall(block.text):
        status, printed = _run(command)
        printed = printed.replace(os.getcwd() + "/", "")
        wanted = re.search(r"# .*exit status (\d+)$", command)
        account = f"{page}:{block.line}: $ {command}\nexit status {status}, and printed:\n{printed}"
        assert status == (int(wanted[1]) if wanted else 0), account
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        matches = doctest.OutputChecker().check_output(expected, printed, flags)
        assert matches or not compare, f"{account}instead of:\n{expected}"


def _run(command):
    bare = _QUOTED.sub("", command).partition(" #")[0]
    if command.startswith("ckptfs ") and not re.search(r"[|&;<>$`*?~\\]", bare):
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
            status = main.run(shlex.split(command, comments=True)[1:])
        return status, printed.getvalue()
    environment = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    result = subprocess.run(
        ["bash", "-c", command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        timeout=120,
        check=False,
    )
    return result.returncode, result.stdout
