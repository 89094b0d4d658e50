"""Folding a LoRA adapter into the staged model: where each of its tensors goes, and what becomes of ties."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ckptfs.errors import Refused, UsageError
from ckptfs.messages import phrase
from ckptfs.operations.cast import count_losses
from ckptfs.operations.lora_adapter import Adapter, Module, Replacement, read_adapter
from ckptfs.operations.merge import is_plain_float, short_name
from ckptfs.operations.ties import EMBEDDING, HEAD, TIED, config_of, staged_ties, ties_head, untying, with_tied_names
from ckptfs.recipes.elements import Cast, Constant
from ckptfs.recipes.low_rank import LowRank
from ckptfs.stage.value import Value
from ckptfs.tensors.tensor import Shape
from ckptfs.text import counted, format_shape, natural_order, some
from ckptfs.workspace import Workspace
from ckptfs.workspace.batch import Batch
from ckptfs.workspace.computing import captured, computed, linked, tensor_of

# By the start of a kohya name, where that part is in a pipeline or in a single file. It may also be the whole target.
_TEXT_ENCODER = ("text_encoder_", "cond_stage_model_transformer_", "conditioner_embedders_0_transformer_")
_KOHYA_SCOPES = {
    "lora_unet_": ("unet_", "transformer_", "model_diffusion_model_"),
    "lora_transformer_": ("transformer_",),
    "lora_te_": _TEXT_ENCODER,
    "lora_te1_": _TEXT_ENCODER,
    "lora_te2_": ("text_encoder_2_",),
}
# GPT-2's layers. Other models have plain linear ones of the same names.
_CONV1D = ("c_attn.weight", "c_fc.weight", "c_proj.weight", "q_attn.weight")


@dataclass(frozen=True)
class LoraMerge:
    kind: str
    merged: list[str]
    replaced: list[str]
    # Those that now have values of their own, having shared another's.
    untied: list[str]
    warnings: list[str]


def merge_lora(workspace: Workspace, source: Workspace, scale: float, dry_run: bool) -> LoraMerge:
    if not abs(scale) < 1e30:
        raise UsageError(phrase("`--scale S` must be a finite number"))
    adapter = read_adapter(source)
    replacements = adapter.replacements
    if scale < 0:
        lost = [each.key for each in replacements if not each.is_frozen]
        if lost := lost + [module.name for module in adapter.modules if "lengths" in module.parts]:
            raise Refused(
                some(lost),
                "cannot be taken out, since merging DoRA or a saved module loses the old values",
                phrase("Take those from the base model with `graft`"),
            )
        replacements = []
    merger = _Merger(workspace, source, adapter, scale)
    for replacement in replacements:
        merger.replace(replacement)
    for module in adapter.modules:
        merger.add(module)
    return merger.stage(dry_run)


class _Merger:
    """Works by keys, which are what an adapter names. New values are kept under the first name of each tie."""

    def __init__(self, workspace: Workspace, source: Workspace, adapter: Adapter, scale: float) -> None:
        self._workspace, self._source, self._adapter, self._scale = workspace, source, adapter, scale
        self._label = f"merged with LoRA {short_name(source, workspace)}" + (f", scale {scale:g}" if scale != 1 else "")
        self._paths = {workspace.key_of(path): path for path in workspace.tensors}
        self._config = config_of(workspace)
        wanted = [f"{module.name}.weight" for module in adapter.modules] + [each.key for each in adapter.replacements]
        wanted += [f"{module.name}.bias" for module in adapter.modules if "bias" in module.parts]
        self._places = (_kohya_places if adapter.kind == "kohya" else _peft_places)(wanted, self._paths)
        # From each name of a tie to its first. A head that the file leaves out has no path.
        self._first: dict[str, str] = {}
        for tie in staged_ties(workspace):
            same = [path for path in tie if workspace.tensors[path].same_as(workspace.tensors[tie[0]])]
            self._first |= dict.fromkeys(map(workspace.key_of, same), workspace.key_of(tie[0]))
        self._tie_head(wanted)
        if homeless := [key for key in wanted if key not in self._places]:
            raise Refused(
                some(homeless),
                f"in the adapter, but not in {workspace.location.name}",
                phrase("Check that this is the adapter's base model. If only its names differ, `rename` them"),
            )
        self._values: dict[str, Value] = {}
        self._added: dict[str, list[Module]] = {}
        self._replaced: set[str] = set()
        self._untied: set[str] = set()

    def _tie_head(self, wanted: Iterable[str]) -> None:
        """Find the tie that config.json makes. The file then has the head as a copy of the embedding, or not at all."""
        tensors, paths = self._workspace.tensors, self._paths
        tables = list(filter(EMBEDDING.fullmatch, paths))
        if not (tables and ties_head(self._config)):
            return
        table, *copies = tables
        heads = list(filter(HEAD.fullmatch, paths))
        absent = [key for key in wanted if key not in self._places and HEAD.fullmatch(key)]
        if not absent and {*tables, *heads}.isdisjoint(self._places.values()):
            return
        same = [key for key in (*copies, *heads) if tensors[paths[key]].same_as(tensors[paths[table]])]
        if not heads and set(copies) <= set(same):
            self._places |= {key: key for key in absent}
            same += absent
        self._first |= dict.fromkeys([table, *same], self._first.get(table, table))

    def _value(self, key: str) -> Value:
        first = self._first.get(key, key)
        return self._values.get(first) or captured(self._workspace, self._paths[first])

    def replace(self, replacement: Replacement) -> None:
        key, new = self._places[replacement.key], self._source.tensors[replacement.path]
        old = tensor_of(self._workspace, self._value(key))
        if (old.shape, old.dtype.kind, is_plain_float(old)) != (new.shape, new.dtype.kind, is_plain_float(new)):
            raise Refused(
                key,
                f"is {old.describe()} here but {new.describe()} in the adapter",
                phrase("If it was trained with more tokens or classes, `resize` the model first"),
            )
        if replacement.is_apart and key in self._first:
            self._untie(key)
        value = linked(self._source, replacement.path, self._label)
        if new.dtype is not old.dtype:
            if old.dtype.name != "bfloat16":  # which has the range
                count_losses({key: new}, {key: old.dtype}, "Cast the model to a wider dtype first")
            value = computed(self._workspace, Cast(old.dtype.name), [value])
        self._values[self._first.get(key, key)] = value
        self._replaced.add(self._first.get(key, key))

    def _untie(self, key: str) -> None:
        """Part `key` from the other names of its tie, which keep the value that they have."""
        rest = [name for name, first in self._first.items() if first == self._first[key] and name != key]
        kinds = str(self._config.get("architectures"))
        if not rest and EMBEDDING.fullmatch(key) and not any(map(HEAD.fullmatch, {*self._paths, *self._first})):
            if re.search("CausalLM|LMHead", kinds) and key.endswith(("embed_tokens.weight", "wte.weight")):
                rest = ["lm_head.weight"]
            elif re.search("LM|Generation|PreTraining", kinds):
                raise Refused(key, "would be parted from a head whose name is not known", "Have PEFT merge it")
        if not rest:
            return
        if self._config.get("is_encoder_decoder"):
            raise Refused(
                key, f"would be untied, and in an encoder-decoder {TIED} governs more than that", "Have PEFT merge it"
            )
        value, first = self._value(key), self._first[key]
        if first in self._values or rest[0] not in self._paths:
            self._values[rest[0]] = value
        self._first |= {key: key} | dict.fromkeys(rest, rest[0])
        self._untied |= {key, *rest}

    def add(self, module: Module) -> None:
        tensors, key = self._source.tensors, self._places[f"{module.name}.weight"]
        first = self._first.get(key, key)
        if any(self._is_same(module, other) for other in self._added.get(first, ())):  # one layer under two names
            return
        parts = {part: linked(self._source, path) for part, path in module.parts.items()}
        outputs = tensors[module.parts["up"]].shape[0]
        for part in ("lengths", "bias"):
            if part in parts and tensors[module.parts[part]].count != outputs:
                raise Refused(self._source.key_of(module.parts[part]), f"must have {counted(outputs, 'value')}")
        recipe = LowRank(module.scale * self._scale, self._is_transposed(module))
        self._fold(key, recipe, [parts[part] for part in ("down", "up", "lengths") if part in parts], module)
        if "bias" in parts:
            key = self._places[f"{module.name}.bias"]
            if self._shape(key) != (outputs,) or "lengths" in parts:
                raise Refused(key, "does not fit the adapter's lora_B.bias")
            one = computed(self._workspace, Constant("float32", (1, 1), np.float32(1).tobytes().hex(), (1, 1)))
            self._fold(key, LowRank(recipe.scale, False), [one, parts["bias"]], module)

    def _fold(self, key: str, recipe: LowRank, parts: list[Value], module: Module) -> None:
        first = self._first.get(key, key)
        self._values[first] = computed(self._workspace, recipe, [self._value(key), *parts], self._label)
        self._added.setdefault(first, []).append(module)

    def _is_same(self, module: Module, other: Module) -> bool:
        tensors = self._source.tensors
        return module.is_embedding == other.is_embedding and all(
            tensors[module.parts[part]].same_as(tensors[other.parts[part]]) for part in ("down", "up")
        )

    def _shape(self, key: str) -> Shape:
        tensor = tensor_of(self._workspace, self._value(key))
        if not is_plain_float(tensor):
            raise Refused(key, f"is {tensor.describe()}", "Merge into the model from before it was quantized")
        return tensor.shape

    def _ways(self, module: Module) -> set[bool]:
        """Whether the weight is transposed, as far as shapes tell."""
        key = self._places[f"{module.name}.weight"]
        down, up = (self._source.tensors[module.parts[part]].shape for part in ("down", "up"))
        shape, product = self._shape(key), (up[0], *down[1:])
        # kohya's scripts save a 1x1 convolution as a matrix, and the reverse.
        is_pointwise = shape[:2] == product[:2] and math.prod((*shape[2:], *product[2:])) == 1
        ways = {False} if (shape == product or is_pointwise) and not module.is_embedding else set()
        if len(shape) == 2 and shape == product[::-1] and self._adapter.kind == "peft":
            ways.add(True)
        if not ways:
            raise Refused(
                key,
                f"has the shape {format_shape(shape)}, but the adapter's A and B make {format_shape(product)}",
                "Check that this is the adapter's base model",
            )
        return ways

    def _is_transposed(self, module: Module) -> bool:
        if len(ways := self._ways(module)) == 1:
            return ways.pop()
        key = self._places[f"{module.name}.weight"]
        if self._has_conv1d is not None:
            return self._has_conv1d and key.endswith(_CONV1D)
        if self._is_flag_contradicted:
            raise Refused(key, "is square, and the adapter has layers stored either way round", "Have PEFT merge it")
        return self._adapter.says_transposed

    @cached_property
    def _has_conv1d(self) -> bool | None:
        """None unless the model has layers of GPT-2's names. Those that widen show which way round they are stored."""
        shapes = [self._workspace.tensors[path].shape for key, path in self._paths.items() if key.endswith(_CONV1D[:2])]
        return next((shape[0] < shape[1] for shape in shapes if len(shape) == 2 and shape[0] != shape[1]), None)

    @cached_property
    def _is_flag_contradicted(self) -> bool:
        layers = (module for module in self._adapter.modules if not module.is_embedding)
        return {not self._adapter.says_transposed} in map(self._ways, layers)

    def stage(self, dry_run: bool) -> LoraMerge:
        workspace, paths, warnings = self._workspace, dict(self._paths), []
        paths |= {key: workspace.checkpoint.naming.path_of(key) for key in self._untied if key not in paths}
        firsts = {path: self._first.get(key, key) for key, path in paths.items()}
        writes = {path: self._values[first] for path, first in firsts.items() if first in self._values}
        untied = sorted((paths[key] for key in self._untied), key=natural_order)
        writes = with_tied_names(workspace, writes, lambda _, twin: twin not in writes and twin not in untied)
        metadata = untying(self._config) if any(map(HEAD.fullmatch, self._untied)) else {}
        for first in self._added:
            tie = [key for key in self._first if self._first[key] == first]
            if len(self._added[first]) > 1 or (any(map(HEAD.fullmatch, tie)) and tie[1:]):
                warnings.append(
                    f"{some(tie)}: tied, so the merge changes all of them. PEFT's does too, but the outputs may then "
                    "differ from those with the adapter attached"
                )
        replaced = {path for path in writes if firsts[path] in self._replaced}
        merged = {path for path in writes if firsts[path] in self._added or not (path in replaced or path in untied)}
        warnings += Batch(workspace, writes=writes, metadata=metadata).stage(dry_run)
        merged_paths, replaced_paths = (sorted(each, key=natural_order) for each in (merged, replaced))
        return LoraMerge(self._adapter.kind, merged_paths, replaced_paths, untied, warnings)


def _peft_places(wanted: list[str], keys: Mapping[str, str]) -> dict[str, str]:
    """The model's key for each of the adapter's that has one.

    transformers loads a model with or without its outer scope, such as `transformer.`, so one of them may lack that.
    """
    places = {key: key for key in wanted if key in keys}
    if rest := [key for key in wanted if key not in keys]:
        ours, theirs = ({key.partition(".")[0] + "." for key in names} for names in (keys, rest))
        ways = [{key: key.removeprefix(scope) for key in rest} for scope in theirs - ours]
        ways += [{key: scope + key for key in rest} for scope in ours - theirs]
        found = list(filter(None, ({key: to for key, to in way.items() if to in keys} for way in ways)))
        if len(found) == 1:
            places |= found[0]
    return places


def _kohya_places(wanted: list[str], keys: Mapping[str, str]) -> dict[str, str]:
    """Its names have `_` for each dot, which cannot be undone. So the model's are flattened to match."""
    flat: dict[str, list[str]] = {}
    for key in keys:
        if key.endswith(".weight"):
            flat.setdefault(key.removesuffix(".weight").replace(".", "_"), []).append(key)
    places: dict[str, str] = {}
    for key in wanted:
        start = next(filter(key.startswith, _KOHYA_SCOPES), "")
        name = key.removeprefix(start).removesuffix(".weight").replace(".", "_")
        names = dict.fromkeys([name, name.removeprefix("text_model_")])
        scopes = (*_KOHYA_SCOPES.get(start, ()), "")
        found = [match for scope in scopes for name in names for match in flat.get(scope + name, ())]
        if found[1:]:
            raise Refused(key, f"could mean any of {some(found)}", "Name one part of the model as the target")
        if found and found[0] not in places.values():
            places[key] = found[0]
    return places
