"""Mount a model checkpoint as directories and .npy files, edit it, commit."""

__version__ = "0.1.0"
