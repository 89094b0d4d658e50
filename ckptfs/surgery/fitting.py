"""Making a checkpoint restore into the model that a reference checkpoint was saved from."""

from dataclasses import dataclass

from ckptfs.analysis.fitting import Misfit, misfit
from ckptfs.analysis.outcome import outcome
from ckptfs.analysis.roles import Roles
from ckptfs.analysis.scan import is_numeric
from ckptfs.surgery.casting import count_losses, underflow_warnings
from ckptfs.surgery.grafting import translated
from ckptfs.surgery.operation import Operation
from ckptfs.tensors.convert import converted
from ckptfs.tensors.tensor import Tensor
from ckptfs.workspace import Workspace


@dataclass(frozen=True)
class Remedies:
    rename: bool = False
    init: bool = False
    prune: bool = False


class Fitting:
    """It compares the reference with what a commit would leave."""

    def __init__(self, workspace: Workspace, reference: Workspace) -> None:
        self._workspace = workspace
        self.have, _, self._followers = outcome(workspace)
        theirs, ours = reference.checkpoint, workspace.checkpoint
        here = {path: translated(path, theirs.naming, ours.naming) for path in theirs.tensors}
        self.want = {here[path]: tensor for path, tensor in theirs.tensors.items()}
        variable_of = {here[slot]: here[variable] for slot, variable in _variables_of_slots(reference).items()}
        own = _variables_of_slots(workspace)
        variable_of |= {path: own[staged] for path in self.have if (staged := self._staged(path)) in own}
        # State that is no variable, such as a lookup table, is empty in a fresh checkpoint.
        stretchy = {here[path] for path in here if theirs.role(path) == "other"}
        self.misfit: Misfit = misfit(self.have, self.want, variable_of, stretchy)
        self._before_rename = {new: old for old, new in self.misfit.renames.items()}
        # Of the values that `operation` has converted.
        self.warnings: list[str] = []

    def is_convertible(self, path: str) -> bool:
        """Whether a mismatched tensor can keep its values."""
        have, want = self.misfit.mismatched[path], self.want[path]
        return have.shape == want.shape and is_numeric(have) and is_numeric(want)

    def operation(self, remedies: Remedies) -> Operation:
        found = self.misfit
        moves = {self._staged(old): new for old, new in found.renames.items()} if remedies.rename else {}
        removals = [self._staged(path) for path in found.leftover] if remedies.prune else []
        writes = self._values(set() if remedies.rename else set(found.renames.values())) if remedies.init else {}
        # A slot that was to follow its variable has to be there before it can be given a value.
        moves |= {self._followers[path]: path for path in writes if path in self._followers}
        return Operation(self._workspace, removals, moves, writes=writes, retype=True)

    def _values(self, absent: set[str]) -> dict[str, Tensor]:
        mismatched = {path: tensor for path, tensor in self.misfit.mismatched.items() if path not in absent}
        kept = {path: tensor for path, tensor in mismatched.items() if self.is_convertible(path)}
        dtypes = {path: self.want[path].dtype for path in kept}
        losses = count_losses(kept, dtypes, "Write values that fit, or remove it to take the reference's")
        staged = {self._staged(self._before_rename.get(path, path)): lost for path, lost in losses.items()}
        self.warnings += underflow_warnings(self._workspace, staged)
        fresh = (path for path in (*self.misfit.missing, *mismatched) if path not in kept)
        values = {path: self.want[path] for path in fresh if self.want[path].dtype.kind != "opaque"}
        return values | {path: converted(tensor, dtypes[path]) for path, tensor in kept.items()}

    def _staged(self, path: str) -> str:
        return self._followers.get(path, path)


def _variables_of_slots(workspace: Workspace) -> dict[str, str]:
    slots_of = Roles(workspace).slots_of
    return {slot: variable for variable in workspace.tensors for slot in slots_of(variable)}
