"""Files that open as a checkpoint but are one piece of a larger one, and which edits that larger one can bear.

Most are told by the names that their frameworks give them, and by the files beside them.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckptfs import storage
from ckptfs.errors import CkptfsError
from ckptfs.formats import keyed
from ckptfs.formats.interface import Checkpoint
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.changes import Change
from ckptfs.text import some

_NUMBERED_SHARD = lazy_regex(r".*[-_.]\d{4,6}-of-(\d{4,6})(?:\.\w+)+", re.DOTALL)
_KERAS_SHARD = lazy_regex(r".*_\d{5}\.weights\.h5", re.DOTALL)
_INDEX = lazy_regex(r"[^.].*\.(?:index(?:\.\w+)?|weights)\.json", re.DOTALL)
_DEEPSPEED_FILE = lazy_regex(r"(?:(?:bf16_)?zero_pp_rank_\d|mp_rank_\d|layer_\d|expert_\d|expp_rank_\d).*_states\.pt")
_MEGATRON_RANK = lazy_regex(r"mp_rank_\d+(?:_\d+)*")
_MEGATRON_MASTERS = "distrib_optim.pt"
# Where mixed-precision optimizers keep the float32 weights that they really train.
_MASTERS = lazy_regex(r"fp32_(?:groups|flat_groups|from_fp16_params)|_of_fp32_groups")
_WEIGHTS = lazy_regex(r"(?:module|model\d*)/")
# The group is the rank. A plain `rank8` is not here: it is as often a LoRA's.
_RANK_FILES = {
    lazy_regex(r"consolidated\.(\d\d)\.(?:pth|pt|safetensors)"): "a model-parallel checkpoint",
    lazy_regex(r"mp_rank_(\d+)_model_states\.pt"): "a model-parallel DeepSpeed checkpoint",
    lazy_regex(r"layer_\d+-model_(\d+)-model_states\.pt"): "a model-parallel DeepSpeed checkpoint",
    lazy_regex(r"\w+_world_size_\d+_rank_(\d+)\.pt"): "an FSDP checkpoint",
    lazy_regex(r"pytorch_model_fsdp(?:_\d+)?_rank(\d+)\.bin"): "an FSDP checkpoint",
    lazy_regex(r".*-model_part-(\d+)(?:-shard\d+)?\.pt"): "a model-parallel fairseq checkpoint",
    lazy_regex(r"(?:checkpoint|reshard).*-shard(\d+)\.pt"): "a sharded fairseq checkpoint",
    lazy_regex(r"model-rank-(\d+)-part-\d+\.safetensors"): "a tensor-parallel vLLM checkpoint",
    lazy_regex(r"rank(\d+)\.safetensors"): "a tensor-parallel checkpoint",
    lazy_regex(r"model(\d+)-mp\d+\.safetensors"): "a model-parallel checkpoint",
}
_MISMATCH = "the index would no longer match"
_COPY = phrase("write a separate file with: `commit --to PATH`")
_NAME_THE_WHOLE = "Name the directory that has all the ranks' files, which ckptfs reads as whole tensors"
_JOIN_ZERO = "Edit the whole weights that DeepSpeed's zero_to_fp32.py writes"


class Piece(NamedTuple):
    # The file's absolute path.
    name: str
    # What it is part of.
    whole: str
    # Why the whole cannot bear a change to this file alone.
    objection: str
    way_out: str
    # Whether it can bear this one all the same.
    bears: Callable[[Change], bool] = lambda change: False
    # Whether even its tensors are only parts of the model's, so that a copy of them is no use alone.
    is_fragment: bool = False

    @property
    def notice(self) -> str:
        return Message(self.name, f"is only a part of {self.whole}")

    def refusals(self, changes: Sequence[Change]) -> list[str]:
        """Of a commit in place. Even one that only compacts moves the bytes of a fragment."""
        refused = [change.path for change in changes if not self.bears(change)]
        if refused or (self.is_fragment and not changes):
            so = f", so {some(refused) or 'it'} cannot be changed in place: {self.objection}"
            return [Message(self.notice + so, hint=self.way_out)]
        return []


def piece_of(checkpoint: Checkpoint) -> Piece | None:
    """Judged afresh at each call, because the files beside it may come and go."""
    path = checkpoint.location.name
    if checkpoint.has_slices:
        whole = "a torch.distributed checkpoint, whose files hold slices of tensors under the whole tensors' names"
        return Piece(path, whole, "the other slices would not follow", _NAME_THE_WHOLE, is_fragment=True)
    if path.endswith(".distcp"):
        whole = "a torch.distributed checkpoint, whose .metadata has the tensors' names and places"
        return Piece(path, whole, ".metadata would point at the wrong bytes", _NAME_THE_WHOLE, is_fragment=True)
    if checkpoint.knows_its_parts or len(checkpoint.files) > 1 or path.endswith(".json"):
        return None
    named = _of_deepspeed(checkpoint) or _of_megatron(checkpoint) or _of_ranks(path) or _of_shards(checkpoint)
    if named is None and (parts := checkpoint.partial_tensors()):
        # Nothing names the other ranks' files, so an edit is taken on trust that they get it too.
        whole = f"a model split over ranks, whose other files have the rest of {some(parts)}"
        return Piece(path, whole, "", "", bears=lambda change: True)
    return named


def undone_by_masters(checkpoint: Checkpoint, changes: Sequence[Change]) -> list[str]:
    """A refusal, where a DeepSpeed or Megatron file has weights edited and keeps its own master copies of them."""
    directory, name = posixpath.split(checkpoint.location.name)
    if not (_DEEPSPEED_FILE.fullmatch(name) or _MEGATRON_RANK.fullmatch(posixpath.basename(directory))):
        return []
    touched = {change.origin for change in changes}
    masters = [path for path in checkpoint.tensors if _MASTERS.search(path) and path not in touched]
    weights = [change.path for change in changes if _WEIGHTS.match(change.origin or change.path)]
    if not (masters and weights):
        return []
    return [
        Message(
            some(weights),
            f"resuming takes the float32 masters in {some(masters, 1)}, which undoes this edit",
            phrase("Remove the optimizer too, or {}", _COPY),
        )
    ]


def _names_in(directory: str) -> list[str]:
    """There are none where the directory may be entered but not listed."""
    try:
        return sorted(storage.list_directory(directory))
    except CkptfsError:
        return []


def _of_deepspeed(checkpoint: Checkpoint) -> Piece | None:
    """With no optimizer's states left beside it, one rank's model states are simply the model."""
    directory, name = posixpath.split(path := checkpoint.location.name)
    if not _DEEPSPEED_FILE.fullmatch(name):
        return None
    if "zero_pp_rank_" in name:
        whole = "a DeepSpeed ZeRO checkpoint, whose weights are spread over every rank's *_optim_states.pt"
        return Piece(path, whole, "the other ranks' files would not follow", _JOIN_ZERO, is_fragment=True)
    masters = [other for other in _names_in(directory) if other.endswith("_optim_states.pt") and other != name]
    if masters:
        whole = f"a DeepSpeed checkpoint, whose float32 master weights are in {some(masters, 1)}"
        objection = "resuming and zero_to_fp32.py take the masters, which undoes the edit"
        return Piece(path, whole, objection, phrase("{}, or {}", _JOIN_ZERO, _COPY))
    return None


def _of_megatron(checkpoint: Checkpoint) -> Piece | None:
    directory, name = posixpath.split(path := checkpoint.location.name)
    step, rank = posixpath.split(directory)
    if not _MEGATRON_RANK.fullmatch(rank):
        return None
    if others := [other for other in _names_in(step) if _MEGATRON_RANK.fullmatch(other) and other != rank]:
        return _rank(path, "a model-parallel Megatron checkpoint", others)
    if name != _MEGATRON_MASTERS and _MEGATRON_MASTERS in _names_in(directory):
        whole = f"a Megatron checkpoint, whose float32 master weights are in {_MEGATRON_MASTERS}"
        return Piece(
            path,
            whole,
            "resuming takes the masters, which undoes the edit",
            phrase("To load it without them, {}", _COPY),
        )
    return None


def _of_ranks(path: str) -> Piece | None:
    directory, name = posixpath.split(path)
    for pattern, whole in _RANK_FILES.items():
        if match := pattern.fullmatch(name):
            alike = re.compile(rf"{re.escape(name[: match.start(1)])}\d+{re.escape(name[match.end(1) :])}")
            others = [other for other in _names_in(directory) if alike.fullmatch(other) and other != name]
            if others or int(match[1]):
                return _rank(path, whole, others)
    return None


def _rank(path: str, whole: str, others: Sequence[str]) -> Piece:
    return Piece(
        path,
        f"{whole}, with {some(others, 1)}" if others else whole,
        "other ranks hold slices or copies of its tensors",
        phrase("Merge the ranks first, or edit each alike and {}", _COPY),
    )


def _of_shards(checkpoint: Checkpoint) -> Piece | None:
    """A shard holds whole tensors, so it takes new values. Its index says which names it must have."""
    directory, name = posixpath.split(path := checkpoint.location.name)
    numbered = _NUMBERED_SHARD.fullmatch(name)
    if storage.is_remote(path) and not (numbered or _KERAS_SHARD.fullmatch(name)):
        return None  # not worth the requests
    for index in filter(_INDEX.fullmatch, _names_in(directory)):
        if keys := set(_listed_in(posixpath.join(directory, index), name)):
            if index.endswith(".weights.json"):
                way_out = phrase("Edit {} instead, or {}", index, _COPY)
                return Piece(path, f"the sharded Keras weights {index}", _MISMATCH, way_out, _keeps_name)
            way_out = phrase("Correct its weight_map first, or {}", _COPY)
            fits = partial(_fits_keys, checkpoint, keys)
            return Piece(path, f"the sharded checkpoint {index}", _MISMATCH, way_out, fits)
    if numbered and (count := int(numbered[1])) > 1:
        whole = f"a checkpoint of {count:,} shards, and no index beside it lists it"
        return Piece(path, whole, _MISMATCH, phrase("Put the set together, or {}", _COPY), _keeps_name)
    return None


def _listed_in(index: str, shard: str) -> Iterator[str]:
    """What the index's weight_map puts in `shard`. Keras gives a list of files for each name."""
    try:
        document = json.loads(storage.read_small(index, limits.SAFETENSORS_HEADER_BYTES))
    except (CkptfsError, ValueError, RecursionError):
        return
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    for key, files in weight_map.items() if isinstance(weight_map, dict) else ():
        if any(file in (shard, f"./{shard}") for file in (files if isinstance(files, list) else [files])):
            yield key


def _keeps_name(change: Change) -> bool:
    return change.op == "modified"


def _fits_keys(checkpoint: Checkpoint, listed: Collection[str], change: Change) -> bool:
    """Whether the name that comes is in the index, and the name that goes is not."""
    if _keeps_name(change):
        return True
    if change.origin is not None and keyed.key_at(checkpoint, change.origin) in listed:
        return False
    return change.value is None or keyed.key_at(checkpoint, change.path) in listed
