"""Keeping Python's garbage collector out of a short measurement."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Put off those that search all objects. Young garbage is collected as ever.

    With TensorFlow loaded, one holds the GIL for about a quarter of a second. Training seldom
    meets one, but the profiler's records bring them on, and the step under way would be blamed.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
