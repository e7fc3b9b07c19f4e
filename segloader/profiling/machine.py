"""How much of this process's cores other programs took while something was timed."""

import math
import os
import sys
from pathlib import Path
from time import perf_counter

from segloader._core.process import usable_cores

TOO_BUSY = 0.15
"""The share of the cores from which other programs spoil a measurement."""
_SHORTEST = 0.25  # seconds; the system counts in hundredths


class Others:
    """Counts from when it is made."""

    def __init__(self) -> None:
        self._start, self._used = perf_counter(), _others_seconds()

    def share(self) -> float:
        """From 0 to 1. NaN if too little time has passed, or the system does not say."""
        elapsed, used = perf_counter() - self._start, _others_seconds() - self._used
        if sys.platform != "linux" or elapsed < _SHORTEST or math.isnan(used):
            return math.nan
        # A container may use any of its host's cores, and then needs only some to be free.
        free = len(os.sched_getaffinity(0)) - used / elapsed
        return min(max(1 - free / usable_cores(), 0), 1)


def _others_seconds() -> float:
    """CPU time on our cores that was not ours or our workers', or that a hypervisor took."""
    if sys.platform != "linux":
        return math.nan
    cores, ticks = {f"cpu{n}" for n in os.sched_getaffinity(0)}, 0
    for line in _read("/proc/stat").splitlines():
        name, *fields = line.split()
        if name in cores:
            user, nice, system, _, _, _, _, stolen = map(int, fields[:8])
            ticks += user + nice + system + stolen
    return (ticks - _family_ticks("self")) / os.sysconf("SC_CLK_TCK") if ticks else math.nan


def _family_ticks(process: str) -> int:
    """The CPU time of a process and of its descendants, running or ended."""
    own = sum(map(int, _read(f"/proc/{process}/stat").rpartition(")")[2].split()[11:15]))
    try:
        threads = os.listdir(f"/proc/{process}/task")
    except OSError:
        return own
    lists = (_read(f"/proc/{process}/task/{thread}/children") for thread in threads)
    return own + sum(_family_ticks(child) for each in lists for child in each.split())


def _read(path: str) -> str:
    try:
        return Path(path).read_text("ascii", "replace")
    except OSError:
        return ""
