"""TensorFlow's three formats. Every path is offered to them first, so readers are imported only to open one."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptfs import storage
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.formats.discovery.directory import is_directory, is_file
from ckptfs.formats.discovery.interface import DiscoverableFormat, RunState, Save
from ckptfs.formats.interface import Checkpoint, Contents, Format, Location, Options
from ckptfs.formats.publication import Detour, Publication
from ckptfs.formats.tensorflow import filenames
from ckptfs.formats.tensorflow.filenames import INDEX_SUFFIX, SHARD_SUFFIX, STATE_FILE
from ckptfs.formats.tensorflow.latest import latest_in
from ckptfs.formats.tensorflow.state_file import is_state_file
from ckptfs.formats.tensorflow.steps import Step, step_at

if TYPE_CHECKING:
    from ckptfs.formats.tensorflow.named import BundleCheckpoint


class _TensorFlowFormat(Format):
    @property
    def successor(self) -> Format:
        return FORMAT

    def locate(self, path: str) -> Location | None:
        """One search serves all three, because a directory's latest step may be of any."""
        if step := step_at(path):
            return replace(location_of(step), remark=_other_candidate(path, step))
        if is_directory(path):
            directory, state_name = path, STATE_FILE
        elif is_state_file(path):
            directory, state_name = posixpath.split(path)
        else:
            return None
        choice = latest_in(directory, state_name)
        return replace(location_of(choice.step), picked_from=directory, remark=choice.remark) if choice else None

    def target(self, path: str, max_shard_size: int | None = None) -> Location:
        if is_directory(path) and not is_file(path + INDEX_SUFFIX):
            raise UsageError(path, "is a directory", f"Name a prefix in it, such as {path}/model.ckpt")
        prefix = path.removesuffix(INDEX_SUFFIX)
        step = step_at(prefix) if is_file(prefix + INDEX_SUFFIX) else None
        if step and step.kind == "SavedModel":
            raise UsageError(path, "belongs to a SavedModel", "Commit to that in place, or name another prefix")
        return location_of(Step("bundle", prefix, prefix + INDEX_SUFFIX))

    def owns(self, location: Location, name: str) -> bool:
        meta = location.anchor.removesuffix(INDEX_SUFFIX) + filenames.META_SUFFIX
        return name in (location.anchor, meta) or SHARD_SUFFIX.sub(INDEX_SUFFIX, name) == location.anchor

    def detour(self, anchor: storage.File, target: Location, shards: Sequence[str]) -> Detour:
        from ckptfs.formats.tensorflow.writer import detour_to_copy

        return detour_to_copy(anchor, target, shards)


class BundleFormat(_TensorFlowFormat, DiscoverableFormat):
    name = "tensorflow"
    state_name = STATE_FILE
    extensions = (".ckpt", INDEX_SUFFIX)
    # What lies beside its prefixes is exports and samples.
    step_rank = 0

    def open(self, location: Location, options: Options) -> Checkpoint:
        return _open_bundle(location, options)

    def occupants(self, target: Location) -> list[str]:
        """A V1 checkpoint of the same prefix counts, because TensorFlow would no longer see it."""
        step = step_at(target.name)
        hidden = [posixpath.basename(step.anchor)] if step and step.kind == "V1" else []
        return [*super().occupants(target), *hidden]

    def create(self, target: Location, contents: Contents, max_shard_size: int | None = None) -> Publication:
        from ckptfs.formats.tensorflow.named import create

        return create(target, contents)

    def saves_in(self, directory: str, names: Collection[str]) -> list[Save]:
        from ckptfs.formats.tensorflow.saves import saves_in

        return saves_in(self, directory, names, location_of)

    def stray_files(self, location: Location, save: Save) -> list[str]:
        from ckptfs.formats.tensorflow.saves import stray_shards

        return stray_shards(location, save)

    def state_in(self, directory: str, names: Collection[str], saves: Collection[Save]) -> RunState | None:
        from ckptfs.formats.tensorflow.run_state import state_in

        return state_in(self, directory, names, saves)

    def new_state(self, saves: Sequence[Save]) -> bytes:
        from ckptfs.formats.tensorflow.run_state import new_state

        return new_state(saves)

    def explain(self, path: str) -> CkptfsError | None:
        from ckptfs.formats.tensorflow.incomplete import explain

        return explain(path)


class SavedModelFormat(_TensorFlowFormat):
    name = "SavedModel"
    has_numbered_versions = True

    @property
    def commits_in_place(self) -> bool:
        return True

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.tensorflow.saved_model import SavedModel

        return SavedModel(_open_bundle(location, options))

    def owns(self, location: Location, name: str) -> bool:
        return (
            name == filenames.FINGERPRINT_FILE
            or name.startswith(("assets/", "assets.extra/"))
            or super().owns(location, name)
        )


class V1Format(_TensorFlowFormat):
    name = "TensorFlow V1"

    def open(self, location: Location, options: Options) -> Checkpoint:
        from ckptfs.formats.tensorflow.v1.checkpoint import V1Checkpoint

        return V1Checkpoint(location, options.verify)


FORMAT = BundleFormat()
_FORMATS = {"bundle": FORMAT, "SavedModel": SavedModelFormat(), "V1": V1Format()}


def location_of(step: Step) -> Location:
    if step.kind != "SavedModel":
        name = step.anchor if step.prefix.endswith("/") else step.prefix
        return Location(_FORMATS[step.kind], name, *posixpath.split(step.anchor))
    directory = name = storage.resolved(step.prefix)
    if is_file(directory + INDEX_SUFFIX):  # the bare name means that bundle
        name = filenames.program_in(directory) or name
    return Location(_FORMATS[step.kind], name, directory, filenames.VARIABLES_PREFIX + INDEX_SUFFIX)


def _open_bundle(location: Location, options: Options) -> "BundleCheckpoint":
    from ckptfs.formats.tensorflow.bundle import Bundle
    from ckptfs.formats.tensorflow.named import NamedCheckpoint

    bundle = Bundle(location.path(location.anchor).removesuffix(INDEX_SUFFIX), options.verify)
    if options.raw or not bundle.has_graph:
        return NamedCheckpoint(location, bundle, options.raw)
    from ckptfs.formats.tensorflow.objects.checkpoint import ObjectCheckpoint

    return ObjectCheckpoint(location, bundle)


def _other_candidate(path: str, step: Step) -> str | None:
    """Says so if the directory `path` has another checkpoint that could have been meant."""
    state = posixpath.join(path, STATE_FILE)
    if path != step.prefix or not is_directory(path):
        return None
    if step.kind == "SavedModel":
        return f"took the SavedModel. For the training steps beside it, name {state}" if is_file(state) else None
    other = filenames.program_in(path) or (state if is_file(state) else None)
    return other and f"took {step.anchor}. For the checkpoint in the directory of that name, name {other}"
