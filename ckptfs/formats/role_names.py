"""Telling a tensor's role from the names that frameworks give to optimizer state, averages and counters.

Names survive a conversion, so every framework's apply in every format. A name counts only as a whole component:
`Adamant/w` is a weight.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ckptfs.formats.roles import Role
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import ancestors
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor

_GRAPH_SLOTS = ".OPTIMIZER_SLOT"
_RUN = 5_000


def _any_of(names: str) -> re.Pattern[str]:
    """TensorFlow numbers a repeated name (`Adam_1`), and Keras files add the output (`m:0`)."""
    return lazy_regex(f"(?:{'|'.join(names.split())})(?:_\\d+)*(?::0)?")


# These name an optimizer, or its state, wherever they stand.
_OPTIMIZER = _any_of(r"""
    (?:Lazy|N|R|Rectified)?Adam(?:W|ax|WeightDecay|Optimizer)? Nadam Momentum(?:W|Optimizer)? RMS[Pp]rop SGDW? Ftrl
    (?:Proximal)?Adagrad(?:DA)? Adadelta Ada[fF]actor(?:_\w+)? LAMB LARS(?:Optimizer)? Lion Yogi AddSign PowerSign
    (?:adam|lamb)_[mv] adafactor_\w+ beta[12]_power OptimizeLoss current_loss_scale good_steps
    (?:max_)?exp_avg(?:_sq(?:_row|_col)?)? exp_inf momentum_buffer square_avg grad_avg acc_delta
    (?:\w+_)?optimizers?(?:_[A-Za-z]|_states?|_state_dict|_weights)? optim(?:_state|_state_dict)? opt_state
    lr_schedulers? \.OPTIMIZER_SLOT
""")
# These are too common to tell by themselves: they are slots only right under a variable.
_PLAIN_SLOT = _any_of("m v vhat vr vc momentum velocity rms mg accum accumulator linear accum_grad accum_var")
_AVERAGE = _any_of("ExponentialMovingAverage")
_PLAIN_AVERAGE = _any_of("average ema EMA shadow")
_AVERAGED_MODEL = lazy_regex(r"(?:\w+_)?(?:ema|EMA)(?:_(?:model|params|state|state_dict|weights))?")
_COUNTER = _any_of(r"(?:global_|train_)?(?:steps?|epochs?) iter iterations? save_counter num_batches_tracked")
_BOOKKEEPING = _any_of(r"keras_api _?metrics (?:\w+_)?rng_states? _?seed_generator position_ids")
_SCORES = _any_of("best_k_models best_model_score best_score current_score kth_value")
# Parts of a quantized or pruned weight, though they may be integer scalars or booleans.
_PART_OF_WEIGHT = _any_of(r"(?:\w+_)?zero_points? weight_format (?:weight|bias)_mask")
# Weights that no gradient reaches: running statistics, counts, fixed tables and the vectors of a power iteration.
_UNTRAINED = _any_of(r"""
    (?:moving|running)_(?:mean|var|variance|stddev) renorm_\w+ mean variance count total seed_generator_state
    inv_freq (?:cos|sin)_cached masked_bias (?:causal|weight|bias)_mask weight_u vector_u \w+_amax_history
""")
# Mesh TensorFlow puts a slot beside its variable.
_MESH_SLOT = lazy_regex(r"(.+)(_slot_(?:m|v|vr|vc))")


@lru_cache(maxsize=4096)
def _role_of_component(name: str) -> Role | None:
    """What it makes of a tensor wherever it stands in the path. A large model has few different components."""
    if _AVERAGE.fullmatch(name):
        return "ema"
    return "optimizer" if _OPTIMIZER.fullmatch(name) else "other" if _BOOKKEEPING.fullmatch(name) else None


def role_by_name(path: str, tensor: Tensor, is_in_model: bool = False) -> Role:
    """With `is_in_model`, the tensor is known not to be an optimizer's, whatever it is called."""
    names = path.split("/")
    named = set(map(_role_of_component, names))
    if "ema" in named or (_GRAPH_SLOTS in names and is_plain_average(names[-1])):
        return "ema"
    if not is_in_model and names[0] == "callbacks" and is_callback_score(path, tensor):
        return "other"
    if not is_in_model and ("optimizer" in named or ("_slot_" in path and _MESH_SLOT.fullmatch(path))):
        return "optimizer"
    if _PART_OF_WEIGHT.fullmatch(names[-1]):
        return "weight"
    if not _may_hold_numbers(tensor) or "other" in named:
        return "other"
    if tensor.count == 1 and (_COUNTER.fullmatch(names[-1]) or (tensor.dtype.kind == "int" and not tensor.shape)):
        return "counter"
    return "weight"


def may_be_state(path: str) -> bool:
    """Whether any tensor at this path could be optimizer state or an average by its name. It is quick to rule out."""
    names = path.split("/")
    return any(map(_role_of_component, names)) or "_slot_" in path or _is_plain_state(names[-1])


def possible_state(paths: Sequence[str]) -> Iterator[str]:
    """Those that `may_be_state`. Most are ruled out in runs, by the few different components that a run has."""
    for start in range(0, len(paths), _RUN):
        run = paths[start : start + _RUN]
        if any(map(may_be_state, set("/".join(run).split("/")))):
            yield from filter(may_be_state, run)


@lru_cache(maxsize=256)
def _is_plain_state(name: str) -> bool:
    return is_plain_slot(name) or is_plain_average(name)


def is_callback_score(path: str, tensor: Tensor) -> bool:
    """Whether it is a score that a Lightning callback keeps. A callback may also hold a whole averaged model."""
    names = path.split("/")
    return not tensor.shape and names[0] == "callbacks" and any(map(_SCORES.fullmatch, names))


def _may_hold_numbers(tensor: Tensor) -> bool:
    """Quantized and sparse tensors are opaque, as are those whose shard is missing, yet they are the model."""
    if tensor.dtype.kind != "opaque":
        return tensor.dtype.kind not in ("string", "bool")
    name = tensor.dtype.name
    return (name.startswith("torch_") and name != "torch_storage") or isinstance(tensor.data, Unreadable)


def is_trained(tensor: Tensor, *names: str | None) -> bool:
    """Whether training changes a weight by its gradient, judged by its path and any other name that it has."""
    if tensor.dtype.kind not in ("float", "complex", "opaque"):
        return False
    return not any(name and _UNTRAINED.fullmatch(name.rpartition("/")[2]) for name in names)


def is_plain_slot(name: str) -> bool:
    return _PLAIN_SLOT.fullmatch(name) is not None


def is_plain_average(name: str) -> bool:
    return _PLAIN_AVERAGE.fullmatch(name) is not None


def averaged_model(path: str) -> str | None:
    """The scope, such as `model_ema`, that holds this tensor in an averaged copy of a whole model."""
    outer = "state_dict/" if path.startswith("state_dict/") else ""
    scope, separator, _ = path[len(outer) :].partition("/")
    return outer + scope if separator and _AVERAGED_MODEL.fullmatch(scope) else None


class Slot(NamedTuple):
    """A slot's path, split around its variable's: `train/` `dense/kernel` `/Adam`."""

    before: str
    variable: str
    after: str


def possible_slots(path: str) -> Iterator[Slot]:
    """The ways in which a path could name a slot, the likeliest first."""
    variable, marker, rest = path.partition(f"/{_GRAPH_SLOTS}/")
    if marker:
        yield Slot("", variable, marker + rest)
        return
    if beside := _MESH_SLOT.fullmatch(path):
        yield Slot("", beside[1], beside[2])
    # A partitioned variable's slot is further down: `w/part_0/Adam`.
    yield from (Slot("", scope, path[len(scope) :]) for scope in ancestors(path))
    names = path.split("/")
    for start in range(1, len(names) - 1):
        yield Slot("/".join(names[:start]) + "/", "/".join(names[start:-1]), "/" + names[-1])
