"""Which variable optimizer state belongs to, where its name does not tell."""

from ckptfs.workspace import Workspace


def owners(workspace: Workspace) -> dict[str, str]:
    """As `Checkpoint.owners`, by the paths that the tensors are staged at."""
    if not (stored := workspace.checkpoint.owners()):
        return {}
    now = {workspace.origin_of(path): path for path in workspace.tensors}
    return {now[state]: now[variable] for state, variable in stored.items() if state in now and variable in now}
