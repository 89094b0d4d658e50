"""Each method of `merge` gives what its formula gives in float64, rounded once."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.support import cli

SHAPE = (300, 500)  # more than two runs


def tuned(dtype):
    """Three models, and their base."""
    random = np.random.default_rng(0)
    base = random.normal(size=SHAPE)
    return [(base + scale * random.normal(size=SHAPE)).astype(dtype) for scale in (0.3, 0.2, 0.1, 0)]


def saved(tmp_path, *models):
    paths = [str(tmp_path / f"{name}.safetensors") for name, _ in zip("abcd", models, strict=False)]
    for path, model in zip(paths, models, strict=True):
        save_file(model if isinstance(model, dict) else {"w": model}, path)
    return paths


def committed(path):
    cli.ok("commit", path)
    return load_file(path)


def linear(models, base, weights):
    return np.average(models, 0, weights)


def task(models, base, weights):
    return base + np.tensordot(weights, models - base, 1)


def slerp(models, base, weights):
    (a, b), t = models, weights[1] / sum(weights)
    angle = np.arccos(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
    return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)


def ties(models, base, weights):
    parts, weights = (models - base).reshape(len(models), -1), np.reshape(weights, (-1, 1))
    for part in parts:
        part[np.argsort(-np.abs(part), kind="stable")[int(0.3 * part.size) :]] = 0
    agrees = np.sign(parts) == np.where((weights * parts).sum(0) >= 0, 1, -1)
    return base + ((weights * parts * agrees).sum(0) / np.maximum((weights * agrees).sum(0), 1e-9)).reshape(SHAPE)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("formula", "weights"), [(linear, [1, 3, 2]), (task, [1, -0.5, 0.7]), (slerp, [0.7, 0.3]), (ties, [1, 0.5, 2])]
)
def test_each_method_follows_its_formula(tmp_path, formula, weights, dtype):
    *models, base = arrays = tuned(dtype)
    paths, count = saved(tmp_path, *arrays), len(weights)
    words = {task: ["--base", paths[3]], ties: ["--base", paths[3], "--density", 0.3]}.get(formula, [])
    cli.ok("merge", *paths[:count], "--method", formula.__name__, "--weights", ",".join(map(str, weights)), *words)
    found = committed(paths[0])["w"]
    exact = formula(np.float64(models[:count]), np.float64(base), weights)
    assert found.dtype == dtype
    slack = 1e-13 if dtype is np.float64 else 2e-6
    np.testing.assert_allclose(np.float64(found), exact, rtol=float(ml_dtypes.finfo(dtype).eps) / 2, atol=slack)


def test_dare_keeps_a_share_of_each_difference_and_rescales_it(tmp_path):
    a, b, _, base = tuned(np.float64)
    paths = saved(tmp_path, a, b, base)
    found = []
    for seed in (1, 1, 2):
        options = ["--base", paths[2], "--weights", "1,-2", "--density", 0.25, "--seed", seed]
        cli.ok("merge", *paths[:2], "--method", "dare", *options)
        cli.ok("save", paths[0], "w", out := tmp_path / f"{len(found)}.npy")
        found.append(np.load(out))
        cli.ok("undo", paths[0])
    assert np.array_equal(found[0], found[1]) and not np.array_equal(found[0], found[2])
    cases = [base + (i * (a - base) - 2 * j * (b - base)) / 0.25 for i in (0, 1) for j in (0, 1)]
    matches = np.abs(cases - found[0]) < 1e-12
    assert matches.any(0).all()
    np.testing.assert_allclose(matches.mean((1, 2)), np.array([9, 3, 3, 1]) / 16, atol=0.01)


@pytest.mark.parametrize("method", ["linear", "task", "slerp", "ties", "dare"])
def test_what_all_agree_on_keeps_its_bits(tmp_path, method):
    same = {"w": tuned(np.float32)[0], "mask": np.float32([-np.inf, -0.0, 3e38]), "zero": np.zeros(2, np.float32)}
    same |= {"scalar": np.array(0.1, np.float32), "empty": np.zeros((0, 2), np.float32)}
    a, b, c = saved(tmp_path, same, same, same)
    cli.ok("merge", a, b, "--method", method, "--weights", "0.3,0.4", *["--base", c] * (method not in "linear slerp"))
    assert {key: value.tobytes() for key, value in committed(a).items()} == {k: v.tobytes() for k, v in same.items()}


def test_merges_compose_across_formats_and_status_names_them(tmp_path):
    a, b, c, _ = tuned(np.float32)
    [path] = saved(tmp_path, {"layer.w": a})
    np.savez(tmp_path / "ft-b.npz", **{"layer/w": np.float64(b)})
    torch.save({"layer.w": torch.tensor(c)}, tmp_path / "ft-c.pt")
    cli.ok("merge", path, tmp_path / "ft-b.npz", "--method", "slerp")
    cli.ok("merge", path, tmp_path / "ft-c.pt")
    status = cli.run("status", path).out
    assert "merged with ft-b.npz, slerp 0.5" in status and "merged with ft-c.pt, linear 1,1" in status
    np.testing.assert_allclose(committed(path)["layer.w"], (slerp(np.float64([a, b]), 0, [1, 1]) + c) / 2, atol=1e-6)


def test_only_shared_weights_are_merged_and_the_rest_is_named(tmp_path):
    def model(value, own):
        floats = {name: np.full(2, value, np.float32) for name in ("w", "v", "optimizer.state.0.exp_avg", own)}
        return floats | {"global_step": np.array(value)}

    a, b = saved(tmp_path, model(1, "mine"), model(3, "theirs"))
    assert cli.data("merge", a, b, "--only", "v", "-n")["merged"] == ["v"]
    assert cli.data("merge", a, b, "--role", "optimizer", "-n")["merged"] == ["optimizer/state/0/exp_avg"]
    data = cli.data("merge", a, b)
    assert (data["merged"], data["missing"], data["extra"]) == (["v", "w"], ["mine"], ["theirs"])
    assert len(data["warnings"]) == len(data["skipped"]) == 2
    assert {key for key, value in committed(a).items() if value.max() != 1} == {"v", "w"}


def test_a_tie_lasts_though_the_other_model_has_one_of_its_names(tmp_path):
    a, b, _, _ = tuned(np.float32)
    table = torch.tensor(a)
    torch.save({"embed": table, "head": table, "turned": table.T}, path := tmp_path / "a.pt")
    cli.ok("merge", path, *saved(tmp_path, {"embed": b}))
    cli.ok("commit", path)
    found = torch.load(path)
    assert found["embed"].data_ptr() == found["head"].data_ptr()
    np.testing.assert_allclose(found["turned"].T, (a + b) / 2, atol=1e-6)


@pytest.mark.parametrize("theirs", ["embedding", "head", "copies", "apart"])
@pytest.mark.parametrize("ours", ["embedding", "head", "copies", "apart"])
def test_a_head_that_the_configuration_ties_is_merged_however_it_is_stored(tmp_path, ours, theirs):
    keys = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight"}
    for name, how, value in (("a", ours, 1), ("b", theirs, 5)):
        (tmp_path / name).mkdir()
        values = {"embedding": value, "head": value * 3 if how == "apart" else value}
        tensors = {keys[part]: np.full((3, 2), values[part], np.float32) for part in ([how] if how in keys else keys)}
        save_file(tensors, tmp_path / name / "model.safetensors")
        (tmp_path / name / "config.json").write_text(json.dumps({"tie_word_embeddings": how != "apart"}))
    data = cli.data("merge", tmp_path / "a", tmp_path / "b")
    assert data["missing"] == data["extra"] == []
    found = {key: value.max() for key, value in committed(tmp_path / "a/model.safetensors").items()}
    is_tied = json.loads((tmp_path / "a/config.json").read_text())["tie_word_embeddings"]
    assert is_tied == ("apart" not in (ours, theirs))
    if is_tied:
        assert found == {keys[part]: 3 for part in ([ours] if ours in keys else keys)}
    else:
        assert found == {keys["embedding"]: 3, keys["head"]: 3 + (ours == "apart") + 5 * (theirs == "apart")}


@pytest.mark.parametrize(
    ("other", "words", "said"),
    [
        ({"w": np.ones(3, np.float32)}, "", "w: is float32[2] here but float32[3]"),
        ({"w": np.ones(2, np.int8)}, "", "quantized"),
        ({"q": np.zeros((2, 2), np.int8)}, "", "int8 weights cannot be merged"),
        ({"x": np.ones(2, np.float32)}, "", "no float weight"),
        ({}, "--weights 1", "1 weight for 2 models"),
        ({}, "--weights 1,-1", "negative"),
        ({}, "--weights 1,nan", "each weight"),
        ({}, "--method ties", "needs --base"),
        ({}, "--density 0.5", "for ties and dare"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, other, words, said):
    a, b = saved(tmp_path, {"w": np.ones(2, np.float32), "q": np.ones((2, 2), np.int8)}, other)
    assert said in cli.fails("merge", a, b, *words.split())
    assert cli.changes(a) == set()


def test_commit_refuses_a_value_that_overflows_float16(tmp_path):
    a, b, c = saved(tmp_path, *np.float16([[40000], [40000], [0]]))
    cli.ok("merge", a, b, "--method", "task", "--base", c)
    assert "too large for float16" in cli.fails("commit", a)
    assert load_file(a)["w"] == 40000
