import numpy as np

from tests.support import docs, tf_oracle

PAGE = "docs/recipes.md"


def test_the_recipes_run(tmp_path):
    docs.run_page(PAGE, tmp_path, where=lambda block: "ckptfs mount" not in block.text)
    fitted, fresh = (tf_oracle.load(tmp_path / name / "model.ckpt") for name in ("fitted", "fresh"))
    assert {name: value.shape for name, value in fitted.items()} == {name: value.shape for name, value in fresh.items()}


def test_file_tools_do_the_same_jobs(tmp_path, mount):
    mount.adopt(tmp_path / "mnt", tmp_path / "other")
    docs.run_page(
        PAGE, tmp_path, where=lambda block: any(word in block.text for word in ("create(", " fit ", "ckptfs mount"))
    )
    result = tf_oracle.load(tmp_path / "run/model.ckpt-2")
    np.testing.assert_array_equal(
        result["backbone/dense/kernel"], result["backbone/dense/kernel/ExponentialMovingAverage"]
    )
    assert ("backbone/dense/kernel/Adam" in result, "norm/gamma" in result) == (False, True)
    assert result["head/bias"].shape == (5,)
