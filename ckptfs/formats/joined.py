"""Several checkpoints shown as one: the shards of a PyTorch set, or the components of a pipeline."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ckptfs.formats.interface import Checkpoint, Location, Review
from ckptfs.formats.roles import Role, Structure
from ckptfs.messages import Message, phrase
from ckptfs.storage import File
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.tensor import Tensor

# The name of a part, and a path in that part.
Place = tuple[str, str]


class JoinedCheckpoint(Checkpoint):
    """A subclass says how the parts' tensors are named in the whole, where new ones go, and how all is written."""

    def __init__(self, location: Location, anchor: File, parts: Mapping[str, Checkpoint]) -> None:
        self.location, self.parts = location, parts
        self.files = [anchor, *(file for part in parts.values() for file in part.files)]
        self.damage = [damage for part in parts.values() for damage in part.damage]
        self.is_wrecked = all(part.is_wrecked for part in parts.values())
        prints = [(name, part.fingerprint) for name, part in parts.items()]
        self.fingerprint = hashlib.sha256(anchor.read() + ascii(prints).encode()).hexdigest()
        self.places: dict[str, Place] = {}
        tensors = {}
        for name, part in parts.items():
            for inner, tensor in part.tensors.items():
                path, shown = self.shown(name, inner, tensor)
                tensors[path], self.places[path] = shown, (name, inner)
        self.tensors = tensors
        self.structure = _JoinedStructure(parts, self.places)

    @abstractmethod
    def shown(self, name: str, path: str, tensor: Tensor) -> tuple[str, Tensor]:
        """The path and the tensor that the whole has for one of the part `name`."""

    @abstractmethod
    def place_for(self, change: Change) -> Place:
        """Where an added or renamed tensor goes."""

    def by_part(self, changes: Sequence[Change]) -> dict[str, list[Change]]:
        """The changes as each part knows them. A move between two parts is a deletion and an addition."""
        routed: dict[str, list[Change]] = {name: [] for name in self.parts}
        if not changes:
            return routed
        originals = {
            id(self.tensors[path]): self.parts[name].tensors[inner] for path, (name, inner) in self.places.items()
        }
        for change in changes:
            value = change.value and originals.get(id(change.value), change.value)
            home, origin = (None, None) if change.origin is None else self.places[change.origin]
            name, path = self.places.get(change.path) or self.place_for(change)
            if home is not None and origin is not None and home != name:
                routed[home].append(Change("deleted", origin, origin, None))
                routed[name].append(Change("added", path, None, value))
            else:
                routed[name].append(replace(change, path=path, origin=origin, value=value))
        return routed

    def review(self, changes: Sequence[Change]) -> Review:
        warnings: list[str] = []
        refusals: list[str] = []
        in_place: list[str] = []
        for name, own in self.by_part(changes).items():
            if own:
                part = self.parts[name]
                review = part.review(own)
                warnings += (Message(name, text) for text in review.warnings)
                refusals += (Message(name, text) for text in review.refusals)
                in_place += (Message(name, text) for text in review.refusals_in_place)
                if not part.location.format.commits_in_place:
                    in_place.append(
                        Message(name, f"this format ({part.kind}) is only read", phrase("Use: `commit --to DIR/`"))
                    )
        return Review(changes, warnings, refusals, in_place)

    def why_not_dtype(self, path: str, dtype: DType) -> str | None:
        place = self.places.get(path)
        return self.parts[place[0]].why_not_dtype(place[1], dtype) if place else None

    def left_behind(self, target: Location | None) -> list[str]:
        return list(dict.fromkeys(what for part in self.parts.values() for what in part.left_behind(target)))

    def has_extra_state(self) -> bool:
        return any(part.has_extra_state() for part in self.parts.values())

    def dead_bytes(self) -> int:
        return sum(part.dead_bytes() for part in self.parts.values())

    def unaccounted(self) -> list[str]:
        return [what for part in self.parts.values() for what in part.unaccounted()]

    def findings(self) -> list[str]:
        return [what for part in self.parts.values() for what in part.findings()]


class _JoinedStructure(Structure):
    def __init__(self, parts: Mapping[str, Checkpoint], places: Mapping[str, Place]) -> None:
        self._parts, self._places = parts, places

    def role(self, path: str) -> Role | None:
        place = self._places.get(path)
        return self._parts[place[0]].structure.role(place[1]) if place else None

    def is_in_model(self, path: str) -> bool:
        place = self._places.get(path)
        return place is not None and self._parts[place[0]].structure.is_in_model(place[1])

    def ties(self) -> list[list[str]]:
        paths = {place: path for path, place in self._places.items()}
        return [
            [paths[name, inner] for inner in tie if (name, inner) in paths]
            for name, part in self._parts.items()
            for tie in part.structure.ties()
        ]
