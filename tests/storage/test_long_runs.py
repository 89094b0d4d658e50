"""Listing a long run behind a URL takes no more requests than a short one, and claims only what it has seen."""

import shutil

import numpy as np
import pytest

from ckptfs.runs.discovery import find_run
from tests.support import cli
from tests.support.kinds import KINDS, ORBAX

SAFETENSORS = KINDS["safetensors"]
SHORT, LONG = 8, 16


def put_run(place, kind, tmp_path, pattern, numbers):
    """No two steps have the same sizes. `pattern` is where a step's file lies, given its number and name."""
    for number in numbers:
        values = np.random.default_rng(number).random(100 + 40 * number, np.float32)
        kind.save(directory := tmp_path / "step", {"a/w": values, "b/w": values * 2})
        for file in directory.rglob("*"):
            if file.is_file():
                place.put("run/" + pattern(number, str(file.relative_to(directory))), file.read_bytes())
        shutil.rmtree(directory)


def in_directories(number, name):
    return f"step_{number}/{name}"


def side_by_side(number, name):
    return name.replace("model.ckpt", f"model.ckpt-{number}") if "ckpt" in name else name.replace(".", f"-{number}.", 1)


def as_the_directory(number, name):
    return f"{number}/{name.removeprefix('model/')}"


def listed(place):
    place.server.log.clear()
    return cli.data("steps", f"{place.url}/run"), len(place.server.log)


CASES = {
    **{name: (KINDS[name], side_by_side) for name in ("tensorflow", "gguf", "hdf5", "flax")},
    "safetensors-shards": (KINDS["safetensors-shards"], in_directories),
    "lightning": (KINDS["pytorch"], lambda number, _: f"epoch={number}.ckpt"),
    "dcp": (KINDS["dcp"], as_the_directory),
    "orbax": (ORBAX, as_the_directory),
}


@pytest.mark.parametrize(("kind", "pattern"), CASES.values(), ids=CASES)
def test_more_steps_of_other_sizes_take_no_more_requests(gcs, tmp_path, kind, pattern):
    put_run(gcs, kind, tmp_path, pattern, range(SHORT))
    _, before = listed(gcs)
    put_run(gcs, kind, tmp_path, pattern, range(SHORT, LONG))
    rows, after = listed(gcs)
    assert after <= before + 3  # which steps are opened differs, and so does the number of files that Orbax saves
    assert [row["step"] for row in rows] == list(range(LONG))
    assert (rows[-1]["latest"], rows[-1]["checked"], rows[LONG // 2]["checked"]) == (True, True, False)
    assert {row["incomplete"] for row in rows} == {False}
    cli.ok("check", rows[LONG // 2]["path"])


def test_the_hub_lists_all_the_steps_together(hub, tmp_path):
    put_run(hub, SAFETENSORS, tmp_path, in_directories, range(SHORT))
    _, before = listed(hub)
    put_run(hub, SAFETENSORS, tmp_path, in_directories, range(SHORT, LONG))
    rows, after = listed(hub)
    assert (len(rows), after <= before) == (LONG, True)


def test_steps_of_many_directories_cost_only_their_pages(gcs, tmp_path):
    gcs.page_size = 20
    put_run(gcs, SAFETENSORS, tmp_path, in_directories, range(SHORT))
    for number in range(SHORT * 30):
        gcs.put(f"run/step_{number % SHORT}/extra/{number}/notes.txt", b"-")
    listed(gcs)
    assert sum("prefix=" in exchange.target for exchange in gcs.server.log) <= len(gcs.names()) // 20 + 4


def test_a_step_that_is_cut_short_is_never_called_whole_or_latest(gcs, tmp_path):
    put_run(gcs, SAFETENSORS, tmp_path, in_directories, range(LONG))
    for number, kept in {5: 100, 9: -4, 13: -4, 14: -4, 15: -4}.items():
        gcs.put(name := f"run/step_{number}/model.safetensors", gcs.get(name)[:kept])
    rows, _ = listed(gcs)
    assert [row["step"] for row in rows if row["incomplete"]] == [5, 13, 14, 15]
    assert (rows[9]["checked"], rows[12]["checked"]) == (False, True)
    assert [row["step"] for row in rows if row["latest"]] == [12]
    assert "not checked" in cli.ok("steps", f"{gcs.url}/run")
    # Whatever goes on to use the steps opens them all.
    assert find_run(f"{gcs.url}/run").incomplete == {f"step_{number}" for number in (5, 9, 13, 14, 15)}
