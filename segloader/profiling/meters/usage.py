"""What a stretch of time went to: the CPU, the GIL, the disk, waiting, or other programs.

Only Linux reports the disk, the wait for a core and other programs. Elsewhere the first two count
as plain waiting, and the last is NaN.
"""

import ctypes
import gc
import math
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from threading import get_ident
from time import perf_counter, process_time, sleep, thread_time
from typing import NamedTuple, TypeVar

import numpy as np
import psutil
from numba.core import event

from segloader._core.process import usable_cores

T = TypeVar("T")
TOO_BUSY = 0.15
"""The share of the cores from which other programs spoil a measurement."""
_SHORTEST = 0.25  # seconds; the system counts in hundredths
_BLOCK = 512  # the unit in which Linux counts what was read
_SHORT = 1.5e-4  # seconds below which a lap is taken to be all CPU time
_AWAY = 1e-4  # seconds off the CPU from which a lap is worth a closer look
_LONG = 5e-3  # and so is a lap of this length
_GAP = 1.5e-3  # the mean seconds between two samples of the GIL
_WAKING = 1.5e-4  # about how late a thread is with nothing in its way

if sys.platform == "linux":
    import resource

    # Python's own `open` and `read` would hand the GIL to another thread. PyDLL keeps it.
    _libc = ctypes.PyDLL(None)


def core_wait() -> float:
    """The seconds for which this thread has been ready to run, but had no core."""
    if sys.platform != "linux" or (file := _libc.open(b"/proc/thread-self/schedstat", 0)) < 0:
        return 0.0
    _libc.read(file, text := ctypes.create_string_buffer(96), ctypes.c_size_t(95))
    _libc.close(file)
    fields = text.value.split()
    return int(fields[1]) / 1e9 if len(fields) > 1 else 0.0


def _sleeps() -> int | None:
    """How often this thread has given up its core to wait for something."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else None


def _reading(process: bool) -> tuple[int, int, float]:
    """The bytes read from disk, the major page faults and the system's seconds so far."""
    if sys.platform != "linux":
        return 0, 0, 0.0
    used = resource.getrusage(resource.RUSAGE_SELF if process else resource.RUSAGE_THREAD)
    return used.ru_inblock * _BLOCK, used.ru_majflt, used.ru_stime


def synchronise(device: str | None) -> None:
    """Wait for a GPU, if there is one. CUDA calls return before their work is done."""
    if device:
        sys.modules["torch"].cuda.synchronize(device)


class Usage(NamedTuple):
    """One lap. All times are seconds."""

    start: float
    seconds: float
    cpu: float
    crowded: float = 0.0  # ready to run, with no core free
    waiting: float = 0.0  # neither running nor ready to: for the disk, a lock or the GIL
    disk: float = 0.0  # the waiting and the system's own work, in a lap that read from disk
    read: int = 0  # bytes
    faults: int = 0  # major page faults


class ThreadMeter:
    """Measures laps of the thread that made it.

    Most laps are short and never leave the CPU, and need no call to the system. If this thread
    works `alone`, what other threads use while it waits counts as its own CPU time: SimpleITK's
    filters work that way.

    The caller sets `start` after each lap, so that the measuring itself falls between two laps.
    With small patches it would be a tenth of their time.
    """

    __slots__ = ("_alone", "_counters", "_cpu", "_cpu_read", "start")

    def __init__(self, alone: bool = False) -> None:
        self._alone = alone
        self._counters = self._count()
        self._cpu = thread_time()
        self.start = self._cpu_read = perf_counter()

    def lap(self, end: float) -> tuple[float, ...]:
        """From `start` to `end`: the fields of a `Usage`, or the first three of them."""
        start = self.start
        seconds = end - start
        if seconds < _SHORT:
            return start, seconds, seconds
        before_cpu = self._cpu + (start - self._cpu_read)  # the short laps since were all CPU time
        self._cpu, self._cpu_read = thread_time(), perf_counter()
        cpu = max(self._cpu - before_cpu, 0)
        longer = self._cpu_read - start  # a busy system often takes the core during that call
        if longer - cpu < _AWAY and seconds < _LONG:
            return start, seconds, min(cpu, seconds)
        before, self._counters = self._counters, self._count()
        crowded, read, faults, system, helpers = _changes(before, self._counters)
        usage = _usage(start, longer, cpu, crowded, read, faults, system)
        self._cpu, self._cpu_read = thread_time(), perf_counter()
        if usage.disk or helpers < seconds / 2:  # a little is the consumer's, who works anyway
            return usage
        return usage._replace(cpu=cpu + helpers, waiting=max(usage.waiting - helpers, 0))

    def _count(self) -> tuple[float, ...]:
        helpers = process_time() - thread_time() if self._alone else 0.0
        return core_wait(), *_reading(process=False), helpers


class ProcessMeter:
    """Measures laps of the whole process, for work that uses many threads or passes among them."""

    def __init__(self) -> None:
        self._thread, self._counters = get_ident(), self._count()

    def lap(self) -> Usage:
        before, self._counters = self._counters, self._count()
        seconds, cpu, crowded, read, faults, system = _changes(before, self._counters)
        if self._thread != get_ident():
            self._thread, crowded = get_ident(), 0.0
        return _usage(before[0], seconds, cpu, crowded, read, faults, system)

    def _count(self) -> tuple[float, ...]:
        return perf_counter(), process_time(), core_wait(), *_reading(process=True)


def _changes(before: Iterable[float], after: Iterable[float]) -> list[float]:
    return [max(new - old, 0) for old, new in zip(before, after, strict=True)]


def _usage(start: float, seconds: float, cpu: float, *counted: float) -> Usage:
    crowded, read, faults, system = counted
    away = max(seconds - cpu, 0)
    crowded = min(crowded, away)
    waiting = away - crowded
    disk = waiting + min(system, cpu, seconds) if read or faults else 0.0
    return Usage(start, seconds, cpu, crowded, waiting, disk, int(read), int(faults))


class GilSample(NamedTuple):
    """One sleep. The GIL was free at `time`, or else `held` from then for `blocked` seconds."""

    time: float
    held: bool
    blocked: float
    seconds: float  # of the whole sample


def sample_gil(seconds: float) -> GilSample:
    """Sleep, to learn whether another thread holds the GIL. Python has no clock for this.

    A thread that wakes while the GIL is held has to sleep a second time, which Linux counts.
    Elsewhere only a hold that is long enough to make the thread late is seen.
    """
    slept, crowded, start = _sleeps(), core_wait(), perf_counter()
    sleep(seconds)
    end, slept_since = perf_counter(), _sleeps()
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
def repeating(work: Callable[[], object]) -> Iterator[None]:
    """Call `work`, which must sleep, again and again on another thread until the block ends."""
    stop = threading.Event()

    def run() -> None:
        while not stop.is_set():
            work()

    thread = threading.Thread(target=run, name="segloader-meter", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def sampling_gil(wanted: bool = True) -> Iterator[list[GilSample]]:
    """Sample the GIL at random moments, until the block ends."""
    taken: list[GilSample] = []
    pause = partial(random.Random(0).expovariate, 1 / _GAP)
    with repeating(lambda: taken.append(sample_gil(pause()))) if wanted else nullcontext():
        yield taken


def gil_timeline(taken: Sequence[GilSample]) -> tuple[np.ndarray, np.ndarray]:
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


class MachineLoad:
    """The share of this process's cores that other programs took since this was made."""

    def __init__(self) -> None:
        self._used, self._start = _others_seconds(), perf_counter()

    def share(self, patient: bool = False) -> float:
        """From 0 to 1; NaN off Linux. Too short a time gives NaN too, unless `patient` waits."""
        missing = _SHORTEST - (perf_counter() - self._start)
        if sys.platform != "linux" or (missing > 0 and not patient):
            return math.nan
        sleep(max(missing, 0))
        taken = (_others_seconds() - self._used) / (perf_counter() - self._start)
        # A container may use any of its host's cores, and then needs only some to be free.
        return min(max(1 - (len(os.sched_getaffinity(0)) - taken) / usable_cores(), 0), 1)


def _others_seconds() -> float:
    """CPU time on our cores that was not ours or our workers', or that a hypervisor took."""
    if sys.platform != "linux":
        return math.nan
    ours, me = os.sched_getaffinity(0), psutil.Process()
    cores = [times for n, times in enumerate(psutil.cpu_times(percpu=True)) if n in ours]
    seconds = sum(core.user + core.nice + core.system + core.steal for core in cores)
    for process in (me, *me.children(recursive=True)):
        with suppress(psutil.Error):  # it has just ended
            seconds -= sum(process.cpu_times()[:4])  # its own, and its ended children's
    return seconds


def undisturbed(run: Callable[[], T], device: str | None = None) -> tuple[T, float]:
    """The result of `run`, and the seconds that compiling took in it.

    It is run again if it compiled a kernel or met a full garbage collection, since either would
    be charged to some step. Patches repeat exactly, so a second run compiles nothing. Triton does
    not report compiling, so on a `device` there are always two runs.
    """
    collections = gc.get_stats()[-1]["collections"]
    with event.install_recorder("numba:compiler_lock") as recorder:
        result = run()
    again = recorder.buffer or device or gc.get_stats()[-1]["collections"] > collections
    # The lock is also held while a kernel is loaded from numba's cache.
    seconds, depth, since = 0.0, 0, 0.0
    for moment, happened in recorder.buffer:
        seconds += (moment - since) * (depth > 0)
        depth, since = max(depth + (1 if happened.is_start else -1), 0), moment
    return (run() if again else result), seconds
