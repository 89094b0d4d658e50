"""The command line: arguments in, text out."""

import sys

from ckptfs.errors import Unavailable, refuse_windows

try:
    refuse_windows()
except Unavailable as error:
    print(f"ckptfs: {error}", file=sys.stderr)
    sys.exit(2)
