"""`ckptfs shell`: the table of verbs on one checkpoint, typed at a prompt or run as a script."""
