"""Object-based bundles. A program restores by following the edges of a graph; keys are only labels.

`graph` parses it and `layout` makes a tree of it. `plan` works out what a set of changes means for it,
and `rewrite` carries that out.
"""
