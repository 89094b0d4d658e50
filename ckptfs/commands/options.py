"""The parameters with which verbs choose tensors, by role and by pattern. Their values are for `selection.select`."""

from collections.abc import Callable
from typing import Any

import click

from ckptfs.commands.verb import TREE_PATH, Data
from ckptfs.workspace.roles import ROLES

role_option = click.option(
    "--role", "roles", type=click.Choice(ROLES), multiple=True, help="Only tensors of this role. May be repeated."
)


def _here_if_by_role(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    if value not in (None, ()):
        return value
    if not (ctx.params.get("roles") or ctx.resilient_parsing):
        raise click.MissingParameter(ctx=ctx, param=param)
    here = TREE_PATH.convert(".", param, ctx)
    return here if param.nargs == 1 else (here,)


def pattern_argument(name: str, **settings: Any) -> Callable[[Callable[..., Data]], Callable[..., Data]]:
    """For a verb that must never mean everything by accident: the pattern may be left out only with --role."""
    return click.argument(name, required=False, type=TREE_PATH, callback=_here_if_by_role, **settings)
