"""The names that a program gave its layers and weights, which Keras's files keep apart from the tensors.

Keras 3 finds a layer by its class and a count (`layers/dense_1`), and notes its name on the group `vars`. An archive's
config.json has names too, and the order. Neither has a weight's own name, which follows from the layer's class.
A legacy .h5 file lists its layers in order, and keeps each weight under its name.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import h5py
from h5py import h5a

from ckptfs.errors import Damaged, FormatError
from ckptfs.formats.keras.attributes import LAYER_NAMES, parts_of_list, read_list
from ckptfs.formats.keras.hdf5 import Hdf5File
from ckptfs.formats.roles import Layer
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits
from ckptfs.tensors.paths import Naming, ancestors, decode, join, leaf, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import natural_order

# Where a model lists its layers. Keras 2.12 and 2.13 used the second.
_LISTS = ("layers", "_layer_checkpoint_dependencies")
_COUNT = lazy_regex(r"_[0-9]+\Z")
_KERNEL_AND_BIAS = lazy_regex(
    r"(einsum_|_?(query|key|value|output)_)?dense|(depthwise_)?conv[123]d(_transpose)?|locally_connected[12]d"
)
_WEIGHTS = {
    r"separable_conv[123]d": ("depthwise_kernel", "pointwise_kernel", "bias"),
    r"cell|(lstm|gru|simple_rnn)_cell": ("kernel", "recurrent_kernel", "bias"),
    r"embedding": ("embeddings",),
    r"normalization": ("mean", "variance", "count"),
    r"rms_normalization": ("scale",),
    r"p_re_lu": ("alpha",),
}


def read_attributes(hdf5: Hdf5File) -> dict[str, Any]:
    """By group: the name on each `vars`, and a legacy file's list of layers. Its configuration is at /model_config."""
    found: dict[str, Any] = {}
    with hdf5.reading():
        for key in hdf5.names.groups:
            if leaf(key) == "vars" and (name := _text(hdf5.open(key), "name")):
                found[key] = name
            elif key in ("", "model_weights") and (listed := read_list(hdf5.open(key), LAYER_NAMES)):
                found[key] = listed
        found |= {f"/{name}": _text(hdf5.open(""), name) for name in ("model_config", "training_config")}
    return found


def _text(group: Any, attribute: str) -> str | None:
    value = h5py.Group(group).attrs[attribute] if h5a.exists(group, attribute.encode()) else None
    return decode(value) if isinstance(value, bytes) else value if isinstance(value, str) else None


def attributes_of(hdf5: Hdf5File) -> dict[str, Any]:
    """As `read_attributes`, but nothing if they are damaged: the tensors can do without names."""
    with suppress(Damaged, FormatError):
        with hdf5.reading():
            groups = (hdf5.open(key) for key in hdf5.names.groups if leaf(key) in ("vars", "", "model_weights"))
            has_any = any(h5a.exists(group, b"name") or parts_of_list(group, LAYER_NAMES) for group in groups)
        if has_any:
            hdf5.probe({"names": True})
            return read_attributes(hdf5)
    return {}


class LayerNames:
    """It is given keys, and gives paths. Nothing is read until it is asked for."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        groups: Collection[str],
        naming: Naming,
        attributes: Callable[[], Mapping[str, Any]],
        config: Callable[[], bytes] = bytes,
    ) -> None:
        self._tensors, self._groups, self._read_attributes, self._read_config = tensors, groups, attributes, config
        self._naming = naming

    @cached_property
    def _attributes(self) -> Mapping[str, Any]:
        return self._read_attributes()

    @cached_property
    def _config(self) -> Any:
        with suppress(ValueError, RecursionError):
            return json.loads(self._read_config() or self._attributes.get("/model_config") or "null")

    @cached_property
    def _legacy_root(self) -> str | None:
        return next((key for key in ("model_weights", "") if key in self._attributes), None)

    @cached_property
    def _configured(self) -> dict[str, tuple[int, Mapping[str, Any]]]:
        """The number and configuration of each layer, in the lists where the configuration still fits the file."""
        present: dict[str, set[str]] = {}
        for scope in self._scopes:
            present.setdefault(parent(scope), set()).add(scope)
        found: dict[str, tuple[int, Mapping[str, Any]]] = {}
        models = [("", self._config)]
        for model, config in models:
            within = next((key for name in _LISTS if (key := join(model, name)) in present), "")
            entries = dict(_by_scope(within, config)) if within else {}
            filled = {scope for scope in present.get(within, ()) if scope in self._filled}
            lacking = {scope for scope in entries if scope not in self._filled and _has_weights(_class_of(scope))}
            if entries and filled <= entries.keys() and not lacking:
                found |= {scope: (number, entry) for number, (scope, entry) in enumerate(entries.items())}
                models += entries.items() if model.count("/") < limits.DEPTH else ()
        return found

    @cached_property
    def _filled(self) -> set[str]:
        return {scope for key in self._tensors for scope in ancestors(key)}

    @cached_property
    def _scopes(self) -> list[str]:
        """The groups that stand for an object, and those on the way to one in a list."""
        own = (parent(key) for key in self._groups if leaf(key) == "vars")
        listed = (key for key in self._groups if leaf(parent(key)) in _LISTS and leaf(key) != "vars")
        return sorted({*own, *listed} - {""}, key=natural_order)

    @cached_property
    def _layer_names(self) -> dict[str, str]:
        configured = {scope: _settings(entry).get("name") for scope, (_, entry) in self._configured.items()}
        names = {}
        for scope in self._scopes:
            # The note moves with the weights, but load_model names a layer as the configuration does.
            name = configured.get(scope) or self._attributes.get(f"{scope}/vars")
            if name and isinstance(name, str):
                names[scope] = name
        return names

    def tensors_by_path(self) -> dict[str, Tensor]:
        return {self._naming.path_of(key): tensor for key, tensor in self._tensors.items()}

    def note_on(self, scope: str) -> str | None:
        """The name that Keras 3 noted for the object at `scope`, which may be an optimizer."""
        return self._attributes.get(f"{scope}/vars")

    def optimizer_config(self) -> Mapping[str, Any]:
        """The class and settings of the optimizer that the model was compiled with. Empty if they are not recorded."""
        compiled = self._config.get("compile_config") if isinstance(self._config, dict) else None
        with suppress(ValueError, RecursionError):
            compiled = json.loads(self._attributes.get("/training_config") or "null") or compiled
        found = compiled.get("optimizer_config", compiled.get("optimizer")) if isinstance(compiled, dict) else None
        if isinstance(found, str):
            return {"class_name": found}
        return found if isinstance(found, dict) else {}

    def untrained(self) -> set[str]:
        """The scopes of the layers that the configuration calls frozen, and the statistics of those without names."""
        entries = {scope: entry for scope, (_, entry) in self._configured.items()}
        if (root := self._legacy_root) is not None:
            entries = {join(root, str(_settings(entry).get("name"))): entry for entry in _entries(self._config)}
        found = {scope for scope, entry in entries.items() if _settings(entry).get("trainable") is False}
        for scope in self._scopes:
            if _class_of(scope) == "normalization":
                found.add(scope)
            elif _class_of(scope) == "batch_normalization":
                found.update([key for number in range(4) if (key := f"{scope}/vars/{number}") in self._tensors][-2:])
        return found

    def model_name(self) -> str | None:
        name = self._attributes.get("vars") or _settings(self._config).get("name")
        return name if isinstance(name, str) else None

    @cached_property
    def layers(self) -> list[Layer]:
        def path(group: str) -> str:
            return parent(self._naming.path_of(join(group, "0")))

        return [layer._replace(scope=path(layer.scope), within=path(layer.within)) for layer in self._layers()]

    def _layers(self) -> list[Layer]:
        if (root := self._legacy_root) is not None:
            classes = {str(_settings(entry).get("name")): entry["class_name"] for entry in _entries(self._config)}
            names = self._attributes[root]
            return [Layer(join(root, name), root, name, classes.get(name), at) for at, name in enumerate(names)]
        layers = []
        for scope in self._scopes:
            if leaf(parent(scope)) in _LISTS:
                number, entry = self._configured.get(scope, (None, {}))
                class_name = entry.get("class_name") or _class_of(scope)
                layers.append(Layer(scope, parent(scope), self._layer_names.get(scope), class_name, number))
        return sorted(layers, key=lambda layer: (natural_order(layer.within), layer.number or 0))

    @cached_property
    def names(self) -> dict[str, str]:
        return {self._naming.path_of(key): name for key, name in self._names().items()}

    def _names(self) -> dict[str, str]:
        if (root := self._legacy_root) is not None:
            return dict(self._legacy_names(root))
        members: dict[str, dict[str, Tensor]] = {}
        for key, tensor in self._tensors.items():
            if leaf(parent(key)) == "vars":
                members.setdefault(parent(parent(key)), {})[leaf(key)] = tensor
        names: dict[str, str] = {}
        for scope, tensors in members.items():
            chain = [self._layer_names.get(above) for above in (scope, *ancestors(scope))]
            if any(chain) and scope.partition("/")[0] not in ("optimizer", "metrics"):
                own = dict(zip(map(str, range(len(tensors))), self._weight_names(scope, tensors), strict=False))
                # What only a configuration names has parts without names, which their attributes tell apart.
                named = next(above for above in (scope, *ancestors(scope)) if above in self._layer_names)
                prefix = join("/".join(filter(None, reversed(chain))), scope[len(named) + 1 :])
                names |= {f"{scope}/vars/{number}": f"{prefix}/{own.get(number, number)}" for number in tensors}
        return names

    def _weight_names(self, scope: str, tensors: Mapping[str, Tensor]) -> Sequence[str]:
        """In the order of their numbers. None, if the layer's class and the tensors do not settle them."""
        values = [tensors.get(str(number)) for number in range(len(tensors))]
        shapes = [value.shape for value in values if value]
        if not values[0] or len(shapes) < len(values) or values[0].dtype.kind != "float":
            return ()  # a quantized layer has other weights
        kind = _class_of(scope)
        if leaf(parent(scope)) not in _LISTS and not _has_weights(kind):
            # An attribute of the program's own class. Only a name that Keras made up, or the shapes, tell more.
            kind = _class_of(self._layer_names.get(scope, ""))
            if not _has_weights(kind) and len(shapes) == 2 and len(shapes[0]) > 1 and shapes[1] == shapes[0][-1:]:
                kind = "dense"
        if kind in ("batch_normalization", "layer_normalization", "group_normalization"):
            statistics = ["moving_mean", "moving_variance"] if kind == "batch_normalization" else []
            settings = _settings(self._configured.get(scope, (0, None))[1])
            learnt = [name for name, flag in (("gamma", "scale"), ("beta", "center")) if settings.get(flag, True)]
            count = len(shapes) - len(statistics)
            return [*(learnt if len(learnt) == count else map(str, range(count))), *statistics] if count < 3 else ()
        names = _usual_weights(kind)
        return names if len(shapes) <= len(names) else ()

    def _legacy_names(self, root: str) -> Iterator[tuple[str, str]]:
        layers = {join(root, name): name for name in self._attributes[root]}
        for key in self._tensors:
            scope = next((above for above in ancestors(key) if above in layers), None)
            if scope is not None:
                # The weight's name may repeat the layer's, after that of the model.
                inner = f"/{key[len(scope) + 1 :]}".split(f"/{layers[scope]}/", 1)[-1].lstrip("/")
                yield key, f"{layers[scope]}/{inner.removesuffix(':0')}"


def _class_of(scope: str) -> str:
    return _COUNT.sub("", leaf(scope))


def _usual_weights(kind: str) -> Sequence[str]:
    if _KERNEL_AND_BIAS.fullmatch(kind):
        return "kernel", "bias"
    return next((names for pattern, names in _WEIGHTS.items() if re.fullmatch(pattern, kind)), ())


def _has_weights(kind: str) -> bool:
    return bool(_usual_weights(kind)) or kind == "batch_normalization"


def _settings(entry: Any) -> Mapping[str, Any]:
    settings = entry.get("config") if isinstance(entry, dict) else None
    return settings if isinstance(settings, dict) else {}


def _entries(config: Any) -> list[dict[str, Any]]:
    """The layers in a model's configuration, which lists bare operations among them."""
    listed = _settings(config).get("layers")
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    return [e for e in entries if isinstance(e.get("class_name"), str) and ".ops." not in str(e.get("module"))]


def _by_scope(within: str, config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    seen = Counter[str]()
    for entry in _entries(config):
        if entry["class_name"] != "InputLayer":
            kind = snake_case(entry["class_name"].rpartition(">")[2])
            yield f"{within}/{kind}_{seen[kind]}" if seen[kind] else f"{within}/{kind}", entry
            seen[kind] += 1


def snake_case(class_name: str) -> str:
    """As Keras spells a class in a path: `conv2d_transpose`, `p_re_lu`."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", class_name)).lower()
