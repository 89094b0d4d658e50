import numpy as np
import pytest

from tests.support import tf_oracle


@pytest.fixture
def tensors():
    random = np.random.default_rng(0)
    return {
        "enc/w": random.normal(size=(3, 4)).astype("float32"),
        "enc/w/Adam": np.ones((3, 4), "float32"),
        "enc/b": np.arange(4, dtype="float32"),
        "head/big": random.normal(size=(300, 1000)).astype("float32"),
        "step": np.array(9000),
    }


@pytest.fixture
def prefix(tmp_path, tensors):
    return tf_oracle.save(tmp_path / "run" / "model.ckpt-9000", tensors)


@pytest.fixture
def mnt(mount, prefix):
    return mount(prefix)
