"""Which checkpoint a path or a directory means."""
