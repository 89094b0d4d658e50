"""Tensors as ranges of bytes, whatever format they came from.

Listing and renaming must not pay for importing NumPy. `arrays`, `convert`, `layout` and `strings` import it; the
other modules import those only when they need values.
"""
