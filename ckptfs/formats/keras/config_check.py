"""Where a Keras model's weights do not match its configuration, so that `load_model` fails or leaves some unused.

Only Keras's own common layers in Sequential and Functional models are judged. Any other may hold any weights.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptfs.regexes import lazy_regex
from ckptfs.tensors.tensor import Shape
from ckptfs.text import counted, format_shape

# A shape in which None is any length.
Pattern = tuple[int | None, ...]

_MODELS = ("Sequential", "Functional", "Model")
_CONVOLUTIONS = {"Conv1D": 1, "Conv2D": 2, "Conv3D": 3}
_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
# The names under which Keras 3's layout numbers each class.
_GROUPS = {
    "BatchNormalization": "batch_normalization",
    "LayerNormalization": "layer_normalization",
    "SimpleRNN": "simple_rnn",
    **{name: name.lower() for name in ("Dense", "Embedding", "GRU", "LSTM", *_CONVOLUTIONS, *_MODELS)},
}
_KEEP_WIDTH = ("Dropout", "Activation", "ReLU", "BatchNormalization", "LayerNormalization")
_NUMBER = lazy_regex(r"_\d+$")


def mismatches(text: bytes, shapes: Mapping[str, Shape], is_legacy: bool) -> list[str]:
    """`text` is the configuration, as JSON, and `shapes` are by key. Of an unfamiliar one, nothing is said."""
    try:
        model = json.loads(text)
        if model["class_name"] not in _MODELS or not _is_builtin(model):
            return []
        if is_legacy:
            return list(_in_legacy(model, shapes))
        if any(key.split("/")[0] not in ("layers", "optimizer", "metrics", "vars") for key in shapes):
            return []  # layers that are also attributes are saved under those
        layers = list(_every_layer(model))
        names = Counter(layer["config"].get("name") for layer in layers if "config" in layer)
        # A layer is saved where it is first met, which may be within another.
        may_be_elsewhere = max(names.values(), default=0) > 1 or not all(map(_is_builtin, layers))
        return list(_in_archive(model, "layers/", shapes, may_be_elsewhere))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return []


def _is_builtin(layer: Any) -> bool:
    is_of_keras = (layer.get("module") or "keras").split(".")[0] in ("keras", "tf_keras")
    return is_of_keras and layer.get("registered_name") in (None, layer["class_name"])


def _every_layer(value: Any) -> Iterator[Any]:
    """Those in wrappers and nested models too."""
    config = value.get("config") or {}
    for inner in (*config.get("layers", ()), *filter(None, map(config.get, ("layer", "backward_layer")))):
        yield inner
        yield from _every_layer(inner)


def _with_widths(model: Any) -> Iterator[tuple[Any, int | None]]:
    """Each layer, with the length of its input's last axis where that is known."""
    width = None
    for layer in model["config"]["layers"]:
        kind, config = layer["class_name"], layer["config"]
        built = (layer.get("build_config") or {}).get("input_shape")
        is_shape = isinstance(built, list) and built and isinstance(built[-1], int)
        yield layer, width or (built[-1] if is_shape and built else None)
        if model["class_name"] != "Sequential" or not _is_builtin(layer):
            width = None
        elif kind not in _KEEP_WIDTH:
            width = config.get({"Dense": "units", "Embedding": "output_dim"}.get(kind))


def _patterns(layer: Any, width: int | None) -> list[Pattern] | None:
    """The shapes of a layer's weights, in order."""
    kind, config = layer["class_name"], layer["config"]
    policy = json.dumps(config.get("dtype"))
    if not _is_builtin(layer) or config.get("quantization_config") or "_from_" in policy or "DTypePolicyMap" in policy:
        return None
    bias = config.get("use_bias", True)
    if kind == "Dense":
        return [(width, config["units"]), (config["units"],)][: 1 + bias]
    if kind == "Embedding":
        return [(config["input_dim"], config["output_dim"])]
    if kind in _CONVOLUTIONS:
        channels = width // config.get("groups", 1) if width and config["data_format"] == "channels_last" else None
        return [(*config["kernel_size"], channels, config["filters"]), (config["filters"],)][: 1 + bias]
    if kind in _GATES:
        size = config["units"] * _GATES[kind]
        biases = (2, size) if kind == "GRU" and config.get("reset_after") else (size,)
        kernels: list[Pattern] = [(width, size), (config["units"], size)]
        return [*kernels, biases] if bias else kernels
    axis = config.get("axis")
    if kind.endswith("Normalization") and kind in _GROUPS and (isinstance(axis, int) or len(axis) == 1):
        if config.get("renorm") or config.get("rms_scaling") or config.get("virtual_batch_size"):
            return None
        count = config["scale"] + config["center"] + 2 * (kind == "BatchNormalization")
        return [(width if axis in (-1, [-1]) else None,)] * count
    return None


def _in_archive(model: Any, scope: str, shapes: Mapping[str, Shape], may_be_elsewhere: bool) -> Iterator[str]:
    groups: dict[str, dict[str, Shape]] = {}
    for key, shape in shapes.items():
        if key.startswith(scope):
            groups.setdefault(key[len(scope) :].split("/")[0], {})[key] = shape
    if not groups and (scope != "layers/" or not any("build_config" in layer for layer in model["config"]["layers"])):
        return  # not built, or shared
    counts: Counter[str] = Counter()
    for layer, width in _with_widths(model):
        if (stem := _GROUPS.get(layer["class_name"])) is None:
            continue
        group = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        held = groups.pop(group, {})
        if layer["class_name"] in _MODELS:
            if _is_builtin(layer):
                yield from _in_archive(layer, f"{scope}{group}/layers/", held, may_be_elsewhere)
        elif (patterns := _patterns(layer, width)) is not None and (held or not may_be_elsewhere):
            own = f"{scope}{group}/{'cell/' * (layer['class_name'] in _GATES)}vars/"
            found = {key: shape for key, shape in held.items() if key.startswith(own)}
            if len(found) != len(patterns):
                yield _miscounted(layer, len(patterns), len(found), scope + group)
                continue
            for number, pattern in enumerate(patterns):
                if (key := f"{own}{number}") not in found:
                    yield f"{key} is missing"
                elif not _matches(found[key], pattern):
                    yield _misshapen(layer, key, found[key], pattern)
    if all(map(_is_builtin, model["config"]["layers"])):
        known = _GROUPS.values()
        yield from (f"{scope}{group} belongs to no layer" for group in groups if _NUMBER.sub("", group) in known)


def _in_legacy(model: Any, shapes: Mapping[str, Shape]) -> Iterator[str]:
    """A legacy file has a group for each layer, by name. It loads by position, so weights may have any name."""
    if not shapes:
        return
    names = [layer["config"]["name"] for layer in model["config"]["layers"]]
    for layer, width in _with_widths(model):
        name, patterns = layer["config"]["name"], _patterns(layer, width)
        if patterns is None or any(other.startswith(f"{name}/") for other in names):
            continue
        found = {key: shape for key, shape in shapes.items() if key.startswith(f"model_weights/{name}/")}
        if len(found) != len(patterns):
            yield _miscounted(layer, len(patterns), len(found), f"model_weights/{name}")
            continue
        for key, shape in found.items():
            if not any(_matches(shape, pattern) for pattern in patterns):
                yield _misshapen(layer, key, shape, min(patterns, key=lambda p: len(p) != len(shape)))


def _matches(shape: Shape, pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(b in (None, a) for a, b in zip(shape, pattern, strict=True))


def _miscounted(layer: Any, wanted: int, found: int, group: str) -> str:
    return f"the layer {layer['config']['name']} needs {counted(wanted, 'weight')}, and {group} has {found}"


def _misshapen(layer: Any, key: str, shape: Shape, pattern: Pattern) -> str:
    wanted = ", ".join("?" if length is None else str(length) for length in pattern)
    return f"{key} is {format_shape(shape)}, and the layer {layer['config']['name']} needs [{wanted}]"
