"""Directories of steps."""
