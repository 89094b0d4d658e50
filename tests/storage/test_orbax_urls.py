"""Orbax directories behind URLs."""

import numpy as np
import pytest

import ckptfs
from tests.support import cli, jax_oracle, servers, staging
from tests.support.tf_oracle import bits


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_runs_latest_step_is_read_at_one_url_and_written_to_another(bucket, tmp_path, use_ocdbt):
    jax_oracle.save_orbax(tmp_path / "old/5/default", values := staging.values(), use_ocdbt=use_ocdbt)
    with ckptfs.open(servers.put_all(bucket, tmp_path / "old")) as checkpoint:
        checkpoint["a"] = -checkpoint["a"]
        checkpoint.commit(to=f"{bucket.url}/new")
    copy = bucket.download(tmp_path / "got") / "new"
    assert bits(jax_oracle.load_orbax(copy / "default")) == bits(values | {"a": -values["a"]})
    assert (copy / "commit_success.txt").exists()


def test_a_tree_is_read_from_a_web_server(web, tmp_path):
    jax_oracle.save_orbax(tmp_path / "ck", values := staging.values())
    with ckptfs.open(f"{servers.put_all(web, tmp_path)}/ck/_METADATA") as checkpoint:
        assert bits(dict(checkpoint)) == bits(values)


def test_overwriting_leaves_nothing_of_the_old_tree(gcs, tmp_path):
    new = {"a": np.arange(3.0, dtype=np.float32)}
    jax_oracle.save_orbax(tmp_path / "old", {"a": -new["a"]}, use_ocdbt=True)
    jax_oracle.save_orbax(tmp_path / "new", new, use_ocdbt=False)
    target = servers.put_all(gcs, tmp_path / "old")
    cli.ok("convert", tmp_path / "new", target, "--format", "orbax", "--overwrite")
    assert bits(jax_oracle.load_orbax(gcs.download(tmp_path / "got") / "run")) == bits(new)
    assert not [name for name in gcs.names() if "ocdbt" in name]


def test_a_step_with_other_items_is_not_overwritten(gcs, tmp_path):
    jax_oracle.save_orbax(tmp_path / "old/5/default", values := staging.values())
    jax_oracle.save_orbax(tmp_path / "new", values)
    target, before = servers.put_all(gcs, tmp_path / "old") + "/5", gcs.names()
    assert "other items" in cli.fails("convert", tmp_path / "new", target, "--format", "orbax", "--overwrite")
    assert gcs.names() == before
