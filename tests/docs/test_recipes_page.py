import numpy as np

from tests.support import docs, tf_oracle, transformers_oracle

PAGE = "docs/recipes.md"


def test_the_recipes_run(examples):
    apart = ("ckptfs mount", "tf1/", "SmolLM2")
    docs.run_page(PAGE, examples, where=lambda block: not any(word in block.text for word in apart))
    fitted, fresh = (tf_oracle.load(examples / name / "model.ckpt") for name in ("fitted", "fresh"))
    assert {name: value.shape for name, value in fitted.items()} == {name: value.shape for name, value in fresh.items()}
    assert fitted["head/bias"].tolist() == [0.5, 1, 0, 0, 0]


def test_a_reshaped_language_model_loads_and_generates(tmp_path):
    import torch

    expected = transformers_oracle.save("tied", tmp_path / "SmolLM2", num_hidden_layers=30, vocab_size=49152)
    docs.run_page(PAGE, tmp_path, where=lambda block: "SmolLM2" in block.text)
    small = transformers_oracle.load(expected, tmp_path / "small")
    assert (small.dtype, small.config.vocab_size) == (torch.float16, 49216)
    del expected.model.layers[22:26]
    for parameter in expected.parameters():
        parameter.data = parameter.data.half()
    torch.testing.assert_close(transformers_oracle.logits(small)[..., :49152], transformers_oracle.logits(expected))
    assert small.generate(torch.tensor([[3, 1]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_file_tools_do_the_same_jobs(examples, mount):
    mount.adopt(examples / "mnt", examples / "other")
    docs.run_page(PAGE, examples, where=lambda block: " fit " in block.text or "ckptfs mount" in block.text)
    result = tf_oracle.load(examples / "run/model.ckpt-2")
    np.testing.assert_array_equal(
        result["backbone/dense/kernel"], result["backbone/dense/kernel/ExponentialMovingAverage"]
    )
    assert ("backbone/dense/kernel/Adam" in result, "norm/gamma" in result) == (False, True)
    assert result["head/bias"].shape == (5,)
