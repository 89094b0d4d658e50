"""The filesystem's behaviour, with no FUSE in it. Names have no leading slash, and the root's is empty."""
