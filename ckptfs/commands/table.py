"""The table of verbs. A verb's module is imported only when it is used."""

import importlib

from ckptfs.commands.verb import Verb
from ckptfs.errors import UsageError

# Heading in the help -> name -> module:attribute.
SECTIONS = {
    "Look": {
        "tensors": "listing:tensors",
    },
    "Inspect": {
        "stats": "stats:stats",
        "plot": "plot:plot",
    },
    "Stage and commit": {
        "status": "status:status",
        "mutations": "status:status",
        "commit": "commit:commit",
        "undo": "revert:undo",
        "discard": "revert:discard",
        "convert": "convert:convert",
        "stages": "stages:stages",
    },
    "Training runs": {
        "steps": "steps:steps",
        "average": "average:average",
        "gc": "upkeep:gc",
        "repair": "upkeep:repair",
    },
}
VERBS = {name: place for section in SECTIONS.values() for name, place in section.items()}


def find_verb(name: str) -> Verb:
    if name not in VERBS:
        raise UsageError(f"{name}: no such command. The commands are: {', '.join(VERBS)}")
    module, attribute = VERBS[name].split(":")
    found: Verb = getattr(importlib.import_module(f"ckptfs.commands.{module}"), attribute)
    return found
