"""`commit --update-meta`: a plan that also rewrites the graph beside the checkpoint."""

from dataclasses import replace

from ckptfs.commit.plan import Plan
from ckptfs.commit.sides import SideChange, Sides, version_of
from ckptfs.errors import Refused
from ckptfs.messages import phrase
from ckptfs.tensors.ranges import Memory


def with_updated_graph(plan: Plan) -> Plan:
    """The new graph is a side file of the plan, so it switches together with the tensors."""
    sides = plan.sides
    if edited := [name for name in sides.checkpoint.graphs() if name in sides.files]:
        raise Refused(edited[0], "has a staged edit", phrase("Discard that, or commit without `--update-meta`"))
    stored = {name: Sides(sides.checkpoint).stored_file(name) for name in sides.checkpoint.graphs()}
    originals = {name: version_of(data) for name, data in stored.items()}
    name, data, warnings = sides.checkpoint.updated_graph(plan.changes)
    if data is not None:
        old = stored[name]
        sides = replace(
            sides,
            changes=[*sides.changes, SideChange(name, old.size if old else 0, len(data), is_file=True)],
            files=sides.files | {name: Memory(data)},
            originals=sides.originals | originals,
        )
    others = [warning for warning in plan.warnings if warning not in plan.stale_graphs]
    return replace(plan, sides=sides, warnings=[*others, *warnings], stale_graphs=())


def without_stale_graphs(plan: Plan) -> Plan:
    """For a new checkpoint, which gets no graph that would not restore it."""
    if not plan.stale_graphs:
        return plan
    left = phrase(
        "not carried over: {}, which would not restore the new checkpoint. For renames and deletions, add "
        "`--update-meta`",
        ", ".join(plan.sides.checkpoint.graphs()),
    )
    return replace(plan, warnings=[left if warning in plan.stale_graphs else warning for warning in plan.warnings])
