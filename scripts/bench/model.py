"""The shapes of BERT-large: 391 tensors, 1.3 GB as float32."""

HIDDEN, INTERMEDIATE, VOCABULARY, LAYERS = 1024, 4096, 30522, 24


def bert_large() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}

    def dense(scope: str, inputs: int, outputs: int) -> None:
        shapes[f"{scope}/kernel"], shapes[f"{scope}/bias"] = (inputs, outputs), (outputs,)

    def norm(scope: str) -> None:
        shapes[f"{scope}/LayerNorm/gamma"] = shapes[f"{scope}/LayerNorm/beta"] = (HIDDEN,)

    for name, rows in {"word": VOCABULARY, "position": 512, "token_type": 2}.items():
        shapes[f"bert/embeddings/{name}_embeddings"] = (rows, HIDDEN)
    norm("bert/embeddings")
    for layer in (f"bert/encoder/layer_{number}" for number in range(LAYERS)):
        for part in ("self/query", "self/key", "self/value", "output/dense"):
            dense(f"{layer}/attention/{part}", HIDDEN, HIDDEN)
        norm(f"{layer}/attention/output")
        dense(f"{layer}/intermediate/dense", HIDDEN, INTERMEDIATE)
        dense(f"{layer}/output/dense", INTERMEDIATE, HIDDEN)
        norm(f"{layer}/output")
    dense("bert/pooler/dense", HIDDEN, HIDDEN)
    return shapes
