"""What llama.cpp requires of a model, which the format itself does not: names, shapes and counts that agree."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptfs.formats.gguf import pairs
from ckptfs.formats.gguf.file import Record
from ckptfs.formats.gguf.pairs import Pairs
from ckptfs.messages import Message, phrase
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import encode
from ckptfs.text import counted, some

ARCHITECTURE = "general.architecture"
TOKENS, SCORES, TOKEN_TYPES = (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type"))
EMBEDDING = "token_embd.weight"
SPECIAL_TOKEN = lazy_regex(r"tokenizer\.ggml\.\w+_token_id")
# These have a row for each token.
_BY_TOKEN = (EMBEDDING, "output.weight", "output.bias", "per_layer_token_embd.weight")
_IN_LAYER = lazy_regex(r"((?:\w+\.)?blk\.)([0-9]{1,9})\.(.*)", re.DOTALL)
# Matrices that are not multiplied, so that no kernel takes them in another type.
_FLOAT32_ONLY = lazy_regex(
    r"_norm|ssm_(conv1d|a\b|d\b)|shortconv\.conv|position_embd|token_types|time_mix_(first|lerp)"
)
_LONGEST_NAME, _MOST_AXES = 63, 4


def count_key(architecture: str, stack: str) -> str | None:
    """The key that counts the layers whose names start with `stack`."""
    if stack in ("v.blk.", "a.blk."):
        return f"clip.{'vision' if stack == 'v.blk.' else 'audio'}.block_count"
    name = {"blk.": "block_count", "enc.blk.": "block_count", "dec.blk.": "decoder_block_count"}.get(stack)
    return name and f"{architecture}.{name}"


def _architecture(values: Pairs) -> str:
    return str(pairs.decoded(values[ARCHITECTURE])) if ARCHITECTURE in values else ""


def why_float32(values: Pairs, record: Record) -> str | None:
    """Why a tensor of a model that llama.cpp runs must stay float32."""
    is_model = any(key.endswith(".block_count") for key in values)
    if is_model and record.code == 0 and (len(record.shape) < 2 or _FLOAT32_ONLY.search(record.key)):
        return "llama.cpp needs norms, biases and the like in float32"
    return None


@dataclass(frozen=True)
class Model:
    values: Pairs
    records: Mapping[str, Record]

    @cached_property
    def layers(self) -> dict[tuple[str, int], dict[str, Record]]:
        """By stack and number, the tensors of each layer under the rest of their names."""
        found: dict[tuple[str, int], dict[str, Record]] = {}
        for match in filter(None, map(_IN_LAYER.fullmatch, (key for key in self.records if "blk." in key))):
            found.setdefault((match[1], int(match[2])), {})[match[3]] = self.records[match[0]]
        return found

    def contradictions(self) -> dict[str, str]:
        """Where the metadata and the tensors disagree, by the key or the tensor."""
        return self.of_vocabulary() | self.of_layers()

    def of_vocabulary(self) -> dict[str, str]:
        if (tokens := pairs.length_of(self.values.get(TOKENS))) is None:
            return {}
        found = {}
        for key in _BY_TOKEN:
            if key in self.records and (shape := self.records[key].shape) and shape[0] != tokens:
                found[key] = f"has {counted(shape[0], 'row')}"
        for key, value in self.values.items():
            if key in (SCORES, TOKEN_TYPES) and (length := pairs.length_of(value) or 0) != tokens:
                found[key] = f"has {counted(length, 'item')}"
            # The largest uint32 stands for no token.
            elif SPECIAL_TOKEN.fullmatch(key) and tokens <= (token := pairs.integer(value) or 0) < (1 << 32) - 1:
                found[key] = f"is {token}"
        return {key: f"{key}: {what}, and {TOKENS} has {counted(tokens, 'token')}" for key, what in found.items()}

    def of_layers(self) -> dict[str, str]:
        found, layers, architecture = {}, self.layers, _architecture(self.values)
        for stack in dict.fromkeys(stack for stack, _ in layers):
            key, numbers = count_key(architecture, stack) or "", [number for own, number in layers if own == stack]
            count = pairs.integer(self.values.get(key))
            if count is not None and not count == len(numbers) == max(numbers) + 1:
                present = f"{counted(len(numbers), 'layer')}, up to {stack}{max(numbers)}"
                found[key] = f"{key}: is {count}, and there are tensors for {present}"
        return found


def refusals(old: Model, new: Model) -> list[str]:
    """For a vocabulary that agreed with itself, and would no longer."""
    known = old.of_vocabulary()
    hint = phrase("Make them agree with `resize` or `meta`")
    return [Message(what, hint=hint) for key, what in new.of_vocabulary().items() if key not in known]


def warnings(old: Model, new: Model) -> Iterator[str]:
    known = old.of_layers()
    for key, what in new.of_layers().items():
        if key not in known:
            yield phrase("{}, so llama.cpp will refuse the model. To drop or add layers, use: `layers`", what)
    counterparts = _counterparts(old)
    missing, extra = _odd_names(old, new)
    if missing or extra:
        lists = [f"{some(keys)} will be {what}" for keys, what in ((missing, "missing"), (extra, "new")) if keys]
        yield f"llama.cpp refuses a model with renamed, missing or extra tensors: {'; '.join(lists)}"
    reshaped, retyped, unfit = [], [], []
    for key, record in new.records.items():
        alike, start = counterparts(key), key in _BY_TOKEN and TOKENS in new.values
        if alike and all(other.shape[start:] != record.shape[start:] for other in alike):
            reshaped.append(key)
        if alike and record.code and all(why_float32(new.values, other) for other in alike):
            retyped.append(key)
        if record != old.records.get(key) and (len(encode(key)) > _LONGEST_NAME or len(record.shape) > _MOST_AXES):
            unfit.append(key)
    if reshaped:
        yield f"{some(reshaped)}: llama.cpp refuses a shape that the metadata does not call for"
    if retyped:
        yield f"{some(retyped)}: llama.cpp aborts unless norms, biases and the like are float32"
    if unfit:
        yield f"{some(unfit)}: llama.cpp refuses names over {_LONGEST_NAME} bytes, and more than {_MOST_AXES} axes"


def _counterparts(old: Model) -> Callable[[str], Sequence[Record]]:
    """Gives for a new tensor's key the old one of that name, or those that have its place in any layer."""
    by_place: dict[tuple[str, ...], list[Record]] = {}
    for (stack, _), records in old.layers.items():
        for name, record in records.items():
            by_place.setdefault((stack, name), []).append(record)

    def find(key: str) -> Sequence[Record]:
        if "blk." in key and (match := _IN_LAYER.fullmatch(key)):
            return by_place.get(match.group(1, 3), ())
        return (old.records[key],) if key in old.records else ()

    return find


def _odd_names(old: Model, new: Model) -> tuple[list[str], list[str]]:
    """The names that go and those that come, apart from whole layers that the metadata counts. In stored order."""
    before, after, architecture = old.layers, new.layers, _architecture(new.values)
    kinds = {(stack, frozenset(names)) for (stack, _), names in before.items()}
    explained: set[str] = set()
    for layer in {*before, *after}:
        count = pairs.integer(new.values.get(count_key(architecture, layer[0]) or ""))
        names = frozenset(after.get(layer, ()))
        if count is not None and ((layer[0], names) in kinds if layer[1] < count else not names):
            explained.update(record.key for side in (before, after) for record in side.get(layer, {}).values())
    missing, extra = (
        [key for key in one.records if key not in other.records and key not in explained]
        for one, other in ((old, new), (new, old))
    )
    return missing, extra
