"""Mount a model checkpoint as directories and .npy files, edit it, commit."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptfs.api.checkpoint import Change, Checkpoint, open
    from ckptfs.api.create import create
    from ckptfs.api.mounting import mounted
    from ckptfs.api.runs import average, gc, repair, steps
    from ckptfs.api.scope import Scope, TensorInfo
    from ckptfs.errors import CkptfsError, Damaged, Refused, Stale
    from ckptfs.operations.guard import Report
    from ckptfs.runs import retention

__version__ = "0.1.0"
__all__ = [
    "Change",
    "Checkpoint",
    "CkptfsError",
    "Damaged",
    "Refused",
    "Report",
    "Scope",
    "Stale",
    "TensorInfo",
    "average",
    "create",
    "gc",
    "mounted",
    "open",
    "repair",
    "retention",
    "steps",
]

# The command line imports this package too, so a name's module is imported only when the name is used.
_MODULES = {
    "Change": "api.checkpoint",
    "Checkpoint": "api.checkpoint",
    "CkptfsError": "errors",
    "Damaged": "errors",
    "Refused": "errors",
    "Report": "operations.guard",
    "Scope": "api.scope",
    "Stale": "errors",
    "TensorInfo": "api.scope",
    "average": "api.runs",
    "create": "api.create",
    "gc": "api.runs",
    "mounted": "api.mounting",
    "open": "api.checkpoint",
    "repair": "api.runs",
    "retention": "api.runs",
    "steps": "api.runs",
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
