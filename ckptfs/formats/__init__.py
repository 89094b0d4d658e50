"""The formats, one package each, and the way in for the layers above: `locate`, `open_checkpoint` and `for_output`.

A format reads and writes as `interface` says, is found in runs as `discovery.interface` says, and is listed in
`registry`.
"""

from dataclasses import replace

from ckptfs import storage
from ckptfs.errors import NotFound, UsageError
from ckptfs.formats.discovery.locate import locate_directly, open_checkpoint
from ckptfs.formats.interface import Location
from ckptfs.formats.registry import every_format, for_output

__all__ = ["every_format", "for_output", "locate", "locate_directly", "open_checkpoint"]


def locate(path: str) -> Location:
    """The checkpoint that `path` names, the latest step if it is a run's directory, or else a cached model."""
    if not path:
        raise UsageError("the checkpoint's path is empty")
    absolute = storage.absolute(path)
    storage.look_afresh(absolute)
    with storage.listed_once(absolute):
        if storage.is_remote(absolute):
            from ckptfs.storage.remote.overwrite import refuse_unsettled

            refuse_unsettled(absolute)
        return _locate(path)


def _locate(path: str) -> Location:
    try:
        return locate_directly(path)
    except (NotFound, UsageError):
        from ckptfs.formats.discovery.steps import highest_step_in

        if location := highest_step_in(storage.absolute(path)):
            return location
        from ckptfs.formats.discovery.hub_cache import snapshot_of

        if snapshot := snapshot_of(path):
            location = locate_directly(snapshot)
            return replace(location, remark=f"Using {location.name}, in the Hugging Face cache")
        raise
