"""The option that narrows a pattern by role. Pass its value, `roles`, to `analysis.roles.select`."""

import click

from ckptfs.analysis.roles import ROLES

role_option = click.option(
    "--role", "roles", type=click.Choice(ROLES), multiple=True, help="Only tensors of this role. May be repeated."
)
