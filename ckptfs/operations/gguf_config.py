"""Where a GGUF model's metadata follows its tensors: the counts of layers, values by layer, and the vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptfs.errors import Refused
from ckptfs.formats.gguf.llama_cpp import ARCHITECTURE, EMBEDDING, SCORES, TOKEN_TYPES, TOKENS, count_key
from ckptfs.formats.stacks import Stack, StackedLayer
from ckptfs.messages import phrase
from ckptfs.operations.layers_following import Following
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.tensor import Shape
from ckptfs.text import some
from ckptfs.workspace import Workspace

# Lists that are not by layer, even if they happen to be as long.
_NOT_BY_LAYER = lazy_regex(r"dimension_sections|image_(mean|std|grid_pinpoints)|output_labels|activation_offsets")
_LAYER_NUMBERS = lazy_regex(r"(_layers|feature_layer|layer_ind(ic|ex)es|layer_ids)\Z")
# Each counts the layers of another kind at the start (True) or at the end of the model.
_RUNS = {"leading_dense_block_count": True, "nextn_predict_layers": False, "attention.shared_kv_layers": False}
# Each says that every so many layers, one is of another kind.
_PERIOD_KEYS = (
    "attention.sliding_window_pattern",
    "full_attention_interval",
    "interleave_moe_layer_step",
    "moe_every_n_layers",
)
# The same, where llama.cpp knows it by the architecture.
_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(("cohere2", "exaone4", "llama4", "olmo2", "smallthinker", "smollm3"), 4),
    **dict.fromkeys(("gemma3", "gemma-embedding"), 6),
    "gemma3n": 5,
    "modern-bert": 3,
}
_MERGES = "tokenizer.ggml.merges"
_UNUSED_TOKEN, _BYTE_TOKEN, _LOW_SCORE = 5, 6, -1000.0


def _values(workspace: Workspace) -> dict[str, Any]:
    """The staged metadata, if it is that of a GGUF model."""
    values = workspace.sides().format_values() if workspace.checkpoint.can_quantize else {}
    return values if isinstance(values.get(ARCHITECTURE), str) else {}


def follow_layers(workspace: Workspace, stack: Stack, order: Sequence[StackedLayer], following: Following) -> None:
    if not (values := _values(workspace)):
        return
    architecture, prefix = values[ARCHITECTURE], stack.prefix.replace("/", ".")
    key, numbers = count_key(architecture, prefix) or "", [layer.number for layer in order]
    # A decoder that has no count of its own has the encoder's.
    count = values.get(key, values.get(f"{architecture}.block_count") if prefix == "dec.blk." else None)
    if type(count) is not int:
        following.warnings.append(f"no count of the layers of {stack.scope} was found in the metadata")
        return
    if count != len(stack.layers):
        cause = f"is {count}, and {stack.scope} has {len(stack.layers)} layers"
        raise Refused(key, cause, phrase("Correct it first with: `meta`"))
    changes: dict[str, Any] = {key: len(order)}
    if prefix == "enc.blk." and any(path.startswith("dec/blk/") for path in workspace.tensors):
        decoder = f"{architecture}.decoder_block_count"
        changes[decoder] = values.get(decoder, count)
    scope = key.rpartition(".")[0] + "."
    for name, value in values.items():
        if not (name.startswith((scope, "xielu.")) and isinstance(value, list)) or _NOT_BY_LAYER.search(name):
            continue
        if _LAYER_NUMBERS.search(name) and not all(isinstance(item, bool) for item in value):
            following.warnings.append(phrase("{} may hold numbers of layers. Check it with: `meta`", name))
        elif len(value) == count:
            changes[name] = [value[number] for number in numbers]
    for name, is_leading in _RUNS.items():
        if type(length := values.get(scope + name)) is int:
            changes[scope + name] = _new_run(scope + name, length, is_leading, count, numbers)
    following.tells_layers_apart = any(name != key and "decoder_block" not in name for name in changes)
    # T5's first layer has the position bias of them all.
    biases = [path for path in workspace.tensors if path.startswith(stack.prefix) and "/attn_rel_b/" in path]
    following.staying = biases if len(biases) == 1 else ()
    following.warnings += _out_of_step(values, scope, numbers)
    changes = {name: value for name, value in changes.items() if value != values.get(name)}
    following.metadata |= changes
    following.notes += [
        f"{name} follows the layers" if isinstance(value, list) else f"{name} is now {value}"
        for name, value in changes.items()
    ]


def _new_run(key: str, length: int, is_leading: bool, count: int, numbers: Sequence[int]) -> int:
    inside = [number < length if is_leading else number >= count - length for number in numbers]
    if inside != sorted(inside, reverse=is_leading):
        end = "first" if is_leading else "last"
        raise Refused(key, f"says that the {end} {length} layers are of another kind", f"Keep those {end}")
    return sum(inside)


def _out_of_step(values: Mapping[str, Any], scope: str, numbers: Sequence[int]) -> list[str]:
    stated = [values[scope + name] for name in _PERIOD_KEYS if scope + name in values]
    warnings = []
    for period in stated or [_PERIODS.get(scope[:-1])]:
        if type(period) is int and period > 1:
            moved = [str(number) for place, number in enumerate(numbers) if (place - number) % period]
            if moved:
                warnings.append(
                    f"in this architecture a layer's kind may go by its number, in a cycle of {period}, so llama.cpp "
                    f"may run layer {some(moved)} as another kind. Drop or repeat whole cycles"
                )
    return warnings


def follow_resize(workspace: Workspace, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The vocabulary, cut or padded with unused tokens to the rows that the embedding will have."""
    shape = next((shapes[path] for path in shapes if workspace.key_of(path) == EMBEDDING), None)
    values = _values(workspace) if shape else {}
    if not (shape and isinstance(tokens := values.get(TOKENS), list)) or (size := shape[0]) == len(tokens):
        return {}
    types = values.get(TOKEN_TYPES)
    if isinstance(types, list) and _BYTE_TOKEN in types[size:]:
        least = len(types) - types[::-1].index(_BYTE_TOKEN)
        raise Refused(TOKENS, "would lose tokens that stand for bytes", f"Keep at least {least:,} rows")
    added = range(len(tokens), size)
    changes: dict[str, Any] = {TOKENS: tokens[:size] + [f"[PAD{number}]" for number in added]}
    for key, fill in ((SCORES, _LOW_SCORE), (TOKEN_TYPES, _UNUSED_TOKEN)):
        if isinstance(values.get(key), list):
            changes[key] = (values[key] + [fill] * (size - len(values[key])))[:size]
    if (key := f"{values[ARCHITECTURE]}.vocab_size") in values:
        changes[key] = size
    # A merge that led to a token that is gone would make llama.cpp drop text.
    if (gone := set(map(str, tokens[size:]))) and isinstance(merges := values.get(_MERGES), list):
        changes[_MERGES] = [merge for merge in merges if str(merge).replace(" ", "", 1) not in gone]
    return changes
