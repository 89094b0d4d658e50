"""The table of verbs. A verb's module is imported only when it is used."""

import importlib
from collections.abc import Iterable

from ckptfs.commands.verb import Verb
from ckptfs.errors import UsageError

# Heading in the help -> name -> module:attribute.
SECTIONS = {
    "Look": {
        "ls": "listing:ls",
        "tensors": "listing:tensors",
        "shape": "listing:shape",
        "cat": "cat:cat",
        "info": "info:info",
        "parameters": "info:parameters",
    },
    "Edit": {
        "mv": "mv_cp_rm:mv",
        "cp": "mv_cp_rm:cp",
        "rm": "mv_cp_rm:rm",
        "rename": "mv_cp_rm:rename",
        "load": "values:load",
        "save": "values:save",
        "zero": "values:zero",
        "set": "values:set_value",
        "edit": "values:edit",
    },
    "Guard": {
        "snapshot": "snapshot_freeze:snapshot",
        "restore": "snapshot_freeze:restore",
        "snapshots": "snapshot_freeze:snapshots",
        "freeze": "snapshot_freeze:freeze",
        "thaw": "snapshot_freeze:thaw",
    },
    "Inspect": {
        "stats": "stats:stats",
        "plot": "plot:plot",
        "diff": "diff:diff",
        "check": "check:check",
        "fit": "fit:fit",
    },
    "Operate": {
        "strip": "strip_promote_ema:strip",
        "promote-ema": "strip_promote_ema:promote_ema",
        "cast": "cast:cast",
        "resize": "resize:resize",
        "graft": "graft:graft",
    },
    "Stage and commit": {
        "status": "status:status",
        "mutations": "status:status",
        "commit": "commit:commit",
        "rollback": "rollback:rollback",
        "undo": "undo_discard:undo",
        "discard": "undo_discard:discard",
        "convert": "convert:convert",
        "stages": "stages:stages",
    },
    "Training runs": {
        "steps": "steps:steps",
        "average": "average:average",
        "gc": "gc_repair:gc",
        "repair": "gc_repair:repair",
    },
}
VERBS = {name: place for section in SECTIONS.values() for name, place in section.items()}

# Sent by the shell, and never typed.
_INTERNAL = {name: f"savepoint:{name}" for name in ("savepoint", "release", "rewind")}


def find_verb(name: str, internal: bool = False) -> Verb:
    place = VERBS.get(name) or (_INTERNAL.get(name) if internal else None)
    if place is None:
        raise no_such_command(name, VERBS, f"The commands are: {', '.join(verbs_with_target())}")
    module, attribute = place.split(":")
    found: Verb = getattr(importlib.import_module(f"ckptfs.commands.{module}"), attribute)
    return found


def verbs_with_target() -> list[str]:
    """Those that the shell and the control file take."""
    return [name for name in VERBS if find_verb(name).takes_target]


def no_such_command(name: str, known: Iterable[str], way_out: str) -> UsageError:
    import difflib

    close = difflib.get_close_matches(name, list(known), 1)
    return UsageError(f"{name}: no such command. {f'Did you mean {close[0]}?' if close else way_out}")
