"""Keeps TensorFlow's threads out of Python while the interpreter shuts down.

A thread that wants the GIL then is stopped for good, and the iterator that waits for it hangs the
process. So every Python function that those threads call runs inside `with calls:`.
"""

import atexit
import math
import threading
import time

EXIT_WAIT = 10.0  # seconds that Python's exit may be held up
QUIET = 0.3  # seconds without a call after which TensorFlow's threads are taken to be idle


class _Calls:
    """The calls that TensorFlow's threads are making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0
        self._last = -math.inf
        self._closed = False

    def __enter__(self) -> None:
        with self._lock:
            self._last = time.monotonic()
            if self._closed:
                raise StopIteration  # the one exception that TensorFlow does not log
            self._running += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._last = time.monotonic()
            self._running -= 1

    def close(self) -> None:
        """Refuse new calls, and wait those out too: prefetching goes on until a buffer fills."""
        with self._lock:
            self._closed = True
        deadline = time.monotonic() + EXIT_WAIT
        while (now := time.monotonic()) < deadline and (self._running or now < self._last + QUIET):
            time.sleep(0.02)


calls = _Calls()
atexit.register(calls.close)
