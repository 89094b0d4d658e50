"""The table of verbs. A verb's module is imported only when it is used."""

import importlib
from collections.abc import Iterable

from ckptfs.commands.verb import Verb
from ckptfs.errors import UsageError

# Heading in the help -> name -> module:attribute. A module is named after the verbs in it.
SECTIONS = {
    "Look": {
        "ls": "ls_tensors_shape:ls",
        "tree": "tree:tree",
        "tensors": "ls_tensors_shape:tensors",
        "shape": "ls_tensors_shape:shape",
        "cat": "cat:cat",
        "info": "info_parameters:info",
        "parameters": "info_parameters:parameters",
    },
    "Edit": {
        "mv": "mv_cp_rm_rename:mv",
        "cp": "mv_cp_rm_rename:cp",
        "rm": "mv_cp_rm_rename:rm",
        "rename": "mv_cp_rm_rename:rename",
        "load": "load_save:load",
        "save": "load_save:save",
        "zero": "set_zero_edit:zero",
        "set": "set_zero_edit:set_value",
        "edit": "set_zero_edit:edit",
        "meta": "meta:meta",
    },
    "Guard": {
        "snapshot": "snapshot_restore:snapshot",
        "restore": "snapshot_restore:restore",
        "snapshots": "snapshot_restore:snapshots",
        "freeze": "freeze_thaw:freeze",
        "thaw": "freeze_thaw:thaw",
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
        "reset-optimizer": "reset_optimizer:reset_optimizer",
        "cast": "cast:cast",
        "resize": "resize:resize",
        "layers": "layers:layers",
        "graft": "graft:graft",
        "extract": "extract:extract",
        "merge": "merge:merge",
        "merge-lora": "merge_lora:merge_lora",
        "transpose": "transpose_split_concat:transpose",
        "split": "transpose_split_concat:split",
        "concat": "transpose_split_concat:concat",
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
    """The verbs that work on one checkpoint, which are those that the shell and the control file take."""
    return [name for name in VERBS if find_verb(name).takes_target]


def no_such_command(name: str, known: Iterable[str], way_out: str) -> UsageError:
    import difflib

    close = difflib.get_close_matches(name, list(known), 1, 0.65)
    return UsageError(name, "no such command", f"Did you mean {close[0]}?" if close else way_out)
