"""A pipeline's components as one tree, with a directory for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckptfs import storage
from ckptfs.errors import NotFound, Refused
from ckptfs.formats.discovery.locate import locate_directly, open_checkpoint
from ckptfs.formats.discovery.side_files import components_of, is_weights, model_name
from ckptfs.formats.discovery.unrecognised import refuse_placeholder
from ckptfs.formats.interface import Location, Options, Review
from ckptfs.formats.joined import JoinedCheckpoint, Place
from ckptfs.formats.patching import WITHOUT_PATCH
from ckptfs.formats.publication import BLOCKER, Output, Publication
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change, apply
from ckptfs.tensors.paths import Naming
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some


class PipelineCheckpoint(JoinedCheckpoint):
    kind = "diffusers pipeline"

    def __init__(self, location: Location, options: Options) -> None:
        anchor, parts = storage.open_file(location.name), {}
        self.naming = Naming("/" if options.raw else ".")
        # For each component, the other files that a loader could be told to take.
        self._variants: dict[str, list[str]] = {}
        self._unread: list[str] = []
        for name in components_of(location.directory):
            files = storage.list_directory(location.path(name))
            _refuse_blocked(location.path(name), files)
            if choices := _loadable(files):
                first, *self._variants[name] = choices
                parts[name] = open_checkpoint(locate_directly(location.path(f"{name}/{first}")), options)
            elif weights := sorted(filter(is_weights, files)):
                self._unread.append(f"{location.path(name)}: has {some(weights)}, but no model that ckptfs reads")
        if not parts:
            raise NotFound(location.directory, "no component of this pipeline has weights", "Copy or download them")
        super().__init__(location, anchor, parts)

    def shown(self, name: str, path: str, tensor: Tensor) -> tuple[str, Tensor]:
        whole = self.naming.path([name, *self.parts[name].naming.components(path)])
        return whole, replace(tensor, key=self.naming.key_of(whole))

    def place_for(self, change: Change) -> Place:
        name, *components = self.naming.components(change.path)
        return name, self.parts[name].naming.path(components)

    def review(self, changes: Sequence[Change]) -> Review:
        homeless = [
            Message(change.path, "is in no component of the pipeline", f"Move it into one of: {some(self.parts, 8)}")
            for change in changes
            if "/" not in change.path or change.path.partition("/")[0] not in self.parts
        ]
        if homeless:
            return Review(changes, refusals=homeless)
        review = super().review(changes)
        emptied = [
            Message(name, "would have no tensors, so the pipeline would not load", "To write a part, name it alone")
            for name, own in self.by_part(changes).items()
            if own and not apply(self.parts[name].tensors, own)
        ]
        warnings = [*review.warnings, *self._left_as_they_were(changes)]
        return replace(review, warnings=warnings, refusals=[*review.refusals, *emptied])

    def _left_as_they_were(self, changes: Sequence[Change]) -> Iterator[str]:
        for name, own in self.by_part(changes).items():
            if own and (others := self._variants[name]):
                yield f"{name}: the edits go to {self.parts[name].location.anchor}, and not to {some(others)}"

    def write(self, changes: Sequence[Change], target: Location | None, compact: bool) -> Publication:
        routed, index = self.by_part(changes), Output.of(self.location.anchor, self.files[0])
        if target:
            copies = {}
            for name, part in self.parts.items():
                place = part.location.format.successor.target(target.path(f"{name}/{part.location.anchor}"))
                copies[name] = place, part.write(routed[name], place, compact)
            return self.of_copies(copies)
        publications = [
            _within(name, part.location, part.write(routed[name], None, compact))
            for name, part in self.parts.items()
            if routed[name] or (compact and part.dead_bytes())
        ]
        return publications[0] if len(publications) == 1 else _together("rewritten", index, publications)

    def patch(self, changes: Sequence[Change]) -> Publication:
        patches, indexes = [], []
        for name, own in self.by_part(changes).items():
            if any(change.op == "added" for change in own):
                raise Refused(name, "gets a tensor of another component, and a patch moves no tensor", WITHOUT_PATCH)
            if own:
                publication = self.parts[name].patch(own)
                patches += [replace(patch, name=f"{name}/{patch.name}") for patch in publication.patches]
                indexes += [replace(index, name=f"{name}/{index.name}") for index in publication.after]
        return Publication("patched", [], after=indexes, patches=patches)

    def of_copies(self, copies: Mapping[str, tuple[Location, Publication]]) -> Publication:
        """A new pipeline, from the place and the publication of each component."""
        publications = [_within(name, *copy) for name, copy in copies.items()]
        return _together("written", Output.of(self.location.anchor, self.files[0]), publications)

    def unaccounted(self) -> list[str]:
        return [*super().unaccounted(), *self._unread]


def _refuse_blocked(directory: str, files: Sequence[str]) -> None:
    """A blocked shard would otherwise pass for a damaged one."""
    for path in (f"{directory}/{file}" for file in files if is_weights(file)):
        if (status := storage.stat(path)) and status.size == len(BLOCKER) and not status.is_directory:
            refuse_placeholder(storage.open_file(path))


def _loadable(files: Sequence[str]) -> list[str]:
    """A component's files of weights or indexes, the one first that a loader takes if it is told nothing."""
    names = {file: name for file in files if (name := model_name(file)) and {"safetensors", "bin"} & {*file.split(".")}}
    return sorted(names, key=lambda file: (names[file].variant or "", ".safetensors" not in file, len(file)))


def _within(name: str, location: Location, publication: Publication) -> Publication:
    """The publication of the component at `location`, with names that are relative to the pipeline."""
    if detour := publication.detour:
        aliases = {f"{name}/{alias}": original and f"{name}/{original}" for alias, original in detour.aliases.items()}
        detour = replace(detour, aliases=aliases)
    return Publication(
        publication.method,
        [replace(output, name=f"{name}/{output.name}") for output in publication.outputs],
        detour=detour,
        obsolete=[f"{name}/{file}" for file in publication.obsolete],
        commit_point=f"{name}/{location.anchor}",
    )


def _together(method: str, index: Output, publications: Sequence[Publication]) -> Publication:
    """No rename switches several components, so their files are blocked while the index is replaced by its copy."""
    return Publication(
        method,
        [index],
        side_files=[output for publication in publications for output in publication.outputs],
        obsolete_side_files=[name for publication in publications for name in publication.obsolete],
    )
