"""Staged edits: an overlay on the checkpoint's tree, kept on disk until it is committed or discarded."""
