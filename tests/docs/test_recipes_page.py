import numpy as np

from tests.support import docs, tf_oracle

PAGE = "docs/recipes.md"


def test_the_recipes_run(examples):
    docs.run_page(PAGE, examples, where=lambda block: "ckptfs mount" not in block.text and "tf1/" not in block.text)
    fitted, fresh = (tf_oracle.load(examples / name / "model.ckpt") for name in ("fitted", "fresh"))
    assert {name: value.shape for name, value in fitted.items()} == {name: value.shape for name, value in fresh.items()}
    assert fitted["head/bias"].tolist() == [0.5, 1, 0, 0, 0]


def test_file_tools_do_the_same_jobs(examples, mount):
    mount.adopt(examples / "mnt", examples / "other")
    docs.run_page(PAGE, examples, where=lambda block: " fit " in block.text or "ckptfs mount" in block.text)
    result = tf_oracle.load(examples / "run/model.ckpt-2")
    np.testing.assert_array_equal(
        result["backbone/dense/kernel"], result["backbone/dense/kernel/ExponentialMovingAverage"]
    )
    assert ("backbone/dense/kernel/Adam" in result, "norm/gamma" in result) == (False, True)
    assert result["head/bias"].shape == (5,)
