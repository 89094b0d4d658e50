"""The verbs. Each is defined once and serves the command line, the control file and the shell."""
