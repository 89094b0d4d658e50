"""Which of a directory's files make up each TensorFlow checkpoint, whole or not."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection

from ckptfs import storage
from ckptfs.formats.discovery.interface import DiscoverableFormat, Save
from ckptfs.formats.interface import Location
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, META_SUFFIX, SHARD_SUFFIX, V1_SHARD_SUFFIX, prefix_of
from ckptfs.formats.tensorflow.steps import Step, steps_in
from ckptfs.regexes import lazy_regex
from ckptfs.tensors import limits

# A save goes through the directory PREFIX_temp, or through files that are named after their final names.
_UNFINISHED = lazy_regex(r"(_temp(_[0-9a-f]{32})?|\.tempstate[0-9]+)\Z")


def saves_in(
    owner: DiscoverableFormat, directory: str, names: Collection[str], location_of: Callable[[Step], Location]
) -> list[Save]:
    steps = {step.name: step for step in steps_in(directory) if step.kind != "SavedModel"}
    files: dict[str, list[str]] = defaultdict(list)
    unfinished: dict[str, list[str]] = defaultdict(list)
    for name in sorted(names):
        if name not in steps and (match := _UNFINISHED.search(name)):
            unfinished[prefix_of(name[: match.start()])].append(name)
        else:
            files[name if name in steps else prefix_of(name)].append(name)
    saves = []
    for prefix in {*files, *unfinished}:
        step = steps.get(prefix)
        own = tuple(name for name in files[prefix] if _belongs(name, prefix, step))
        if step and (anchor := posixpath.basename(step.anchor)) in own:
            own = (anchor, *(name for name in own if name != anchor))
            saves.append(Save(owner, prefix, own, location_of(step), unfinished=tuple(unfinished[prefix])))
        elif any(map(SHARD_SUFFIX.search, own)) or (unfinished[prefix] and prefix not in names):
            saves.append(Save(owner, prefix, own, lacks=prefix + INDEX_SUFFIX, unfinished=tuple(unfinished[prefix])))
    return saves


def _belongs(name: str, prefix: str, step: Step | None) -> bool:
    """Beside a bundle, a file or directory with the bare prefix as its name is someone else's."""
    if step and step.kind == "V1":
        is_lone = step.anchor == step.prefix
        return name == prefix + META_SUFFIX or (
            name == prefix if is_lone else bool(V1_SHARD_SUFFIX.match(name, len(prefix)))
        )
    return name != prefix and not V1_SHARD_SUFFIX.match(name, len(prefix))


def stray_shards(location: Location, save: Save) -> list[str]:
    """Data files of another shard count than the index gives. Saving over a checkpoint leaves them behind."""
    counts = {name: int(match[2]) for name in save.files if (match := SHARD_SUFFIX.search(name))}
    if len(set(counts.values())) < 2:
        return []
    from ckptfs.formats.tensorflow.index import read_index

    header, _ = read_index(storage.read_small(location.path(location.anchor), limits.INDEX_BYTES))
    return [name for name, count in counts.items() if count != header.shard_count]
