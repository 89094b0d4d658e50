"""Numerics on tensors, in bounded memory. Nothing here knows of a workspace."""
