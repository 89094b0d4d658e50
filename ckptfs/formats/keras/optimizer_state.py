"""What each tensor of a Keras optimizer is. A legacy .h5 file names them, and the others only number them:

    iteration, learning rate (Keras 3, unless it is a schedule), each weight's average and accumulated gradient
    (where they are used), and then the state of the optimizer's class

Weights come in the order of the model's layers, which only a configuration records.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from ckptfs.formats.keras.layer_names import LayerNames
from ckptfs.formats.optimizer_state import ACCUMULATOR, AVERAGE, LOSS_SCALE, UNKNOWN, Part, number, part_named
from ckptfs.formats.role_names import is_trained
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import ancestors, leaf, parent
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import natural_order

_ALL_FROM_ZERO = {"adam", "adamw", "adamax", "nadam", "sgd", "rmsprop", "adadelta", "adafactor", "lion", "lamb", "muon"}
# The kinds of state that these keep for each weight, in turn.
_WITH_ACCUMULATOR = {"adagrad": (ACCUMULATOR,), "ftrl": (ACCUMULATOR, "linear")}
# Parts of Keras's own layers, in the order in which they are made.
_SUBLAYERS = ("query_dense", "key_dense", "value_dense", "output_dense", "forward_layer", "backward_layer")
_NAMED_STATE = lazy_regex(r".*_(average|accumulator|momentum|velocity|velocity_hat|linear|norm|average_gradient)")
# Finding the order of layers takes time with the cube of their number.
_MOST_LAYERS = 2_000


def _section(config: Any, name: str) -> Mapping[str, Any]:
    found = config.get(name) if isinstance(config, Mapping) else None
    return found if isinstance(found, dict) else {}


def _kind(config: Mapping[str, Any], name: object = "") -> str:
    """An optimizer's class in lower case. Without a configuration it is the name that Keras made of the class."""
    kind = str(config.get("class_name") or re.sub(r"_[0-9]+\Z", "", str(name or "")))
    return kind.rpartition(">")[2].lower().replace("_", "")


class Optimizers:
    """`state` has the paths of the optimizers' tensors, and `weights` those of the model's."""

    def __init__(self, state: Sequence[str], weights: Sequence[str], tensors: Mapping[str, Tensor], names: LayerNames):
        self._state, self._weights, self._tensors, self._names = state, weights, tensors, names
        self._config = names.optimizer_config()

    def named(self) -> dict[str, Part]:
        """For a legacy file."""
        inner = _section(_section(self._config, "config"), "inner_optimizer") or self._config
        kind, settings = _kind(inner), _section(inner, "config")
        recorded = {
            ACCUMULATOR: number(settings.get("initial_accumulator_value")),
            LOSS_SCALE: number(_section(self._config, "config").get("initial_scale")),
        }
        # The name that a weight has within its layer's group, run together as Keras 3 does.
        weights = {"_".join(path.split("/")[2:]): path for path in self._weights}
        parts = {}
        for path in self._state:
            names = path.split("/")[1:]
            part = self._named_part(names, self._tensors[path], kind)
            if part.name == AVERAGE:
                own = names[names.index(AVERAGE) + 1 :] if AVERAGE in names else [names[-1].removesuffix("_average")]
                part = part._replace(average_of=weights.get("_".join(own)))
            parts[path] = part._replace(start=recorded.get(part.name, part.start))
        return parts

    @staticmethod
    def _named_part(names: Sequence[str], tensor: Tensor, kind: str) -> Part:
        last = names[-1].removesuffix(":0")
        if not tensor.shape and re.fullmatch(r"variable(_[0-9]+)?", last) and "nadam" in (kind, _kind({}, names[0])):
            return part_named("u_product")
        ending = _NAMED_STATE.fullmatch(last)
        words = [*names[:-1][:2], "gradient_accumulator" if last.endswith("gradient_accumulator") else last]
        words += [ending[1]] if ending and words[-1] == last else []
        if AVERAGE in words:
            return Part(AVERAGE)
        if ACCUMULATOR in words and kind not in _ALL_FROM_ZERO:
            return Part(ACCUMULATOR)
        for part in map(part_named, words if tensor.shape else words[::-1]):
            if part.start == 0 or (not tensor.shape and (part.start or part.is_setting or part.name == LOSS_SCALE)):
                return part
        return Part(UNKNOWN, 0.0 if kind in _ALL_FROM_ZERO and tensor.shape else None)

    def numbered(self) -> dict[str, Part]:
        """For a .keras archive or a .weights.h5 file."""
        lists: dict[str, list[str]] = {}
        for path in sorted(self._state, key=natural_order):
            lists.setdefault(parent(parent(path)), []).append(path)
        configs = {"optimizer": self._config}
        configs["optimizer/inner_optimizer"] = _section(_section(self._config, "config"), "inner_optimizer")
        found: dict[str, list[Part]] = {}
        for scope in sorted(lists, key=len, reverse=True):
            paths, config, inner = lists[scope], configs.get(scope, {}), found.get(f"{scope}/inner_optimizer")
            if inner is None:
                found[scope] = self._parts(scope, paths, config)
                continue
            # Loss scaling lists the inner optimizer's state again, in Keras 3 after its own.
            scale = Part(LOSS_SCALE, number(_section(config, "config").get("initial_scale")))
            own = [*map(part_named, ("iteration", "learning_rate", "step_counter")), scale]
            extra = len(paths) - len(inner)
            found[scope] = [*own[:extra], *inner] if extra in (0, len(own)) else [Part(UNKNOWN)] * len(paths)
        return {path: part for scope in lists for path, part in zip(lists[scope], found[scope], strict=True)}

    def _parts(self, scope: str, paths: Sequence[str], config: Mapping[str, Any]) -> list[Part]:
        tensors, settings = [self._tensors[path] for path in paths], _section(config, "config")
        if [leaf(path) for path in paths] != [*map(str, range(len(paths)))] or tensors[0].dtype.kind != "int":
            return [Part(UNKNOWN)] * len(paths)
        kind = _kind(config, self._names.note_on(scope))
        is_keras_2 = "is_legacy_optimizer" in settings or "jit_compile" in settings
        may_have_rate = not is_keras_2 and not isinstance(settings.get("learning_rate"), dict)
        has_rate = may_have_rate and len(tensors) > 1 and not tensors[1].shape
        head = [part_named("iteration"), *([part_named("learning_rate")] if has_rate else [])]
        has_product = kind == "nadam" and len(tensors) > len(head) and not tensors[-1].shape and not is_keras_2
        shapes = [tensor.shape for tensor in tensors[len(head) : len(tensors) - has_product]]
        common = [AVERAGE] if settings.get("use_ema") else []
        common += ["gradient_accumulator"] if settings.get("gradient_accumulation_steps") else []
        order = self._weights_in_order(shapes[:: len(common) or 1]) if AVERAGE in common or not config else []
        start = number(settings.get("initial_accumulator_value"))
        body = [Part(UNKNOWN, 0.0 if kind in _ALL_FROM_ZERO else None)] * len(shapes)
        if own := _WITH_ACCUMULATOR.get(kind):
            count, rest = divmod(len(shapes), len(common) + len(own))
            # Without a configuration, state beyond the class's own could be of either common kind.
            if not rest and (config or count <= len(self._trained())):
                kinds = [*common * count, *own * count]
                body = [Part(name, start) if name == ACCUMULATOR else Part(name, 0.0) for name in kinds]
        if AVERAGE in common and not order:
            # Keras 2 starts an average as its weight, and nothing tells which of the tensors those are.
            body = [
                Part(AVERAGE, None if is_keras_2 else part.start) if part.name != ACCUMULATOR else part for part in body
            ]
        for place, weight in enumerate(order):
            at = place * (len(common) or 1)
            body[at] = body[at]._replace(name=AVERAGE if config else body[at].name, average_of=weight)
        body = [part._replace(is_presumed=not config) for part in body]
        return [*head, *body, *([part_named("u_product")] if has_product else [])]

    def _trained(self) -> list[str]:
        frozen, names = self._names.untrained(), self._names.names
        return [
            path
            for path in sorted(self._weights, key=natural_order)
            if is_trained(self._tensors[path], path, names.get(path)) and frozen.isdisjoint((path, *ancestors(path)))
        ]

    def _weights_in_order(self, shapes: Sequence[Shape]) -> list[str]:
        """The trained weights, if just one order of the layers gives the shapes that the state begins with."""
        left: dict[str, list[str]] = {}
        for path in self._trained():
            left.setdefault(parent(parent(path)), []).append(path)
        numbers = {layer.scope: layer.number for layer in self._names.layers if layer.number is not None}
        places = {scope: list(_places(scope, numbers)) for scope in left}
        order: list[str] = []
        while 0 < len(left) <= _MOST_LAYERS:
            fitting = [
                scope
                for scope, paths in left.items()
                if [self._tensors[path].shape for path in paths] == list(shapes[len(order) : len(order) + len(paths)])
            ]
            first = [one for one in fitting if not any(_precedes(places[other], places[one]) for other in left)]
            if len(first) != 1:
                return []
            order += left.pop(first[0])
        return order


def _places(scope: str, numbers: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """For each step down to a layer: a series of siblings that are in a known order, and the number in it."""
    for step in chain(reversed(list(ancestors(scope))), [scope]):
        name = leaf(step)
        if step in numbers:
            yield "/", numbers[step]
        elif name.lstrip("_") in _SUBLAYERS:
            yield "//", _SUBLAYERS.index(name.lstrip("_"))
        elif leaf(parent(step)) == "layers" and (counted := re.fullmatch(r"(.+)_([0-9]{1,9})", name)):
            yield counted[1], int(counted[2])
        else:
            yield name, 0


def _precedes(first: Sequence[tuple[str, int]], second: Sequence[tuple[str, int]]) -> bool:
    for one, other in zip(first, second, strict=False):
        if one != other:
            return one[0] == other[0] and one[1] < other[1]
    return len(first) < len(second)  # a layer's own weights come before those of its parts
