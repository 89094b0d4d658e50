"""Following a tensor, or a trainer, through a run behind a URL."""

import pytest

from ckptfs.runs import discovery
from tests.support import cli, runs, servers


def test_a_tensor_is_tracked_through_a_managers_steps(tmp_path, bucket):
    url = servers.put_all(bucket, runs.managed(tmp_path, 0, 5, 11))
    assert [row["listed"] for row in runs.steps(url).values()] == [True] * 3
    assert cli.data("steps", url, "--track", "w")["steps"][-1]["drift"] == pytest.approx(11 * 3**0.5)


def test_a_watched_url_gains_steps_and_outlives_an_outage(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(discovery, "_REST_SECONDS", 0)
    monkeypatch.setattr(discovery, "_REST_PER_LOOK", 0)
    watched = discovery.Watch(servers.put_all(bucket, runs.managed(tmp_path, 1)), None)
    servers.put_all(bucket, runs.managed(tmp_path, 2))
    assert list(watched.run().whole) == ["ckpt-1", "ckpt-2"]
    bucket.server.fail(503)
    assert watched.run().latest.name == "ckpt-2"


def test_a_web_server_cannot_list_steps_and_says_so(tmp_path, web):
    assert "list" in cli.fails("steps", servers.put_all(web, runs.managed(tmp_path, 1))).rpartition(": ")[2]
