"""Keras's HDF5 files (.weights.h5, .h5) and the .keras archive that holds one. Any other HDF5 file works too.

Only `format` can be imported without h5py.
"""

ARCHIVE_SUFFIX = ".keras"
WEIGHTS_MEMBER = "model.weights.h5"
SIGNATURE = b"\x89HDF\r\n\x1a\n"
