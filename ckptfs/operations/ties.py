"""Tied weights: one tensor under several names, of which some may show it transposed."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from ckptfs.formats.interface import Checkpoint
from ckptfs.recipes.rearranging import Transpose
from ckptfs.regexes import lazy_regex
from ckptfs.stage.value import Value
from ckptfs.tensors.layout import c_strides, strided
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace
from ckptfs.workspace.computing import computed

# What transformers calls the two weights of `tie_word_embeddings`.
EMBEDDING = lazy_regex(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings)\.weight")
HEAD = lazy_regex(r"(.*\.)?(lm_head|(lm_head|predictions)\.decoder|embed_out|vocab_projector|proj_out)\.weight")
TIED = "tie_word_embeddings"


def config_of(workspace: Workspace) -> dict[str, Any]:
    """The staged config.json. It is empty if there is none."""
    config = workspace.sides().document("config.json")
    return config if isinstance(config, dict) else {}


def _tie_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    parts = {"config.json": config, "config.json/text_config": config.get("text_config")}
    return {f"{path}/{TIED}": part[TIED] for path, part in parts.items() if isinstance(part, dict) and TIED in part}


def ties_head(config: Mapping[str, Any]) -> bool:
    """Whether it makes the embedding serve as the head. transformers may leave that unsaid."""
    return bool(config) and any(_tie_settings(config).values() or [True])


def untying(config: Mapping[str, Any]) -> dict[str, bool]:
    """The metadata to stage when the head gets values of its own."""
    return dict.fromkeys([f"config.json/{TIED}", *_tie_settings(config)], False) if config else {}


def head_and_embedding(workspace: Workspace) -> tuple[list[str], list[str]]:
    """The paths that transformers' names for each of the two are at."""
    keys = {path: workspace.key_of(path) for path in workspace.tensors}
    heads, tables = ([path for path, key in keys.items() if name.fullmatch(key)] for name in (HEAD, EMBEDDING))
    return heads, tables


def transposed(tensor: Tensor) -> Tensor:
    """With its axes in reverse order."""
    shape, strides = tensor.shape[::-1], c_strides(tensor.shape)[::-1]
    return Tensor(tensor.dtype, shape, strided(tensor.data, shape, strides, tensor.dtype.itemsize))


def is_transposed(tensor: Tensor, other: Tensor) -> bool:
    """Of two names of a tie. Only the values of a square one tell."""
    return tensor.shape == other.shape[::-1] and not tensor.same_as(other) and transposed(other).same_as(tensor)


def is_transposed_name(checkpoint: Checkpoint, path: str | None) -> bool:
    """Whether `path` is in a tie, and shows it transposed against the tie's first name."""
    first = next((tie[0] for tie in checkpoint.structure.ties() if path in tie[1:]), None)
    return path is not None and first is not None and is_transposed(checkpoint.tensors[path], checkpoint.tensors[first])


def orientation(tensor: Tensor, other: Tensor) -> Literal["same", "transposed"] | None:
    """How two tensors hold the same values, if they do."""
    return "same" if tensor.same_as(other) else "transposed" if is_transposed(tensor, other) else None


def staged_ties(workspace: Workspace) -> list[list[str]]:
    """The checkpoint's ties, by the paths that they are staged at. An edit may since have parted their values."""
    tie_of = {path: tie[0] for tie in workspace.checkpoint.structure.ties() for path in tie}
    staged: dict[str, list[str]] = {}
    for path in workspace.tensors if tie_of else ():
        if tie := tie_of.get(workspace.origin_of(path) or ""):
            staged.setdefault(tie, []).append(path)
    return list(staged.values())


def with_tied_names(
    workspace: Workspace, writes: Mapping[str, Value], are_one: Callable[[str, str], bool]
) -> dict[str, Value]:
    """`writes`, with the new value of a tie's first written name given to each other name that `are_one` with it."""
    result, tensors = dict(writes), workspace.tensors
    for names in staged_ties(workspace):
        first = next((path for path in names if path in writes), None)
        for twin in names:
            if first and twin != first and are_one(first, twin) and (how := orientation(tensors[first], tensors[twin])):
                reverse = Transpose(tuple(reversed(range(len(tensors[first].shape)))))
                result[twin] = writes[first] if how == "same" else computed(workspace, reverse, [writes[first]])
    return result
