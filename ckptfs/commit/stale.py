"""Refusing edits whose checkpoint another program has changed."""

from ckptfs.errors import Stale
from ckptfs.formats.interface import Checkpoint
from ckptfs.messages import Message, phrase


def changed_message(name: str) -> str:
    return Message(
        name,
        "another program changed the checkpoint after these edits were staged",
        phrase(
            "They are kept. If it was only touched or copied back, unmount any mount and run: `ckptfs stages "
            "--rebase CHECKPOINT`. Otherwise copy out what you wrote (cp on a mount, or `ckptfs stages --export "
            "CHECKPOINT --to DIR`), then run: `discard`"
        ),
    )


def require_current(checkpoint: Checkpoint) -> None:
    if not checkpoint.is_current():
        raise Stale(changed_message(checkpoint.location.name))
