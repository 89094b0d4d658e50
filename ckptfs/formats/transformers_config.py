"""What a transformers `config.json` says of the weights: how many layers, tokens and labels, and which dtype.

Only the model's code knows which key is for which tensors, so they are paired by their usual names. What cannot be
paired is left alone. Nothing here reads a file, and values of an unexpected type count as absent.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ckptfs.formats import metadata
from ckptfs.formats.stacks import Stack, find_stacks, outermost
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import join, leaf, scopes_of
from ckptfs.tensors.tensor import Shape

_STACKS = ("layers", "layer", "h", "block", "blocks", "transformer_blocks")
_UP_TO_LAYER = lazy_regex(rf"(?:[^/]*/)*?(?:{'|'.join(_STACKS)})/[0-9]{{1,4}}/")
_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_COUNTS_OF_HALF = {
    half: (f"{half}_layers", f"num_{half}_layers", f"{half}_num_hidden_layers") for half in ("encoder", "decoder")
}
# Layers for predicting further tokens, which are stored after those that are counted.
_UNCOUNTED = "num_nextn_predict_layers"
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_SYNONYMS = {"visual": "vision", "img": "vision"}
_PER_LAYER = lazy_regex(
    r"\w*layers?_(block_)?types?|\w+_per_layer|no_rope_layers|intermediate_size|activation_sparsity_pattern"
    r"|attention_window|attention_layers|attn_layers|hybrid_override_pattern|num_(attention|key_value)_heads"
)
_LAYER_NUMBERS = lazy_regex(
    r"(mlp_only|moe|cross_attention)_layers|full_attn_idxs|attn_layer_indices|(fullatt_block|global_attn)_indexes"
)
_UNRELATED_LIST = lazy_regex(r"architectures|\w*token\w*|mrope_section|\w+_(mean|std|size)|conv_\w+|attention_types")
# Keys by which a layer's number decides what it does, each with the value that turns it off.
_RULES = {
    **dict.fromkeys(("decoder_sparse_step", "attn_layer_period", "expert_layer_period", "moe_layer_freq"), 1),
    **dict.fromkeys(("first_k_dense_replace", "num_kv_shared_layers", "scale_attn_by_inverse_layer_idx"), 0),
    "deepstack_visual_indexes": 0,
}
# These count only where `layer_types` does not spell them out.
_WINDOW_RULES = ("sliding_window_pattern", "global_attn_every_n_layers", "full_attention_interval")

_TOKEN_AXES = lazy_regex(
    r"(?:.*/)?(?:(?:embed_tokens|wte|word_embeddings?|shared|embed_in|tok_embeddings|token_embedding|embed_out"
    r"|backbone/embeddings|lm_head(?:/decoder)?|predictions(?:/decoder)?|vocab_projector)/(?:weight|bias)"
    r"|(?P<across>final_logits_bias))"
)
# Their embedding or head has more or fewer rows than `vocab_size`, by design.
_OWN_VOCABULARY = lazy_regex(
    r"(mllama|molmo|inkling|musicgen|moshi|kyutai|.*speech).*|idefics|fsmt|cpmant|imagegpt|bark|csm"
)
# Their count of layers is not the length of their stack.
_OWN_COUNT = lazy_regex(r"efficientnet|mask2?former|dory")
_LABEL_AXES = lazy_regex(r"(?:classifier|score|(?:classifier|classification_head)/out_proj)/(?:weight|bias)")
_POSITIONS = lazy_regex(r"(?:.*/)?(?:wpe|position_embeddings)/weight")
_SIZED = lazy_regex("|".join(axes.pattern for axes in (_TOKEN_AXES, _POSITIONS, _LABEL_AXES)))
# T5 keeps one table of position biases for the whole stack, in its first block.
OF_THE_STACK = "/relative_attention_bias/weight"
_DTYPES = ("float16", "bfloat16", "float32", "float64")


class Section(NamedTuple):
    """The configuration, or one nested in it such as `vision_config`."""

    # As metadata.
    path: str
    values: Mapping[str, Any]

    def number(self, key: str) -> int | None:
        value = self.values.get(key)
        return value if type(value) is int else None


class Count(NamedTuple):
    """Where a number of layers is given."""

    section: Section
    key: str
    value: int

    @property
    def path(self) -> str:
        return join(self.section.path, self.key)

    @property
    def uncounted(self) -> int:
        return self.section.number(_UNCOUNTED) or 0

    def allows(self, stack: Stack) -> bool:
        return len(stack.layers) in (self.value, self.value + self.uncounted)


class Size(NamedTuple):
    """An axis of a tensor whose length the configuration gives."""

    tensor: str
    axis: int
    section: Section
    key: str
    value: int


@dataclass
class Changes:
    # New values, by their paths as metadata.
    values: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def put(self, section: Section, key: str, value: Any) -> None:
        if section.values.get(key) != value:
            self.values[join(section.path, metadata.path_of([key]))] = value


class Configuration:
    def __init__(self, name: str, document: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
        """`name` is the file's, and `shapes` are those of the model's weights, by path."""
        self.name, self.shapes = name, shapes
        self._root = Section(metadata.path_of(name.split("/")), document)
        self._nested = list(_nested_sections(self._root, depth=3))
        # A component of a pipeline has its tensors under its directory's name.
        self._scope = name.removesuffix(leaf(name))

    def sections_of(self, path: str) -> list[Section]:
        """Those that speak of a tensor or a scope: the nested one that it is named after, or else the text model's."""
        words = _words(path.removeprefix(self._scope))
        names = {section.path: _words(section.path.removeprefix(self._root.path)) for section in self._nested}
        if named := [section for section in self._nested if names[section.path] <= words]:
            best = max(named, key=lambda section: len(names[section.path]))
            if leaf(best.path) not in _TEXT_SECTIONS:
                return [best, *(s for s in self._nested if s.path in (join(best.path, t) for t in _TEXT_SECTIONS))]
        if self._nested and words & {"vision", "audio"}:
            return []
        return [self._root, *(s for s in self._nested if s.path in (join(self._root.path, t) for t in _TEXT_SECTIONS))]

    @cached_property
    def _outline(self) -> set[str]:
        """The paths, cut short after any layer's scope. What is inside, such as its experts, is no stack here."""
        outline, layer = set(), "\0"
        for path in self.shapes:
            if not path.startswith(layer):
                match = _UP_TO_LAYER.match(path)
                layer = match[0] if match else layer
                outline.add(layer if match else path)
        return outline

    @cached_property
    def outer_scopes(self) -> set[str]:
        """The scopes that have tensors, down to those of layers."""
        return scopes_of(self._outline)

    @cached_property
    def stacks(self) -> list[Stack]:
        found = outermost(find_stacks(self._outline))
        return [stack for stack in found if stack.prefix.endswith("/") and leaf(stack.scope) in _STACKS]

    def counts_of(self, stack: Stack) -> list[Count]:
        """The keys that may give the length of a stack. Another stack may have a claim to them too."""
        half = next((name for name in reversed(stack.scope.split("/")) if name in _COUNTS_OF_HALF), "")
        half = "encoder" if not half and "audio_tower" in stack.scope else half
        counts: list[Count] = []
        if _OWN_COUNT.fullmatch(str(self._root.values.get("model_type"))):
            return counts
        for section in self.sections_of(stack.scope):
            own = [key for key in _COUNTS_OF_HALF.get(half, ()) if section.number(key) is not None]
            for key in own if own and half == "decoder" else [*own, *_COUNTS]:
                if (value := section.number(key)) is not None:
                    counts.append(Count(section, key, value))
        return counts

    def rivals(self, stack: Stack, count: Count) -> list[Stack]:
        others = (other for other in self.stacks if other.prefix != stack.prefix)
        return [other for other in others if count.path in (found.path for found in self.counts_of(other))]

    def own_counts(self, stack: Stack) -> list[Count]:
        """The keys that give the length of this stack and of no other, whether or not they are right."""
        counts = self.counts_of(stack) if stack.prefix in (own.prefix for own in self.stacks) else []
        counts = [count for count in counts if count.allows(stack)] or counts[:1]
        return [
            count
            for count in counts
            if not (rivals := self.rivals(stack, count)) or (count.allows(stack) and not any(map(count.allows, rivals)))
        ]

    def with_layers(self, stack: Stack, order: Sequence[int]) -> Changes:
        """For a stack that is to have its old layers of these numbers, in this order."""
        changes, counts = Changes(), self.own_counts(stack)
        claimed = self.counts_of(stack)
        if not counts and leaf(stack.scope) == "block" and [count.key for count in claimed] == ["num_layers"]:
            # An early T5 has one number for both halves.
            [both], is_decoder = claimed, stack.scope.endswith("decoder/block")
            changes.put(both.section, "num_decoder_layers", len(order) if is_decoder else both.value)
            changes.put(both.section, "num_layers", both.value if is_decoder else len(order))
        elif not counts and len(order) != len(stack.layers):
            changes.warnings.append(
                f"{self.name}: does not follow, as it is not known which key counts the layers of {stack.scope} alone"
            )
        for count in counts:
            counted = [number for number in order if number < count.value or not count.uncounted]
            changes.put(count.section, count.key, len(counted))
            _follow_lists(count, counted, changes)
        changes.warnings = list(dict.fromkeys(changes.warnings))
        return changes

    @cached_property
    def _sized(self) -> list[str]:
        """The few tensors that `sizes` may speak of."""
        start = len(self._scope)
        return [path for path in self.shapes if _SIZED.fullmatch(path, start)]

    def sizes(self, with_positions: bool = False) -> Iterator[Size]:
        """Some models have more rows for positions than the configuration says, so those are no test of it."""
        architectures, labels = self._root.values.get("architectures"), self._root.values.get("id2label")
        has_labels = isinstance(architectures, list) and any(str(a).endswith("Classification") for a in architectures)
        for path in self._sized:
            own, shape = path.removeprefix(self._scope), self.shapes[path]
            keys: Sequence[str] = ()
            axis = 0
            if match := _TOKEN_AXES.fullmatch(own):
                keys, axis = ["vocab_size"], int(bool(match["across"]))
            elif with_positions and _POSITIONS.fullmatch(own):
                keys = ["n_positions", "max_position_embeddings"]
            elif has_labels and shape and _LABEL_AXES.fullmatch(own):
                value = self._root.number("num_labels") or (len(labels) if isinstance(labels, dict) else 2)
                yield Size(path, 0, self._root, "id2label", value)
            for section in self.sections_of(path) if keys and len(shape) > axis else ():
                yield from (Size(path, axis, section, key, n) for key in keys if (n := section.number(key)) is not None)

    def wrong_sizes(self) -> list[Size]:
        sizes = [size for size in self.sizes() if not self._has_own_vocabulary(size)]
        fitting = {size.tensor for size in sizes if self.shapes[size.tensor][size.axis] == size.value}
        return list({size.tensor: size for size in sizes if size.tensor not in fitting}.values())

    def _has_own_vocabulary(self, size: Size) -> bool:
        kinds = (str(section.values.get("model_type")) for section in (self._root, size.section))
        is_split = size.section.values.get("decoder_vocab_size") not in (None, size.value)
        return size.key == "vocab_size" and (is_split or any(map(_OWN_VOCABULARY.fullmatch, kinds)))

    def with_shapes(self, shapes: Mapping[str, Shape]) -> Changes:
        """For tensors that were grown or cut at their ends."""
        changes = Changes()
        for size in self.sizes(with_positions=True):
            if size.tensor in shapes and size.value == self.shapes[size.tensor][size.axis]:
                set_size(size, shapes[size.tensor][size.axis], changes)
        return changes

    def padding_past_end(self) -> Iterator[tuple[str, int]]:
        """Each `pad_token_id` that no embedding can be built with, and the size of its vocabulary."""
        for section in {size.section.path: size.section for size in self.sizes() if size.key == "vocab_size"}.values():
            tokens = section.number("vocab_size") or 0
            if (section.number("pad_token_id") or 0) >= tokens > 0 and not _OWN_VOCABULARY.fullmatch(
                str(section.values.get("model_type"))
            ):
                yield join(section.path, "pad_token_id"), tokens

    def with_dtypes(self, dtypes: Mapping[str, str]) -> Changes:
        """Given the dtype of each float weight. A loader casts all to the one named, so the matrices must agree."""
        changes, matrices = Changes(), {path: name for path, name in dtypes.items() if len(self.shapes[path]) > 1}
        if "quantization_config" in self._root.values:
            return changes
        homes = {path: {section.path for section in self.sections_of(path)} for path in matrices if self._nested}
        for section in (self._root, *self._nested):
            own = {name for path, name in matrices.items() if section.path in homes.get(path, ())}
            found = own if own and section is not self._root else set(matrices.values())
            for key in ("dtype", "torch_dtype") if len(found) == 1 and found <= {*_DTYPES} else ():
                if section.values.get(key) in _DTYPES:
                    changes.put(section, key, min(found))
        return changes


def set_size(size: Size, length: int, changes: Changes) -> None:
    section = size.section
    if size.key != "id2label":
        changes.put(section, size.key, length)
        if size.key == "vocab_size" and section.number("decoder_vocab_size") == size.value:
            changes.put(section, "decoder_vocab_size", length)
        return
    old = section.values.get("id2label")
    labels = [str((old if isinstance(old, dict) else {}).get(str(n), f"LABEL_{n}")) for n in range(length)]
    changes.put(section, "id2label", {str(number): label for number, label in enumerate(labels)})
    if section.values.get("label2id"):
        changes.put(section, "label2id", {label: number for number, label in enumerate(labels)})
    if "num_labels" in section.values:
        changes.put(section, "num_labels", length)


def per_layer_lists(count: Count) -> dict[str, Sequence[Any]]:
    """The values beside a count that have one item for each layer."""
    return {
        key: value
        for key, value in count.section.values.items()
        if _PER_LAYER.fullmatch(key) and isinstance(value, str if key.startswith("hybrid") else list)
    }


def _follow_lists(count: Count, order: Sequence[int], changes: Changes) -> None:
    section, lists = count.section, per_layer_lists(count)
    is_shifted = list(order) != list(range(len(order)))
    for key, value in section.values.items():
        if key in lists and len(value) >= max(count.value, *(number + 1 for number in order), 0):
            items = [value[number] for number in order]
            changes.put(section, key, "".join(items) if isinstance(value, str) else items)
            if key == "attention_layers":  # GPT-Neo works that out again from this
                changes.put(section, "attention_types", [[items, 1]])
        elif _LAYER_NUMBERS.fullmatch(key) and isinstance(value, list):
            changes.put(section, key, [place for place, number in enumerate(order) if number in value])
        elif key == "first_k_dense_replace" and type(value) is int and _come_first([n < value for n in order]):
            changes.put(section, key, sum(number < value for number in order))
        elif _is_rule(section, key) and (is_shifted or key == "num_kv_shared_layers"):
            changes.warnings.append(
                f"{join(section.path, key)}: goes by a layer's position, so a layer may now work differently"
            )
        elif isinstance(value, list) and len(value) == count.value and not _UNRELATED_LIST.fullmatch(key):
            changes.warnings.append(f"{join(section.path, key)}: may have one item for each layer, and is not changed")


def _come_first(marks: list[bool]) -> bool:
    return marks == sorted(marks, reverse=True)


def _is_rule(section: Section, key: str) -> bool:
    values = section.values
    if key in _RULES:
        return bool(values[key]) and values[key] != _RULES[key]
    if values.get("layer_types") or not values[key]:
        return False
    return (
        key in _WINDOW_RULES
        or (key == "max_window_layers" and bool(values.get("use_sliding_window")))
        or (key == "sliding_window" and values.get("model_type") == "gemma2")
    )


def _nested_sections(outer: Section, depth: int) -> Iterator[Section]:
    for key, value in outer.values.items() if depth else ():
        is_model = key.endswith("_config") or key in _COUNTS_OF_HALF
        if is_model and isinstance(value, dict) and not {"model_type", *_COUNTS}.isdisjoint(value):
            yield (section := Section(join(outer.path, metadata.path_of([key])), value))
            yield from _nested_sections(section, depth - 1)


def _words(path: str) -> set[str]:
    return {_SYNONYMS.get(word, word) for word in re.split("[/_]", path)} - {"", "config"}
