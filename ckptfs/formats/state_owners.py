"""Which weight each piece of optimizer state is kept for.

Some state is named after its weight. The rest is only numbered, in the order of the model's trained weights:

    Keras      optimizer/vars/7           one list, which goes through the weights once or several times
    PyTorch    optimizer/state/7/exp_avg  the numbers are listed in `param_groups`

Numbered state is matched to the weights by shape. Where more than one match is possible, all are reported.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, product
from typing import Any, NamedTuple

from ckptfs.formats.role_names import Slot
from ckptfs.formats.roles import Role
from ckptfs.formats.stacks import find_stacks
from ckptfs.regexes import lazy_regex
from ckptfs.tensors.paths import ancestors, join, leaf, parent
from ckptfs.tensors.tensor import Shape, Tensor
from ckptfs.text import natural_order

_NUMBER = lazy_regex("0|[1-9][0-9]{0,8}")
_GROUP = lazy_regex(r"(?:(.*)/)?param_groups/([0-9]+)/params")
_UNTRAINED = lazy_regex(
    r"(?:.*/)?(?:(?:moving|running)_(?:mean|var|variance)(?::0)?|inv_freq|batch_normalization(?:_\d+)?/vars/[23])"
)
# How many pieces of state Keras may keep for one weight: side by side, and in all.
_MOST_ADJACENT, _MOST_PIECES = 3, 6
# Where the order of layers is unknown, the search gives up after so many steps or so many possible orders.
_MOST_STEPS, _MOST_ORDERS = 200_000, 64

# The weights that a piece of state may be for. It is known if there is just one.
Owners = frozenset[str]


class Entry(NamedTuple):
    """One numbered piece of state: a tensor for Keras, a scope for PyTorch."""

    path: str
    # Empty for what belongs to no weight, such as the count of steps.
    owners: Owners

    @property
    def owner(self) -> str | None:
        return next(iter(self.owners)) if len(self.owners) == 1 else None


class StateList(NamedTuple):
    scope: str
    # Each goes through the weights once: a parameter group, or one kind of state.
    passes: list[list[Entry]]
    # For PyTorch, the path in the metadata of each pass's parameter group.
    groups: Sequence[str] = ()
    # False if it is only known which layer an entry is for, and not which of that layer's weights of one shape.
    is_exact: bool = True


class Model(NamedTuple):
    """A checkpoint's tensors, and what is known of them."""

    tensors: Mapping[str, Tensor]
    roles: Mapping[str, Role]
    # Flattened, by path.
    metadata: Mapping[str, Any]
    # As `Structure.owners` and `Structure.ties`.
    owners: Mapping[str, str]
    ties: Sequence[Sequence[str]]
    # The scopes of the layers in the model's order, if that is known.
    layers: Sequence[str] = ()

    def with_role(self, *roles: Role) -> list[str]:
        return [path for path, role in self.roles.items() if role in roles]


def named_state(model: Model, paths: Iterable[str]) -> dict[str, tuple[Slot, Owners]]:
    """Those of `paths` that contain a weight's path, less up to two outer scopes. The longest such part counts."""
    endings: dict[str, set[str]] = {}
    for weight in model.with_role("weight", "counter", "other"):
        names = weight.split("/")
        for start in range(min(3, max(len(names) - 1, 1))):
            ending = "/".join(names[start:])
            # A legacy .h5 file also has `dense/kernel/m:0` and `dense_kernel_momentum` for `dense/kernel:0`.
            for spelling in {ending, ending.removesuffix(":0"), ending.replace("/", "_")}:
                endings.setdefault(spelling, set()).add(weight)
    found = {}
    for path in paths:
        names = path.split("/")
        spans = ((start, start + size) for size in range(len(names), 0, -1) for start in range(len(names) - size + 1))
        for start, end in spans:
            if owners := endings.get(part := "/".join(names[start:end])):
                before = "".join(name + "/" for name in names[:start])
                slot = Slot(before, part, path[len(before) + len(part) :])
                found[path] = slot, frozenset([part] if part in owners else owners)
                break
        else:
            starts = (names[-1].rsplit("_", count)[0] for count in range(1, 4))
            if part := next(filter(endings.__contains__, starts), ""):
                before = path.removesuffix(names[-1])
                found[path] = Slot(before, part, names[-1][len(part) :]), frozenset(endings[part])
    return found


def state_lists(model: Model) -> list[StateList]:
    groups: dict[str, list[str]] = {}
    for path, value in model.metadata.items():
        if (match := _GROUP.fullmatch(path)) and isinstance(value, list) and all(type(n) is int for n in value):
            groups.setdefault(join(match[1] or "", "state"), []).append(parent(path))
    lists: dict[str, list[str]] = {}
    for path in model.with_role("optimizer", "ema"):
        if _NUMBER.fullmatch(leaf(path)) and groups.keys().isdisjoint(ancestors(path)):
            lists.setdefault(parent(path), []).append(path)
    return [
        *(_parameter_groups(model, scope, sorted(paths, key=natural_order)) for scope, paths in groups.items()),
        *(keras_list(model, scope, sorted(paths, key=natural_order)) for scope, paths in lists.items()),
    ]


def _trained(model: Model) -> list[str]:
    repeats = {path for tie in model.ties for path in tie[1:]}
    return [path for path in model.with_role("weight") if not _UNTRAINED.fullmatch(path) and path not in repeats]


def _embed(shapes: Sequence[Shape | None], weights: Sequence[str], model: Model) -> list[Owners] | None:
    """For each shape, the weights that it can stand for if the shapes are some of `weights` in order. None is any."""

    def fits(shape: Shape | None, index: int) -> bool:
        return shape is None or model.tensors[weights[index]].shape == shape

    def earliest(wanted: Iterable[Shape | None], indexes: Iterator[int]) -> list[int]:
        return [next((index for index in indexes if fits(shape, index)), -1) for shape in wanted]

    first = earliest(shapes, iter(range(len(weights))))
    if -1 in first:
        return None
    last = earliest(reversed(shapes), reversed(range(len(weights))))[::-1]
    return [
        frozenset(weights[index] for index in range(start, end + 1) if fits(shape, index))
        for shape, start, end in zip(shapes, first, last, strict=True)
    ]


def _parameter_groups(model: Model, scope: str, groups: Sequence[str]) -> StateList:
    weights = _in_module_order(_trained(model))
    known = {model.tensors[path].shape for path in weights}
    shapes: dict[str, Shape] = {}
    for path, tensor in model.tensors.items():
        if parent(parent(path)) == scope and tensor.shape and tensor.shape in known and "row" not in leaf(path):
            shapes.setdefault(parent(path), tensor.shape)
    paths = [[join(scope, str(number)) for number in model.metadata[f"{group}/params"]] for group in groups]
    owners = [_by_parameter_names(model, group) for group in groups]
    # No weight is in two groups, so one that is matched narrows the others.
    for _ in range(3):
        for index, members in enumerate(paths):
            others = (found or () for other, found in enumerate(owners) if other != index)
            taken = {path for found in chain.from_iterable(others) if len(found) == 1 for path in found}
            if (found := owners[index]) is None or any(len(candidates) > 1 for candidates in found):
                free = [path for path in weights if path not in taken]
                owners[index] = _embed([shapes.get(member) for member in members], free, model)
    unknown = frozenset([*weights, ""])
    passes = [
        list(map(Entry, members, found or [unknown] * len(members)))
        for members, found in zip(paths, owners, strict=True)
    ]
    return StateList(scope, passes, groups)


def _by_parameter_names(model: Model, group: str) -> list[Owners] | None:
    """An optimizer that was given `named_parameters()` keeps the names."""
    names = model.metadata.get(f"{group}/param_names")
    if not isinstance(names, list) or len(names) != len(model.metadata[f"{group}/params"]):
        return None
    paths = [str(name).replace(".", "/") for name in names]
    found = named_state(model, paths)
    return [found[path][1] for path in paths] if all(path in found for path in paths) else None


def _in_module_order(weights: Sequence[str]) -> list[str]:
    """As stored, except that a list's items go by their numbers and are alike inside: one that was added comes last."""
    ranks: dict[tuple[str, ...], int] = {}

    def place(path: str) -> list[int]:
        names = path.split("/")
        kinds = tuple("" if _NUMBER.fullmatch(name) else name for name in names)
        return [
            ranks.setdefault(kinds[: depth + 1], len(ranks)) if kind else int(name or 0) - 10**9
            for depth, (kind, name) in enumerate(zip(kinds, names, strict=True))
        ]

    return sorted(weights, key=place)


def keras_list(model: Model, scope: str, paths: Sequence[str]) -> StateList:
    """`paths` are the list's tensors in order."""
    arrays = [path for path in paths if model.tensors[path].shape]
    told = [model.owners.get(path) for path in arrays]
    is_exact = True
    if all(
        owner and model.tensors[owner].shape == model.tensors[path].shape
        for path, owner in zip(arrays, told, strict=True)
    ):
        owners = {path: frozenset([owner]) for path in paths if (owner := model.owners.get(path))}
    else:
        weights = [path for path in _trained(model) if model.tensors[path].shape]
        queues = _queues(model, weights)
        found = _by_shapes(model, [model.tensors[path].shape for path in arrays], queues)
        owners = dict(zip(arrays, found or [frozenset([*weights, ""])] * len(arrays), strict=True))
        is_exact = all(len({*map(parent, unit)}) == 1 and leaf(unit[0]).isdigit() for unit in chain(*queues))
    passes: list[list[Entry]] = [[]]
    seen: set[str | None] = set()
    for path in paths:
        entry = Entry(path, owners.get(path, frozenset()))
        if entry.owner and entry.owner in seen and entry.owner != passes[-1][-1].owner:
            passes.append([])
            seen.clear()
        passes[-1].append(entry)
        seen.add(entry.owner)
    return StateList(scope, passes, is_exact=is_exact)


def _queues(model: Model, weights: Collection[str]) -> list[list[list[str]]]:
    """Sequences of layers, each layer as its weights. Only within one sequence is the order known."""
    places = {scope: number for number, scope in enumerate(model.layers)}
    for stack in find_stacks(weights):
        places |= {layer.scope: layer.number for layer in stack.layers if not model.layers}
    queues: dict[str, dict[int, list[str]]] = {}
    for path in sorted(weights, key=natural_order):
        layer = next((scope for scope in reversed(list(ancestors(path))) if scope in places), None)
        series = parent(path) if layer is None else "" if model.layers else layer.rstrip("0123456789").rstrip("_-/")
        queues.setdefault(series, {}).setdefault(places.get(layer or "", 0), []).append(path)
    return [[units[number] for number in sorted(units)] for units in queues.values()]


def _layouts(shapes: Sequence[Shape]) -> Iterator[tuple[tuple[int, ...], Sequence[Shape]]]:
    """The ways to read `shapes` as passes over some weights: the pieces per weight in each pass, and their shapes."""
    for passes in range(1, _MOST_PIECES + 1):
        for counts in product(range(1, _MOST_ADJACENT + 1), repeat=passes):
            if sum(counts) <= _MOST_PIECES and len(shapes) % sum(counts) == 0:
                weights = shapes[: len(shapes) // sum(counts) * counts[0] : counts[0]]
                if [shape for count in counts for shape in weights for _ in range(count)] == shapes:
                    yield counts, weights


def _by_shapes(model: Model, shapes: list[Shape], queues: list[list[list[str]]]) -> list[Owners] | None:
    layouts, weights = list(_layouts(shapes)), [path for unit in chain(*queues) for path in unit]
    widest = max((max(counts) for counts, _ in layouts), default=0)
    matches = [
        (counts, [frozenset([path]) for path in order])
        for counts, wanted in layouts
        if len(wanted) == len(weights)
        for order in _orders(model, wanted, queues)
    ]
    # Half as many weights with twice the state each would look the same.
    if not any(max(counts) == widest for counts, _ in matches):
        if len(queues) != 1:
            return None
        matches += [(counts, found) for counts, wanted in layouts if (found := _embed(wanted, weights, model))]
    spread = [[each for count in counts for each in found for _ in range(count)] for counts, found in matches]
    return [frozenset().union(*candidates) for candidates in zip(*spread, strict=True)] or None


def _orders(model: Model, shapes: Sequence[Shape], queues: list[list[list[str]]]) -> list[list[str]]:
    """Every order of all the layers that gives these shapes. None, if there are too many to tell."""
    found: list[list[str]] = []
    waiting: list[tuple[list[str], tuple[int, ...]]] = [([], (0,) * len(queues))]
    for _ in range(_MOST_STEPS // max(len(queues), 1)):
        if not waiting or len(found) > _MOST_ORDERS:
            break
        order, taken = waiting.pop()
        if len(order) == len(shapes):
            found.append(order)
        for index, queue in enumerate(queues):
            for unit in islice(queue, taken[index], taken[index] + 1):
                if arranged := _arranged(model, unit, shapes[len(order) : len(order) + len(unit)]):
                    waiting.append((order + arranged, (*taken[:index], taken[index] + 1, *taken[index + 1 :])))
    return [] if waiting else found


def _arranged(model: Model, weights: Sequence[str], shapes: Sequence[Shape]) -> list[str] | None:
    """One layer's weights in an order that has these shapes."""
    by_shape: dict[Shape, list[str]] = {}
    for path in reversed(weights):
        by_shape.setdefault(model.tensors[path].shape, []).append(path)
    arranged = [by_shape[shape].pop() for shape in shapes if by_shape.get(shape)]
    return arranged if len(arranged) == len(weights) else None
