"""This process: the cores and memory that it may use, its floating-point mode, and its end."""

import atexit
import ctypes
import functools
import gc
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ASSUMED_MEMORY = 8e9  # where the system does not say
ROOT = Path("/")  # where /proc and /sys are looked for
EXIT_WAIT = 10.0  # seconds that Python's exit may be held up
QUIET = 0.3  # seconds without a call after which TensorFlow's threads are taken to be idle
_SMALLEST = 5e-324
_MCW_DN = 0x03000000  # Windows' bits for denormals; 0 keeps them


def usable_cores() -> int:
    """The fewest cores that the machine, Slurm or a cgroup allows. A quota of 1.5 counts as 2."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    slurm = _slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE")
    return math.ceil(min(own or 1, *slurm, *map(_quota, _control_groups("cpu"))))


def usable_memory() -> float:
    """The fewest bytes that the machine, Slurm or a cgroup allows this job or container."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"  # the last is version 1's
    limits = [_limit(_read(group / name)) for group in _control_groups("memory") for name in names]
    slurm = min(_slurm("MEM_PER_NODE"), _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"))
    return min(_installed_memory(), slurm * 2**20, *limits)


def _installed_memory() -> float:
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return 1024.0 * kibibytes.value or ASSUMED_MEMORY
    try:
        pages, size = os.sysconf("SC_PHYS_PAGES"), os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return ASSUMED_MEMORY
    return float(pages * size) if min(pages, size) > 0 else ASSUMED_MEMORY


def _slurm(name: str) -> float:
    """Not every cluster enforces its grants with cgroups."""
    return _limit(os.environ.get(f"SLURM_{name}", ""))


def _quota(group: Path) -> float:
    """The cores' worth of time that one cgroup allows."""
    quota, _, period = _read(group / "cpu.max").partition(" ")
    if not quota:  # version 1 has a file for each
        quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
    return _limit(quota) / _limit(period) if _limit(period) < math.inf else math.inf


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors. A container has only the topmost."""
    for names, path in re.findall(r"(?m)^\d+:([^:\n]*):/(.*)$", _read(ROOT / "proc/self/cgroup")):
        if (not names or controller in names.split(",")) and not path.startswith(".."):
            top = ROOT / "sys/fs/cgroup" / (controller if names else "")  # version 1, or 2
            yield from (top / each for each in (path, *Path(path).parents))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""


def _limit(text: str) -> float:
    """A positive whole number. Anything else, such as "max", -1 or Slurm's 0, is no limit."""
    return float(text) if text.isdecimal() and int(text) > 0 else math.inf


def flushes() -> bool:
    """Whether this thread takes denormals for zero, as operands or as results."""
    return not _SMALLEST + _SMALLEST > 0.0


def keeping_denormals(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function` in C's default floating-point mode. The thread gets its own mode back after.

    TensorFlow's threads, and any that they start, take floats below 1e-38 for zero. The background
    of a smoothed scan is full of those.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not flushes():
            return function(*args, **kwargs)
        restore = _use_default_mode()
        try:
            return function(*args, **kwargs)
        finally:
            restore()

    return call


def _use_default_mode() -> Callable[[], object]:
    """Returns what undoes it. The C library knows the CPU's register: MXCSR, or FPCR on ARM."""
    library, default = _c_library()
    if os.name == "nt":
        before = library["_controlfp"](0, 0)
        library["_controlfp"](0, _MCW_DN)
        return lambda: library["_controlfp"](before, _MCW_DN)
    saved = (ctypes.c_int64 * 16)()  # room for any platform's fenv_t
    library.fegetenv(saved)
    library.fesetenv(default)
    return lambda: library.fesetenv(saved)


@functools.cache
def _c_library() -> tuple[Any, Any]:
    """The library, and its FE_DFL_ENV. PyDLL keeps the GIL during a call."""
    if os.name == "nt":
        return ctypes.PyDLL("ucrtbase"), None
    library = ctypes.PyDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    if not hasattr(library, "fesetenv"):
        library = ctypes.PyDLL("libm.so.6")
    return library, ctypes.c_void_p(-1)  # in glibc and musl


class _Calls:
    """Keeps TensorFlow's threads out of Python while the interpreter shuts down.

    A thread that wants the GIL then is stopped for good, and the iterator that waits for it hangs
    the process. So every Python function that those threads call runs inside `with calls:`.
    """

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


def run_child(connection: Connection, parent: int) -> None:
    """Receive a function, call it with the connection, and end with it or with the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process; the parent decides
    if os.name == "posix":
        os.set_inheritable(connection.fileno(), False)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.recv()(connection)
    gc.collect()  # which ends the leases on the cache, even if the exit is then cut short


def _end_with(parent: int) -> None:
    """An idle worker sees its pipe close, but one that is stuck in a step does not."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a short block that makes many lasting objects, which the collector would search again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
