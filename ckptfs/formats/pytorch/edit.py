"""Applying a change set to the pickled object."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from ckptfs.formats.pytorch.contents import Contents
from ckptfs.formats.pytorch.drafts import VACANT, Draft, Drafts
from ckptfs.formats.pytorch.modules import follow_modules, lacking_state, uncopied_state
from ckptfs.formats.pytorch.nodes import Call, Global, Value
from ckptfs.formats.pytorch.placement import Placer, Spot, Unplaceable
from ckptfs.formats.pytorch.sharing import Sharing
from ckptfs.formats.pytorch.styles import body, is_optimizer_state
from ckptfs.formats.pytorch.succession import Succession
from ckptfs.formats.pytorch.tree import STATE, Branch, Leaf, Mode, Tree, is_module, lineage
from ckptfs.messages import Message
from ckptfs.tensors.changes import Change
from ckptfs.tensors.paths import scopes_of
from ckptfs.text import some

# Modules that are nothing but their children, and work with one fewer.
_CONTAINERS = [Global("torch.nn.modules.container", name) for name in ("Sequential", "ModuleList", "ModuleDict")]


class Edit:
    """Changes applied to a pickled object. `document` is the result, unless there are `refusals`."""

    def __init__(self, contents: Contents, changes: Sequence[Change], sharing: Sharing) -> None:
        self.refusals: list[str] = []
        self.warnings: list[str] = []
        self._contents, self._tree, self._changes = contents, contents.tree, changes
        self._drafts = Drafts(self._tree)
        self._placer = Placer(self._drafts)
        self._calls = {change.path: sharing.call_for(change) for change in changes if change.value}
        # The key of each tensor that comes to a new path.
        self._arrivals = {c.path: self._tree.naming.key_of(c.path) for c in changes if c.op in ("added", "renamed")}
        self._moves: list[tuple[Leaf | Branch, Spot]] = []
        # Where tensors have gone that are not from this file.
        self._newcomers: list[Spot] = []
        # The tensors that leave their entries, and how many leave each branch.
        self._leaving = {c.origin: c for c in changes if c.origin is not None and c.op != "modified"}
        self._losses: Counter[Branch] = Counter()
        # The new key of each container that moves.
        self._new_keys: dict[Branch, str] = {}
        self._dropped_objects: list[Branch] = []
        displaced = dict(sharing.displaced())
        for path, value in displaced.items():
            self._set(self._tree.leaves[path], value)
        self._take_out()
        self._move_containers()
        self._drop_objects()
        self._drop_emptied()
        self._put_in()

        def call_at(path: str) -> Value:
            return self._calls.get(path) or displaced.get(path) or self._tree.leaves[path].value

        succession = Succession(contents, self._drafts, changes, self._home, call_at)
        self.warnings += succession.warnings
        if self._leaving or self._moves:
            self.warnings += follow_modules(self._drafts, succession.without_strays(self._moves))
        succession.finish()
        self.warnings += lacking_state(self._newcomers) + uncopied_state(self._moves)
        if self._leaving or self._moves:
            self._drop_emptied()
            self._check_gaps()
        # A tensor that only moves is at no more places than before, unless its container is shown at several.
        stay_single = sharing.only_moves and max(self._tree.places.values(), default=1) == 1
        calls = [] if stay_single else [*self._calls.values(), *displaced.values()]
        self.document = self._drafts.document(calls)
        self.document.replaced |= sharing.successors(self._calls)
        # `check_paths` needs as much memory again.
        del self._drafts, self._placer, self._moves, self._newcomers, self._calls

    def check_paths(self) -> None:
        """Name the result as the next reader will: the separator, for one, depends on all the keys."""
        if self.refusals or all(change.op == "modified" for change in self._changes):
            return
        if self._tree.is_lone:
            self.warnings.append("the file holds a bare tensor now, and will hold a dict")
        after = Tree(self.document, self._tree.raw, self._tree.first_listing).leaves
        self.refusals += [
            Message(path, "among this file's other keys, its key would be read as another path", "Choose another name")
            for path in self._arrivals
            if path not in after
        ]
        shifted = [path for path in self._tree.leaves if path not in after and path not in self._leaving]
        if shifted and not self.refusals:
            self.warnings.append(f"{some(shifted)}: will keep the same key, but be shown at another path")
        unknown = (path for path in after if path not in self._tree.leaves and path not in self._arrivals)
        if self._dropped_objects and not shifted and (kept := list(unknown)):
            self.warnings.append(f"{some(kept)}: will appear, because the file refers to a removed object there too")

    def _set(self, place: Leaf | Branch, value: Value) -> None:
        assert place.parent is not None
        self._drafts.of(place.parent).values[place.index] = value

    def _take_out(self) -> None:
        for change in self._changes:
            if change.origin is not None:
                leaf = self._tree.leaves[change.origin]
                self._set(leaf, self._calls[change.path] if change.op == "modified" else VACANT)
        for parent, count in Counter(self._tree.leaves[path].parent for path in self._leaving).items():
            self._losses.update(dict.fromkeys((parent, *lineage(parent)), count))

    def _move_containers(self) -> None:
        """A renamed directory takes along all that is not a tensor: an optimizer's param_groups, say."""
        waiting = sorted(self._container_moves(), key=lambda move: len(move[0].prefix))
        for _ in range(2):  # one may be waiting for another's name
            waiting = [(branch, key) for branch, key in waiting if not self._move_container(branch, key)]

    def _container_moves(self) -> Iterator[tuple[Branch, str]]:
        separator = self._tree.separator
        votes: dict[Branch, Counter[str]] = defaultdict(Counter)
        emptied = {branch for branch, lost in self._losses.items() if branch.label is not None and lost == branch.count}
        for origin, change in self._leaving.items() if emptied else ():
            if change.op != "renamed":
                continue
            leaf, key = self._tree.leaves[origin], self._arrivals[change.path]
            for branch in lineage(leaf):
                if branch in emptied and key.endswith(ending := separator + leaf.key[len(branch.prefix) :]):
                    votes[branch][key.removesuffix(ending)] += 1
        for branch, keys in votes.items():
            key = keys.most_common(1)[0][0]
            if not (key + separator).startswith(branch.prefix):
                yield branch, key

    def _move_container(self, branch: Branch, key: str) -> bool:
        if self._placer.is_container(key):
            return False
        draft = self._drafts.of(branch)
        self._set(branch, VACANT)
        try:
            self._moves.append((branch, self._placer.place(key, draft, branch)))
        except Unplaceable:
            self._set(branch, draft)
            return False
        self._new_keys[branch] = key
        return True

    @cached_property
    def _wanted(self) -> set[str]:
        """The prefixes of the containers that tensors arrive in."""
        return {self._tree.naming.key_of(scope) + self._tree.separator for scope in scopes_of(self._arrivals)}

    def _prefix_after(self, branch: Branch) -> str:
        moved = next((up for up in (branch, *lineage(branch)) if up in self._new_keys), None)
        if moved is None:
            return branch.prefix
        return self._new_keys[moved] + self._tree.separator + branch.prefix[len(moved.prefix) :]

    def _home(self, branch: Branch) -> Spot | None:
        return Spot(self._drafts.of(branch), "") if self._prefix_after(branch) == branch.prefix else None

    def _drop_objects(self) -> None:
        """A pickled module or optimizer goes with the last of its tensors: its shell would load, and then fail."""
        bereft = {
            branch
            for branch, lost in self._losses.items()
            if lost == branch.count and branch.label is not None and branch not in self._new_keys
            if (is_module(branch) or _is_pickled_optimizer(branch)) and self._prefix_after(branch) not in self._wanted
        }
        for branch in filter(bereft.__contains__, self._losses):
            assert branch.parent is not None
            if branch.mode is Mode.SEALED or not bereft.isdisjoint(lineage(branch)):
                continue
            self._set(branch, VACANT)
            self._dropped_objects.append(branch)
            owner = next((up.value for up in lineage(branch) if is_module(up)), None)
            if owner and branch.parent.mode is Mode.FIXED and owner.operands[0] in _CONTAINERS:
                self._drafts.of(branch.parent).closes_gaps = True
        if self._dropped_objects:
            paths = [self._tree.naming.path_of(b.prefix[: -len(self._tree.separator)]) for b in self._dropped_objects]
            self.warnings.append(f"{some(paths)}: no tensor is left in this pickled object, so all of it will go")

    def _drop_emptied(self) -> None:
        """Remove the containers that the edit leaves with no purpose."""
        moved = self._new_keys.keys()
        for draft in reversed(self._drafts.reachable()):
            for index, inner in enumerate(draft.values if draft.has_containers else ()):
                branch = inner.branch if isinstance(inner, Draft) else None
                if not branch or branch.label is None or draft.mode is not Mode.FREE:
                    continue
                is_bereft = 0 < branch.count == self._losses[branch]
                if not is_bereft or not moved.isdisjoint((branch, *lineage(branch))) or branch.prefix in self._wanted:
                    continue
                if self._is_spent(branch, inner):
                    draft.values[index] = VACANT

    def _is_spent(self, branch: Branch, draft: Draft) -> bool:
        """Whether a container whose tensors have all gone should go too."""
        if is_optimizer_state(branch):
            return False  # an optimizer loads an empty state, but not a missing one
        if branch.parent and is_optimizer_state(branch.parent):
            return True  # nor one that has only a step count left
        parts = self._drafts.parts(draft)
        if any(part.mode is Mode.SEALED for part in parts):
            return True
        if (draft.kind is Call and body(branch) is branch) or any(up.mode is Mode.FIXED for up in lineage(branch)):
            return False  # it is an object, or part of one
        return all(value is VACANT for value in parts[0].values)

    def _put_in(self) -> None:
        arrivals, split = [], {}
        for change in self._changes:
            if change.op in ("added", "renamed") and change.value:
                source = self._contents.path_of(change.value) if change.origin is None else change.origin
                origin = None if source is None else self._tree.leaves[source]
                arrivals.append((change, key := self._arrivals[change.path], origin))
                if origin:
                    self._placer.expect(key, origin)
        for change, key, origin in arrivals:
            try:
                spot = self._placer.place(key, self._calls[change.path], None if change.origin is None else origin)
            except Unplaceable as reason:
                self.refusals.append(Message(change.path, reason))
                continue
            if origin is None:
                self._newcomers.append(spot)
            else:
                self._moves.append((origin, spot))
                if spot.draft.branch is None and spot.label != origin.label and self._tree.separator in origin.label:
                    split[change.path] = spot.label
        if split:
            self.warnings.append(
                f"{some(split)}: a commit will put this in a new dict, under a key such as "
                f"{next(iter(split.values()))}. Only convert gives one dict with the whole path as the key"
            )

    def _check_gaps(self) -> None:
        ends, nones = {draft: draft.end() for draft in self._drafts.reachable()}, []
        for path in self._leaving:
            leaf = self._tree.leaves[path]
            draft = self._drafts.of(leaf.parent)
            if draft not in ends or draft.values[leaf.index] is not VACANT:
                continue
            if draft.mode is Mode.SEALED:
                self.refusals.append(
                    Message(
                        path,
                        "a pickled object is made from it",
                        "Put it back, or move or remove that object's whole directory",
                    )
                )
            elif not draft.is_open_dict and leaf.index < ends[draft]:
                nones.append(path)
        if nones:
            self.warnings.append(f"{some(nones)}: None will take its place in the list, tuple or object that holds it")


def _is_pickled_optimizer(branch: Branch) -> bool:
    state = branch.children.get(STATE)
    return isinstance(state, Branch) and state.is_optimizer
