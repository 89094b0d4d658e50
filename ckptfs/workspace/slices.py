"""Names that end in a slice, such as `embedding[:10]`."""

from contextlib import suppress

from ckptfs.errors import NotFound
from ckptfs.workspace import Workspace
from ckptfs.workspace.selection import split_slice


def as_slice(workspace: Workspace, name: str) -> tuple[str, str] | None:
    """The path and the slice, for a verb that takes scopes or globs too. What `name` matches as one of those wins."""
    if not name.endswith("]"):
        return None
    with suppress(NotFound):
        workspace.select(name)
        return None
    return split_slice(workspace, name)
