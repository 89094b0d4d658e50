import shutil
import subprocess

import numpy as np
import pytest

from tests.conftest import skip_unless_ci
from tests.support import cli, explorer, terminal

ODD = "odd/a b:$(touch x)'!"
SET_UP = {
    "bash": (["--norc"], 'eval "$(ckptfs completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -u -D; eval "$(ckptfs completion zsh)"'),
}


@pytest.fixture
def path(tmp_path):
    return explorer.saved(tmp_path, explorer.model() | {ODD: np.ones(9), "odd\x1b": np.ones(1)})


def require(shell):
    if not shutil.which(shell):
        skip_unless_ci(f"{shell} is not installed")


def offered(line):
    return cli.ok("completion", "fish", f"--line={line}").splitlines()


def test_what_is_offered_follows_the_parameter_and_the_stage(path):
    cli.ok("shell", path, "-c", "mv head out; snapshot tidy")
    assert offered("ckptfs snaps") == ["words", "snapshot", "snapshots"]
    assert offered("ckptfs ls ") == offered(f"ckptfs save {path} out ") == ["files"]
    assert offered(f"ckptfs ls {path} o") == ["words", "odd/", "out/"]
    assert offered(f"ckptfs rm {path} --role o") == ["words", "optimizer", "other"]
    assert offered(f"ckptfs commit {path} --rep") == ["words", "--repair"]
    assert offered(f"ckptfs restore {path} ") == ["words", "tidy"]
    assert offered("ckptfs ls missing ") == offered(f"ckptfs ls {path} no/such/") == ["words"]


@pytest.mark.parametrize("shell", SET_UP)
def test_tab_completes_a_whole_command(path, tmp_path, shell):
    require(shell)
    flags, set_up = SET_UP[shell]
    with terminal.spawn(tmp_path, shell, *flags) as child:
        child.sendline(f"{set_up}; PS1=re''ady:")
        for keys, shape in [
            ("ckptfs sha\tmode\th\tb\t", "[2]"),
            ("ckptfs shape model.npz od\t\t", "[9]"),
            ("ckptfs shape model.npz odd/a\\ b:\t", "[9]"),
            ("ckptfs shape model.npz 'odd/a\t", "[9]"),
        ]:
            child.expect_exact("ready:")
            child.sendline(keys)
            assert child.expect_exact([shape, "ckptfs: ", "ready:$"]) == 0, child.before
    assert not (tmp_path / "x").exists()


def test_fish_completes_verbs_files_and_paths(path, tmp_path):
    require("fish")
    lines = ["ckptfs sha", "ckptfs shape mode", "ckptfs shape model.npz h", "ckptfs shape model.npz odd/a\\\\ "]
    script = "ckptfs completion fish | source; " + "; ".join(f"complete -C '{line}'" for line in lines)
    printed = subprocess.check_output(
        ["fish", "--no-config", "-c", script], cwd=tmp_path, env=terminal.environment(tmp_path), text=True
    )
    assert [line.partition("\t")[0] for line in printed.splitlines()] == ["shape", "model.npz", "head/", ODD]
