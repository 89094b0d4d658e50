"""The client's side of `edit`: it runs the editor at the terminal, and holds no stage while that is open."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ckptfs.commands.request import Reply, Request
from ckptfs.errors import CkptfsError, Refused
from ckptfs.tensors.paths import decode, encode


def edit_text(request: Request, run: Callable[[Request], Reply]) -> Reply:
    def ask(**arguments: object) -> Reply:
        return run(replace(request, arguments={**request.arguments, "has_editor": True, **arguments}))

    opened = ask()
    path, old = opened.data["path"], opened.data["text"]
    # A directory, because an editor may save by renaming, and leave backups.
    with tempfile.TemporaryDirectory(prefix="ckptfs-") as directory:
        file = Path(directory, "value.txt")
        file.write_bytes(encode(old))
        _run_editor(path, str(file))
        new = decode(file.read_bytes())
    if not old.endswith("\n"):
        new = new.removesuffix("\n")  # most editors add one
    if new == old:
        return opened._replace(data={"path": path, "changed": False})
    try:
        return ask(old=old, new=new)
    except CkptfsError as error:
        with tempfile.NamedTemporaryFile(prefix="ckptfs-", suffix=".txt", delete=False) as kept:
            kept.write(encode(new))
        raise Refused(error, hint=f"Your text is in {kept.name}") from None


def _run_editor(path: str, file_name: str) -> None:
    editor = os.environ.get("EDITOR") or os.environ.get("VISUAL") or "vi"
    # As for git, the variable is a shell command.
    status = subprocess.run(["/bin/sh", "-c", f"{editor} {shlex.quote(file_name)}"], check=False).returncode
    if status:
        raise Refused(path, f"is unchanged, because the editor ({editor}) ended with status {status}", "See $EDITOR")
