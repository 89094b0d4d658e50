"""Reading a LoRA adapter as PEFT or kohya's scripts save it, and refusing one that W + s B A does not describe."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptfs.commit.sides import read_json
from ckptfs.errors import Damaged, FormatError, Refused
from ckptfs.operations.merge import is_plain_float
from ckptfs.recipes.blocks import read_values
from ckptfs.text import some
from ckptfs.workspace import Workspace

_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."
_PEFT_PARTS = {
    ".lora_A.weight": "down",
    ".lora_B.weight": "up",
    ".lora_embedding_A": "down",
    ".lora_embedding_B": "up",
    ".lora_B.bias": "bias",
    ".lora_magnitude_vector": "lengths",
    ".lora_magnitude_vector.weight": "lengths",
}
_KOHYA_PARTS = {".lora_down.weight": "down", ".lora_up.weight": "up", ".alpha": "alpha"}
# The others, such as pissa and olora, change the base model or the formula.
_PLAIN_INITIALISERS = (True, False, None, "gaussian", "eva", "orthogonal")
# Settings that are followed here, or have no bearing on a merge. Any other must be off.
_KNOWN_SETTINGS = {
    *("alpha_pattern", "ensure_weight_tying", "fan_in_fan_out", "init_lora_weights", "lora_alpha", "lora_bias"),
    *("modules_to_save", "peft_type", "use_dora", "use_rslora", "auto_mapping", "base_model_name_or_path", "bias"),
    *("eva_config", "exclude_modules", "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout"),
    *("megatron_core", "merge_weights", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision"),
    *("runtime_config", "target_modules", "task_type"),
}
_USE_PEFT = "Merge it with the library that trained it"


@dataclass
class Module:
    """What the adapter adds to one layer."""

    name: str
    # Paths in the adapter: "down" (A) and "up" (B), and perhaps "bias", DoRA's "lengths" and kohya's "alpha".
    parts: dict[str, str] = field(default_factory=dict)
    is_embedding: bool = False
    scale: float = 1.0


@dataclass(frozen=True)
class Replacement:
    """A tensor of the adapter that takes the place of the model's."""

    key: str
    path: str
    # Whether it is a copy of a weight that training left as it was.
    is_frozen: bool
    # Whether PEFT trained it apart from any tensor that it was tied to.
    is_apart: bool


@dataclass(frozen=True)
class Adapter:
    # "peft" or "kohya".
    kind: str
    modules: list[Module]
    replacements: list[Replacement] = field(default_factory=list)
    # PEFT's `fan_in_fan_out`, which tells only of the last layer that it met.
    says_transposed: bool = False


def read_adapter(source: Workspace) -> Adapter:
    if source.checkpoint.damage:
        raise Damaged(source.checkpoint.damage[0])
    paths = {source.key_of(path): path for path in source.tensors}
    if any(key.endswith(".lora_down.weight") for key in paths):
        modules, others = _modules(source, paths, _KOHYA_PARTS)
        _refuse_unknown(list(others))
        for module in modules:
            rank = source.tensors[module.parts["down"]].shape[0]
            module.scale = _kohya_alpha(source, module.parts["alpha"]) / rank if "alpha" in module.parts else 1.0
        return Adapter("kohya", modules)
    return _read_peft(source, paths)


def _read_peft(source: Workspace, paths: Mapping[str, str]) -> Adapter:
    name, data = source.location.path(_CONFIG), source.sides().stored_file(_CONFIG)
    config = None if data is None else _checked(name, read_json(name, data)[1])
    modules, others = _modules(source, {key.removeprefix(_PEFT_PREFIX): at for key, at in paths.items()}, _PEFT_PARTS)
    if not modules:
        raise Refused(source.location.name, "is no LoRA adapter: it has no lora_A or lora_down tensors")
    if config is None:
        raise Refused(source.location.name, f"has no {_CONFIG} beside it, so its alpha is unknown", "Put that back")
    _refuse_unknown([key for key in others if "lora_" in key])
    try:
        for module in modules:
            rank = source.tensors[module.parts["down"]].shape[0]
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module.name))
            module.scale = next(alphas, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            if not math.isfinite(module.scale):
                raise FormatError(name, f"gives {module.name} an alpha that is not finite")
            if bool(config.get("use_dora")) != ("lengths" in module.parts):
                raise Refused(module.name, f"its tensors disagree with use_dora in {name}")
        apart = () if config.get("ensure_weight_tying") else tuple(config.get("modules_to_save") or ())
        replacements = [
            Replacement(
                key.replace(".base_layer.", "."),
                path,
                key.endswith(".base_layer.weight"),
                key.rpartition(".")[0].endswith(apart),
            )
            for key, path in others.items()
        ]
    except (KeyError, TypeError, AttributeError, OverflowError, RecursionError, re.error) as error:
        raise FormatError(name, f"has no usable lora_alpha, alpha_pattern or modules_to_save ({error})") from None
    return Adapter("peft", modules, replacements, bool(config.get("fan_in_fan_out")))


def _checked(name: str, config: Any) -> dict[str, Any]:
    if not isinstance(config, dict):
        raise FormatError(name, "is not a JSON object")
    if config.get("peft_type", "LORA") != "LORA":
        raise Refused(name, f"is of the type {config['peft_type']}, not LORA", _USE_PEFT)
    if (initialiser := config.get("init_lora_weights")) not in _PLAIN_INITIALISERS:
        raise Refused(
            name,
            f"init_lora_weights is {initialiser}, so adding the adapter to the original model may give a wrong one",
            "Have PEFT merge it, or save it as a plain LoRA",
        )
    if unknown := [key for key, value in config.items() if value and key not in _KNOWN_SETTINGS]:
        raise Refused(name, f"sets {some(unknown)}, which merge-lora cannot follow", _USE_PEFT)
    return config


def _modules(
    source: Workspace, paths: Mapping[str, str], endings: Mapping[str, str]
) -> tuple[list[Module], dict[str, str]]:
    """The modules, each with an A and a B of one rank, and the paths of the other keys."""
    modules: dict[str, Module] = {}
    others = {}
    for key, path in paths.items():
        if ending := next(filter(key.endswith, endings), None):
            module = modules.setdefault(name := key.removesuffix(ending), Module(name))
            module.is_embedding |= "embedding" in ending
            if module.parts.setdefault(endings[ending], path) != path:
                _refuse_unknown([key])
            if endings[ending] != "alpha" and not is_plain_float(source.tensors[path]):
                raise Refused(key, f"is {source.tensors[path].describe()}, and not plain floats", _USE_PEFT)
        else:
            others[key] = path
    for module in modules.values():
        if not {"down", "up"} <= module.parts.keys():
            _refuse_unknown([key for key in others if key.startswith(module.name + ".")])
            raise Refused(module.name, "has only one of a LoRA's two matrices, or neither")
        down, up = source.tensors[module.parts["down"]], source.tensors[module.parts["up"]]
        is_pair = len(down.shape) > 1 and up.shape[1:2] == down.shape[:1] and math.prod(up.shape[2:]) == 1
        if not (is_pair and down.count and up.count):
            raise Refused(module.name, f"its A, {down.describe()}, and its B, {up.describe()}, have no product")
    return list(modules.values()), others


def _kohya_alpha(source: Workspace, path: str) -> float:
    tensor = source.tensors[path]
    is_number = tensor.count == 1 and tensor.dtype.kind in ("float", "int")
    if not (is_number and math.isfinite(alpha := float(read_values(tensor, 0, 1)[0]))):
        raise Refused(source.key_of(path), "is not one finite number")
    return alpha


def _refuse_unknown(keys: list[str]) -> None:
    if keys:
        raise Refused(some(keys), "not part of a plain LoRA, and a merge without it would be wrong", _USE_PEFT)
