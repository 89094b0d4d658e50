"""Flax msgpack files, and what they share with Orbax: nested trees of leaves, and the state of optax."""
