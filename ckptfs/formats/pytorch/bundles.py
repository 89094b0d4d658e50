"""Extra state that has tensors inside it, such as `{"scale": tensor, "margin": 2}`.

An edit moves only the tensors. When they go with their module, the container is made again around them.
"""

from collections.abc import Callable, Mapping

from ckptfs.formats.pytorch.drafts import VACANT, Draft
from ckptfs.formats.pytorch.nodes import Value
from ckptfs.formats.pytorch.styles import Style
from ckptfs.formats.pytorch.tree import Branch, Leaf, Mode, holds_tensors

EXTRA_STATE = "_extra_state"


def is_extra_state(label: str | None) -> bool:
    return (label or "").rpartition(".")[2] == EXTRA_STATE


def leaves_of(bundle: Branch) -> dict[str, Leaf]:
    """By the rest of each key, from the dot after the bundle's."""
    children = (child for branch in branches_with_tensors(bundle) for child in branch.children.values())
    return {leaf.key[len(bundle.prefix) - 1 :]: leaf for leaf in children if isinstance(leaf, Leaf)}


def refilled(bundle: Branch, tensors: Mapping[str, Value]) -> Value:
    """A copy that has `tensors`, named as by `leaves_of`. None if they do not fit, or it is more than containers."""
    branches = branches_with_tensors(bundle)
    if tensors.keys() != leaves_of(bundle).keys() or any(branch.mode is Mode.SEALED for branch in branches):
        return None
    built: dict[Branch, Value] = {}
    for branch in reversed(branches):
        draft = Draft(branch, Style(None, "."))
        for index, child in branch.children.items():
            if isinstance(child, Leaf):
                draft.values[index] = tensors[child.key[len(bundle.prefix) - 1 :]]
            elif child in built:
                draft.values[index] = built[child]
        built[branch] = draft.build({})
    return built[bundle]


def is_hollow(bundle: Draft, is_tensor: Callable[[Value], bool]) -> bool:
    """Whether the edit has left no tensor in it."""
    drafts = [bundle]
    for draft in drafts:
        children = draft.branch.children if draft.branch else {}
        for index, value in enumerate(draft.values):
            if isinstance(value, Draft):
                drafts.append(value)
            elif value is not VACANT and (is_tensor(value) or (index in children and holds_tensors(children[index]))):
                return False
    return True


def branches_with_tensors(root: Branch) -> list[Branch]:
    """It and those within it, outer ones first."""
    found = [root]
    for branch in found:
        found.extend(child for child in branch.children.values() if isinstance(child, Branch) and child.count)
    return found
