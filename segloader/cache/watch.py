"""Seeing whether an entry's file has changed, at little cost on a fast disk and on a slow one."""

import ctypes
import os
from time import perf_counter
from typing import Any

SLOW = 2.5e-4  # seconds from which a look is slow; one at a local disk takes a hundredth of that
_RETRY = 2.0  # seconds after which a slow disk gets another chance

_stat_keeping_the_gil: Any = None
_stat_freeing_it: Any = None
if os.name == "posix":
    _stat_keeping_the_gil = getattr(ctypes.PyDLL(None), "stat", None)
    _stat_freeing_it = getattr(ctypes.CDLL(None), "stat", None)
_Status = ctypes.c_char * 256  # room for any platform's struct stat


class Pace:
    """Whether a disk is slow to answer. That takes two slow looks in a row: one may be chance."""

    def __init__(self) -> None:
        self._was_slow = False
        self.slow_until = 0.0  # so it stays on a local disk, which saves reading the clock

    def is_slow(self) -> bool:
        return perf_counter() < self.slow_until

    def note(self, seconds: float) -> None:
        if seconds > SLOW and self._was_slow:
            self.slow_until = perf_counter() + _RETRY
        self._was_slow = seconds > SLOW


class Watch:
    """Tells whether a mapped file may have been written to.

    Touching a page that a truncation took away kills the process, so this is asked for every
    batch. A file that is gone counts as changed: it may have been written to first, and on a
    network disk its map dies with it.

    A quick look keeps the GIL, since winning that back would cost far more than the look.
    """

    __slots__ = ("_pace", "_path", "_seen")

    def __init__(self, path: str, pace: Pace) -> None:
        self._path, self._pace = os.fsencode(path), pace
        self._seen = self._look()

    def changed(self) -> bool:
        now = self._look()
        return now is None or now != self._seen

    def _look(self) -> object:
        if (pace := self._pace).slow_until and pace.is_slow():
            return _status(self._path, _stat_freeing_it)
        began = perf_counter()
        found = _status(self._path, _stat_keeping_the_gil)
        pace.note(perf_counter() - began)
        return found


def _status(path: bytes, stat: Any) -> object:
    """Something that changes with the file; None if it is gone."""
    if stat is not None:
        return None if stat(path, raw := _Status()) else raw.raw
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino
