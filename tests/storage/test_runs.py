"""The commands about whole runs, and about two checkpoints, on URLs."""

import numpy as np
import pytest

from tests.support import cli, servers, tf_oracle
from tests.support.kinds import KINDS

STEPS = (100, 200, 300)
COUNT = 250_000


@pytest.fixture(params=["model.ckpt-{}", "checkpoint-{}/model.safetensors"])
def run(request, bucket, tmp_path):
    """The URL of a run in which every value is its step's number, and those of its steps."""
    save = tf_oracle.save if "ckpt" in request.param else KINDS["safetensors"]._save
    names = [request.param.format(step) for step in STEPS]
    for step, name in zip(STEPS, names, strict=True):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        save(tmp_path / "run" / name, {"b": np.full(2, step, np.float32), "w": np.full(COUNT, step, np.float32)})
    url = servers.put_all(bucket, tmp_path / "run")
    return url, [f"{url}/{name}" for name in names]


def test_steps_reads_only_listings_and_indexes(run, bucket):
    listed = cli.ok("steps", run[0])
    assert all(str(step) in listed for step in STEPS)
    assert bucket.server.downloaded < 40_000 * len(STEPS)
    assert len(bucket.server.log) <= 4 + 3 * len(STEPS)


def test_check_downloads_the_checkpoint_once(run, bucket):
    cli.ok("check", run[1][0])
    assert 4 * COUNT <= bucket.server.downloaded < 4 * COUNT + 100_000


def test_diff_compares_two_urls_and_a_url_with_a_local_copy(run, bucket, tmp_path):
    assert cli.run("diff", *run[1][:2]).status == 1
    assert bucket.server.downloaded < 2 * 4 * COUNT + 100_000
    cli.ok("diff", run[1][0], tmp_path / run[1][0].removeprefix(bucket.url + "/"))


def test_average_goes_from_a_url_to_a_url(run, bucket, tmp_path):
    cli.ok("average", run[0], "--last", "3", "--to", f"{bucket.url}/mean.safetensors")
    assert bucket.server.downloaded < len(STEPS) * (4 * COUNT + 100_000)
    mean = KINDS["safetensors"].load(bucket.download(tmp_path / "got") / "mean.safetensors")
    np.testing.assert_array_equal(mean["w"], np.full(COUNT, 200, np.float32))


@pytest.mark.parametrize("words", [("gc", "--keep-last", "1"), ("repair",)])
def test_upkeep_is_refused(run, bucket, words):
    assert "URL" in cli.fails(words[0], run[0], *words[1:])
    assert {exchange.method for exchange in bucket.server.log} <= {"GET"}


def test_all_steps_are_mounted_and_only_what_is_read_is_fetched(run, bucket, mount):
    point = mount(run[0], "--all-steps")
    for step in STEPS:
        (directory,) = point.glob(f"*{step}")
        assert np.load(directory / "b.npy").tolist() == [step, step]
    assert bucket.server.downloaded < 4 * COUNT
