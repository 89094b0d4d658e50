"""The state of a PyTorch optimizer before its first step, some of which follows from the settings in `param_groups`."""

from collections.abc import Mapping

from ckptfs.formats.optimizer_state import Part, number, part_named
from ckptfs.formats.pytorch.nodes import Dict, Value
from ckptfs.formats.pytorch.tree import Leaf, lineage

# Of Adagrad, ASGD and Rprop: the setting that each starts as.
_STARTS_AS = {"sum": "initial_accumulator_value", "eta": "lr", "step_size": "lr"}


def optimizer_state(leaves: Mapping[str, Leaf]) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    groups: dict[int, dict[str, Dict]] = {}
    for path, leaf in leaves.items():
        above = list(lineage(leaf))[:3]
        if len(above) == 3 and above[2].is_optimizer and above[1].label == "state":
            if id(above[2]) not in groups:
                groups[id(above[2])] = _groups_by_parameter(above[2].value.get("param_groups"))
            parts[path] = _part(leaf.label, groups[id(above[2])].get(above[0].label or "", Dict()))
    return parts


def _groups_by_parameter(groups: Value) -> dict[str, Dict]:
    found: dict[str, Dict] = {}
    for group in groups if type(groups) is list else ():
        members = group.get("params") if type(group) is Dict else None
        if type(members) is list:
            found |= {str(member): group for member in members if isinstance(member, int | str)}
    return found


def _part(name: str, group: Dict) -> Part:
    if name == "momentum_buffer" and number(group.get("dampening")):
        return Part(name, is_absent=True)  # SGD does not dampen its first step, which it knows by having no buffer
    if name in _STARTS_AS:
        return part_named(name)._replace(start=number(group.get(_STARTS_AS[name])))
    return Part(name, {"mu": 1.0, "variance": 0.0}[name]) if name in ("mu", "variance") else part_named(name)
