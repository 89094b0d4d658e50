"""pytorch_model.bin.index.json and the files from `torch.save` that it lists, as one checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckptfs import storage
from ckptfs.errors import Damaged, FormatError, NotFound
from ckptfs.formats import keyed
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.interface import Checkpoint, Location, Options, Review
from ckptfs.formats.joined import JoinedCheckpoint, Place
from ckptfs.formats.publication import Output, Publication
from ckptfs.formats.pytorch.filenames import SHARD_SUFFIX, is_index, set_stem
from ckptfs.formats.safetensors.index import lost_tensor, read_index
from ckptfs.messages import Message, phrase
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming, parent
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some

_REPAIR = phrase("If the shards are right, mend the index with: `ckptfs repair DIR`")


class ShardedCheckpoint(JoinedCheckpoint):
    kind = "PyTorch, sharded"

    def __init__(self, location: Location, options: Options) -> None:
        self._index = read_index(anchor := storage.open_file(location.name))
        self._lost, shards = {}, {}
        for name in self._index.shard_names:
            try:
                shards[name] = _open_shard(location, name, options)
            except NotFound:
                self._lost[name] = Message(location.path(name), "this shard is missing", "Copy or download it")
            except FormatError as error:
                self._lost[name] = Message(error)
        self.naming = next((shard.naming for shard in shards.values()), Naming("."))
        super().__init__(location, anchor, shards)
        self.damage = [*self.damage, *self._lost.values(), *self._absent()]
        lost = {key: self._lost[name] for key, name in self._index.weight_map.items() if name in self._lost}
        unknown = {self.naming.path_of(key): lost_tensor(key, why) for key, why in lost.items()}
        self.tensors = unknown | dict(self.tensors)

    def _absent(self) -> Iterator[str]:
        held = {(name, tensor.key) for name, shard in self.parts.items() for tensor in shard.tensors.values()}
        listed = self._index.weight_map.items()
        absent = [key for key, name in listed if name in self.parts and (name, key) not in held]
        # A state dict's other values are listed too.
        if absent := [key for key in absent if not key.endswith(("_extra_state", "_packed_params", ".dtype"))]:
            yield Message(self.location.name, f"puts {some(absent)} in a shard that lacks it", _REPAIR)

    def shown(self, name: str, path: str, tensor: Tensor) -> tuple[str, Tensor]:
        return path, tensor

    def place_for(self, change: Change) -> Place:
        """A tensor stays in its shard when it moves. New ones go to the smallest."""
        if change.origin is not None:
            return self.places[change.origin][0], change.path
        return min(self.parts, key=lambda name: self.parts[name].files[0].size), change.path

    def review(self, changes: Sequence[Change]) -> Review:
        if self._lost or not self.parts:
            return Review(
                changes, refusals=list(self._lost.values()) or [Message(self.location.name, "lists no shard")]
            )
        review = super().review(changes)
        odd = [
            Message(
                name, f"a shard is replaced only if its name ends in {SHARD_SUFFIX}", phrase("Use: `commit --to DIR/`")
            )
            for name, own in self.by_part(changes).items()
            if own and not name.endswith(SHARD_SUFFIX)
        ]
        warnings = [*review.warnings, *self._state_left_behind(changes)]
        return replace(review, warnings=warnings, refusals_in_place=[*review.refusals_in_place, *odd])

    def _state_left_behind(self, changes: Sequence[Change]) -> Iterator[str]:
        """Each shard is edited alone, so what is not a tensor cannot follow its module to another."""
        entries = (key for key in self._index.weight_map if key.endswith("._extra_state"))
        modules = {parent(path): key for key in entries if (path := self.naming.path_of(key)) not in self.tensors}
        paths = {id(tensor): path for path, tensor in self.tensors.items()} if modules else {}
        stranded: dict[str, None] = {}
        for change in changes if modules else ():
            source = change.moved_from or paths.get(id(change.value), "")
            home = (self.places.get(change.path) or self.place_for(change))[0]
            if source in self.places and self.places[source][0] != home and parent(source) in modules:
                stranded[modules[parent(source)]] = None
        if stranded:
            cause = "not a tensor, and does not follow its module to another shard"
            yield Message(some(stranded), cause, "Make this edit in PyTorch")

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        if self._lost:
            raise Damaged(next(iter(self._lost.values())))
        if target and not is_index(target.anchor):
            tensors = apply(self.tensors, changes)
            return target.format.create(
                target, {tuple(self.naming.components(path)): tensors[path] for path in tensors}
            )
        place, routed = target or self.location, self.by_part(changes)
        weight_map = self._weight_map(routed)
        kept = [name for name in self.parts if name in weight_map.values()]
        names = {name: name for name in kept if routed[name] or (compact and self.parts[name].dead_bytes())}
        if target:
            stem = set_stem(target.anchor)
            names = {name: f"{stem}-{n:05}-of-{len(kept):05}{SHARD_SUFFIX}" for n, name in enumerate(kept, 1)}
            weight_map = {key: names[name] for key, name in weight_map.items() if name in names}
        outputs = [
            replace(output, name=new)
            for name, new in names.items()
            for output in self.parts[name].write(routed[name], place.format.target(place.path(new)), compact).outputs
        ]
        totals = self._totals(changes)
        outputs.append(Output.of(place.anchor, self._index.updated(weight_map, totals)))
        is_in_use = names and storage.stat(place.path(place.anchor))
        by_aliases = self._index.detour(place, names.values(), weight_map, totals) if is_in_use else None
        old = target.format.occupants(target) if target else self.parts
        obsolete = [name for name in old if name != place.anchor and name not in weight_map.values()]
        return Publication("written" if target else "rewritten", outputs, detour=by_aliases, obsolete=obsolete)

    def _weight_map(self, routed: Mapping[str, Sequence[Change]]) -> dict[str, str]:
        """What it lists besides tensors stays listed."""
        known = {tensor.key for tensor in self.tensors.values()}
        weight_map = {key: name for key, name in self._index.weight_map.items() if key not in known}
        return weight_map | {key: name for name, own in routed.items() for key in keyed.after(self.parts[name], own)}

    def _totals(self, changes: Sequence[Change]) -> dict[str, int]:
        """Writers count tied tensors once and leave buffers out, so these are adjusted and not made anew."""
        gained = [change.value for change in changes if change.value]
        lost = [self.tensors[change.origin] for change in changes if change.origin is not None]
        growth = {
            "total_size": sum(value.nbytes for value in gained) - sum(value.nbytes for value in lost),
            "total_parameters": sum(value.count for value in gained) - sum(value.count for value in lost),
        }
        return {name: max((self._index.total(name) or 0) + more, 0) for name, more in growth.items()}

    def unaccounted(self) -> list[str]:
        found = super().unaccounted()
        for name, shard in self.parts.items():
            if hidden := [path for path in shard.tensors if self.places[path][0] != name]:
                found.append(f"{self.location.path(name)}: holds {some(hidden)}, which a later shard holds too")
        return found

    def findings(self) -> list[str]:
        weight_map = self._index.weight_map
        keys = ((keyed.key_at(self, path), name) for path, (name, _) in self.places.items())
        unlisted = [key for key, name in keys if weight_map.get(key) != name]
        stale = [Message(self.location.name, f"does not say which shard holds {some(unlisted)}", _REPAIR)]
        return [*super().findings(), *(stale if unlisted else ())]


def _open_shard(index: Location, name: str, options: Options) -> Checkpoint:
    file = storage.open_file(path := index.path(name))
    location = None if is_index(name) else index.format.locate(path)
    if location is None:
        refuse_placeholder(file)
        raise FormatError(path, "not a PyTorch file", "Copy or download it again")
    return location.format.open(location, options)
