from ckptfs.mount import launch, mounts
from tests.support import docs, runs

PAGE = "docs/runs.md"


def test_the_examples_run(tmp_path):
    docs.run_page(PAGE, tmp_path, where=lambda block: "--all-steps" not in block.text)
    assert runs.listed(tmp_path / "run") == ["ckpt-0", "ckpt-1000"]


def test_the_mounting_example_runs(tmp_path, mount):
    point = str(tmp_path / "mnt")
    try:
        docs.run_page(PAGE, tmp_path, where=lambda block: block.kind == "python" or "--all-steps" in block.text)
        assert mounts.mount_at(point) is None
    finally:
        if mounts.mount_at(point):
            launch.stop(point)
