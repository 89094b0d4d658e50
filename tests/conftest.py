import os
import shutil
import stat
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import garbage, mounting

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# JAX reads these when it is first imported, which TensorFlow or Flax may do before any test of Orbax.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

settings.register_profile(
    "ckptfs", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ckptfs")


def skip_unless_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(f"nothing may be skipped in CI: {reason}")
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def freeze_imports(request):
    garbage.freeze_imports()
    with garbage.freezing_imports() if request.node.get_closest_marker("hypothesis") else nullcontext():
        yield


@pytest.fixture(scope="session")
def state_dirs(tmp_path_factory):
    """They are kept apart because `mktemp` lists all that it has made."""
    return tmp_path_factory.mktemp("state")


@pytest.fixture(autouse=True)
def state_dir(state_dirs, monkeypatch):
    """Each test has stages of its own, outside its tmp_path."""
    directory = Path(tempfile.mkdtemp(dir=state_dirs), "ckptfs")
    monkeypatch.setenv("CKPTFS_STATE_DIR", str(directory))
    return directory


@pytest.fixture
def corpus(tmp_path):
    """`corpus(name)` is a writable copy of one real checkpoint."""
    root = os.environ.get("CKPTFS_CORPUS")
    if not root:
        skip_unless_ci("CKPTFS_CORPUS is not set")

    def copy(name):
        target = Path(shutil.copytree(Path(root, name), tmp_path / name))
        for path in (target, *target.rglob("*")):
            path.chmod(path.stat().st_mode | stat.S_IWUSR)
        return target

    return copy


@pytest.fixture(params=["mfusepy", "fusepy"])
def mount(request, tmp_path, monkeypatch):
    """`mount(checkpoint, *flags)` is a real kernel mount, which is gone after the test.

    The test runs twice: on libfuse 3 through mfusepy, and on libfuse 2 through fusepy.
    """
    monkeypatch.setenv("CKPTFS_FUSE_BINDING", request.param)
    if reason := mounting.why_unavailable(request.param):
        skip_unless_ci(reason)
    with mounting.Mounts(tmp_path) as mounts:
        mounts.is_libfuse_3 = request.param == "mfusepy"
        yield mounts


def pytest_collection_modifyitems(items):
    for item in items:
        if "mount" in item.fixturenames:
            item.add_marker("mount")
