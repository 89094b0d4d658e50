"""The recipe that ports a TF1 BERT to transformers gives a model with the same outputs."""

import numpy as np

from tests.support import docs, tf_oracle

WIDTH, HEADS, INNER, LAYERS, WORDS, PLACES = 8, 2, 12, 2, 11, 6


def bert_variables():
    """With the names and shapes of the original release's."""
    shapes = {"bert/embeddings/word_embeddings": (WORDS, WIDTH), "cls/predictions/output_bias": (WORDS,)}
    shapes |= {"bert/embeddings/position_embeddings": (PLACES, WIDTH)}
    shapes |= {"bert/embeddings/token_type_embeddings": (2, WIDTH)}
    dense, norms = {"bert/pooler/dense": (WIDTH, WIDTH)}, ["bert/embeddings"]
    for layer in (f"bert/encoder/layer_{number}" for number in range(LAYERS)):
        for name in ("self/query", "self/key", "self/value", "output/dense"):
            dense[f"{layer}/attention/{name}"] = WIDTH, WIDTH
        dense |= {f"{layer}/intermediate/dense": (WIDTH, INNER), f"{layer}/output/dense": (INNER, WIDTH)}
        norms += [f"{layer}/attention/output", f"{layer}/output"]
    for name, shape in dense.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    shapes |= {f"{name}/LayerNorm/{part}": (WIDTH,) for name in norms for part in ("gamma", "beta")}
    shapes |= {f"{name}/{slot}": shape for name, shape in shapes.items() for slot in ("adam_m", "adam_v")}
    random = np.random.default_rng(0)
    arrays = {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    return arrays | {"global_step": np.array(7)}


def outputs_in_tensorflow(checkpoint, words):
    import tensorflow as tf

    variable = tf.train.load_checkpoint(str(checkpoint)).get_tensor

    def dense(x, name):
        return tf.matmul(x, variable(f"{name}/kernel")) + variable(f"{name}/bias")

    def norm(x, name):
        scale, shift = (variable(f"{name}/LayerNorm/{part}") for part in ("gamma", "beta"))
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), shift, scale, 1e-12)

    word, place, kind = (variable(f"bert/embeddings/{name}_embeddings") for name in ("word", "position", "token_type"))
    x = norm(tf.gather(word, words) + place[: len(words)] + kind[0], "bert/embeddings")
    for layer in (f"bert/encoder/layer_{number}" for number in range(LAYERS)):
        query, key, value = (
            tf.reshape(dense(x, f"{layer}/attention/self/{name}"), (len(words), HEADS, -1))
            for name in ("query", "key", "value")
        )
        weights = tf.nn.softmax(tf.einsum("qhd,khd->hqk", query, key) / (WIDTH // HEADS) ** 0.5)
        attended = tf.reshape(tf.einsum("hqk,khd->qhd", weights, value), x.shape)
        x = norm(x + dense(attended, f"{layer}/attention/output/dense"), f"{layer}/attention/output")
        inner = tf.nn.gelu(dense(x, f"{layer}/intermediate/dense"))
        x = norm(x + dense(inner, f"{layer}/output/dense"), f"{layer}/output")
    return x.numpy(), tf.tanh(dense(x[:1], "bert/pooler/dense")).numpy()


def test_the_ported_model_has_the_same_outputs(tmp_path):
    import torch
    from transformers import BertConfig, BertModel

    (tmp_path / "tf1").mkdir()
    tf_oracle.save(checkpoint := tmp_path / "tf1/bert.ckpt", bert_variables())
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": INNER, "max_position_embeddings": PLACES}
    docs.run_page("docs/recipes.md", tmp_path, where=lambda block: "tf1/bert.ckpt" in block.text)
    BertConfig(num_hidden_layers=LAYERS, num_attention_heads=HEADS, **sizes).save_pretrained(tmp_path / "ported")
    model, report = BertModel.from_pretrained(tmp_path / "ported", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        found = model(torch.tensor([words := [3, 1, 4, 1, 5]]))
    hidden, pooled = outputs_in_tensorflow(checkpoint, words)
    np.testing.assert_allclose(found.last_hidden_state[0], hidden, atol=1e-5)
    np.testing.assert_allclose(found.pooler_output, pooled, atol=1e-5)
