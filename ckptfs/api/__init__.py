"""The public Python face. `ckptfs/__init__.py` lists its names, and imports their modules on first use.

A method of Checkpoint is a function in a module of its subject, which `checkpoint.py` binds with one line.
"""
