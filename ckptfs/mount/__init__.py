"""The FUSE binding, the daemon, and the socket between the daemon and commands."""
