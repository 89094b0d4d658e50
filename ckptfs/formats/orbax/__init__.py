"""Orbax: a directory with a JAX tree whose arrays are Zarr, kept as files or in an OCDBT store."""
