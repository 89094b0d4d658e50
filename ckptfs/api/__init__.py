"""The public Python face. `ckptfs/__init__.py` lists its names, and imports their modules on first use."""

from ckptfs.errors import refuse_windows

refuse_windows()
