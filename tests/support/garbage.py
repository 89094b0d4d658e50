"""Closing a checkpoint may collect garbage, which takes a second if it has to go through the frameworks."""

import gc
import sys
from contextlib import contextmanager

_frozen_modules = set()


def _has_imported_much():
    return len(sys.modules) > len(_frozen_modules) + 100


def _freeze():
    _frozen_modules.update(sys.modules)
    gc.freeze()


def freeze_imports():
    """Keep what is alive out of later collections, if much was imported. Best called with no checkpoint open."""
    if _has_imported_much():
        gc.collect()
        _freeze()


@contextmanager
def freezing_imports():
    """The same after each full collection, for a test that imports a framework and then runs many examples."""

    def collected(phase, details):
        if phase == "stop" and details["generation"] == 2 and _has_imported_much():
            _freeze()

    gc.callbacks.append(collected)
    try:
        yield
    finally:
        gc.callbacks.remove(collected)
