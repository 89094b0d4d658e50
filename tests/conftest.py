import gc
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import mounting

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


@pytest.fixture(scope="session")
def frozen_modules():
    return set()


@pytest.fixture(autouse=True)
def freeze_imports(frozen_modules):
    """Closing a checkpoint may collect garbage, which takes a second if it has to go through the frameworks."""
    if len(sys.modules) > len(frozen_modules) + 100:
        frozen_modules.update(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """Each test has stages of its own, outside its tmp_path."""
    directory = tmp_path_factory.mktemp("state") / "ckptfs"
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
