"""Whether another thread holds the GIL, found by sleeping and then asking for it.

Python has no clock for this. A thread that wakes while the GIL is free goes straight on, and one
that finds it held has to sleep a second time, which Linux counts. Elsewhere only a hold that is
long enough to make the thread late is seen.
"""

import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from segloader.profiling.meters.usage import core_wait, sleeps

GAP = 1.5e-3  # the mean seconds between two samples
_WAKING = 1.5e-4  # about how late a thread is with nothing in its way


class GilSample(NamedTuple):
    """One sleep. The GIL was free at `time`, or else `held` from then for `blocked` seconds."""

    time: float
    held: bool
    blocked: float
    seconds: float  # of the whole sample


def sample(seconds: float) -> GilSample:
    slept, crowded, start = sleeps(), core_wait(), perf_counter()
    time.sleep(seconds)
    end, slept_since = perf_counter(), sleeps()
    crowded = core_wait() - crowded
    late = max(end - start - seconds - crowded - _WAKING, 0)
    if slept is None or slept_since is None:
        held = late > 0.8 * sys.getswitchinterval()
    else:
        held = slept_since - slept > 1
    if not held:
        return GilSample(end, False, 0.0, end - start)
    return GilSample(end - late - crowded / 2, True, late, end - start)


@contextmanager
def sampling(wanted: bool = True) -> Iterator[list[GilSample]]:
    """Sample the GIL from a background thread, at random moments, until the block ends."""
    taken: list[GilSample] = []
    if not wanted:
        yield taken
        return
    stop, rng = threading.Event(), random.Random(0)

    def run() -> None:
        while not stop.is_set():
            taken.append(sample(rng.expovariate(1 / GAP)))

    thread = threading.Thread(target=run, name="segloader-gil", daemon=True)
    thread.start()
    try:
        yield taken
    finally:
        stop.set()
        thread.join()


def timeline(taken: Sequence[GilSample]) -> tuple[np.ndarray, np.ndarray]:
    """Sorted moments, spread evenly over the run, and whether the GIL was held at each.

    A blocked thread takes no samples, so those that it missed are filled in as held.
    """
    if not taken:
        return np.empty(0), np.empty(0, bool)
    times, held, blocked, seconds = np.array(taken, float).T
    rng = np.random.default_rng(0)
    missed = (blocked / np.mean(seconds - blocked) + rng.random(len(taken))).astype(int)
    owners = np.repeat(np.arange(len(taken)), missed)
    times = np.append(times, times[owners] + blocked[owners] * rng.random(len(owners)))
    order = np.argsort(times)
    return times[order], np.append(held, np.ones(len(owners))).astype(bool)[order]
