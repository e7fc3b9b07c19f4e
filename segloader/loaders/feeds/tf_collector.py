"""Keeps Python's garbage collector from freeing a tf.data iterator on one of TensorFlow's threads.

Freeing an iterator waits for its calls to end. A collection that began inside such a call would
wait for itself, and the process would never collect garbage again. So iterators outlive any
collection on those threads, and are freed by a later one elsewhere.
"""

import gc
import sys
import threading
import weakref
from typing import Any

import tensorflow as tf

_threads: set[int] = set()
_spared: dict[int, Any] = {}
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_unseen = [0, 1, 2]  # generations; later, every new object passes through the first


def note_thread() -> None:
    """Call this from each Python function that tf.data runs."""
    ident = threading.get_ident()
    if ident not in _threads and ident != threading.main_thread().ident:
        _threads.add(ident)
        if _spare_iterators not in gc.callbacks:
            gc.callbacks.append(_spare_iterators)


def _spare_iterators(phase: str, info: dict[str, int]) -> None:
    if phase == "start":
        objects = [each for generation in _unseen for each in gc.get_objects(generation)]
        kinds = {kind for kind in set(map(type, objects)) if tf.data.Iterator in kind.__mro__}
        _known.update({id(each): each for each in objects if type(each) in kinds})
        del _unseen[1:]
    if threading.get_ident() not in _threads:
        _spared.clear()
    elif phase == "start":
        _spared.update(_known)  # young garbage may hold the last reference to an old one
    else:  # those that are still in use must end when their user lets go
        _spared[0] = object()  # which has no other owner, to count references against
        counts = {key: sys.getrefcount(each) for key, each in _spared.items()}
        for key in [key for key, count in counts.items() if count > counts[0] or not key]:
            del _spared[key]
