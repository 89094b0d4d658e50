"""Rebuilding the index of a sharded safetensors or PyTorch model from what its shards hold."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptfs import storage
from ckptfs.commit.publish import publish
from ckptfs.commit.recover import leftovers
from ckptfs.errors import CkptfsError, Damaged, FormatError, Refused, StorageError
from ckptfs.formats import for_output
from ckptfs.formats.discovery.directory import is_directory
from ckptfs.formats.discovery.side_files import model_name
from ckptfs.formats.discovery.steps import may_be_step
from ckptfs.formats.interface import Location, Options
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.safetensors.index import Index, read_index
from ckptfs.formats.safetensors.shard import Shard
from ckptfs.regexes import lazy_regex
from ckptfs.storage import disk
from ckptfs.text import some

_SHARD = lazy_regex(r"([^.].*?)(?:\.safetensors)?-(\d{5,})-of-(\d{5,})(\.safetensors|\.bin)")


@dataclass(frozen=True)
class IndexFault:
    # Of the index, relative to the directory that was named.
    file: str
    problem: str


def repair_indexes(directory: str, apply: bool) -> tuple[list[IndexFault], list[str]]:
    """The faults of the sets in `directory` and one level below it, and warnings of sets that cannot be mended."""
    faults, warnings = [], []
    below = (os.path.join(directory, name) for name in sorted(storage.list_directory(directory)) if may_be_step(name))
    for place in (directory, *(path for path in below if os.access(path, os.R_OK | os.X_OK) and is_directory(path))):
        for location, sets in _sets_in(place):
            name = os.path.relpath(location.name, directory)
            try:
                if problem := _repair(location, sets, apply):
                    faults.append(IndexFault(name, problem))
            except StorageError:
                raise
            except CkptfsError as error:
                warnings.append(f"{name} is left as it is: {error}")
    return faults, warnings


def _sets_in(directory: str) -> Iterator[tuple[Location, Mapping[int, Sequence[str]]]]:
    """Each index that numbered shards call for, with those shards by the count in their names."""
    names = storage.list_directory(directory)
    found: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(_SHARD.fullmatch, sorted(names))):
        found[match[1], match[4]][int(match[3])].append(match[0])
    for (stem, suffix), sets in found.items():
        index = f"{stem}{suffix}.index.json"
        if index not in names and (known := model_name(stem + suffix)) and known.variant:
            index = f"{known.stem}{suffix}.index.{known.variant}.json"
        if index in names or stem + suffix not in names:  # or else the set has been replaced by one file
            yield for_output(suffix, None).target(os.path.join(directory, index)), sets


def _repair(location: Location, sets: Mapping[int, Sequence[str]], apply: bool) -> str | None:
    """Returns what was wrong with the index."""
    if not apply:
        return _rebuilt(location, sets)[0]
    try:
        with disk.locked(location.directory):
            problem, text = _rebuilt(location, sets)
            if problem:
                publish(location, Publication("index only", [Output.of(location.anchor, text)]))
            return problem
    except OSError as error:
        raise StorageError.of(error, location.name, "It is unchanged") from None


def _rebuilt(location: Location, sets: Mapping[int, Sequence[str]]) -> tuple[str | None, bytes]:
    if any(name.endswith("-commit") for name in leftovers(location)):
        raise Refused("a commit is running or was interrupted")
    index, problem = Index(), None
    try:
        if storage.stat(location.name):
            index = read_index(storage.open_file(location.name))
        else:
            problem = "is missing"
    except FormatError:
        problem = "is not a valid index"
    shards = index.shard_names
    if missing := [name for name in shards if not storage.stat(location.path(name))]:
        problem = f"lists {some(missing)}, which is not here"
    if problem:
        whole = [names for count, names in sets.items() if _numbers(names) == list(range(1, count + 1))]
        if len(whole) != 1:
            raise Refused(f"it {problem}, and there is {'more than one' if whole else 'no'} complete set of shards")
        shards = list(whole[0])
    weight_map, size = _held(location, shards)
    if not problem:
        # A PyTorch index also lists values that are not tensors.
        weight_map |= {key: name for key, name in index.weight_map.items() if key.endswith("_extra_state")}
        if wrong := sorted({key for key, _ in weight_map.items() ^ index.weight_map.items()}):
            problem = f"disagrees with the shards about {some(wrong)}"
    return problem, index.updated(weight_map, {"total_size": size})


def _numbers(shards: Sequence[str]) -> list[int]:
    return sorted(int(match[2]) for match in map(_SHARD.fullmatch, shards) if match)


def _held(location: Location, shards: Sequence[str]) -> tuple[dict[str, str], int]:
    """The shard of each key, and the bytes of all tensors."""
    weight_map: dict[str, str] = {}
    total = 0
    for name in shards:
        for key, size in _sizes(location, name).items():
            if (other := weight_map.setdefault(key, name)) != name:
                raise Refused(f"both {other} and {name} hold {key}")
            total += size
    return weight_map, total


def _sizes(location: Location, name: str) -> dict[str, int]:
    path = location.path(name)
    if name.endswith(".safetensors"):
        if (shard := Shard(storage.open_file(path))).damage:
            raise Damaged(shard.damage)
        return {key: shard.stored(key).size for key in shard.header.entries}
    if (found := location.format.locate(path)) is None:
        raise FormatError(path, "not a shard of this model")
    if (checkpoint := found.format.open(found, Options())).damage:
        raise Damaged(checkpoint.damage[0])
    return {tensor.key or "": tensor.nbytes for tensor in checkpoint.tensors.values()}
