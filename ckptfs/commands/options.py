"""The parameters with which verbs choose tensors, by role and by pattern. Their values are for `selection.select`."""

from collections.abc import Callable
from typing import Any

import click

from ckptfs.commands.verb import TREE_PATH, Data
from ckptfs.workspace.roles import ROLES
from ckptfs.workspace.selection import EXCLUDE, TRAINABLE, only_roles


def _note_trainable(ctx: click.Context, _: click.Parameter, is_given: bool) -> None:
    ctx.meta[TRAINABLE] = is_given


def _note_excluded(ctx: click.Context, _: click.Parameter, patterns: tuple[str, ...]) -> None:
    ctx.meta[EXCLUDE] = patterns


def _with_others(ctx: click.Context, _: click.Parameter, roles: tuple[str, ...]) -> tuple[str, ...]:
    roles = (*roles, *(EXCLUDE + pattern for pattern in ctx.meta.get(EXCLUDE) or ()))
    return (*roles, TRAINABLE) if ctx.meta.get(TRAINABLE) else roles


def role_option(run: Callable[..., Data]) -> Callable[..., Data]:
    """`--role`, `--trainable` and `--exclude`, which all arrive in `roles`."""
    exclude = click.option(
        "--exclude",
        type=TREE_PATH,
        metavar="PATTERN",
        multiple=True,
        is_eager=True,
        expose_value=False,
        callback=_note_excluded,
        help="Leave out the tensors that match. May be repeated.",
    )
    trainable = click.option(
        "--trainable",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_note_trainable,
        help="Only weights that training changes: no BatchNorm statistics or seed state.",
    )
    role = click.option(
        "--role",
        "roles",
        type=click.Choice(ROLES),
        multiple=True,
        callback=_with_others,
        help="Only tensors of this role. May be repeated.",
    )
    return role(trainable(exclude(run)))


def _here_if_by_role(ctx: click.Context, param: click.Parameter, value: Any) -> Any:
    if value not in (None, ()):
        return value
    if not (only_roles(ctx.params.get("roles") or ()) or ctx.meta.get(TRAINABLE) or ctx.resilient_parsing):
        raise click.MissingParameter(ctx=ctx, param=param)
    here = TREE_PATH.convert(".", param, ctx)
    return here if param.nargs == 1 else (here,)


def pattern_argument(name: str, **settings: Any) -> Callable[[Callable[..., Data]], Callable[..., Data]]:
    """For a verb that must never mean everything by accident: only --role or --trainable stands in for it."""
    return click.argument(name, required=False, type=TREE_PATH, callback=_here_if_by_role, **settings)
