"""The command line in a process of its own."""

import json
import os
import subprocess
import sys

_RUN = """
import sys
from ckptfs.cli.main import run
status = run(sys.argv[1:])
"""
_REPORT = """
import json
lines = [line.split() for name in ("io", "status") for line in open("/proc/self/" + name)]
print(json.dumps({line[0][:-1]: int(line[1]) for line in lines if line[0] in ("rchar:", "wchar:", "VmHWM:")}))
"""


def start(*words, before="", after="", wrapper=()):
    """`before` and `after` are Python statements."""
    command = [*wrapper, sys.executable, "-B", "-c", f"{before}\n{_RUN}{after}\nsys.exit(status)", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, out, err


def cost(*words):
    """The bytes that a command, which must succeed, read and wrote, and its peak memory."""
    status, out, err = finish(start(*words, after=_REPORT))
    assert status == 0, err
    found = json.loads(out.splitlines()[-1])
    return {"read": found["rchar"], "written": found["wchar"], "memory": found["VmHWM"] * 1024}


def obeying_modes(*words):
    """Root ignores file modes, unless it gives up the capability to."""
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    return finish(start(*words, wrapper=wrapper))
