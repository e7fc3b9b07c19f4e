"""Chunks that are fetched from a server before they are read."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from segloader._core.urls import REQUESTS

ROOM = 2**28  # bytes of chunks that wait to be read, in each process
_PATIENCE = 30  # seconds after which such a chunk gives way to others


class Ahead:
    """When it is full it turns new chunks down, since the earlier ones are needed sooner."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(REQUESTS, "segloader-fetch")
        self.requests = ThreadPoolExecutor(REQUESTS, "segloader-request")  # for those threads' use
        self._jobs: dict[object, tuple[Future[np.ndarray], int, float]] = {}
        self._size, self._lock = 0, threading.RLock()

    def begin(self, key: object, read: Callable[[], np.ndarray], size: int, room: int) -> None:
        with self._lock:
            while self._size + size > room and self._jobs:
                oldest, (_, _, began) = next(iter(self._jobs.items()))
                if time.monotonic() < began + _PATIENCE:
                    return
                self.drop(oldest)
            if key not in self._jobs:
                self._jobs[key] = (job := self._pool.submit(read)), size, time.monotonic()
                self._size += size
                # A failure is forgotten, so whoever needs the chunk later asks for it again.
                job.add_done_callback(lambda job: self.drop(key) if job.exception() else None)

    def result(self, key: object) -> np.ndarray | None:
        """Wait for a chunk, if it was begun."""
        return found[0].result() if (found := self._jobs.get(key)) else None

    def drop(self, key: object) -> None:
        with self._lock:
            if found := self._jobs.pop(key, None):
                self._size -= found[1]


def ahead() -> Ahead:
    return _of_process(os.getpid())  # a fork has none of its parent's threads


@functools.cache
def _of_process(pid: int) -> Ahead:
    return Ahead()
