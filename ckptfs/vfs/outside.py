"""The daemon must never make a call on its own mount: it would wait for itself."""

import os

from ckptfs import storage

_MOST_LINKS = 40


def leads_into(path: str, mount_point: str) -> bool:
    """Whether following `path` enters the mount. No call that is made here does."""
    if storage.is_remote(path):
        return False
    reached, waiting, links = "/", path.split("/")[::-1], 0
    while waiting:
        reached = os.path.normpath(os.path.join(reached, waiting.pop()))
        if reached == mount_point:
            return True
        if links < _MOST_LINKS and os.path.islink(reached):
            target, links = os.readlink(reached), links + 1
            reached = "/" if os.path.isabs(target) else os.path.dirname(reached)
            waiting += target.split("/")[::-1]
    return False
