"""Promise 3 for each way of committing to Orbax: a crash at any durable call, with Orbax as the loader."""

import numpy as np
import pytest

from ckptfs import formats
from ckptfs.commit.recover import recover
from tests.support import cli, staging
from tests.support.crashing import SimulatedDisk
from tests.support.jax_oracle import load_orbax, orbax, save_tree
from tests.support.tf_oracle import bits

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
OLD = {"a": np.float32([1, 2]), "b": np.float32([3, 4, 5])}
CASES = {
    "new names": ({}, {"move": {"a": "z"}}),
    "all names new": ({}, {"move": {"a": "y", "b": "z"}}),
    "reused names": ({"use_zarr3": True}, {"move": {"a": "z", "b": "a"}}),
    "reused names in files": ({"use_ocdbt": False}, {"move": {"b": "a", "a": "b"}}),
}


@pytest.mark.parametrize(("options", "edits"), CASES.values(), ids=CASES)
def test_a_crash_leaves_all_old_or_all_new_and_recovery_keeps_that(tmp_path, state_dir, options, edits):
    orbax()
    import jax

    # Only a jax.Array has a sharding and notes, whose files multiply the states to try.
    path = save_tree(tmp_path / "ck", jax.device_put(OLD) if "use_zarr3" in options else OLD, **options)
    staging.stage(path, **edits)
    versions, found, outcomes = [bits(OLD), bits(staging.edited(OLD, **edits))], set(), set()

    def check():
        found.add(number := versions.index(bits(load_orbax(path))))
        recover(formats.locate(path))
        assert bits(load_orbax(path)) == versions[number]
        outcomes.add((number, *staging.names_under(tmp_path)))

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(lambda: cli.ok("commit", path), check)
    assert found == {0, 1} and len(outcomes) == 2


def test_a_crash_in_a_commit_to_two_items_never_leaves_a_mix(tmp_path, state_dir):
    step, items = tmp_path / "7", ("first", "second")
    for item in items:
        save_tree(step / item, {"w": np.ones(2)})
    cli.ok("zero", step, "*/w")
    found = set()

    def values():
        return tuple(load_orbax(step / item)["w"][0] for item in items)

    def check():
        try:
            found.add(values())
        except UnicodeDecodeError:
            found.add("blocked")
        assert bool(cli.data("status", step)["changes"]) == (values() == (1, 1))
        recover(formats.locate(str(step)))
        assert values() in ((1, 1), (0, 0))

    with SimulatedDisk(tmp_path, state_dir) as simulated:
        simulated.crash_everywhere(lambda: cli.ok("commit", step), check)
    assert found == {(1, 1), "blocked", (0, 0)}
