"""What keeps the reports on a model of many layers, or a run of many steps, readable."""

import json
import sys

import numpy as np
import pytest

import ckptfs
from ckptfs.analysis.plot import colour_range
from ckptfs.cli import main
from tests.support import cli

MODEL = {
    **{
        f"model/layers/{n}/{part}/weight": np.full(3 if n == 4 else 2, n, np.float32)
        for n in range(12)
        for part in ("q_proj", "a_long_name_for_a_norm")
    },
    "head": np.float32([-50, 1]),
}


@pytest.fixture
def path(tmp_path):
    return ckptfs.create(tmp_path / "m.safetensors", MODEL)


def finding(*words):
    result = cli.run(*words)
    assert result.status == 1, result
    return result.out


def test_a_tree_folds_only_layers_that_are_alike(path):
    assert [line.split()[:2] for line in cli.ok("tree", path, "--exclude", "**/a_*").splitlines()] == [
        ["head", "float32[2]"],
        ["model/layers/", "12"],
        ["[0-3,5-11]/q_proj/weight", "float32[2]"],
        ["4/q_proj/weight", "float32[3]"],
        ["13", "tensors,"],
    ]
    with ckptfs.open(path) as ck:
        layers = ck.tree("model")["entries"][0]["entries"][0]["entries"]
    assert [(each["name"], each["tensors"], each["bytes"]) for each in layers] == [
        ("[0-3,5-11]/", 22, 176),
        ("4/", 2, 24),
    ]


def test_stats_are_sorted_with_the_extreme_first(path):
    assert [row["max"] for row in cli.data("stats", path, "--sort", "max", "--top", 3)] == [11, 11, 10]
    assert cli.data("stats", path, "--sort", "min")[0]["path"] == "head"
    assert "needs --sort" in cli.fails("stats", path, "--top", 3)
    with ckptfs.open(path) as ck:
        assert [row["path"] for row in ck.stats(sort="norm", top=1)] == ["head"]


def test_diff_sums_up_each_scope(path):
    cli.ok("shell", path, "-c", "zero model/layers/3/q_proj; zero model/layers/10; rm head")
    rows = json.loads(finding("diff", path, "--stat", "--json"))["scopes"]
    assert [(row["scope"], row["ops"], row["same"], row["largest"], row["relative"]) for row in rows] == [
        ("/", {"removed": 1}, 0, None, None),
        ("model/layers/3/", {"changed": 1}, 1, 3, 1),
        ("model/layers/10/", {"changed": 2}, 0, 10, 1),
    ]
    assert "model/  3 changed, 21 the same" in finding("diff", path, "--stat", "--depth", 1)


@pytest.mark.parametrize("step", ["model.ckpt-{}", "checkpoint-{}/model.safetensors"])
def test_the_first_bad_step_is_named(tmp_path, step):
    def save(number, value):
        return ckptfs.create(tmp_path / "run" / step.format(number), {"a": np.ones(2), "b": np.float32([value])})

    first = save(5, 1)
    assert cli.ok("check", tmp_path / "run", "--all-steps").startswith("No findings in 1 step")
    save(20, np.nan), save(100, np.nan), save(200, 1)
    for file in (tmp_path / "run").rglob("*"):
        if file.is_file() and "-200" in str(file.relative_to(tmp_path)):
            file.write_bytes(b"junk")
    name = step.format(20).partition("/")[0]
    assert f"The first bad step is {name}, at b:" in finding("check", tmp_path / "run", "--all-steps")
    with ckptfs.open(first) as ck:
        data = ck.check(all_steps=True)
    assert data["first_bad"] == {"step": 20, "name": name, "path": "b"}
    assert [bool(row["findings"]) for row in data["steps"]] == [False, True, True, True]


@pytest.mark.parametrize(
    ("alias", "name"), [("bf16", "bfloat16"), ("fp16", "float16"), ("half", "float16"), ("fp32", "float32")]
)
def test_a_dtype_has_short_names(path, alias, name):
    assert cli.data("cast", path, "head", alias)["dtype"] == name


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("cat {} model.la", ["model.layers."]),
        ("cat {} model.layers.1", ["model.layers.1.", "model.layers.10.", "model.layers.11."]),
        ("cat {} model.layers.1.q_proj.", ["model.layers.1.q_proj.weight"]),
        ("cast {} / bf", ["bf16", "bfloat16"]),
    ],
)
def test_dotted_keys_and_dtypes_complete(path, typed, offered):
    assert cli.ok("completion", "fish", "--line", "ckptfs " + typed.format(path)).split() == ["words", *offered]


@pytest.mark.parametrize("pattern", ["*.q_proj.weight", "model/*/weight", "*norm*"])
def test_a_star_that_was_meant_to_cross_scopes_gets_a_pattern_that_works(path, pattern):
    better = cli.fails("tensors", path, pattern).split("'")[-2]
    assert "**" in better and cli.data("tensors", path, better)


@pytest.mark.parametrize("verb", ["stats", "diff"])
def test_a_table_fits_the_terminal_and_loses_nothing(path, verb, capsys, monkeypatch):
    cli.ok("zero", path, "model")
    piped = cli.run(verb, path).out
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main.run([verb, path])
    shown = capsys.readouterr().out
    assert max(map(len, piped.splitlines()[2:])) > 60 >= max(map(len, shown.splitlines()[2:]))
    assert shown.split() == piped.split()


def test_outliers_do_not_set_a_heat_map_s_colours():
    cells = np.linspace(-1, 1, 400).reshape(20, 20)
    assert colour_range(cells) == (-1, 1)
    cells[5, 5:7] = 1e6, np.nan
    assert colour_range(cells) == (-1, 1)
    assert colour_range(np.eye(1, 400)) == (0, 1)
