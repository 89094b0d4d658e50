"""What each staged tensor is for, and which variable a slot or an average belongs to.

A name counts only as a whole component: `Adamant/w` is a weight.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, get_args

from ckptfs.formats.interface import Role
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.tensors.ranges import Unreadable
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace

GRAPH_SLOTS = ".OPTIMIZER_SLOT"


def _any_of(names: str) -> re.Pattern[str]:
    """TensorFlow numbers a repeated name (`Adam_1`), and Keras files add the output (`m:0`)."""
    return re.compile(f"(?:{'|'.join(names.split())})(?:_\\d+)*(?::0)?")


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
_AVERAGED_MODEL = re.compile(r"(?:\w+_)?(?:ema|EMA)(?:_(?:model|params|state|state_dict|weights))?")
_COUNTER = _any_of(r"(?:global_|train_)?(?:steps?|epochs?) iter iterations? save_counter num_batches_tracked")
_BOOKKEEPING = _any_of(r"keras_api _?metrics (?:\w+_)?rng_states? _?seed_generator position_ids")
# Parts of a quantized or pruned weight, though they may be integer scalars or booleans.
_PART_OF_WEIGHT = _any_of(r"(?:\w+_)?zero_points? weight_format (?:weight|bias)_mask")
# Mesh TensorFlow puts a slot beside its variable.
MESH_SLOT = re.compile(r"(.+)(_slot_(?:m|v|vr|vc))")


def role_by_name(path: str, tensor: Tensor, is_in_model: bool = False) -> Role:
    """With `is_in_model`, no optimizer holds the tensor. Scalars may still belong to one that has no slots."""
    names = path.split("/")
    if any(map(_AVERAGE.fullmatch, names)) or (GRAPH_SLOTS in names and is_plain_average(names[-1])):
        return "ema"
    if not (is_in_model and tensor.shape) and (any(map(_OPTIMIZER.fullmatch, names)) or MESH_SLOT.fullmatch(path)):
        return "optimizer"
    if _PART_OF_WEIGHT.fullmatch(names[-1]):
        return "weight"
    if not _may_hold_numbers(tensor) or any(map(_BOOKKEEPING.fullmatch, names)):
        return "other"
    if tensor.count == 1 and (_COUNTER.fullmatch(names[-1]) or (tensor.dtype.kind == "int" and not tensor.shape)):
        return "counter"
    return "weight"


def _may_hold_numbers(tensor: Tensor) -> bool:
    """Quantized and sparse tensors are opaque, as are those whose shard is missing, yet they are the model."""
    if tensor.dtype.kind != "opaque":
        return tensor.dtype.kind not in ("string", "bool")
    name = tensor.dtype.name
    return (name.startswith("torch_") and name != "torch_storage") or isinstance(tensor.data, Unreadable)


def is_plain_slot(name: str) -> bool:
    return _PLAIN_SLOT.fullmatch(name) is not None


def is_plain_average(name: str) -> bool:
    return _PLAIN_AVERAGE.fullmatch(name) is not None


def averaged_model(path: str) -> str | None:
    """The scope, such as `model_ema`, that holds this tensor in an averaged copy of a whole model."""
    outer = "state_dict/" if path.startswith("state_dict/") else ""
    scope, separator, _ = path[len(outer) :].partition("/")
    return outer + scope if separator and _AVERAGED_MODEL.fullmatch(scope) else None


ROLES: tuple[Role, ...] = get_args(Role)
_GRAPH_VARIABLE = "/VARIABLE_VALUE"


class _Slot(NamedTuple):
    """A slot's path, split around its variable's: `train/` `dense/kernel` `/Adam`."""

    before: str
    variable: str
    after: str


class Roles:
    """Of the staged state. It remembers what it finds, so make a new one after an edit."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tensors = workspace, workspace.tensors
        self._known: dict[str, Role] = {}

    def of(self, path: str) -> Role:
        """By the checkpoint's structure where that tells, else by the name."""
        role = self._own_role(path)
        return "ema" if role == "weight" and averaged_model(path) and self._has_plain_model else role

    def slots_of(self, variable: str) -> list[str]:
        """The optimizer state and averages that are named after a variable."""
        return [slot.before + variable + slot.after for slot in self._slots.get(variable, ())]

    def slot_moves(self, moves: Mapping[str, str]) -> dict[str, str]:
        """Where the slots of moved variables go, so that they stay named after them."""
        return {
            slot.before + source + slot.after: slot.before + target + slot.after
            for source, target in moves.items()
            for slot in self._slots.get(source, ())
        }

    def weight_of(self, average: str) -> str | None:
        """The tensor that one of role `ema` is the average of, if its name tells."""
        if slot := self._slot(average):
            return slot.variable
        scope = averaged_model(average)
        if scope is None:
            return None
        inner = average[len(scope) + 1 :]
        for name in (inner, inner.removeprefix("module/")):
            found = self._by_inner_name.get(name.replace("/", ""), ())
            if alike := [path for path in found if self._tensors[path].shape == self._tensors[average].shape]:
                # Of a GAN's `g` and `d`, `g_ema` averages the first.
                named = [path for path in alike if scope.startswith(path.partition("/")[0] + "_")]
                return (named or alike)[0] if len(named or alike) == 1 else None
        return None

    def _own_role(self, path: str) -> Role:
        if path not in self._known:
            origin = self._workspace.origin_of(path)
            role = None if origin is None else self._workspace.checkpoint.role(origin)
            self._known[path] = role or self._role_by_name(path, origin)
        return self._known[path]

    def _role_by_name(self, path: str, origin: str | None) -> Role:
        key = "" if origin is None else self._workspace.checkpoint.tensors[origin].key or ""
        is_in_model = key.endswith(_GRAPH_VARIABLE) and not path.endswith(_GRAPH_VARIABLE)
        role = role_by_name(path, self._tensors[path], is_in_model)
        if role == "optimizer" and origin is not None and self._workspace.checkpoint.is_in_model(origin):
            return "weight"
        if role == "weight" and parent(path) in self._tensors:
            if is_plain_average(leaf(path)):
                return "ema"
            if is_plain_slot(leaf(path)):
                return "optimizer"
        return role

    def _is_variable(self, path: str) -> bool:
        return path in self._tensors and self._own_role(path) not in ("optimizer", "ema")

    def _slot(self, path: str) -> _Slot | None:
        if self._is_variable(path):
            return None
        return next((slot for slot in _readings(path) if self._is_variable(slot.variable)), None)

    @cached_property
    def _slots(self) -> dict[str, list[_Slot]]:
        slots: dict[str, list[_Slot]] = {}
        for slot in filter(None, map(self._slot, self._tensors)):
            slots.setdefault(slot.variable, []).append(slot)
        return slots

    @cached_property
    def _has_plain_model(self) -> bool:
        """Where only the averaged model was published, it is the model."""
        return any(
            not averaged_model(path)
            and not self._workspace.checkpoint.role(path)
            and role_by_name(path, tensor) == "weight"
            for path, tensor in self._workspace.checkpoint.tensors.items()
        )

    @cached_property
    def _by_inner_name(self) -> dict[str, list[str]]:
        """Variables by their paths less up to two outer scopes, run together as Lightning's averages are."""
        found: dict[str, list[str]] = {}
        for path in self._tensors:
            if self._is_variable(path) and not averaged_model(path):
                names = path.split("/")
                for start in range(min(3, len(names))):
                    found.setdefault("".join(names[start:]), []).append(path)
        return found


def _readings(path: str) -> Iterator[_Slot]:
    """The ways in which a path could name a slot, the likeliest first."""
    variable, marker, rest = path.partition(f"/{GRAPH_SLOTS}/")
    if marker:
        yield _Slot("", variable, marker + rest)
        return
    if beside := MESH_SLOT.fullmatch(path):
        yield _Slot("", beside[1], beside[2])
    # A partitioned variable's slot is further down: `w/part_0/Adam`.
    yield from (_Slot("", scope, path[len(scope) :]) for scope in ancestors(path))
    names = path.split("/")
    for start in range(1, len(names) - 1):
        yield _Slot("/".join(names[:start]) + "/", "/".join(names[start:-1]), "/" + names[-1])


def owners(workspace: Workspace) -> dict[str, str]:
    """As `Checkpoint.owners`, by the paths that the tensors are staged at."""
    if not (stored := workspace.checkpoint.owners()):
        return {}
    now = {workspace.origin_of(path): path for path in workspace.tensors}
    return {now[state]: now[variable] for state, variable in stored.items() if state in now and variable in now}
