"""Programs at a real terminal."""

import os
import signal
import sys
from contextlib import closing

import pexpect


def environment(home):
    """With this ckptfs on the path, and none of the user's settings."""
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    own = {"PATH": path, "HOME": str(home), "TERM": "dumb", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull}
    return {name: value for name, value in os.environ.items() if not name.startswith("XDG_")} | own


def spawn(directory, program, *arguments):
    child = pexpect.spawn(
        program,
        list(map(str, arguments)),
        cwd=directory,
        env=environment(directory),
        encoding="utf-8",
        timeout=60,
        # A shell starts a background job with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    child.setwinsize(50, 400)
    child.delaybeforesend = None
    return closing(child)
