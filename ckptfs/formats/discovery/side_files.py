"""Which of the files beside a checkpoint are its model's side files: configuration, tokenizer, training state.

A directory is a model's if it has a configuration, and the checkpoint has a name that Hugging Face's loaders look for.
All is told by names, and afresh at each call.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.discovery.series import PROJECT_MARKS
from ckptfs.formats.interface import Location
from ckptfs.regexes import lazy_regex

# It lists a diffusers pipeline's components, each of which is a subdirectory.
PIPELINE_INDEX = "model_index.json"
CONFIGURATIONS = ("config.json", "adapter_config.json")

_MODEL_FILE = lazy_regex(
    r"(?P<stem>(?:(?:diffusion_)?(?:pytorch|flax)_|adapter_|tf_)?model)(?:\.(?P<variant>[\w-]+))?"
    r"\.(?:safetensors|bin|h5|msgpack)(?:\.index(?:\.(?P<index_variant>[\w-]+))?\.json)?"
)
_SHARD_NUMBER = lazy_regex(r"-\d{5,}-of-\d{5,}")
_WEIGHTS = lazy_regex(
    r".*\.(?:safetensors|bin|pth?|pth\.tar|ckpt|h5|hdf5|keras|npz|msgpack|ot|gguf|onnx|onnx_data|tflite|pb|mlmodel|nemo"
    r"|distcp|index|meta|data-\d+-of-\d+|index(?:\.[\w-]+)?\.json|weights\.json)",
    re.IGNORECASE | re.DOTALL,
)
_TRAINING_STATE = lazy_regex(
    r"(?:optimizer|scheduler|scaler)\.(?:pt|bin)|rng_state(?:_\d+)?\.pth|training_args\.bin|trainer_state\.json"
)
# All that counts in a directory which the model shares with other things.
_WELL_KNOWN = lazy_regex(
    r"(?:\w+_)?config(?:_\w+)?\.json|(?:tokenizer|special_tokens_map|added_tokens|vocab|modules|normalizer)\.json"
    r"|(?:vocab|merges)\.txt|chat_template\.(?:jinja|json)|[\w.-]+\.(?:model|spm|tiktoken)"
    r"|(?:configuration|modeling|tokenization|processing|image_processing)_\w+\.py"
)
_CLUTTER = lazy_regex(
    r"\..*|.*(?:tfevents.*|~|\.(?:bak\d*|log|out|tmp|part|incomplete|lock|zip|tar|t?gz|xz|zst))", re.DOTALL
)
# Of sentence-transformers, whose 2_Dense has weights of its own, and of tokenizers.
_SIDE_DIRECTORY = lazy_regex(r"\d+_[A-Z]\w*|additional_chat_templates|\w+_tokenizer")
_SHARED_DIRECTORIES = ("Downloads", "Desktop", "Documents", "tmp")


class ModelName(NamedTuple):
    """model.fp16.safetensors and model.safetensors.index.fp16.json both have the stem model and the variant fp16."""

    stem: str
    variant: str | None


def model_name(name: str) -> ModelName | None:
    """None unless Hugging Face's loaders look for weights, or for an index of shards, under this file name."""
    match = _MODEL_FILE.fullmatch(name)
    if match is None or _SHARD_NUMBER.search(name):
        return None
    return ModelName(match["stem"], match["variant"] or match["index_variant"])


def is_model_directory(location: Location) -> bool:
    """Whether the checkpoint's directory is its model's, as opposed to a run or a folder that it merely lies in."""
    if location.anchor == PIPELINE_INDEX:
        return True
    return model_name(location.anchor) is not None and not set(CONFIGURATIONS).isdisjoint(_names_in(location.directory))


def side_files(location: Location) -> list[str]:
    """The model's files that are not its weights in any format, sorted and relative to the checkpoint's directory."""
    if not is_model_directory(location):
        return []
    names = _names_in(location.directory)
    is_shared = _is_shared(location, names)
    candidates = [*names, *_nested(location, names)]
    found = (name for name in candidates if may_be_side_file(location, name) and not (is_shared and _is_unknown(name)))
    return sorted(name for name in found if is_file(location.path(name)))


def may_be_side_file(location: Location, name: str) -> bool:
    """Whether a model could have a side file of this name, which need not exist. It looks at no file."""
    *directories, base = name.split("/")
    if name == location.anchor or not base or any(map(_CLUTTER.fullmatch, (*directories, base))):
        return False
    if location.anchor == PIPELINE_INDEX:
        return len(directories) <= 2 and not is_weights(base)
    if model_name(location.anchor) is None:
        return False
    return (
        len(directories) == 1 and bool(_SIDE_DIRECTORY.fullmatch(directories[0]))
        if directories
        else not is_weights(base)
    )


def is_weights(name: str) -> bool:
    """Whether a file of this name holds a model's weights, in whatever format, or lists their shards."""
    return bool(_WEIGHTS.fullmatch(name)) and not is_training_state(name)


def is_training_state(name: str) -> bool:
    """Whether transformers' Trainer writes this side file in order to resume."""
    return bool(_TRAINING_STATE.fullmatch(name))


def _is_unknown(name: str) -> bool:
    return "/" not in name and not (_WELL_KNOWN.fullmatch(name) or is_training_state(name))


def _is_shared(location: Location, names: Collection[str]) -> bool:
    """Whether it is somebody's project or a general folder. A clone of a model's repository has .gitattributes."""
    directory = location.directory
    if posixpath.basename(directory) in _SHARED_DIRECTORIES or directory == os.path.expanduser("~"):
        return True
    return not PROJECT_MARKS.isdisjoint(names) and ".gitattributes" not in names


def _nested(location: Location, names: Collection[str]) -> Iterator[str]:
    """What is in the subdirectories that loaders read."""
    if location.anchor == PIPELINE_INDEX:
        directories = [name for name in components_of(location.directory) if name in names]
    else:
        directories = list(filter(_SIDE_DIRECTORY.fullmatch, names))
    for directory in directories:
        for name in _names_in(location.path(directory)):
            yield (path := f"{directory}/{name}")
            if _SIDE_DIRECTORY.fullmatch(name) and is_directory(location.path(path)):
                yield from (f"{path}/{inner}" for inner in _names_in(location.path(path)))


def components_of(directory: str) -> list[str]:
    """The subdirectories of a pipeline that hold a configuration. A commit may have blocked its index."""
    names = (name for name in _names_in(directory) if re.fullmatch(r"[A-Za-z]\w*", name))
    return sorted(
        name
        for name in names
        if any(inner.endswith("config.json") for inner in _names_in(posixpath.join(directory, name)))
    )


def _names_in(directory: str) -> list[str]:
    """There are none where the directory may be entered but not listed."""
    try:
        return storage.list_directory(directory)
    except CkptfsError:
        return []
