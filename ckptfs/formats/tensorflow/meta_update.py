"""What a set of changes means for the `.meta` beside a checkpoint."""

from collections.abc import Mapping

from ckptfs.errors import Refused
from ckptfs.formats.tensorflow.bundle import GRAPH_KEY
from ckptfs.formats.tensorflow.meta_graph import MetaGraph
from ckptfs.messages import phrase
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import counted, some

ByKey = Mapping[str, Tensor]


def updated(
    graph: MetaGraph, before: ByKey, after: ByKey, renames: Mapping[str, str]
) -> tuple[bytes | None, list[str]]:
    """A `.meta` that restores `after`, or None if this one does, and warnings. Refused where there can be none."""
    rebuild = phrase("Commit without `--update-meta`, and restore into a graph built by your code")
    if graph.reads_only_v1:
        raise Refused(graph.path, "its saver is from before TensorFlow 0.12, and cannot read a bundle", rebuild)
    if GRAPH_KEY in graph.wanted:
        raise Refused(graph.path, "its saver holds an object graph, which would go stale", rebuild)
    fates = _fates(graph, before, after, renames)
    now = {key: after[new] for key in graph.wanted if (new := fates.get(key, key)) is not None}
    if wrong := [f"{key} {why}" for key, why in graph.misfits(now).items() if key in now]:
        raise Refused(graph.path, f"only renames and deletions can be carried into a graph, but {some(wrong)}", rebuild)
    if not now:
        raise Refused(graph.path, "would have nothing left to restore", rebuild)
    warnings = []
    if dropped := [key for key, new in fates.items() if new is None]:
        warnings.append(
            f"the graph keeps {counted(len(dropped), 'variable')} that its saver no longer restores or saves. "
            f"Run the initializer before restoring if you need them: {some(dropped)}"
        )
    used = {fates.get(key, key) for key in graph.wanted}
    if added := [key for key in after if key not in used and key not in before and key != GRAPH_KEY]:
        warnings.append(f"the graph has no variable for these, so its saver ignores them: {some(added)}")
    return graph.rewritten(fates) if fates else None, warnings


def _fates(graph: MetaGraph, before: ByKey, after: ByKey, renames: Mapping[str, str]) -> dict[str, str | None]:
    """The new name of each of the saver's keys that goes, or None."""
    fresh: dict[Tensor, list[str]] = {}
    for key, value in after.items():
        if key not in before and key not in graph.wanted:
            fresh.setdefault(value, []).append(key)
    _refuse_reused_names(graph, before, after, fresh)
    missing = [key for key in graph.wanted if key not in after]
    fates: dict[str, str | None] = {}
    for key in missing:
        copies = fresh.get(before[key], []) if key in before else []
        fates[key] = renames.get(key, copies[0] if copies else None)
    # Keys that an earlier commit took away. They were deleted only if nothing is here that they might have become.
    earlier = [key for key in missing if key not in before]
    unknown = [key for key in after if key not in graph.wanted and key != GRAPH_KEY]
    if earlier and (unknown := [key for key in unknown if key not in fates.values()]):
        raise Refused(
            graph.path,
            f"already names {some(earlier)}, which an earlier commit may have renamed to {some(unknown)}",
            phrase("First commit the old names again. They are found by: `fit --to {} --rename`", graph.path),
        )
    if taken := [key for key, new in fates.items() if new in graph.wanted]:
        fates |= dict.fromkeys(taken)  # the value goes to the variable that has that name
    return fates


def _refuse_reused_names(graph: MetaGraph, before: ByKey, after: ByKey, fresh: Mapping[Tensor, list[str]]) -> None:
    """After `mv b c; mv a b`, the graph's b might be meant to follow its value to c, or to take a's."""
    moved = {value for key, value in before.items() if after.get(key) is not value}
    if reused := [key for key in graph.wanted if before.get(key) in fresh and after.get(key) in moved]:
        raise Refused(
            some(reused),
            "is both renamed and the new name of another tensor, so it is unclear which its variable should restore",
            phrase("Commit one move at a time: with `--update-meta` where the variable is to follow"),
        )
