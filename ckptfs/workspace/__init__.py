"""A checkpoint and its stage, held together."""

import copy
import gc
import os
import posixpath
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptfs import formats, storage
from ckptfs.commit.stale import changed_message, require_current
from ckptfs.errors import Blocked, CkptfsError, NotFound, Refused, Stale, UsageError
from ckptfs.formats.interface import Checkpoint, Location, Options
from ckptfs.messages import Message, phrase
from ckptfs.stage import home, inventory, links
from ckptfs.stage.inventory import StageSummary
from ckptfs.stage.net import DtypeChoice, has_edits
from ckptfs.stage.stage import Stage
from ckptfs.stage.values import StagedTensors
from ckptfs.tensors import patterns
from ckptfs.tensors.changes import apply
from ckptfs.tensors.paths import SUFFIX
from ckptfs.tensors.tensor import Tensor
from ckptfs.text import some
from ckptfs.workspace.closed import ClosedCheckpoint
from ckptfs.workspace.names import Names

# Listing needs none of these, and they bring many modules. So the methods that make them import them.
if TYPE_CHECKING:
    from ckptfs.commit.plan import Plan
    from ckptfs.commit.sides import Sides
    from ckptfs.stage.edit import Edit

# "look" shares the checkpoint's stage and creates nothing, "edit" holds it, "private" has one that ends with it.
Mode = Literal["look", "edit", "private"]
# With more tensors than this, the old index goes before the new one is read, and looking has to wait meanwhile.
_MOST_HELD_TWICE = 20_000


class Workspace:
    checkpoint: Checkpoint
    _paths_by_key: dict[str | None, str] | None

    def __init__(
        self,
        location: Location,
        mode: Mode,
        verify: bool = True,
        raw: bool | None = None,
        recover: bool = True,
        directory: str | None = None,
    ) -> None:
        """With `raw` None, the tree is the one that the staged edits were made in.

        `directory` is a stage to use in place of the checkpoint's own.
        """
        self.location, self.mode = location, mode
        self.hold: home.Hold | None = None
        # What became of an interrupted commit that was found.
        self.recovered: str | None = None
        # Set by one who will close it after one command.
        self.is_for_one_command = False
        self.stage = self._open_stage(directory)
        self.tensors = StagedTensors(self.stage)
        try:
            self.options = Options(verify, self._choose_raw(raw))
            self.reopen(recover)
        except BaseException:
            self.close()
            raise
        if mode == "look":
            self.stage.forbid_edits("this command only looks")

    def _open_stage(self, directory: str | None) -> Stage:
        if self.mode == "private":
            self.directory = home.private_directory()
            this = weakref.proxy(self)  # a cycle would keep the checkpoint's files open after it is dropped
            return Stage.temporary(self.directory, lambda: this._hold_private())
        self.directory = directory or home.stage_directory(self.location.name)
        take = home.Hold.exclusive if self.mode == "edit" else home.Hold.shared
        self.hold = take(self.directory, self.location.name)
        try:
            if self.mode == "edit":
                return Stage.on_disk(self.directory)
            return Stage.read_from(self.directory) if self.hold else Stage.temporary(self.directory)
        except BaseException:
            self._release(remove=False)
            raise

    def _hold_private(self) -> None:
        home.remove_abandoned_private_stages()
        self.hold = home.Hold.exclusive(self.directory, self.location.name)

    def _choose_raw(self, raw: bool | None) -> bool:
        staged_raw = bool(self.stage.setting("raw"))
        if not self.stage.is_tied():
            return bool(raw)
        if raw not in (None, staged_raw):
            how = "with" if staged_raw else "without"
            raise Refused(
                self.location.name, phrase("its edits were staged {} `--raw`", how), "Commit or discard them first"
            )
        return staged_raw

    def reopen(self, recover: bool = True, forget: bool = False) -> None:
        """Open the checkpoint as it now is on disk. Edits that have landed are forgotten; with `forget`, all."""
        stage, location = self.stage, self.location
        landed = (recover or not forget) and self._settle_commit(
            recover and (self.mode == "edit" or self._is_patching())
        )
        try:
            checkpoint = self._open_checkpoint(keeps_edits=not (forget or landed))
        except Blocked:  # nobody can read it as it is, so even a command that only looks settles it
            if not recover:
                raise
            landed = self._settle_commit(may_write=True) or landed
            checkpoint = self._open_checkpoint(keeps_edits=not (forget or landed))
        settings = {"fingerprint": checkpoint.fingerprint, "raw": self.options.raw}
        is_same = all(stage.setting(key) == value for key, value in settings.items())
        with stage.lock:
            self.checkpoint = checkpoint
            self._paths_by_key = None
            stage.ask_about_extra_state(checkpoint.has_extra_state)
            if forget or landed or not (is_same or stage.is_tied()):
                stage.start_over(checkpoint.tensors, checkpoint.naming, **self.identity())
            else:
                stage.attach(checkpoint.tensors, checkpoint.naming, None if is_same else changed_message(location.name))
            self._follow_freezes()

    def forget_committed(self, is_sound: bool) -> None:
        """After a commit in place. `is_sound` is whether the checkpoint had nothing that a notice would tell of.

        Opening it again can take as long as the commit did, so that is left out where nothing would come of it.
        """
        if self.is_for_one_command and is_sound and not self.stage.outlasts_commit():
            self._close_checkpoint()
        elif self.mode == "edit" and len(self.checkpoint.tensors) > _MOST_HELD_TWICE:
            self._reopen_in_its_room()
        else:
            self.reopen(recover=False, forget=True)

    def _close_checkpoint(self) -> None:
        self._paths_by_key = None
        self._swap_in(ClosedCheckpoint(self.checkpoint))
        self.stage.start_over({}, self.checkpoint.naming, **self.identity())

    def _reopen_in_its_room(self) -> None:
        """The lock is held throughout, so nobody sees a tree without tensors unless opening fails."""
        old = weakref.ref(self.checkpoint)
        with self.stage.lock:
            try:
                self._close_checkpoint()
                if old():
                    gc.collect()  # a parsed index may have cycles
                self.reopen(recover=False, forget=True)
            except BaseException:
                if isinstance(closed := self.checkpoint, ClosedCheckpoint):
                    self.stage.attach({}, closed.naming, closed.reason)
                raise

    @property
    def is_outdated(self) -> bool:
        """Whether it has committed, and has not opened the result."""
        return isinstance(self.checkpoint, ClosedCheckpoint)

    def require_opened(self) -> None:
        """A checkpoint that could not be opened after its commit must not pass for an empty one."""
        if isinstance(closed := self.checkpoint, ClosedCheckpoint) and self.stage.stale:
            raise Stale(closed.reason)

    def _open_checkpoint(self, keeps_edits: bool) -> Checkpoint:
        """If the edits were staged by a release that listed other tensors for this file, it is listed that way."""
        stage, options = self.stage, self.options._replace(first_listing=False)
        checkpoint = formats.open_checkpoint(self.location, options)
        if (
            keeps_edits
            and stage.has_tensor_work()
            and checkpoint.needs_first_listing(stage.setting("fingerprint") or "")
        ):
            options = options._replace(first_listing=True)
            checkpoint = formats.open_checkpoint(self.location, options)
        self.options = options
        return checkpoint

    def _follow_freezes(self) -> None:
        """A tensor that was frozen under a former path stays frozen."""
        lost = [path for path in self.stage.frozen if path not in self.checkpoint.tensors]
        former = self.checkpoint.former_paths() if lost and not self.stage.read_only else {}
        if moved := [path for path in lost if path in former]:
            self.stage.set_frozen((former[path] for path in moved), True)
            self.stage.set_frozen(moved, False)

    def identity(self) -> dict[str, object]:
        """The settings that tie a stage to the checkpoint as it was opened."""
        return {
            "checkpoint": self.location.name,
            "anchor": self.location.path(self.location.anchor),
            "fingerprint": self.checkpoint.fingerprint,
            "raw": self.options.raw,
        }

    def _is_patching(self) -> bool:
        """Whether this stage's commit is an unfinished patch, which may have changed a file's time and nothing else."""
        if not self.stage.committing:
            return False
        from ckptfs.commit.record import patch_phase

        return patch_phase(self.location) is not None

    def _settle_commit(self, may_write: bool) -> bool:
        """Whether a commit of this stage has passed its commit point."""
        if storage.is_remote(self.location.directory) or not (may_write or self.stage.committing):
            return False
        from ckptfs.commit.record import has_switched
        from ckptfs.commit.recover import recover, sync_directories

        landed = has_switched(self.location, self.stage.committing)
        if may_write and os.access(self.location.directory, os.W_OK):
            self.recovered = recover(self.location, make_durable=landed) or self.recovered
        elif landed and self.mode == "edit":  # the stage is about to forget these edits
            sync_directories(self.location, [self.location.anchor])
        if self.stage.committing and not landed:
            self.stage.set_committing([])
        return landed

    @contextmanager
    def verifying(self) -> Iterator[None]:
        """Within it, checksums are checked even if it was opened not to."""
        unchecked = self.checkpoint
        if self.options.verify:
            yield
            return
        checked = self._swap_in(formats.open_checkpoint(self.location, self.options._replace(verify=True)))
        try:
            require_current(unchecked)
            yield
        finally:
            if self.checkpoint is checked:
                self._swap_in(unchecked)

    def _swap_in(self, checkpoint: Checkpoint) -> Checkpoint:
        with self.stage.lock:
            self.checkpoint = checkpoint
            self.stage.ask_about_extra_state(checkpoint.has_extra_state)
            self.stage.attach(checkpoint.tensors, checkpoint.naming, self.stage.stale)
        return checkpoint

    def fork(self) -> "Workspace":
        """This workspace as it now is, for looking at while the stage is edited. Do not close it."""
        fork = copy.copy(self)
        fork.stage = self.stage.fork()
        fork.mode, fork.hold, fork.tensors = "look", None, StagedTensors(fork.stage)
        return fork

    def files_in_use(self) -> list[storage.File]:
        return [*self.checkpoint.files, *links.linked_files()]

    def is_current(self) -> bool:
        return self.checkpoint.is_current()

    def has_edits(self) -> bool:
        return has_edits(self.stage)

    def orphans_of_run(self) -> list[StageSummary]:
        """If this step was picked from a directory: the stages with edits on steps that are gone from it."""
        orphans = _orphans_at(self.location.picked_from) if self.location.picked_from else []
        return [orphan for orphan in orphans if orphan.checkpoint != self.location.name]

    def orphan_notices(self, looking_around: bool = True) -> list[str]:
        """A notice of edits whose checkpoint is gone, if it was a step of this run.

        With `looking_around`, and nothing staged here, a checkpoint that was beside this one counts too.
        """
        orphans = self.orphans_of_run()
        if looking_around and not (orphans or self.stage.count_edits()):
            orphans = self._orphans_nearby()
        return [describe_orphans(orphans)] if orphans else []

    def _orphans_nearby(self) -> list[StageSummary]:
        """The stages with edits on a checkpoint that is gone, and was this one, beside it, or a step of its run."""
        directory, run = _two_parents(self.location.name)

        def is_near(other: str) -> bool:
            is_namesake = posixpath.basename(other) == posixpath.basename(self.location.name)
            return posixpath.dirname(other) == directory or (is_namesake and _two_parents(other)[1] == run)

        return [
            summary
            for summary in _stages_with_edits(but=self.location.name)
            if summary.checkpoint != self.location.name
            and (summary.fingerprint == self.checkpoint.fingerprint or is_near(summary.checkpoint or ""))
            and summary.is_gone()
        ]

    def plan(self, dtypes: DtypeChoice = None) -> "Plan":
        from ckptfs.commit.plan import make_plan

        return make_plan(self.checkpoint, self.stage, dtypes)

    def edit(self) -> "Edit":
        from ckptfs.stage.edit import Edit

        return Edit(self.stage)

    def sides(self) -> "Sides":
        """The side files and metadata as they now are, staged edits included."""
        from ckptfs.commit.sides import Sides

        with self.stage.lock:
            return Sides(self.checkpoint, self.stage)

    def key_of(self, path: str) -> str:
        """The key that the tensor at `path` has, or will have once committed."""
        stored = self.checkpoint.tensors.get(path)
        return stored.key if stored and stored.key is not None else self.checkpoint.key_for(path)

    def origin_of(self, path: str) -> str | None:
        """The path in the checkpoint of the tensor that is now at `path`; None for a new one."""
        if path in self.checkpoint.tensors:
            return path
        origin = self.stage.origin_of(path)
        return origin if origin in self.checkpoint.tensors else None

    def find(self, name: str) -> str | None:
        """The path of the tensor that a path, file name, stored key, former path or the program's own name names."""
        if found := patterns.find(self.tensors, name):
            return found
        if self._paths_by_key is None:
            self._paths_by_key = {tensor.key: path for path, tensor in self.checkpoint.tensors.items()}
        by_key = self._paths_by_key.get(name)
        if by_key and by_key in self.tensors:
            return by_key
        if found := patterns.find(self.tensors, self.as_path(name)):
            return found
        former = self.checkpoint.former_paths()
        old = patterns.find(former, self.as_path(name))
        return former[old] if old and former[old] in self.tensors else Names(self.checkpoint, self.stage).find(name)

    def as_path(self, name: str) -> str:
        """Where keys are split at dots, no path has one. So `layers.0` can only mean `layers/0`."""
        if self.checkpoint.naming.separator != ".":
            return name
        return name.removesuffix(SUFFIX).replace(".", "/") + SUFFIX * name.endswith(SUFFIX)

    def resolve(self, name: str) -> str:
        if (path := self.find(name)) is None:
            raise patterns.not_found(self._known_as(), name)
        return path

    def select(self, pattern: str | None) -> list[str]:
        """The paths that a tensor's name, a scope or a glob matches, which must be some. None is all."""
        if pattern is None:
            return list(self.tensors)
        if paths := patterns.matching(self.tensors, self.as_path(pattern)) or list(filter(None, [self.find(pattern)])):
            return paths
        former = self.checkpoint.former_paths()
        if paths := [
            former[old] for old in patterns.matching(former, self.as_path(pattern)) if former[old] in self.tensors
        ]:
            return paths
        names = Names(self.checkpoint, self.stage)
        if paths := patterns.under(self.tensors, scope) if (scope := names.scope(pattern)) else names.matching(pattern):
            return paths
        raise patterns.not_found(self._known_as(), pattern, "matches no tensor")

    def _known_as(self) -> list[str]:
        return [*self.tensors, *Names(self.checkpoint, self.stage).by_name]

    def close(self) -> None:
        is_kept = self.mode == "edit" and not self.stage.is_empty()
        try:
            self.stage.close(keep=is_kept)
        finally:
            self._release(remove=self.mode != "look" and not is_kept)

    def _release(self, remove: bool) -> None:
        if self.hold:
            self.hold.release(remove)
            self.hold = None

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failing disk must not replace the first error, which says what became of the edits.
        with suppress(CkptfsError, OSError) if kind else nullcontext():
            self.close()


def locate(path: str) -> Location:
    """The checkpoint that `path` names. A directory means its latest step, unless that would hide staged edits."""
    path = storage.name_of(path)
    storage.look_afresh(path)
    try:
        location = formats.locate(path)
    except (NotFound, UsageError) as error:
        if orphans := _orphans_at(storage.absolute(path)) if path else []:
            raise type(error)(error, hint=describe_orphans(orphans)) from None
        raise
    directory = storage.absolute(path)
    if location.picked_from is None and location.name.startswith(directory + "/") and _orphans_at(directory):
        location = replace(location, picked_from=directory)  # the one step that is left of a run
    for summary in _stages_with_edits(but=location.name) if location.picked_from is not None else ():
        name = summary.checkpoint or location.name
        is_sibling = name != location.name and _run_of(name, location) == _run_of(location.name, location)
        if is_sibling and storage.stat(summary.anchor or name) and is_staged_upon(name):
            raise Refused(
                path,
                f"its latest step is {location.name_in_run}, but edits are staged on {name}",
                "Name the step that you mean",
            )
    _refuse_hiding_edited_part(path, location)
    return location


def _refuse_hiding_edited_part(path: str, location: Location) -> None:
    """A shard or a component that is named alone has a stage of its own, which the whole would not show."""
    if not location.anchor.endswith(".json"):
        return
    names = (summary.checkpoint or "" for summary in _stages_with_edits(but=location.name))
    inner = [name for name in names if name.startswith(location.directory + "/") and name != location.name]
    if inner and not is_staged_upon(location.name):
        own = {file.path for file in formats.open_checkpoint(location).files}
        if part := next((name for name in inner if name in own and is_staged_upon(name)), None):
            raise Refused(
                path, f"edits are staged on its part {part}", "First commit or discard those, naming that file"
            )


def _stages_with_edits(but: str | None = None) -> list[StageSummary]:
    return [summary for summary in inventory.summaries(but) if summary.entries]


def _orphans_at(path: str) -> list[StageSummary]:
    """The stages with edits whose checkpoint is gone, and was `path` or a step in that directory."""
    return [
        summary
        for summary in _stages_with_edits()
        if summary.anchor
        and path in (summary.anchor, summary.checkpoint, *_two_parents(summary.checkpoint or ""))
        and not storage.stat(summary.anchor)
    ]


def _two_parents(name: str) -> tuple[str, str]:
    return posixpath.dirname(name), posixpath.dirname(posixpath.dirname(name))


def describe_orphans(orphans: Sequence[StageSummary]) -> str:
    stage = orphans[0].id if len(orphans) == 1 else "ID"
    return Message(
        f"Edits are staged on {some(str(orphan.checkpoint) for orphan in orphans)}, which "
        f"{'is' if len(orphans) == 1 else 'are'} gone",
        hint=phrase(
            "Carry them over with: `ckptfs stages --rebase {} --to CHECKPOINT`, or give them up with: `ckptfs "
            "stages --drop {}`",
            stage,
            stage,
        ),
    )


def _run_of(name: str, latest: Location) -> str:
    """The directory that `name` is a step of, if it is laid out as `latest` is."""
    return name.rsplit("/", latest.name_in_run.count("/") + 1)[0]


def is_staged_upon(checkpoint: str) -> bool:
    directory = home.stage_directory(checkpoint)
    if not os.path.isdir(directory):
        return False
    if home.mounted_at(directory):
        return inventory.summarise(directory).entries > 0
    with Workspace(formats.locate(checkpoint), "look") as workspace:
        return workspace.has_edits()


class AfterCommit(NamedTuple):
    tensors: dict[str, Tensor]
    # The path in the checkpoint of each tensor that moves.
    origins: dict[str, str]
    # Where the stage has each tensor that only the format moves.
    followers: dict[str, str]


def after_commit(workspace: Workspace) -> AfterCommit:
    if workspace.stage.stale:
        raise Stale(workspace.stage.stale)
    plan = workspace.plan()
    origins = {change.path: change.origin or "" for change in plan.changes if change.op == "renamed"}
    staged = {change.origin: change.path for change in plan.net.changes}
    followers = {path: staged.get(old, old) for path, old in origins.items() if path not in workspace.tensors}
    return AfterCommit(apply(workspace.checkpoint.tensors, plan.changes), origins, followers)
