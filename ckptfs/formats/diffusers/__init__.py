"""A diffusers pipeline: a directory of components, each of which is a model of its own."""
