import io
import subprocess
import sys

import numpy as np
import pexpect
import pytest

from ckptfs.operations import set_zero
from tests.support import cli, explorer, npz_oracle, terminal


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path)


def script(path, text):
    return cli.run("shell", path, "-c", text)


def test_paths_are_relative_to_the_current_scope_or_absolute(path):
    text = "cd enc/layer_1; pwd; shape bias; shape /head/bias; cd ..; tensors layer_2; cd -; pwd; cd; pwd; cd ..; pwd"
    lines = ["/enc/layer_1", "[4]", "[2]", "enc/layer_2/kernel\tfloat32\t[3,4]\t48", "/enc/layer_1", "/", "/"]
    assert script(path, text).out.splitlines() == lines
    assert script(path, "cd enc; mv layer_2 /head/; cd /head; zero --role weight; parameters").out.split()[-1] == "14"
    assert {change[-1] for change in cli.changes(path)} == {"head/bias", "head/layer_2/kernel"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cd notes", "no such scope"),
        ("cd e*", "no such scope"),
        ("cd a b", "too many"),
        ("remane a b", "Did you mean rename?"),
        ("rewind", "no such command"),
        ("set notes 'open", "no closing quotation"),
        ("cat notes > file", "no pipes"),
        ("stages", "command line"),
    ],
)
def test_a_mistake_is_one_line(path, text, cause):
    assert cause in cli.fails("shell", path, "-c", text)


def test_help_lists_the_verbs_and_describes_one(path):
    assert {"mv", "cd", "snapshot", "commit"} <= set(script(path, "help").out.split())
    assert "SOURCE DEST" in script(path, "help mv").out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_piped_script_is_read_however_it_was_saved(path, monkeypatch, encoding):
    text = "# it's a plan\r\n\r\nset notes 'é; #1'  # quoted\r\nmv head \\\r\n  out && rm out/bias\r\nexit\r\nrm notes"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(encoding))))
    result = cli.run("shell", path)
    assert (result.status, result.err.count("Edits are staged")) == (0, 1)
    assert cli.changes(path) == {("modified", "notes"), ("deleted", "head/bias")}
    assert (explorer.values(path, "notes"), cli.data("snapshots", path)) == ("é; #1", [])


@pytest.mark.parametrize("middle", ["set head/bias 9", "discard", "undo; undo", "snapshot s; thaw /; zero /; freeze /"])
def test_a_failing_script_takes_back_its_own_edits_only(path, middle):
    script(path, "set head/bias 4; freeze enc")
    result = script(path, f"rm notes\n{middle}\nrm missing\ncommit")
    assert result.status == 2
    assert "line 3: missing" in result.err
    assert (cli.changes(path), explorer.values(path, "head/bias")) == ({("modified", "head/bias")}, [4, 4])
    assert {row["path"] for row in cli.data("ls", path, "-lR") if row["frozen"]} == set(explorer.paths(path, "enc"))
    assert cli.data("snapshots", path) == []


def test_undo_after_a_failed_script_takes_back_the_edit_before_it(path):
    cli.ok("rm", path, "notes")
    script(path, "zero head; mv enc net; rm missing")
    cli.ok("undo", path)
    assert not cli.changes(path)


def test_a_failed_script_keeps_what_it_committed(path):
    result = script(path, "rm notes; commit; rm global_step; rm missing")
    assert (result.status, "snapshot" in result.out) == (2, False)
    assert set(explorer.model()) - set(npz_oracle.load(path)) == {"notes"}
    assert not cli.changes(path)


def test_an_interrupted_script_takes_back_its_edits(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(set_zero, "zero", interrupt)
    assert script(path, "rm notes; zero head").status == 130
    assert not cli.changes(path)


def test_an_edit_made_beside_a_failing_script_can_be_had_back(path, monkeypatch):
    monkeypatch.setenv("EDITOR", f"{sys.executable} -m ckptfs rm {path} global_step && false")
    assert script(path, "zero head; edit notes").status == 2
    cli.ok("undo", path)
    assert ("deleted", "global_step") in cli.changes(path)


def test_the_prompt_completes_remembers_and_survives_mistakes(tmp_path):
    path = explorer.saved(tmp_path, explorer.model() | {"head/my $w": np.ones(5)})
    with terminal.spawn(tmp_path, "ckptfs", "shell", path) as shell:
        for keys, reply in [
            ("\r", ""),
            ("rm no\x03", ""),
            ("bogus\r", "no such command"),
            ("sha\the\tm\t\r", "[5]"),
            ("shape 'head/my\t\r", "[5]"),
            ("cd e\tlayer_2\t\r", "model.npz:/enc/layer_2"),
            ("save k\t out.npy\r", "Saved 1 tensor"),
            ("load /new ou\t\r", "Loaded new"),
        ]:
            shell.expect_exact("> ")
            shell.send(keys.rstrip("\x03"))
            if keys.endswith("\x03"):
                shell.expect_exact(keys[:-1])
                shell.sendintr()
            if reply:
                shell.expect_exact(reply)
        shell.expect_exact("> ")
        shell.sendeof()
        shell.expect_exact("will stay staged")
        shell.sendline("")
        shell.expect(pexpect.EOF)
    assert cli.changes(path) == {("added", "new")}

    with terminal.spawn(tmp_path, "ckptfs", "shell", path) as shell:
        shell.expect_exact("1 edit is already staged")
        shell.expect_exact("> ")
        shell.send("\x10\r")
        shell.expect_exact("Loaded new")
        shell.sendline("exit")
        shell.expect_exact("[y/N]")
        shell.sendline("y")
        shell.expect(pexpect.EOF)
    assert (shell.exitstatus, cli.changes(path)) == (0, set())


@pytest.mark.parametrize("words", [["cat", "w", "--all"], ["shell", "-c", "cat w --all; rm w"]])
def test_a_closed_pipe_is_no_error(tmp_path, words):
    path = explorer.saved(tmp_path, {"w": np.zeros(200_000)})
    command = [sys.executable, "-m", "ckptfs", words[0], path, *words[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert b"pipe" not in process.stderr.read()
    assert process.returncode == 0
