"""Writing a workspace's staged state: in place, or as a new checkpoint of any format."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from ckptfs import storage
from ckptfs.commit import model_directory, sides
from ckptfs.commit.copies import with_copies
from ckptfs.commit.destination import changed_copy, destination, is_conversion, is_same_place
from ckptfs.commit.export import export, preview
from ckptfs.commit.graphs import with_updated_graph, without_stale_graphs
from ckptfs.commit.in_place import commit_in_place, describe_in_place, require_writable
from ckptfs.commit.latest import list_new_step, require_state_file
from ckptfs.commit.model_config import disagreements
from ckptfs.commit.other_weights import unreached_weights
from ckptfs.commit.plan import Plan, make_plan, why_not_in_place
from ckptfs.commit.publish import NOT_CLEARED
from ckptfs.commit.recover import recover
from ckptfs.commit.stale import require_current
from ckptfs.commit.swaps import following_state
from ckptfs.commit.wholeness import not_carried, notices, refusals_in_place, require_whole
from ckptfs.errors import AlreadyExists, Refused, Stale, StorageError, UsageError
from ckptfs.formats.discovery.hub_cache import cache_warnings
from ckptfs.formats.discovery.side_files import PIPELINE_INDEX, is_training_state
from ckptfs.formats.interface import Checkpoint, Location
from ckptfs.formats.metadata import LAYOUT
from ckptfs.formats.publication import Publication
from ckptfs.messages import phrase
from ckptfs.stage.files import keep_parked_files
from ckptfs.stage.net import DtypeChoice
from ckptfs.tensors.changes import Change
from ckptfs.tensors.dtypes import DType
from ckptfs.tensors.ranges import Zeros
from ckptfs.tensors.tensor import Packing, Shape, Tensor
from ckptfs.text import natural_order, some
from ckptfs.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class CommitOptions:
    """The flags of `commit`, under their own names. Those that contradict each other raise UsageError."""

    # Where a new checkpoint goes. None commits in place.
    to: str | None = None
    format_name: str | None = None
    overwrite: bool = False
    allow_partial: bool = False
    latest: bool = False
    dry_run: bool = False
    backup: bool = False
    compact: bool = False
    patch: bool = False
    repair: bool = False
    update_meta: bool = False
    keep_dtypes: bool = False
    new_dtypes: bool = False
    # These are for `convert`. The paths to write, if not all.
    only: Collection[str] | None = None
    max_shard_size: int | None = None
    # Leave a PyTorch file's nesting behind, even if the new checkpoint is a PyTorch file too.
    flat: bool = False
    # Whether a Trainer's optimizer.pt and the like go along into a model's directory.
    training_state: bool = True

    def __post_init__(self) -> None:
        if self.keep_dtypes and self.new_dtypes:
            raise UsageError(phrase("`--keep-dtypes` and `--new-dtypes` contradict each other"), hint="Choose one")
        if self.to is None and (self.format_name or self.overwrite):
            raise UsageError(
                phrase("`--format` and `--overwrite` are about a new checkpoint"), hint=phrase("Add `--to PATH`")
            )
        if self.to is None and self.latest:
            raise UsageError(phrase("`--latest` is about a new checkpoint"), hint=phrase("Add `--to PATH`"))
        if self.to is None and self.allow_partial:
            raise UsageError(phrase("`--allow-partial` never replaces the checkpoint"), hint=phrase("Add `--to PATH`"))
        if self.patch and self.to is not None:
            raise UsageError(phrase("`--patch` changes the checkpoint itself, and `--to` leaves it"), hint="Choose one")
        if self.patch and self.compact:
            raise UsageError(phrase("`--compact` writes the files anew, and `--patch` does not"), hint="Choose one")
        if self.to is not None and self.backup:
            raise UsageError(
                phrase("`--to` leaves the checkpoint as it is, so there is nothing for `--backup` to keep")
            )

    @property
    def dtypes(self) -> DtypeChoice:
        return "keep" if self.keep_dtypes else "new" if self.new_dtypes else None


@dataclass(frozen=True)
class CommitResult:
    checkpoint: str
    # After a commit in place, a value has only its type and shape.
    changes: Sequence[Change]
    side_changes: Sequence[sides.SideChange]
    # Those of the plan.
    warnings: Sequence[str]
    # None when there was nothing to write.
    publication: Publication | None = None
    backup: str | None = None
    dropped_snapshots: list[str] = field(default_factory=list)
    # Whether only the tensors were carried over, into another format.
    is_conversion: bool = False
    # How many a new checkpoint has.
    tensors: int = 0
    # Warnings of what a new checkpoint lacks, besides the tensors that were not asked for.
    omissions: list[str] = field(default_factory=list)
    # Whether training resumes from a new checkpoint.
    notes: list[str] = field(default_factory=list)
    # Those that went along into a model's directory.
    side_files: list[str] = field(default_factory=list)


def commit(workspace: Workspace, options: CommitOptions = CommitOptions()) -> CommitResult:
    if options.to is not None:
        return _commit_to(workspace, storage.argument_of(options.to), options)
    if not options.dry_run:
        _finish_interrupted(workspace)
        workspace.stage.free_memory()
    with workspace.verifying():
        result, is_sound = _commit_in_place(workspace, options)
    # Nothing here refers to the old checkpoint any more, so the new one can have its memory.
    if options.dry_run:
        return result
    if result.publication is None:
        _forget_what_made_no_difference(workspace)
        return result
    try:
        workspace.forget_committed(is_sound)
    except StorageError as error:
        raise StorageError(error, hint=NOT_CLEARED, errno=error.errno) from None
    return result


def _plan(workspace: Workspace, options: CommitOptions, form: Checkpoint | None = None) -> Plan:
    """`form` judges the changes in the checkpoint's stead."""
    if workspace.stage.stale:
        raise Stale(workspace.stage.stale)
    if options.repair:
        plan = repaired_plan(workspace, options.dtypes)
    else:
        plan = make_plan(workspace.checkpoint, workspace.stage, options.dtypes, form)
    plan.require_clear(in_place=options.to is None)
    return with_updated_graph(plan) if options.update_meta else plan


def _commit_in_place(workspace: Workspace, options: CommitOptions) -> tuple[CommitResult, bool]:
    """Returns also whether the checkpoint is known to have had nothing that a notice would tell of."""
    plan, compact = _plan(workspace, options), options.compact
    stage, location = workspace.stage, workspace.location
    if not (plan.changes or plan.sides.changes or compact):
        return CommitResult(location.name, [], [], plan.warnings), False
    if reason := why_not_in_place(workspace.checkpoint):
        raise Refused(reason)
    require_current(workspace.checkpoint)
    if compact and not plan.changes and (refusals := refusals_in_place(workspace.checkpoint, [])):
        raise Refused(refusals[0])
    require_writable(location)
    warnings = [*plan.warnings, *unreached_weights(location, plan), *cache_warnings(location)]
    result = CommitResult(location.name, plan.changes, plan.sides.changes, warnings)
    result = replace(result, dropped_snapshots=list(stage.snapshot_times()))
    if options.dry_run:
        return replace(result, publication=describe_in_place(plan, compact, options.patch)), False
    is_sound = workspace.is_for_one_command and not (workspace.checkpoint.damage or notices(workspace.checkpoint))
    plan.net.moves.clear()  # they have been reviewed, and writing needs the room
    publication, kept = commit_in_place(workspace.checkpoint, stage, plan, compact, options.backup, options.patch)
    publication = publication.summary()
    return replace(result, changes=_without_values(plan.changes), publication=publication, backup=kept), is_sound


def _without_values(changes: Sequence[Change]) -> list[Change]:
    """With only what a report tells of each value. Their sources would keep the old files, and much of the index."""
    like, stripped = cache(_empty_tensor), []
    for change in changes:
        value = change.value and like(change.value.dtype, change.value.shape, change.value.quantization)
        rest = change.notes, change.moved_from, change.has_new_value, change.moved_to
        stripped.append(Change(change.op, change.path, change.origin, value, *rest))
    return stripped


class _NoData(Zeros):
    def __init__(self, quantization: str | None) -> None:
        super().__init__(0)
        self.packing = Packing(quantization, Zeros(0)) if quantization else None


def _empty_tensor(dtype: DType, shape: Shape, quantization: str | None) -> Tensor:
    return Tensor(dtype, shape, _NoData(quantization))


def _finish_interrupted(workspace: Workspace) -> None:
    if workspace.stage.committing or workspace.is_outdated:
        workspace.reopen()
    workspace.stage.check_writable()
    if not why_not_in_place(workspace.checkpoint):
        workspace.recovered = recover(workspace.location) or workspace.recovered


def _forget_what_made_no_difference(workspace: Workspace) -> None:
    if not workspace.stage.snapshot_times():
        keep_parked_files(workspace.stage)
        workspace.reopen(recover=False, forget=True)


def _commit_to(workspace: Workspace, path: str, options: CommitOptions) -> CommitResult:
    """Write a new checkpoint. The source and the stage stay as they are."""
    with workspace.verifying():
        storage.require_writable(path)
        copy = plan_copy(workspace, path, options)
        if options.latest:
            require_state_file(copy.target)

        def describe() -> Publication:
            if copy.has_program and storage.stat(copy.target.directory):
                raise AlreadyExists(
                    path, "exists, and a model with its program is written as a new directory", "Choose another name"
                )
            publication = copy.describe()
            if copy.is_directory:
                model_directory.require_room(copy.target, publication, options.overwrite)
            return publication

        if options.dry_run:
            publication = preview(copy.target, describe, options.overwrite)
        else:
            publication = export(copy.target, describe, options.overwrite, whole_directory=copy.is_directory)
    notes, unlisted = ([], []) if options.dry_run or copy.has_program else list_new_step(copy.target, options.latest)
    return replace(copy.result, publication=publication, notes=notes, omissions=copy.result.omissions + unlisted)


class Copy(NamedTuple):
    """A new checkpoint, planned but not written."""

    target: Location
    # Whether all of the target's directory is meant.
    is_directory: bool
    # Its `final_outputs` are the files, relative to the target's directory.
    describe: Callable[[], Publication]
    result: CommitResult
    # Whether the checkpoint's stored program goes along, as a SavedModel's does.
    has_program: bool = False


def _destination(workspace: Workspace, path: str, options: CommitOptions) -> tuple[Location, int | None]:
    """Where the copy goes, and the size of its shards if it is split afresh."""
    if not path.endswith("/"):
        target = destination(workspace.location, path, options.format_name, options.max_shard_size)
        return target, options.max_shard_size
    paths = () if options.max_shard_size is None else workspace.tensors if options.only is None else options.only
    size = sum(workspace.tensors[path].nbytes for path in paths)
    return model_directory.target_in_directory(
        workspace.checkpoint, path, options.format_name, options.max_shard_size, size
    )


def plan_copy(
    workspace: Workspace, path: str, options: CommitOptions = CommitOptions(), name: str | None = None
) -> Copy:
    """What `--to path` would write. A path that ends in a slash gets the whole model, with its side files.

    `name` is for the weights in that directory, in place of the one that would be chosen.
    """
    only, (target, max_shard_size) = options.only, _destination(workspace, path + (name or ""), options)
    if is_same_place(target, workspace.location):
        raise Refused(path, "is the checkpoint itself", phrase("To change it, commit without `--to`"))
    is_directory = (path.endswith("/") and not target.format.is_directory) or target.anchor == PIPELINE_INDEX
    is_whole = is_directory and model_directory.takes_side_files(workspace.location, target)
    converts = is_conversion(workspace.location, target)
    form = workspace.checkpoint.flat_form() if options.flat or converts else None
    if converts and options.update_meta:
        raise UsageError(path, "another format has no .meta", phrase("Leave out `--update-meta`"))
    plan = without_stale_graphs(_plan(workspace, options, form))
    shortfalls = require_whole(workspace.checkpoint, options.allow_partial)
    changes, flat_form = plan.changes, None if converts else form
    source = flat_form or plan.sides.checkpoint
    if only is not None and (converts or flat_form):
        changes = _picked(workspace, plan, set(only))
    elif only is not None:
        changes, warnings = _without_the_rest(workspace, plan, set(only))
        plan = replace(plan, warnings=[*plan.warnings, *warnings])
    # The optimizer numbers the weights, so its state does not fit a part of them.
    has_state = options.training_state and only is None
    if is_whole and has_state and plan.sides.stale:
        raise Refused(plan.sides.stale[0])
    is_unaltered = is_directory and only is None and not (converts or options.flat or options.latest)
    with_program = source.place_with_program(changes, target.directory) if is_unaltered else None
    target = with_program or target
    if is_whole:
        changes = model_directory.without_tied_heads(source, changes, target)
    count = len(workspace.checkpoint.tensors) + sum((c.origin is None) - (c.value is None) for c in changes)
    tensors_only = converts or max_shard_size is not None
    omissions = not_carried(source, changes, target, tensors_only, is_whole)
    if not count and (tensors_only or flat_form):
        raise Refused(
            workspace.location.name, f"has no tensors, so {target.name} would be empty", phrase("See: `info`")
        )
    if not count:
        omissions.append(f"{target.name}: has no tensors")
    inner = [path for path in plan.sides.inner if path != LAYOUT] if converts or flat_form else []
    if is_whole:
        files = model_directory.side_files_after(source, plan.sides.files)
        if only is not None:
            omissions += (
                found for found in _disagreements_of(workspace, only) if converts or found not in plan.warnings
            )
        elif converts:
            omissions += plan.of_config
        if not has_state and (state := sorted(filter(is_training_state, files))):
            files = {name: data for name, data in files.items() if name not in state}
            omissions.append(f"not carried over: the training state ({some(state)})")
        omissions += [*sides.not_carried(inner), *model_directory.omissions(source, target, files)]

        def describe() -> Publication:
            model = model_directory.describe_model(source, changes, files, target, max_shard_size, options.format_name)
            return sides.with_following(model, plan.sides.following) if has_state else model

    else:
        names = sides.names_in_copy(plan.sides, target, options.overwrite)
        omissions += sides.not_carried([*inner, *(name for name in plan.sides.files if name not in names)])
        describe = partial(_with_edited_sides, source, changes, target, max_shard_size, plan, names)
    result = CommitResult(target.name, plan.changes, plan.sides.changes, plan.warnings)
    result = replace(result, is_conversion=converts, tensors=count, omissions=shortfalls + omissions)
    return Copy(
        target, is_directory, describe, replace(result, side_files=list(files) if is_whole else []), bool(with_program)
    )


def _disagreements_of(workspace: Workspace, paths: Collection[str]) -> list[str]:
    """Those between the configuration and a model that has only these tensors."""
    edit, wanted = workspace.edit(), set(paths)
    for path in workspace.tensors:
        if path not in wanted:
            edit.remove(path)
    return disagreements(workspace.checkpoint, edit.preview())


def _with_edited_sides(
    source: Checkpoint,
    changes: Sequence[Change],
    target: Location,
    shard_size: int | None,
    plan: Plan,
    names: dict[str, str],
) -> Publication:
    return sides.copy_with_sides(changed_copy(source, changes, target, shard_size), plan.sides, names)


def _picked(workspace: Workspace, plan: Plan, wanted: set[str]) -> list[Change]:
    """For a format that gets only tensors, and so can hold a slot without its variable or its optimizer."""
    origins = set(map(workspace.origin_of, wanted))
    changes = [c for c in plan.changes if (c.path in wanted if c.origin is None else c.origin in origins)]
    gone = (path for path in workspace.checkpoint.tensors if path not in origins)
    return [*changes, *(Change("deleted", path, path, None) for path in gone)]


def _without_the_rest(workspace: Workspace, plan: Plan, wanted: set[str]) -> tuple[list[Change], list[str]]:
    """The staged changes, with every tensor that is not wanted deleted, and a warning of those that go with them."""
    state = following_state(workspace.checkpoint, plan.net).changes(workspace.checkpoint)
    staged = with_copies(workspace.checkpoint, [*plan.net.changes, *state]).changes
    changes = [change for change in staged if change.value and change.path in wanted]
    kept = {change.origin for change in changes}
    gone = (path for path in workspace.checkpoint.tensors if path not in kept and path not in wanted)
    review = workspace.checkpoint.review([*changes, *(Change("deleted", path, path, None) for path in gone)])
    if review.refusals:
        raise Refused(review.refusals[0])
    deleted = {change.origin for change in review.changes if change.value is None}
    lost = sorted((path for path in wanted if workspace.origin_of(path) in deleted), key=natural_order)
    problem = f"{some(lost)}: cannot be stored without the variable or optimizer that is left out"
    if len(lost) == len(wanted):
        raise Refused(problem, hint="Select that too, or convert to another format")
    return list(review.changes), [f"{problem}, so these are left out too"] if lost else []


def repaired_plan(workspace: Workspace, dtypes: DtypeChoice) -> Plan:
    """The renames are made on a fork of the stage, so no refusal, failure or crash can leave them staged."""
    edit = workspace.edit()
    edit.move(_moves(workspace))
    edit.apply(dry_run=True)
    return make_plan(workspace.checkpoint, edit.preview(), dtypes)


def _moves(workspace: Workspace) -> dict[str, str]:
    moves, holders = {}, {path: path for path in workspace.tensors}
    for path in workspace.tensors:
        if "//" in (key := workspace.key_of(path)):
            repaired = re.sub("/{2,}", "/", key)
            moves[path] = workspace.checkpoint.naming.path_of(repaired)
            if (other := holders.setdefault(moves[path], path)) != path:
                raise AlreadyExists(
                    key, f"would collide with {workspace.key_of(other)} once repaired", "Move or remove one of them"
                )
    return moves
